"""All that is decided about a model before any memory is taken."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from canter.errors import RequestError
from canter.graph.batch import PAGE
from canter.graph.graph import Graph
from canter.graph.ops import Embed, Linear, Route
from canter.graph.state import StateLayout
from canter.graph.tensor import Elementwise, Tensor, Wanted
from canter.quant import FORMATS, Float, Format, Weight
from canter.runtime.fusion import Stage, fuse
from canter.runtime.rewrite import merge_linears, narrow_early

QUANTIZATIONS = {"q8_0": FORMATS["Q8_0"], "q4_0": FORMATS["Q4_0"]}


@dataclass(frozen=True)
class Footprint:
    weight_bytes: int
    token_bytes: int  # keys and values, for each token within the layers' windows
    state_bytes: int  # recurrent state, for each sequence


@dataclass(frozen=True)
class Plan:
    graph: Graph
    formats: Mapping[Weight, Format]  # of each matrix, in memory
    stages: tuple[Stage, ...]
    state: StateLayout

    @staticmethod
    def of(graph: Graph, quantize: str | None = None) -> "Plan":
        return Plan.fusing(narrow_early(graph), choose_formats(graph, quantize))

    @staticmethod
    def fusing(graph: Graph, formats: Mapping[Weight, Format]) -> "Plan":
        graph = merge_linears(graph, formats)
        return Plan(graph, formats, tuple(fuse(graph, formats)), StateLayout.of(graph))

    @property
    def footprint(self) -> Footprint:
        weights = sum(weight.rows * format.row_bytes(weight.columns) for weight, format in self.formats.items())
        return Footprint(weights, sum(self.state.page_bytes) // PAGE, self.state.slot_bytes)


def choose_formats(graph: Graph, quantize: str | None) -> dict[Weight, Format]:
    if quantize is not None and quantize not in QUANTIZATIONS:
        raise RequestError(f"quantize must be one of {', '.join(QUANTIZATIONS)}, not {quantize!r}", "quantize")
    ops = [tensor.op for tensor in graph.tensors]
    tables = [op.table for op in ops if isinstance(op, Embed)]
    matrices = [weight for op in ops if isinstance(op, Linear) for weight in op.weights]
    # Four bits cost the most accuracy in the embeddings and the output layer, so those keep eight.
    logits = [tensor for name, tensor in graph.outputs.items() if name == "logits"]
    sensitive = {*tables, *_last_matrices(logits)}
    # A router is small, and an error in it changes which experts run.
    scores = [used for tensor in graph.tensors if isinstance(tensor.op, Route) for used in tensor.inputs]
    routers = set(_last_matrices(scores))

    def choose(weight: Weight) -> Format:
        if (
            quantize is None
            or not isinstance(weight.format, Float)
            or weight.columns % QUANTIZATIONS[quantize].size
            or weight in routers
        ):
            return weight.format
        return QUANTIZATIONS["q8_0" if weight in sensitive else quantize]

    return {weight: choose(weight) for weight in tables + matrices}


def _last_matrices(tensors: Iterable[Tensor]) -> Iterator[Weight]:
    """The matrices that make these tensors, with nothing after them but elementwise ops."""
    for tensor in tensors:
        if isinstance(tensor.op, Linear):
            yield from tensor.op.weights
        elif isinstance(tensor.op, Elementwise | Wanted):
            yield from _last_matrices(tensor.inputs)
