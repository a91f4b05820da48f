"""Sparse attention at sizes that the tiny models do not reach: lists of several chunks, and real groups of heads."""

import numpy as np
import pytest

from canter.graph import ops, reference
from canter.graph.batch import PAGE, Pages, Segment, Tree
from canter.graph.sparse import choose_blocks, sparse
from canter.models import rotary
from canter.quant import Weight
from tests.kernels.running import TILINGS, assert_same_bits, given, loaded, run, running_on
from tests.marks import slow_but

LENGTH, INDEX_SIZE = 330, 32
ROPE = rotary.plain(100.0, 8)


def drawn(seed, width):
    """Numbers that the cache holds exactly."""
    return given(np.random.default_rng(seed).normal(size=(LENGTH, width)).astype(np.float16))


def choice(count, block, queries=None):
    norm = Weight.of("norm", np.random.default_rng(0).normal(1, 0.3, INDEX_SIZE))
    queries = queries or drawn(1, 4 * INDEX_SIZE)
    return choose_blocks(queries, drawn(2, INDEX_SIZE), norm, count=count, block=block, eps=0.1, rope=ROPE)


def attending(chosen, heads=8, kv_heads=1, size=32):
    inputs = (drawn(seed, count * size) for seed, count in enumerate((heads, kv_heads, kv_heads), 3))
    return sparse(ops.attention(*inputs, head_size=size), chosen)


def all_tied(count, block):
    return choice(count, block, given(np.zeros((LENGTH, 4 * INDEX_SIZE))))


@pytest.mark.parametrize("sizes", slow_but([(70, 4), (1, 1), (9, 5), (3, 64), (500, 4)], (70, 4)), ids=str)
def test_the_chosen_blocks_are_those_of_the_meaning(sizes):
    chosen = choice(*sizes)
    same = (run(chosen, LENGTH) == reference.evaluate(chosen, range(LENGTH))).all(axis=1)
    assert same.mean() > 0.98  # keys are kept in float16, which may turn a near tie


def test_ties_go_to_the_earlier_block():
    assert (run(all_tied(70, 4), LENGTH) == np.arange(70)).all()


@pytest.mark.parametrize("shape", slow_but([(8, 1, 32), (24, 2, 256), (3, 3, 20), (5, 1, 7)], (8, 1, 32)), ids=str)
def test_attention_has_its_meaning_and_the_same_bits_in_any_steps(shape):
    mixed = attending(choice(70, 4), *shape)
    with loaded(mixed, LENGTH, threads=2) as read:
        whole = read(256, LENGTH - 256)
        assert_same_bits(read(127, 1, 1, 2, 150, *[1] * 9, 3, 37), whole)
    close = np.abs(whole - reference.evaluate(mixed, range(LENGTH))).max(axis=1) < 1e-5
    assert close[:283].all() and close.mean() > 0.98


@pytest.mark.slow
@pytest.mark.parametrize("tiling", TILINGS)
def test_every_width_of_register_gives_the_same_bits(tiling):
    mixed = attending(choice(70, 4), 12, 1, 48)
    assert_same_bits(run(mixed, LENGTH, target=TILINGS[tiling]), run(mixed, LENGTH))


def test_keys_and_values_outside_the_chosen_blocks_are_not_read():
    """Attention that only hid them would give NaN."""
    mixed, count, last = attending(all_tied(70, 4)), -(-LENGTH // PAGE), LENGTH - 1
    pages = (Pages(0, tuple(range(count))),)
    with running_on(mixed, count, LENGTH) as (runner, _):
        for start, stop in (0, 256), (256, last):
            runner.run([Segment(start, range(start, stop), Tree(), 1, pages, [])])
        layout, page = runner.state.layout, 9  # it lies between the 70th block and the unfinished one
        [offset] = (offset for tensor, offset in layout.offsets.items() if tensor.op is mixed.op)
        start = runner.state.addresses[0] + page * layout.page_bytes[0] + offset
        runner.device.write(start, b"\xff" * 2 * PAGE * mixed.op.state_size)
        runner.run([Segment(last, [last], Tree(), 1, pages, [])])
        np.testing.assert_allclose(
            runner.outputs["logits"][:1], reference.evaluate(mixed, range(LENGTH))[-1:], atol=1e-5
        )
