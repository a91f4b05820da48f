"""All that is decided about a model before any memory is taken."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from canter.errors import RequestError
from canter.graph.adapters import terms_of
from canter.graph.batch import PAGE
from canter.graph.graph import Graph
from canter.graph.ops import Linear, Lookup, Route
from canter.graph.state import StateLayout
from canter.graph.tensor import Elementwise, Tensor, Wanted
from canter.quant import FORMATS, Float, Format, Weight
from canter.runtime.fusion import Stage, fuse
from canter.runtime.rewrite import add_adapters, merge_linears, narrow_early

QUANTIZATIONS = {"q8_0": FORMATS["Q8_0"], "q4_0": FORMATS["Q4_0"]}


@dataclass(frozen=True)
class Footprint:
    weight_bytes: int  # in memory
    table_bytes: int  # which a CPU reads from their files, a row at a time
    token_bytes: int  # keys and values, for each token within the layers' windows
    state_bytes: int  # recurrent state, for each sequence


@dataclass(frozen=True)
class Plan:
    graph: Graph
    formats: Mapping[Weight, Format]  # of each matrix and table, as kernels read it
    stages: tuple[Stage, ...]
    state: StateLayout

    @staticmethod
    def of(graph: Graph, quantize: str | None = None) -> "Plan":
        return Plan.fusing(narrow_early(graph), choose_formats(graph, quantize))

    @staticmethod
    def fusing(graph: Graph, formats: Mapping[Weight, Format]) -> "Plan":
        graph = add_adapters(merge_linears(graph, formats))
        return Plan(graph, formats, tuple(fuse(graph, formats)), StateLayout.of(graph))

    @cached_property
    def tables(self) -> frozenset[Weight]:
        """The weights that are only looked up, and are used as they are stored."""
        tables = set(_tables(self.graph)) - set(_matrices(self.graph))
        return frozenset(table for table in tables if self.formats[table] is table.format)

    @property
    def footprint(self) -> Footprint:
        weights = sum(weight.rows * format.row_bytes(weight.columns) for weight, format in self.formats.items())
        weights += sum(term.nbytes for weight in self.formats for term in terms_of(weight).values())
        mapped = sum(table.nbytes for table in self.tables if table.extents)
        return Footprint(
            weight_bytes=weights - mapped,
            table_bytes=mapped,
            token_bytes=sum(self.state.page_bytes) // PAGE,
            state_bytes=self.state.slot_bytes,
        )


def choose_formats(graph: Graph, quantize: str | None) -> dict[Weight, Format]:
    if quantize is not None and quantize not in QUANTIZATIONS:
        raise RequestError(f"quantize must be one of {', '.join(QUANTIZATIONS)}, not {quantize!r}", "quantize")
    tables = _tables(graph)
    # Four bits cost the most accuracy in the output layer and in embeddings that share it, so those keep eight.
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

    return {table: table.format for table in tables} | {weight: choose(weight) for weight in _matrices(graph)}


def _tables(graph: Graph) -> list[Weight]:
    return [tensor.op.table for tensor in graph.tensors if isinstance(tensor.op, Lookup)]


def _matrices(graph: Graph) -> list[Weight]:
    return [weight for tensor in graph.tensors if isinstance(tensor.op, Linear) for weight in tensor.op.weights]


def _last_matrices(tensors: Iterable[Tensor]) -> Iterator[Weight]:
    """The matrices that make these tensors, with nothing after them but elementwise ops."""
    for tensor in tensors:
        if isinstance(tensor.op, Linear):
            yield from tensor.op.weights
        elif isinstance(tensor.op, Elementwise | Wanted):
            yield from _last_matrices(tensor.inputs)
