"""Kernels trust a batch, so each way of pointing them out of bounds must be refused."""

from contextlib import closing

import pytest

from canter.devices.cpu import Device
from canter.graph import ops
from canter.graph.batch import MAX_ROWS, Pages, Segment, Slot, Tree
from canter.graph.graph import Graph
from canter.graph.state import StateLayout
from canter.runtime import State, WeightStore
from canter.runtime.batch import Batch

VOCABULARY, CONTEXT, WINDOW, PAGES, SLOTS, UPDATES = 50, 68, 30, 4, 6, 5


def pages(first, *ids):
    return Pages(first, ids)


WHOLE, RECENT = pages(0, 3, 0, 1), pages(1, 2, 0)
TRUNK, GUESSES = [Slot(0, (3, 4)), Slot(1), Slot(5)], [Slot(5, (0,)), Slot(5, (0, 1)), Slot(5, (0, 1, 2))]
VALID = Segment(64, [0, 49], Tree([5, 6, 7], [-1, 0, -1]), 1, [WHOLE, RECENT], [*TRUNK, *GUESSES])
INVALID = {
    "a token past the vocabulary": {"trunk": [0, 50]},
    "a negative token": {"trunk": [-1, 0]},
    "a guess past the vocabulary": {"tree": Tree([5, 50, 7], [-1, 0, -1])},
    "a guess past the context": {"tree": Tree([5, 6, 7], [-1, 0, 1])},
    "a negative start": {"start": -1},
    "no trunk": {"trunk": [], "wanted": 0, "slots": [Slot(5), *GUESSES]},
    "more wanted than there are": {"wanted": 3},
    "a negative number wanted": {"wanted": -1},
    "a guess with no parent": {"tree": Tree([5, 6, 7], [-1, 0])},
    "a parent after its child": {"tree": Tree([5, 6, 7], [1, -1, -1])},
    "guesses that are not depth first": {"tree": Tree([5, 6, 7], [-1, -1, 0])},
    "too few pages": {"pages": [pages(0, 3, 0), RECENT]},
    "no pages": {"pages": [pages(0), RECENT]},
    "a window's page missing": {"pages": [WHOLE, pages(2, 0)]},
    "a window's table missing": {"pages": [WHOLE]},
    "a page past the pool": {"pages": [pages(0, 3, 4, 1), RECENT]},
    "a negative page": {"pages": [WHOLE, pages(1, -1, 0)]},
    "more pages than the tables have room for": {"pages": [pages(0, *[1] * 20_000), RECENT]},
    "too few slots": {"slots": TRUNK},
    "no slots": {"slots": []},
    "a slot past the pool": {"slots": [*TRUNK[:2], Slot(6), *GUESSES]},
    "a negative slot": {"slots": [Slot(-1), *TRUNK[1:], *GUESSES]},
    "an update past the pool": {"slots": [*TRUNK, *GUESSES[:2], Slot(5, (5,))]},
    "a negative update": {"slots": [Slot(0, (-1, 4)), *TRUNK[1:], *GUESSES]},
    "more updates than a step has rows": {"slots": [Slot(0, (3,) * (MAX_ROWS + 1)), *TRUNK[1:], *GUESSES]},
    "a guess with no update": {"slots": [*TRUNK, *GUESSES[:2], Slot(5)]},
}


@pytest.fixture
def inputs():
    x = ops.supplied("x", 32)
    attended = [ops.attention(x, x, x, head_size=32, window=window) for window in (None, WINDOW)]
    graph = Graph({"y": ops.rg_lru(*attended)})
    with closing(Device(1)) as device:
        state = State(StateLayout.of(graph), [PAGES, PAGES, SLOTS, UPDATES], WeightStore(device))
        yield Batch(state, graph, device, tokens=VOCABULARY, context=CONTEXT, max_rows=MAX_ROWS)


@pytest.mark.parametrize("fault", INVALID)
def test_an_invalid_segment_is_refused(inputs, fault):
    inputs.write([VALID])
    with pytest.raises(ValueError, match=r"invalid segment|out of range|zip"):
        inputs.write([VALID, VALID._replace(**INVALID[fault])])


@pytest.mark.parametrize("segments", [0, MAX_ROWS // 5 + 1])
def test_a_step_is_bounded_in_rows(inputs, segments):
    with pytest.raises(ValueError, match="a step has 1 to"):
        inputs.write([VALID] * segments)
