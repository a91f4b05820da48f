"""The pass that splits a graph, held to the ops' NumPy meaning, with all the ranks in one process."""

import numpy as np
import pytest

from canter.graph import reference
from canter.graph.graph import Graph
from canter.graph.ops import Attention, Embed, Linear, attention, embed, linear
from canter.graph.tensor import in_order
from canter.parallel.ops import EmbedShare, FromOwner, Gather
from canter.parallel.program import gathers_of
from canter.parallel.sharding import Grain, deal
from canter.parallel.shares import plan_share
from canter.quant import Weight
from canter.runtime import Plan
from tests.engine.driving import EVERY_OP, graph_of
from tests.marks import slow_but
from tests.tiny import MODELS, TOKENS

TOKENS = np.array(TOKENS[:12])


def run_rank(output):
    """Yields its part of each gather, and is sent everybody's. The last thing that it yields is the logits."""
    values, named = {}, {}
    for tensor in in_order(output):
        inputs = [values[used] for used in tensor.inputs]
        match tensor.op:
            case Gather(widths, parts):
                pieces = yield inputs[0].reshape(len(TOKENS), parts, -1)
                pieces = [piece for piece, width in zip(pieces, widths, strict=True) if width]
                result = np.concatenate(pieces, axis=2).reshape(len(TOKENS), -1)
            case EmbedShare(table, first=first):
                result = table.values().take(TOKENS - first, axis=0, mode="clip")
            case FromOwner(firsts):
                owners = np.searchsorted(firsts, TOKENS, side="right") - 1
                result = inputs[0].reshape(len(TOKENS), len(firsts), -1)[np.arange(len(TOKENS)), owners]
            case _:
                result = reference._meaning(tensor, TOKENS.tolist(), *inputs, named=named)
        values[tensor] = np.broadcast_to(result.astype(np.float32), (len(TOKENS), tensor.width))
    yield values[output]


def split(graph, ranks, quantize=None):
    return [plan_share(graph, quantize, rank, ranks) for rank in range(ranks)]


def assert_same_meaning(graph, plans):
    running = [run_rank(plan.graph.outputs["logits"]) for plan in plans]
    results = [next(rank) for rank in running]
    for _ in gathers_of(plans[0]):
        results = [rank.send(results) for rank in running]
    expected = reference.logits(graph, TOKENS.tolist())
    for plan, logits in zip(plans, results, strict=True):
        assert gathers_of(plan) == gathers_of(plans[0])
        np.testing.assert_allclose(logits, expected, atol=1e-4 * np.abs(expected).max())  # BLAS sums by shape


def ops_of(plan, kind):
    return [tensor.op for tensor in plan.graph.tensors if isinstance(tensor.op, kind)]


def attending(heads, kv_heads, size=8):
    rng = np.random.default_rng(0)

    def weight(rows, columns):
        return Weight.of("weight", rng.normal(0, 0.3, (rows, columns)))

    x = embed(weight(300, 64), 300, 64)
    mixed = attention(*(linear(x, weight(count * size, 64)) for count in (heads, kv_heads, kv_heads)), head_size=size)
    return Graph({"logits": linear(mixed, weight(70, mixed.width))})


@pytest.mark.parametrize("name", slow_but(MODELS, *EVERY_OP, "gpt2"))
def test_every_architecture_keeps_its_meaning(name):
    for ranks in 2, 3, 11:
        assert_same_meaning(graph_of(name), split(graph_of(name), ranks))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "expected"),
    [
        (9, 3, [(6, 2), (3, 1)]),
        (10, 1, [(3, 1), (2, 1), (3, 1), (2, 1)]),
        (14, 2, [(4, 1), (3, 1), (7, 1)]),
        (2, 2, [(1, 1)] * 5),
    ],
)
def test_heads_are_dealt_whole_and_a_shared_kv_head_is_replicated(heads, kv_heads, expected):
    plans = split(graph := attending(heads, kv_heads), len(expected))
    assert [(op.heads, op.kv_heads) for plan in plans for op in ops_of(plan, Attention)] == expected
    assert_same_meaning(graph, plans)


def test_dealt_runs_cover_each_column_once_and_none_is_empty():
    for width, grain in (50257, Grain(32, 32)), (1, Grain(32, 32)), (14 * 64, Grain(7 * 64, 64)):
        for ranks in range(1, 20):
            runs = deal(width, grain, ranks)
            assert len(runs) == ranks and all(runs)
            assert [column for run in dict.fromkeys(runs) for column in run] == list(range(width))


def test_a_transformer_gathers_only_where_a_whole_row_is_needed():
    width, layers = 64, 2  # its MLP is one strip wide, which is not worth a gather
    embedding, *inner, logits = (sum(op.widths) for op in gathers_of(split(graph_of("llama"), 2)[0]))
    assert (embedding, inner, logits) == (2 * width, [width] * 3 * layers, 288)


def test_tied_embeddings_are_one_share():
    for plan, rows in zip(split(graph_of("llama"), 2), (160, 128), strict=True):
        [table] = (op.table for op in ops_of(plan, Embed))
        assert ops_of(plan, Linear)[-1].weights == (table,)
        assert table.rows == rows


@pytest.mark.parametrize("name", ["llama", "qwen3moe", "moonlight"])
def test_shares_are_quantized_as_their_whole_is(name):
    whole, share = ({(weight.name, format) for weight, format in plan.formats.items()} for plan in (
        Plan.of(graph_of(name), "q4_0"), split(graph_of(name), 2, "q4_0")[1]
    ))  # fmt: skip
    assert share == whole
