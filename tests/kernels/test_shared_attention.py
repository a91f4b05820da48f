"""Sinks, layers that read another's keys, and graphs that share one state."""

from contextlib import closing

import numpy as np
import pytest

from canter.devices.cpu import Device
from canter.errors import ModelError
from canter.graph import ops, reference
from canter.graph.batch import PAGE, Move, Pages, Segment, Tree
from canter.graph.graph import Graph
from canter.graph.state import StateLayout
from canter.quant import Weight
from canter.runtime import Plan, Program, Runner, State, WeightStore
from tests.kernels.running import assert_same_bits, given, loaded, running_on
from tests.parallel.test_sharding import assert_same_meaning, split

LENGTH, WINDOW, SIZE = 200, 45, 16
ROPE = ops.Rope((1.0, 0.3, 0.01))
SINKS = Weight.of("sinks", [-3.0, 0.5, 4.0, 9.0])
COUNT = -(-LENGTH // PAGE) + 1
ROUNDING = 4 * 2.0**-11  # of keys and values in ±1 to float16


def table(seed, width):
    return given(np.random.default_rng(seed).uniform(-1, 1, (300, width)))


def lender(window=WINDOW):
    parts = table(0, 4 * SIZE), table(1, 2 * SIZE), table(2, 2 * SIZE)
    return ops.attention(*parts, head_size=SIZE, rope=ROPE, window=window, sinks=SINKS, name="lender")


def borrower(queries, window=WINDOW, kv_heads=2, ahead=False):
    return ops.shared_attention(
        queries, "lender", kv_heads=kv_heads, head_size=SIZE, scale=1, rope=ROPE, window=window, ahead=ahead
    )


def test_a_sink_takes_its_share_of_the_softmax():
    """All scores are 0, and all values 1."""
    zeros = given(np.zeros((LENGTH, 4 * SIZE)))
    with loaded(ops.attention(zeros, zeros, zeros + 1.0, head_size=SIZE, sinks=SINKS), LENGTH) as read:
        keys = np.arange(1, LENGTH + 1)[:, None]
        np.testing.assert_allclose(read(LENGTH)[:, ::SIZE], keys / (keys + np.exp(SINKS.values())), rtol=1e-6)


@pytest.mark.parametrize("window", [None, WINDOW])
def test_shared_keys_give_the_same_bits_on_only_the_wanted_rows(window):
    output = borrower(lender(window) * 2.0, window)
    with loaded(output, LENGTH) as read:
        whole = read(LENGTH)
    np.testing.assert_allclose(whole, reference.evaluate(output, range(LENGTH)), atol=ROUNDING)

    graph = Graph({"logits": ops.wanted(output)})
    layers = [
        stage for stage in Plan.of(graph).stages if any(isinstance(each.op, ops.Attention) for each in stage.producers)
    ]
    assert [stage.narrow for stage in layers] == [False, True]
    with running_on(graph, 2 * COUNT, LENGTH) as (runner, _):
        first, second = ((Pages(0, tuple(range(start, start + COUNT))),) for start in (0, COUNT))
        runner.run([Segment(0, range(120), Tree(), 0, first, [])])
        # The second branch is the true one, and crosses the edge of a chunk.
        tree = Tree([7, 8, *range(126, 131)], [-1, 0, -1, 2, 3, 4, 5])
        runner.run([Segment(0, range(50), Tree(), 2, second, []), Segment(120, range(120, 126), tree, 1, first, [])])
        assert_same_bits(runner.outputs["logits"][:10][[0, 1, 2, 5, 6, 7, 8, 9]], whole[[48, 49, *range(125, 131)]])


@pytest.mark.parametrize("window", [None, WINDOW])
def test_rows_that_are_ahead_see_only_earlier_keys_however_they_are_batched(window):
    output = borrower(lender(window) * 2.0, window, ahead=True)
    with loaded(output, LENGTH) as read:
        np.testing.assert_allclose(read(LENGTH), reference.evaluate(output, range(LENGTH)), atol=ROUNDING)
        assert_same_bits(read(1, 127, 1, 1, 70), read(LENGTH))


def test_a_second_graph_keeps_its_keys_in_the_same_pages_and_reads_the_first_ones():
    target = lender()
    own = ops.attention(*[borrower(table(3, 2 * SIZE))] * 3, head_size=SIZE, window=WINDOW)
    head = ops.attention(own, own, own, head_size=SIZE)
    plans = [Plan.of(Graph({"logits": output})) for output in (target, head)]
    layout = StateLayout.of(*(plan.graph for plan in plans))
    assert layout.windows == (WINDOW, None)
    assert plans[0].state.offsets.items() < layout.offsets.items()

    with closing(Device(2)) as device:
        store = WeightStore(device)
        state = State(layout, [COUNT, COUNT, 0, 0], store)
        runners = [Runner(Program(plan, store, state, LENGTH)) for plan in plans]
        pages = (Pages(0, tuple(range(COUNT))),) * 2
        for runner in runners:
            runner.run([Segment(0, range(100), Tree([7, 100], [-1, -1]), 0, pages, [])])
        state.move([[Move(3, 5, 3, 4)]] * 2)
        for runner in runners:
            runner.run([Segment(101, range(101, LENGTH), Tree(), 0, pages, [])])
        found = [runner.outputs["logits"][: LENGTH - 101].copy() for runner in runners]

    kept = reference.kept(target.op, *(reference.evaluate(each, range(LENGTH)) for each in target.inputs[1:]))
    for rows, output in zip(found, (target, head), strict=True):
        np.testing.assert_allclose(rows, reference.evaluate(output, range(LENGTH), lender=kept)[101:], atol=ROUNDING)


@pytest.mark.parametrize("other", [{"window": 7}, {"kv_heads": 1}])
def test_keys_of_another_shape_are_refused(other):
    with pytest.raises(ModelError, match="reads the keys of lender"), loaded(borrower(lender(), **other), LENGTH):
        pass


@pytest.mark.parametrize("ranks", [2, 3, 5])
def test_sinks_and_shared_keys_split_over_ranks(ranks):
    def mixed(x):
        return ops.linear(x, Weight.of("weight", np.random.default_rng(0).normal(0, 0.3, (4 * SIZE, x.width))))

    graph = Graph({"logits": ops.wanted(mixed(borrower(mixed(lender()))))})
    assert_same_meaning(graph, split(graph, ranks))
