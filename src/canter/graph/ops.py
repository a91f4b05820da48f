"""The ops that models are written in. A stateful op declares its state, and the cache is laid out from that."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from canter.errors import ModelError
from canter.graph.tensor import Constant, Elementwise, Function, Input, Op, Tensor, Wanted, expect
from canter.quant import Weight


@dataclass(frozen=True)
class Lookup(Op):
    """An op that reads only a few rows of its table, which can therefore stay on disk."""

    table: Weight


@dataclass(frozen=True)
class Embed(Lookup):
    by_position: bool

    @property
    def tokens(self) -> int:
        """How many ids it takes."""
        return self.table.rows

    @property
    def held(self) -> range | None:
        """The ids that the table has rows for, if those are not all."""
        return None


@dataclass(frozen=True)
class Linear(Op):
    """The weights' outputs, side by side. With several `blocks`, each run of outputs reads its own run of inputs.

    Given routes as a second input, the blocks are experts, and a row has a run of outputs for each one that it chose.
    """

    weights: tuple[Weight, ...]
    bias: Weight | None = None
    blocks: int = 1

    @property
    def outputs(self) -> int:
        """Of a block."""
        return sum(weight.rows for weight in self.weights) // self.blocks


@dataclass(frozen=True)
class Route(Op):
    """A row of routes is the chosen experts' numbers, rising, and then their weights."""

    softmax: bool
    normalized: bool
    scales: Weight | None = None


@dataclass(frozen=True)
class Mix(Op):
    """The sum of the experts' runs of columns, each times its weight, in expert order."""


@dataclass(frozen=True)
class Pick(Op):
    columns: tuple[int, ...]  # of the inputs, side by side


@dataclass(frozen=True)
class Normalize(Op):
    eps: float
    group: int
    centred: bool


@dataclass(frozen=True)
class Rope:
    """Element i of a head turns with element i + len(frequencies); any elements after those stay as they are."""

    frequencies: tuple[float, ...]  # radians per position, rounded to float32 before use
    magnitude: float = 1.0  # multiplies the cosines and sines
    # LongRoPE: once a sequence has more than `short_length` tokens, all of them turn by other frequencies.
    long_frequencies: tuple[float, ...] = ()
    short_length: int | None = None

    def at(self, length: int) -> tuple[float, ...]:
        """The frequencies for a sequence of this many tokens."""
        return self.long_frequencies if self.short_length and length > self.short_length else self.frequencies


class Paged(Op):
    """An op that keeps float16 numbers for each token, in pages."""

    rope: Rope | None
    window: int | None

    @property
    def state_size(self) -> int:
        """Numbers kept for each token."""
        raise NotImplementedError


@dataclass(frozen=True)
class Attention(Paged):
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope: Rope | None
    window: int | None
    softcap: float | None
    latent: int | None = None  # the values are this many last elements of the keys, and are not kept again
    sinks: Weight | None = None
    name: str | None = None  # by which other layers read its keys and values

    @property
    def state_size(self) -> int:
        return (1 if self.latent else 2) * self.kv_heads * self.head_size


@dataclass(frozen=True)
class SharedAttention(Attention):
    """Queries alone, over the keys and values that the layer called `name` keeps."""

    ahead: bool = False

    @property
    def state_size(self) -> int:
        return 0


class Recurrent(Op):
    """An op that carries a fixed number of floats from each token to the next."""

    @property
    def state_size(self) -> int:
        raise NotImplementedError

    @property
    def update_size(self) -> int:
        """The floats that a guess leaves. A small state is left whole."""
        return self.state_size


@dataclass(frozen=True)
class Convolution(Recurrent):
    taps: Weight

    @property
    def state_size(self) -> int:
        return self.taps.rows * (self.taps.columns - 1)


@dataclass(frozen=True)
class GatedRecurrence(Recurrent):
    width: int

    @property
    def state_size(self) -> int:
        return self.width


@dataclass(frozen=True)
class LinearAttention(Recurrent):
    """Each head has a matrix, which a token decays and adds the outer product of its key and a change to."""

    key_heads: tuple[int, ...]  # for each value head
    key_size: int
    value_size: int
    delta: bool  # the change is the value less what the matrix recalls for the key; otherwise the value itself

    @property
    def state_size(self) -> int:
        return len(self.key_heads) * self.key_size * self.value_size

    @property
    def update_size(self) -> int:
        """Each head's change, key and decay."""
        return len(self.key_heads) * (self.value_size + self.key_size + 1)


def supplied(name: str, width: int) -> Tensor:
    """A named input: a row for each token, which the caller writes before a step."""
    return Tensor(Input(name), (), width)


def embed(table: Weight, rows: int, width: int, *, by_position: bool = False) -> Tensor:
    """The row of `table` for each token, or for its position."""
    expect(table, rows, width)
    return Tensor(Embed(table, by_position), (), width)


def linear(x: Tensor, weight: Weight, bias: Weight | None = None) -> Tensor:
    expect(weight, weight.rows, x.width)
    if bias:
        expect(bias, weight.rows)
    return Tensor(Linear((weight,), bias), (x,), weight.rows)


def block_diagonal(x: Tensor, weight: Weight) -> Tensor:
    """`weight` is (blocks, outputs, inputs), and each block maps its own run of columns."""
    blocks = weight.shape[0]
    _expect_multiple(x.width, blocks, "a block-diagonal map's width")
    expect(weight, blocks, weight.rows // blocks, x.width // blocks)
    return Tensor(Linear((weight,), blocks=blocks), (x,), weight.rows)


def route(
    scores: Tensor,
    count: int,
    *,
    softmax: bool,
    normalized: bool,
    priority: Tensor | None = None,
    scales: Weight | None = None,
) -> Tensor:
    """Choose the `count` experts of highest `priority`, by default the scores; ties go to the lower number.

    Their weights are their scores: after a `softmax` over all experts, and `normalized` to sum to 1, if asked.
    Last, each is multiplied by its expert's element of `scales`.
    """
    if not 0 < count <= scores.width:
        raise ModelError(f"the model chooses {count} of {scores.width} experts")
    assert (priority or scores).width == scores.width
    if scales:
        expect(scales, scores.width)
    return Tensor(Route(softmax, normalized, scales), (scores, priority or scores), 2 * count)


def expert_linear(x: Tensor, routes: Tensor, weight: Weight, bias: Weight | None = None) -> Tensor:
    """`weight` is (experts, outputs, inputs), and `bias` (experts, outputs).

    `x` is one input for all the chosen experts, or one for each.
    """
    experts, chosen = routes.inputs[0].width, routes.width // 2
    expect(weight, experts, weight.rows // experts, weight.columns)
    if x.width not in (weight.columns, chosen * weight.columns):
        raise ModelError(f"tensor {weight.name} has shape {weight.shape}, which does not fit an input of {x.width}")
    if bias:
        expect(bias, *weight.shape[:2])
    return Tensor(Linear((weight,), bias, experts), (x, routes), chosen * weight.shape[1])


def mix_experts(x: Tensor, routes: Tensor) -> Tensor:
    _expect_multiple(x.width, routes.width // 2, "the experts' width")
    return Tensor(Mix(), (x, routes), x.width // (routes.width // 2))


def join(*parts: Tensor, heads: int = 1) -> Tensor:
    """The first head of each part, then the second of each, and so on."""
    starts = accumulate((part.width for part in parts), initial=0)
    runs = [(start, part.width // heads) for start, part in zip(starts, parts, strict=False)]
    columns = [start + head * size + index for head in range(heads) for start, size in runs for index in range(size)]
    return Tensor(Pick(tuple(columns)), parts, len(columns))


def repeat(x: Tensor, times: int) -> Tensor:
    """Each column so many times over."""
    return Tensor(Pick(tuple(column // times for column in range(x.width * times))), (x,), x.width * times)


def normalize(x: Tensor, eps: float, *, group: int | None = None, centred: bool = False) -> Tensor:
    """Each run of `group` columns (by default the row) over its root mean square; `centred` removes its mean first."""
    _expect_multiple(x.width, group or x.width, "a normalized width")
    return Tensor(Normalize(eps, group or x.width, centred), (x,), x.width)


def attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor | int,
    *,
    head_size: int,
    scale: float | None = None,
    rope: Rope | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Weight | None = None,
    name: str | None = None,
) -> Tensor:
    """Causal attention over a float16 cache. A token sees the last `window` keys, its own among them.

    For latent attention, `values` is a number: each value is that many last elements of its key.
    `sinks` has one more logit for each head, which counts only in the softmax's denominator.
    A layer with a `name` lends its keys and values to `shared_attention`.
    """
    _expect_multiple(keys.width, head_size, "the keys' width")
    _expect_multiple(queries.width, keys.width, "the queries' width")
    if isinstance(values, int):
        _expect_multiple(values, 8, "the latent size")
        assert values <= head_size
    elif values.width != keys.width:
        raise ModelError(f"the model's keys are {keys.width} wide, but its values are {values.width}")
    _expect_rope_within(rope, head_size)
    if window is not None and window < 1:
        raise ModelError(f"the sliding window is {window}")
    heads, kv_heads = queries.width // head_size, keys.width // head_size
    if sinks:
        expect(sinks, heads)
    scale = head_size**-0.5 if scale is None else scale
    op = Attention(heads, kv_heads, head_size, scale, rope, window, softcap, sinks=sinks, name=name)
    if isinstance(values, int):
        return Tensor(replace(op, latent=values), (queries, keys), heads * values)
    return Tensor(op, (queries, keys, values), queries.width)


def shared_attention(
    queries: Tensor,
    name: str,
    *,
    kv_heads: int,
    head_size: int,
    scale: float,
    rope: Rope | None = None,
    window: int | None = None,
    ahead: bool = False,
) -> Tensor:
    """Attention over the keys and values of the layer called `name`, whose KV heads and window these must be.

    That layer is one that `queries` depend on, or is in a graph that shares this one's state and has already run.
    Rows that are `ahead` of it do not see their own positions, unless that is the first. They may not be guesses.
    """
    _expect_multiple(queries.width, kv_heads * head_size, "the queries' width")
    _expect_rope_within(rope, head_size)
    op = SharedAttention(
        queries.width // head_size, kv_heads, head_size, scale, rope, window, None, name=name, ahead=ahead
    )
    return Tensor(op, (queries,), queries.width)


def convolve(x: Tensor, taps: Weight) -> Tensor:
    """A causal convolution of each column. `taps` is (width, taps), and the last tap is the current token's."""
    expect(taps, x.width, max(taps.columns, 2))
    return Tensor(Convolution(taps), (x,), x.width)


def rg_lru(x: Tensor, log_decay: Tensor) -> Tensor:
    """h = a h + sqrt(1 − a²) x, where a = exp(log_decay). At position 0, h = x."""
    assert x.width == log_decay.width
    return Tensor(GatedRecurrence(x.width), (x, log_decay), x.width)


def delta_rule(
    queries: Tensor, keys: Tensor, values: Tensor, log_decay: Tensor, rate: Tensor, key_heads: Sequence[int]
) -> Tensor:
    """A gated delta net. For each value head: S = exp(log_decay) S; S += rate k (v − kᵀS)ᵀ; the result is qᵀS.

    `log_decay` and `rate` have a column for each value head, and `key_heads` names the queries and keys that it uses.
    """
    return _linear_attention((queries, keys, values, log_decay, rate), key_heads, delta=True)


def state_space(
    queries: Tensor, keys: Tensor, values: Tensor, log_decay: Tensor, rate: Tensor, key_heads: Sequence[int]
) -> Tensor:
    """Mamba2's recurrence: `delta_rule` with S += rate k vᵀ. Its paper's names for q, k, v and rate are C, B, x, Δ."""
    return _linear_attention((queries, keys, values, log_decay, rate), key_heads, delta=False)


def _linear_attention(inputs: tuple[Tensor, ...], key_heads: Sequence[int], *, delta: bool) -> Tensor:
    (queries, keys, values, log_decay, rate), heads = inputs, len(key_heads)
    _expect_multiple(values.width, heads, "the values' width")
    _expect_multiple(keys.width, max(key_heads) + 1, "the keys' width")
    if (queries.width, log_decay.width, rate.width) != (keys.width, heads, heads):
        raise ModelError(f"a recurrent layer's weights do not fit its {heads} heads")
    op = LinearAttention(tuple(key_heads), keys.width // (max(key_heads) + 1), values.width // heads, delta)
    return Tensor(op, inputs, values.width)


def wanted(x: Tensor) -> Tensor:
    """The rows whose logits somebody wants. No stateful op may follow."""
    return Tensor(Wanted(), (x,), x.width)


def silu(x: Tensor) -> Tensor:
    return _apply("silu", x)


def gelu(x: Tensor) -> Tensor:
    """The tanh form."""
    return _apply("gelu", x)


def erf_gelu(x: Tensor) -> Tensor:
    """The exact form."""
    return _apply("erf_gelu", x)


def squared_relu(x: Tensor) -> Tensor:
    return _apply("squared_relu", x)


def sigmoid(x: Tensor) -> Tensor:
    return _apply("sigmoid", x)


def tanh(x: Tensor) -> Tensor:
    return _apply("tanh", x)


def exp(x: Tensor) -> Tensor:
    return _apply("exp", x)


def softplus(x: Tensor) -> Tensor:
    return _apply("softplus", x)


def at_most(x: Tensor, limit: float) -> Tensor:
    return Tensor(Elementwise("at_most"), (x, Tensor(Constant(limit), (), x.width)), x.width)


def at_least(x: Tensor, limit: float) -> Tensor:
    return Tensor(Elementwise("at_least"), (x, Tensor(Constant(limit), (), x.width)), x.width)


def _apply(function: Function, x: Tensor) -> Tensor:
    return Tensor(Elementwise(function), (x,), x.width)


def _expect_rope_within(rope: Rope | None, head_size: int) -> None:
    if rope and not 0 < 2 * len(rope.frequencies) <= head_size:
        raise ModelError(f"the rotary embedding covers {2 * len(rope.frequencies)} elements of a head of {head_size}")


def _expect_multiple(width: int, unit: int, what: str) -> None:
    if unit < 1 or width < 1 or width % unit:
        raise ModelError(f"{what}, {width}, is not a multiple of {unit}")
