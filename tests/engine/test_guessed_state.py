"""A guess on a recurrent model leaves an update, which later rows must read as if it had written a whole state."""

from array import array
from contextlib import closing

import numpy as np
import pytest

from canter.graph.batch import Segment, Tree
from canter.graph.state import StateLayout
from canter.lookahead.trees import paths_of, tree_of
from tests.engine.driving import Stepping, graph_of, random_tokens

NAME = "qwen35moe"


@pytest.fixture(scope="module", params=[NAME, "recurrentgemma", "nemotron-h"])
def model(request):
    with closing(Stepping(request.param)) as stepping:
        yield stepping


def guess_past(model, tokens, start):
    """A lease whose last step had `tokens[start]` as its trunk, and accepted the rest from a tree's second branch."""
    lease = model.open(tokens[: start + 1])
    model.read(lease, tokens[:start])
    truth = [tuple(tokens[start + 1 : stop]) for stop in range(start + 2, len(tokens) + 1)]
    tree = tree_of([(200,), (200, 201), truth[0], (*truth[0], 202), *truth[1:]])
    model.step((lease, tokens, 1, tree, [paths_of(tree).index(path) - 1 for path in truth]))
    return lease


@pytest.mark.parametrize("start", [250, 252, 255])  # the snapshot is at the path's end, within it, and at its root
def test_a_snapshot_on_an_accepted_path_outlives_the_sequences_next_steps(model, start):
    tokens = np.random.default_rng(start).integers(0, 200, 270).tolist()
    first = guess_past(model, tokens[: start + 6], start)
    found = [model.read(first, tokens, chunk=3)]
    for _ in range(2):
        second = model.open(tokens, cached=True)
        assert second.length == 256
        found.append(model.read(second, tokens))
        model.cache.close(second)
    model.cache.close(first)
    expected = model.cold(tokens)
    for logits in found:
        assert np.array_equal(logits, expected[-len(logits) :])
    assert model.cache.held_bytes == 0


@pytest.mark.parametrize("accepted", [0, 2, 4])
def test_a_chain_of_guesses_may_run_a_step_at_a_time(model, accepted):
    tokens = random_tokens(np.random.default_rng(accepted), 40)
    expected, cache, lease = model.cold(tokens), model.cache, model.open(tokens)

    def run(start, stop, slots):
        model._runner.run([Segment(start, tokens[start:stop], Tree(), 1, lease.tables, slots)])
        assert np.array_equal(model._runner.outputs["logits"][:1], expected[stop - 1 : stop])

    for trunk in (20, 2):
        start = lease.length
        assert cache.reserve(lease, trunk)
        run(start, start + trunk, lease.slots)
        for position in range(start + trunk, start + trunk + 4):
            assert cache.reserve_guesses(lease, 1)
            run(position, position + 1, lease.slots[-2:])
        cache.commit(lease, array("i", tokens), trunk, range(accepted))
    start = lease.length
    assert np.array_equal(model.read(lease, tokens), expected[start:])
    cache.close(lease)
    assert cache.held_bytes == 0


def test_guesses_take_updates_and_stop_at_their_share_of_the_budget():
    layout = StateLayout.of(graph_of(NAME))
    with closing(Stepping(NAME, budget=80 * layout.update_bytes)) as model:
        cache, lease = model.cache, model.open([1, 2])
        assert cache.reserve(lease, 2)
        held = cache.held_bytes
        assert not cache.reserve_guesses(lease, 21) and cache.reserve_guesses(lease, 20)
        assert cache.held_bytes - held == 20 * layout.update_bytes
        cache.close(lease)
        assert cache.used_bytes == 0


def test_a_snapshot_is_passed_over_if_its_updates_would_leave_no_room_to_go_on():
    tokens = np.random.default_rng(0).integers(0, 200, 400).tolist()
    with closing(Stepping(NAME)) as model:
        model.cache.close(guess_past(model, tokens[:258], 252))
        model.cache.account.budget = model.cache.bytes_for(400)
        for length, start in ((270, 256), (400, 0)):
            lease = model.open(tokens[:length], cached=True)
            assert lease.length == start
            model.cache.close(lease)
