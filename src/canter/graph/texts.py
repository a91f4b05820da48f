"""Ops over whole texts. Every row of a text is in the step, so nothing is kept from one step to the next."""

from dataclasses import dataclass, replace
from typing import Literal

from canter.errors import UnsupportedError
from canter.graph.graph import Graph
from canter.graph.ops import Attention, Paged, Recurrent, Rope
from canter.graph.tensor import Op, Tensor

SECOND = "second"  # the input that is 1 in the rows of a pair's second text, and otherwise 0


@dataclass(frozen=True)
class Rotate(Op):
    rope: Rope
    head_size: int


@dataclass(frozen=True)
class TextAttention(Op):
    """A token sees those that are fewer than `window` positions away: before it, and if `both_ways`, after it too."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None
    both_ways: bool


@dataclass(frozen=True)
class Pooling(Op):
    """Each column's mean or maximum over a text. Only the wanted row gets it."""

    mode: Literal["mean", "max"]


def pool(x: Tensor, mode: Literal["mean", "max"]) -> Tensor:
    return Tensor(Pooling(mode), (x,), x.width)


def over_whole_texts(graph: Graph, *, both_ways: bool) -> Graph:
    """The same network, with attention that reads its keys from the step in place of a cache."""

    def rebuild(tensor: Tensor, inputs: list[Tensor]) -> Tensor:
        if not isinstance(op := tensor.op, Paged | Recurrent):
            return replace(tensor, inputs=tuple(inputs))
        if type(op) is not Attention or op.latent or op.sinks or op.softcap or (op.rope and op.rope.short_length):
            raise UnsupportedError("a model that embeds or reranks must have plain attention in every layer")
        if op.rope:
            inputs[:2] = [Tensor(Rotate(op.rope, op.head_size), (x,), x.width) for x in inputs[:2]]
        whole = TextAttention(op.heads, op.kv_heads, op.head_size, op.scale, op.window, both_ways)
        return Tensor(whole, tuple(inputs), tensor.width)

    return graph.rebuilt(rebuild)
