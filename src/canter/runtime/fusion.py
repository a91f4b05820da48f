"""Cutting a graph into stages: one kernel each, with the elementwise ops that follow it as its epilogue.

First, some tensors are marked as stored: the outputs, whatever a kernel reads, and whatever is used twice. The graph is
then walked backwards. Each stored tensor is the result of a stage, whose expression is the elementwise ops that lead
back from it to other stored tensors and to heavy ops, such as matmuls. The latest heavy op becomes the stage's kernel,
with a second matmul of the same input if there is one. Any other is marked as stored, and gets a stage in its turn.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from canter.graph.adapters import AdaptUp
from canter.graph.graph import Graph
from canter.graph.ops import Linear
from canter.graph.tensor import Columns, Constant, Elementwise, Input, Tensor, Vector, Wanted
from canter.kernels.activations import Activations
from canter.kernels.panels import STRIP
from canter.quant import Format, Weight
from canter.runtime.rewrite import narrowed, rowless

Encoding = Activations | None  # how a tensor is stored; `None` is float32
_LIGHT = Elementwise | Constant | Vector | Input | Columns | Wanted | AdaptUp  # an epilogue computes or reads these


@dataclass(frozen=True)
class Stage:
    result: Tensor
    encodings: tuple[Encoding, ...]
    producers: tuple[Tensor, ...]  # what the kernel computes: nothing, one op, or two matmuls of the same input
    inlined: frozenset[Tensor]  # what the epilogue computes; it reads everything else from memory
    narrow: bool  # it runs on the wanted rows only


def fuse(graph: Graph, formats: Mapping[Weight, Format]) -> list[Stage]:
    order = graph.tensors
    consumers, narrow, shared = graph.consumers(), narrowed(order), rowless(order)
    rank = {tensor: index for index, tensor in enumerate(order)}
    stored: dict[Tensor, dict[Encoding, None]] = defaultdict(dict)  # each with an ordered set
    for output in graph.outputs.values():
        stored[output][None] = None
    for tensor in order:
        for used in tensor.inputs:
            if isinstance(tensor.op, Linear) and used is tensor.inputs[0]:
                stored[used][Activations.of(formats[tensor.op.weights[0]])] = None
            elif not isinstance(tensor.op, Elementwise) or (len(consumers[used]) > 1 and used not in shared):
                stored[used][None] = None

    def expression(tensor: Tensor) -> Iterator[Tensor]:
        yield tensor
        for used in tensor.inputs if isinstance(tensor.op, Elementwise) else ():
            if used not in stored or used in shared:
                yield from expression(used)

    def matmul_kind(tensor: Tensor) -> object:
        op = tensor.op
        return (tensor.inputs, formats[op.weights[0]], op.blocks) if isinstance(op, Linear) else tensor

    stages = []
    for result in reversed(order):
        # Floats of some columns are a view, which takes no stage.
        encodings = [each for each in stored.get(result, ()) if each or not isinstance(result.op, Columns)]
        if not encodings:
            continue
        members = sorted(set(expression(result)), key=rank.__getitem__, reverse=True)
        heavy = [each for each in members if not isinstance(each.op, _LIGHT)]
        producers = [each for each in heavy if matmul_kind(each) == matmul_kind(heavy[0])][:2]
        for other in set(heavy) - set(producers):
            stored[other][None] = None
        inlined = frozenset(members) - set(heavy)
        late = [each for each in encodings if each and producers and not _can_write(producers[0], each)]
        if late:  # a stage of its own quantizes the floats
            stages.append(Stage(result, tuple(late), (), frozenset(), result in narrow))
            encodings = list(dict.fromkeys([None, *(each for each in encodings if each not in late)]))
        stages.append(Stage(result, tuple(encodings), tuple(reversed(producers)), inlined, result in narrow))
    return stages[::-1]


def _can_write(producer: Tensor, encoding: Activations) -> bool:
    """A matmul finishes a strip at a time, which must be a whole block."""
    op = producer.op
    return not isinstance(op, Linear) or (encoding.size == STRIP and op.outputs % STRIP == 0)
