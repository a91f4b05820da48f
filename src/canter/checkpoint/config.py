"""The one description of a model, whichever kind of file it came from."""

from dataclasses import dataclass, replace

from canter.checkpoint.settings import Settings
from canter.errors import ModelError
from canter.graph.ops import Rope

# Sizes that are looped over before any tensor can vouch for them.
MOST_LAYERS = 1024
MOST_HEAD_SIZE = 4096
MOST_TAPS = 64  # a convolution's kernel is unrolled over them; published models have 3 or 4


@dataclass(frozen=True)
class Experts:
    count: int
    chosen: int  # for each token
    width: int
    shared_width: int  # of the MLP that every token takes as well; 0 if there is none
    softmax: bool  # or else each score is a sigmoid
    normalized: bool  # the chosen experts' weights sum to 1
    scale: float  # and are then multiplied by this


@dataclass(frozen=True)
class DeltaNet:
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    tiled: bool  # value heads take the key heads in turn, as in GGUF; otherwise neighbours share one

    def __post_init__(self) -> None:
        if self.value_heads % self.key_heads:
            raise ModelError(f"the delta net's {self.value_heads} value heads cannot share {self.key_heads} key heads")

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_size

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_size

    def key_head_of_each(self) -> list[int]:
        sharing = self.value_heads // self.key_heads
        return [head % self.key_heads if self.tiled else head // sharing for head in range(self.value_heads)]


@dataclass(frozen=True)
class Latent:
    """Multi-head latent attention. A head of the queries has a plain part and a rotary one."""

    rank: int  # of the keys and values together
    query_rank: int  # 0 if queries are not compressed
    plain_size: int
    rotary_size: int
    value_size: int


@dataclass(frozen=True)
class Layer:
    recurrent: bool = False  # a convolution or a recurrence stands in for attention
    window: int | None = None  # how many keys a token sees, its own among them
    rotary: Rope | None = None
    experts: Experts | None = None  # they stand in for the MLP


@dataclass(frozen=True)
class Config:
    architecture: str  # GGUF's name for it, where it has one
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
    attention_scale: float | None = None  # None is one over the root of the head size
    attention_softcap: float | None = None
    logit_softcap: float | None = None
    recurrent_width: int = 0
    taps: int = 0  # of a recurrent layer's convolution
    delta_net: DeltaNet | None = None
    latent: Latent | None = None


def with_experts(layers: tuple[Layer, ...], experts: Experts, first: int) -> tuple[Layer, ...]:
    return layers[:first] + tuple(replace(layer, experts=experts) for layer in layers[first:])


def read_taps(settings: Settings, key: str, default: int | None = None) -> int:
    return settings.integer(key, default, least=2, most=MOST_TAPS)


def read_head_size(settings: Settings, key: str, width: int, heads: int) -> int:
    head_size = settings.integer(key, width // heads)
    if not 0 < head_size <= MOST_HEAD_SIZE:
        raise ModelError(f"{settings.origin} makes the head size {head_size}; it must be from 1 to {MOST_HEAD_SIZE}")
    return head_size
