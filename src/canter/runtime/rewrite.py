"""Rewrites of a graph: those that save work and change no bit of its result, and the one that adds its adapters."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from canter.graph.adapters import additions, terms_of
from canter.graph.graph import Graph
from canter.graph.ops import Linear, Mix, Normalize, Pick, Route, SharedAttention, wanted
from canter.graph.streams import MatchStreams, Spread
from canter.graph.tensor import Columns, Constant, Elementwise, Tensor, Vector, Wanted
from canter.quant import Format, Weight

_ROW_BY_ROW = Linear | Normalize | Elementwise | Columns | Pick | Route | Mix | Spread | MatchStreams | SharedAttention


def rowless(order: list[Tensor]) -> set[Tensor]:
    """The tensors that are the same in every row."""
    found: set[Tensor] = set()
    for tensor in order:
        if isinstance(tensor.op, Constant | Vector | Elementwise) and found.issuperset(tensor.inputs):
            found.add(tensor)
    return found


def narrowed(order: list[Tensor]) -> set[Tensor]:
    """The tensors that have only the wanted rows."""
    found: set[Tensor] = set()
    for tensor in order:
        if isinstance(tensor.op, Wanted) or not found.isdisjoint(tensor.inputs):
            found.add(tensor)
    return found


def narrow_early(graph: Graph) -> Graph:
    """Drop unwanted rows straight after the last op that keeps state, which skips most of a prompt's last layer."""
    consumers, outputs = graph.consumers(), set(graph.outputs.values())
    narrow, shared = narrowed(graph.tensors), rowless(graph.tensors)
    for tensor in reversed(graph.tensors):
        if isinstance(tensor.op, _ROW_BY_ROW) and tensor not in outputs and narrow.issuperset(consumers[tensor]):
            narrow.add(tensor)
    selections: dict[Tensor, Tensor] = {}

    def rebuild(tensor: Tensor, inputs: list[Tensor]) -> Tensor:
        if tensor in narrow:
            inputs = [
                new if old in narrow or old in shared else selections.setdefault(old, wanted(new))
                for old, new in zip(tensor.inputs, inputs, strict=True)
            ]
        return inputs[0] if isinstance(tensor.op, Wanted) else replace(tensor, inputs=tuple(inputs))

    return graph.rebuilt(rebuild)


def merge_linears(graph: Graph, formats: Mapping[Weight, Format]) -> Graph:
    """Make one matmul of those that read the same input, such as Q, K and V.

    Two that meet in one expression, such as gate and up, are left for fusion, which stores neither.
    """
    consumers = graph.consumers()

    def destination(tensor: Tensor) -> Tensor:
        while len(consumers[tensor]) == 1 and isinstance(consumers[tensor][0].op, Elementwise):
            tensor = consumers[tensor][0]
        return tensor

    sibling_sets: dict[object, dict[Tensor, Linear]] = defaultdict(dict)
    for tensor in graph.tensors:
        if isinstance(op := tensor.op, Linear) and op.blocks == len(tensor.inputs) == 1:
            sibling_sets[tensor.inputs, formats[op.weights[0]]][tensor] = op
    merged = [siblings for siblings in sibling_sets.values() if len(set(map(destination, siblings))) > 1]
    siblings_of = {tensor: siblings for siblings in merged for tensor in siblings}
    parts: dict[Tensor, Tensor] = {}

    def rebuild(tensor: Tensor, inputs: list[Tensor]) -> Tensor:
        if tensor in siblings_of and tensor not in parts:
            siblings, start = siblings_of[tensor], 0
            whole = Tensor(_merged(siblings), tuple(inputs), sum(member.width for member in siblings))
            for member in siblings:
                parts[member], start = whole.columns(start, start + member.width), start + member.width
        return parts.get(tensor) or replace(tensor, inputs=tuple(inputs))

    return graph.rebuilt(rebuild)


def add_adapters(graph: Graph) -> Graph:
    """Add its adapters' terms to each matmul that has any. Those of one input, such as gate and up, share a kernel."""
    sibling_sets: dict[Tensor, dict[Tensor, tuple[Weight, ...]]] = defaultdict(dict)
    for tensor in graph.tensors:
        if isinstance(op := tensor.op, Linear) and any(map(terms_of, op.weights)):
            sibling_sets[tensor.inputs[0]][tensor] = op.weights
    siblings_of = {tensor: siblings for siblings in sibling_sets.values() for tensor in siblings}
    added: dict[Tensor, Tensor] = {}

    def rebuild(tensor: Tensor, inputs: list[Tensor]) -> Tensor:
        rebuilt = replace(tensor, inputs=tuple(inputs))
        if (siblings := siblings_of.get(tensor)) and tensor not in added:
            added.update(zip(siblings, additions(inputs[0], list(siblings.values())), strict=True))
        return added[tensor] + rebuilt if siblings else rebuilt

    return graph.rebuilt(rebuild) if siblings_of else graph


def _merged(siblings: Mapping[Tensor, Linear]) -> Linear:
    weights = tuple(weight for op in siblings.values() for weight in op.weights)
    if not any(op.bias for op in siblings.values()):
        return Linear(weights)
    biases = [op.bias.values() if op.bias else np.zeros(tensor.width) for tensor, op in siblings.items()]
    return Linear(weights, Weight.of("biases", np.concatenate(biases)))
