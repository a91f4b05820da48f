"""What the shared layers need to know of a model. A family that needs more extends `Config` in its own module."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from canter.checkpoint import Metadata
from canter.errors import ModelError
from canter.graph.ops import Rope

# Sizes that are looped over before any tensor can vouch for them.
MOST_LAYERS = 1024
MOST_HEAD_SIZE = 4096
MOST_TAPS = 64  # a convolution's kernel is unrolled over them; published models have 3 or 4


@dataclass(frozen=True, kw_only=True)
class Experts:
    count: int
    chosen: int  # for each token
    width: int
    normalized: bool  # the chosen experts' weights sum to 1
    scale: float = 1.0  # and are then multiplied by this
    softmax: bool = True  # or else each score is a sigmoid
    shared_width: int = 0  # of the MLP that every token takes as well, if there is one


@dataclass(frozen=True, kw_only=True)
class Layer:
    recurrent: bool = False  # a convolution or a recurrence stands in for attention
    window: int | None = None  # how many keys a token sees, its own among them
    rotary: Rope | None = None
    experts: Experts | None = None  # they stand in for the MLP


@dataclass(frozen=True, kw_only=True)
class Config:
    vocabulary: int
    context: int  # the length that the model was made for
    width: int
    mlp_width: int  # 0 if every layer has experts
    heads: int
    kv_heads: int
    head_size: int
    eps: float
    tied: bool  # the embedding is the output matrix too
    layers: tuple[Layer, ...]
    layer_prefix: str = "blk.{}."  # of the names of a layer's tensors, with its number
    both_ways: bool = False  # a token sees those after it too, as far as its window reaches
    question: str | None = None  # a decoder reranks by answering this, about a {query} and a {document}
    attention_scale: float | None = None  # None is one over the root of the head size
    attention_softcap: float | None = None
    logit_scale: float = 1.0  # before any cap
    logit_softcap: float | None = None

    def prefixed_layers(self) -> Iterator[tuple[str, Layer]]:
        return ((self.layer_prefix.format(index), layer) for index, layer in enumerate(self.layers))


def with_experts(layers: Sequence[Layer], experts: Experts, first: int = 0) -> list[Layer]:
    return [*layers[:first], *(replace(layer, experts=experts) for layer in layers[first:])]


def with_recurrent(layers: Sequence[Layer], recurrent: Sequence[bool]) -> list[Layer]:
    return [Layer(recurrent=True) if flag else layer for layer, flag in zip(layers, recurrent, strict=True)]


def all_but_every(period: int, count: int) -> list[bool]:
    """The usual pattern of `count` layers, in which the last of each `period` is the odd one out."""
    return [(index + 1) % period != 0 for index in range(count)]


def read_taps(keys: Metadata, key: str, default: int | None = None) -> int:
    return keys.integer(key, default, least=2, most=MOST_TAPS)


def read_head_size(keys: Metadata, key: str, width: int, heads: int) -> int:
    head_size = keys.integer(key, width // heads)
    if not 0 < head_size <= MOST_HEAD_SIZE:
        raise ModelError(f"{keys.origin} makes the head size {head_size}; it must be from 1 to {MOST_HEAD_SIZE}")
    return head_size
