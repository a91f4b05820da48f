"""What each op means, in NumPy, on one whole sequence. Tests hold the kernels to this."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from canter.graph.adapters import AdaptDown, AdaptUp, terms_of
from canter.graph.graph import Graph
from canter.graph.ngrams import EmbedNgrams, Hashing
from canter.graph.ops import (
    Attention,
    Convolution,
    Embed,
    GatedRecurrence,
    Linear,
    LinearAttention,
    Mix,
    Normalize,
    Pick,
    Rope,
    Route,
    SharedAttention,
)
from canter.graph.outliers import Hadamard, hadamard
from canter.graph.sparse import ChooseBlocks, SparseAttention
from canter.graph.streams import LEAST_MATCH, MatchStreams, Spread
from canter.graph.tensor import Columns, Constant, Elementwise, Function, Input, Tensor, Vector, Wanted, in_order
from canter.graph.texts import Pooling, Rotate, TextAttention
from canter.quant.decode import decode

Array: TypeAlias = NDArray[np.float32]

FUNCTIONS: dict[Function, Callable[..., Array]] = {
    "add": np.add,
    "multiply": np.multiply,
    "at_most": np.minimum,
    "at_least": np.maximum,
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: 0.5 * x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x))),
    "erf_gelu": lambda x: 0.5 * x * np.vectorize(math.erfc)(-x / 2**0.5),
    "sigmoid": lambda x: _sigmoid(x),
    "tanh": np.tanh,
    "exp": np.exp,
    "squared_relu": lambda x: np.square(np.maximum(x, 0)),
    "softplus": lambda x: np.logaddexp(x, 0),
}


def logits(graph: Graph, tokens: Sequence[int]) -> Array:
    return evaluate(graph.outputs["logits"], tokens)


def evaluate(output: Tensor, tokens: Sequence[int], **supplied: Array) -> Array:
    """`output` at every position, in float32 throughout: no activation is quantized, and no key is rounded.

    `supplied` has the graph's inputs, and what is `kept` by any layer of another graph that this one reads.
    With adapters, its "adapters" has each row's number.
    """
    order = in_order(output)
    last_use = {used: tensor for tensor in order for used in tensor.inputs}
    values: dict[Tensor, Array] = {}
    for tensor in order:
        if isinstance(tensor.op, Input):
            result = supplied[tensor.op.name]
        else:
            result = _meaning(tensor, list(tokens), *(values[used] for used in tensor.inputs), named=supplied)
        values[tensor] = np.broadcast_to(result.astype(np.float32, copy=False), (len(tokens), tensor.width))
        values = {known: value for known, value in values.items() if last_use.get(known) is not tensor}
    return values[output]


def _meaning(tensor: Tensor, tokens: list[int], *inputs: Array, named: dict[str, Array]) -> Array:
    match tensor.op:
        case Constant(value):
            return np.array(value, np.float32)
        case Vector(weight):
            return weight.values()
        case Columns(start):
            return inputs[0][:, start : start + tensor.width]
        case Wanted():
            return inputs[0]
        case Elementwise(function):
            return FUNCTIONS[function](*inputs)
        case Embed(table, by_position):
            return table.values()[np.arange(len(tokens)) if by_position else tokens]
        case EmbedNgrams(table, hashing):
            rows = _ngram_rows(hashing, *inputs).ravel()
            return decode(table.format, table.read()[rows]).reshape(len(tokens), -1)
        case Spread():
            return (inputs[0][:, :, None] * inputs[1][:, None]).reshape(len(tokens), -1)
        case MatchStreams():
            return _match(tensor.width, *inputs)
        case Pick(columns):
            return np.hstack(inputs)[:, columns]
        case Route() as op:
            return _route(op, tensor.width // 2, *inputs)
        case Mix():
            runs, weights = inputs[0].reshape(len(tokens), -1, tensor.width), np.hsplit(inputs[1], 2)[1]
            return np.asarray((runs * weights[..., None]).sum(1))
        case Linear() as op if len(inputs) == 2:
            return _experts(op, *inputs)
        case Linear() as op:
            return _linear(op, *inputs)
        case AdaptDown() as op:
            return _adapt_down(op, named["adapters"], *inputs)
        case AdaptUp() as op:
            return _adapt_up(op, named["adapters"], *inputs)
        case Normalize() as op:
            return _normalize(op, *inputs)
        case ChooseBlocks() as op:
            return _choose_blocks(op, tensor.width, *inputs)
        case SparseAttention() as op:
            return _attention(op, inputs[0], kept(op, *inputs[1:3]), _in_blocks(op.block, inputs[3]))
        case SharedAttention(name=str(name)) as op:
            return _attention(op, inputs[0], named[name])
        case Attention() as op:
            keys_and_values = kept(op, *inputs[1:])
            named |= {op.name: keys_and_values} if op.name else {}
            return _attention(op, inputs[0], keys_and_values)
        case Rotate(rope, size):
            return (
                _rotate(rope, inputs[0].reshape(len(tokens), -1, size).swapaxes(0, 1))
                .swapaxes(0, 1)
                .reshape(len(tokens), -1)
            )
        case Hadamard():
            return hadamard(inputs[0])
        case TextAttention() as op:
            return _text_attention(op, *inputs)
        case Pooling(mode):
            return np.asarray(inputs[0].mean(0) if mode == "mean" else inputs[0].max(0))
        case Convolution(taps):
            return _convolve(taps.values(), *inputs)
        case GatedRecurrence():
            return _rg_lru(*inputs)
        case LinearAttention() as op:
            return _linear_attention(op, *inputs)
    raise NotImplementedError(tensor.op)


def _adapt_down(op: AdaptDown, adapters: Array, x: Array) -> Array:
    parts = [np.zeros((len(x), op.rank), np.float32) for _ in op.weights]
    for part, weight in zip(parts, op.weights, strict=True):
        for number, term in terms_of(weight).items():
            part[adapters == number, : len(term.down)] = x[adapters == number] @ term.down.T * term.factor
    return np.hstack(parts)


def _adapt_up(op: AdaptUp, adapters: Array, x: Array) -> Array:
    parts = [np.full((len(x), weight.rows), -0.0, np.float32) for weight in op.weights]
    for part, run, weight in zip(parts, np.hsplit(x, len(parts)), op.weights, strict=True):
        for number, term in terms_of(weight).items():
            part[adapters == number] = run[adapters == number, : len(term.down)] @ term.up.T
    return np.hstack(parts)


def _sigmoid(x: Array) -> Array:
    return np.exp(-np.logaddexp(0, -x), dtype=np.float32)


def _ngram_rows(hashing: Hashing, latest: Array) -> NDArray[np.int64]:
    tokens = latest[:, : len(hashing.multipliers)].astype(np.int64) - 1
    earlier = tokens[:, 1:]
    earlier[np.logical_or.accumulate((earlier < 0) | (earlier == hashing.end_token), axis=1)] = hashing.end_token
    hashes = np.bitwise_xor.accumulate(tokens * hashing.multipliers, axis=1)
    return np.asarray(hashes[:, hashing.length(np.arange(len(hashing.sizes))) - 1] % hashing.sizes + hashing.offsets)


def _match(streams: int, queries: Array, keys: Array) -> Array:
    products = (queries * keys).reshape(len(keys), streams, -1).sum(-1) * (keys.shape[1] / streams) ** -0.5
    return np.asarray(np.sign(products) * np.sqrt(np.maximum(np.abs(products), LEAST_MATCH)))


def _linear(op: Linear, x: Array) -> Array:
    runs = x.reshape(len(x), op.blocks, -1).swapaxes(0, 1)
    matrices = [weight.values().reshape(op.blocks, -1, weight.columns) for weight in op.weights]
    products = np.hstack([np.hstack(list(runs @ matrix.swapaxes(1, 2))) for matrix in matrices])
    return products + op.bias.values() if op.bias else products


def _route(op: Route, count: int, scores: Array, priority: Array) -> Array:
    chosen = np.sort(np.argsort(-priority, kind="stable")[:, :count])
    weights = np.take_along_axis(_softmax(scores) if op.softmax else scores, chosen, axis=1)
    if op.normalized:
        weights /= weights.sum(1, keepdims=True)
    return np.hstack([chosen, weights * op.scales.values()[chosen] if op.scales else weights], dtype=np.float32)


def _experts(op: Linear, x: Array, routes: Array) -> Array:
    experts, chosen = op.weights[0].values(), np.hsplit(routes, 2)[0].astype(int)
    runs = x.reshape(len(x), -1, experts.shape[2], 1)
    products = np.stack([(experts[numbers] @ run).ravel() for numbers, run in zip(chosen, runs, strict=True)])
    return products + op.bias.values()[chosen].reshape(len(x), -1) if op.bias else products


def _softmax(x: Array) -> Array:
    weights: Array = np.exp(x - x.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    return weights


def _normalize(op: Normalize, x: Array) -> Array:
    groups = x.reshape(len(x), -1, op.group)
    if op.centred:
        groups = groups - groups.mean(-1, keepdims=True)
    normalized: Array = groups / np.sqrt(np.square(groups).mean(-1, keepdims=True) + op.eps)
    return normalized.reshape(x.shape)


def _rotate(rope: Rope | None, heads: Array) -> Array:
    if rope is None:
        return heads
    half, length = len(rope.frequencies), heads.shape[1]
    angles = np.arange(length)[:, None] * np.array(rope.at(length), np.float32).astype(np.float64)
    turned = (heads[..., :half] + 1j * heads[..., half : 2 * half]) * np.exp(1j * angles) * rope.magnitude
    return np.concatenate([turned.real, turned.imag, heads[..., 2 * half :]], axis=-1).astype(np.float32)


def _by_head(op: Attention | TextAttention, x: Array) -> Array:
    return x.reshape(len(x), -1, op.head_size).swapaxes(0, 1)


def kept(op: Attention, keys: Array, *values: Array) -> Array:
    """[turned keys and then any values, KV head, position, element]."""
    return np.stack([_rotate(op.rope, _by_head(op, keys)), *(_by_head(op, each) for each in values)])


def _choose_blocks(op: ChooseBlocks, count: int, queries: Array, keys: Array) -> Array:
    length, blocks = len(keys), len(keys) // op.block
    means = keys[: blocks * op.block].reshape(blocks, op.block, op.head_size).mean(1)
    normed = means / np.sqrt(np.square(means).mean(-1, keepdims=True) + op.eps) * op.norm.values()
    at_each_position = np.pad(normed.repeat(op.block, axis=0), ((0, length % op.block), (0, 0)))
    turned = _rotate(op.rope, at_each_position[None])[0, : blocks * op.block : op.block]
    products = _rotate(op.rope, queries.reshape(length, op.heads, -1).swapaxes(0, 1)) @ turned.T
    whole = np.arange(blocks) < (np.arange(length)[:, None] + 1) // op.block
    scores = np.pad(np.where(whole, np.maximum(products, 0).sum(0), -1), ((0, 0), (0, count)), constant_values=-1)
    return np.sort(np.argsort(-scores, kind="stable")[:, :count]).astype(np.float32)


def _in_blocks(block: int, chosen: Array) -> NDArray[np.bool_]:
    """[query, key]: whether the key is in a chosen block, or in one that is unfinished."""
    positions = np.arange(len(chosen))
    unfinished = positions // block == (positions[:, None] + 1) // block
    return np.asarray(unfinished | [np.isin(positions // block, own) for own in chosen])


def _attention(op: Attention, queries: Array, keys_and_values: Array, seen: NDArray[np.bool_] | bool = True) -> Array:
    length = len(queries)
    keys, *values = keys_and_values.repeat(op.heads // op.kv_heads, axis=1)
    scores = _rotate(op.rope, _by_head(op, queries)) @ keys.swapaxes(1, 2) * op.scale
    if op.softcap:
        scores = op.softcap * np.tanh(scores / op.softcap)
    age = np.arange(length)[:, None] - np.arange(length)
    least = np.arange(length)[:, None] > 0 if isinstance(op, SharedAttention) and op.ahead else 0
    scores = np.where((age >= least) & (age < (op.window or length)) & seen, scores, -np.inf)
    if op.sinks:
        scores = np.dstack([scores, op.sinks.values()[:, None].repeat(length, axis=1)])
    mixed: Array = _softmax(scores)[..., :length] @ (keys[..., -op.latent :] if op.latent else values[0])
    return mixed.swapaxes(0, 1).reshape(length, -1)


def _text_attention(op: TextAttention, queries: Array, keys: Array, values: Array) -> Array:
    keys, values = (_by_head(op, x).repeat(op.heads // op.kv_heads, axis=0) for x in (keys, values))
    age = np.arange(len(queries))[:, None] - np.arange(len(queries))
    seen = (abs(age) < (op.window or len(queries))) & ((age >= 0) | op.both_ways)
    mixed: Array = _softmax(np.where(seen, _by_head(op, queries) @ keys.swapaxes(1, 2) * op.scale, -np.inf)) @ values
    return mixed.swapaxes(0, 1).reshape(len(queries), -1)


def _convolve(taps: Array, x: Array) -> Array:
    padded = np.pad(x, ((taps.shape[1] - 1, 0), (0, 0)))
    return np.asarray(sum(padded[tap : tap + len(x)] * taps[:, tap] for tap in range(taps.shape[1])))


def _rg_lru(x: Array, log_decay: Array) -> Array:
    states = x.copy()
    for position in range(1, len(x)):
        gain = np.sqrt(-np.expm1(2 * log_decay[position]))
        states[position] = np.exp(log_decay[position]) * states[position - 1] + gain * x[position]
    return states


def _linear_attention(
    op: LinearAttention, queries: Array, keys: Array, values: Array, log_decay: Array, rate: Array
) -> Array:
    state = np.zeros((len(op.key_heads), op.key_size, op.value_size), np.float32)
    results = np.empty_like(values)
    for position, value in enumerate(values.reshape(len(values), -1, 1, op.value_size)):
        query, key = (x[position].reshape(-1, 1, op.key_size)[list(op.key_heads)] for x in (queries, keys))
        state *= np.exp(log_decay[position])[:, None, None]
        state += key.swapaxes(1, 2) * (value - key @ state if op.delta else value) * rate[position][:, None, None]
        results[position] = (query @ state).ravel()
    return results
