"""Weights made from other weights, so that every kind of file gives a forward function the same ones.

Names are GGUF's. A matrix is (outputs, inputs), a fused one is split, experts are stacked, a norm's weight is the
whole factor, and element i of a head turns with element i + half. A matrix is not read until the result is, and its
rows move without being decoded.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from canter.errors import ModelError
from canter.graph.tensor import expect
from canter.models.config import Config
from canter.quant import F32, Weight

NamedWeights = dict[str, Weight]


def changed(weights: NamedWeights, endings: tuple[str, ...], change: Callable[[Weight], Weight]) -> NamedWeights:
    """The same weights, with `change` made to those whose names have one of these endings."""
    return {name: change(weight) if name.endswith(endings) else weight for name, weight in weights.items()}


def with_whole_norms(weights: NamedWeights) -> NamedWeights:
    """For safetensors that store a norm's weight less one."""
    return changed(weights, ("norm.weight",), lambda weight: plus(weight, 1))


def unfused(weights: NamedWeights, config: Config) -> NamedWeights:
    """The same weights, with the tensors that any family's files may fuse split apart."""
    weights = dict(weights)
    query_width, kv_width = config.heads * config.head_size, config.kv_heads * config.head_size
    for prefix, layer in config.prefixed_layers():
        if not layer.recurrent:
            unfuse(weights, prefix, "attn_qkv", {"attn_q": query_width, "attn_k": kv_width, "attn_v": kv_width})
        if experts := layer.experts:
            halves = {"ffn_gate_exps": experts.width, "ffn_up_exps": experts.width}
            unfuse(weights, prefix, "ffn_gate_up_exps", halves, groups=experts.count)
    return weights


def unfuse(weights: NamedWeights, prefix: str, name: str, parts: Mapping[str, int], groups: int = 1) -> None:
    """If a layer has this fused matrix, put its parts in its place as `split` makes them; and so with its bias.

    Its parts all have its factor.
    """
    if f"{prefix}{name}.weight" in weights and (scale := weights.pop(f"{prefix}{name}.scale", None)):
        weights |= {f"{prefix}{part}.scale": scale for part in parts}
    for kind in ("weight", "bias"):
        if whole := weights.pop(f"{prefix}{name}.{kind}", None):
            for part, weight in split(whole, parts, groups).items():
                weights[f"{prefix}{part}.{kind}"] = weight


def rename(weights: NamedWeights, old: str, new: str) -> None:
    if old in weights and new not in weights:
        weights[new] = weights.pop(old)


def split(whole: Weight, parts: Mapping[str, int], groups: int = 1) -> dict[str, Weight]:
    """Separate the outputs of a matrix, a stack of them or a bias: `groups` times over, so many of each part."""
    total, stacked = sum(parts.values()), len(whole.shape) == 3
    inputs = (whole.columns,) if len(whole.shape) > 1 else ()  # a bias has none

    def shape(outputs: int) -> tuple[int, ...]:
        return (groups, outputs, *inputs) if stacked else (groups * outputs, *inputs)

    expect(whole, *shape(total))

    def part(name: str, start: int, stop: int) -> Weight:
        name, size = f"{whole.name} ({name})", stop - start
        if len(whole.shape) == 1:
            return Weight.of(name, whole.values().reshape(groups, total)[:, start:stop].ravel())
        return replace(whole.take(range(start, stop), groups), name=name, shape=shape(size))

    bounds = pairwise(accumulate(parts.values(), initial=0))
    return {name: part(name, start, stop) for name, (start, stop) in zip(parts, bounds, strict=True)}


def stack(matrices: Sequence[Weight]) -> Weight:
    first = matrices[0]
    for matrix in matrices:
        expect(matrix, first.rows, first.columns)
    joined = Weight.joined(f"{first.name} (and the other experts')", matrices)
    return replace(joined, shape=(len(matrices), *first.shape))


def deinterleaved(weight: Weight, head_size: int) -> Weight:
    """The even outputs of each head, and then its odd ones."""
    outputs = weight.shape[0]
    if outputs % head_size or len(weight.shape) > 2:
        raise ModelError(f"tensor {weight.name} has shape {weight.shape}, which is not heads of {head_size}")
    order = np.arange(outputs).reshape(-1, head_size // 2, 2).swapaxes(1, 2).ravel()
    if len(weight.shape) == 1:
        return Weight.of(weight.name, weight.values()[order])
    return replace(weight, read=lambda: weight.read()[order])


def transposed(weight: Weight) -> Weight:
    """The last two axes swapped. Blocks cannot be turned, so a quantized tensor becomes float32."""
    if len(weight.shape) < 2:
        raise ModelError(f"tensor {weight.name} has shape {weight.shape}, which is not that of a matrix")
    floats = weight if weight.format.size == 1 else plus(weight, 0)

    def read() -> NDArray[np.uint8]:
        elements = floats.read().view(f"<u{floats.format.block_bytes}").reshape(floats.shape)
        return np.ascontiguousarray(elements.swapaxes(-1, -2)).reshape(-1, floats.shape[-2]).view(np.uint8)

    return replace(floats, shape=(*floats.shape[:-2], floats.shape[-1], floats.shape[-2]), read=read)


def reshaped(weight: Weight, *shape: int) -> Weight:
    return replace(weight, shape=shape, read=lambda: weight.read().reshape(-1, weight.format.row_bytes(shape[-1])))


def plus(weight: Weight, number: float) -> Weight:
    return replace(weight, format=F32, read=lambda: Weight.of(weight.name, weight.values() + number).read())
