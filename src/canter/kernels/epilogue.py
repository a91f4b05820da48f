"""The elementwise work that is fused onto the end of a kernel, and the storing of its result."""

from collections.abc import Callable
from dataclasses import dataclass
from math import gcd, lcm
from typing import TypeAlias

from canter.compiler.language import *
from canter.graph.tensor import Function
from canter.kernels import math
from canter.kernels.activations import Activations
from canter.kernels.low_rank import Term, tile_of, up_product

FUNCTIONS: dict[Function, Callable[..., Value]] = {
    "add": Value.__add__,
    "multiply": Value.__mul__,
    "at_most": lambda x, limit: minimum(limit, x),  # in this order, a NaN stays one
    "at_least": lambda x, limit: maximum(limit, x),
    "silu": math.silu,
    "gelu": math.gelu,
    "erf_gelu": math.erf_gelu,
    "sigmoid": math.sigmoid,
    "tanh": math.tanh,
    "exp": math.exp,
    "squared_relu": math.squared_relu,
    "softplus": math.softplus,
}


@dataclass(frozen=True)
class Produced:
    """One of the results of the kernel that the epilogue is fused onto."""

    index: int


@dataclass(frozen=True)
class Read:
    buffer: int
    stride: int  # bytes between rows: 0 for a vector that all rows share
    rows: int | None = None  # the buffer that lists which rows to read


@dataclass(frozen=True)
class ReadChosen:
    """The vectors of the experts that a row has chosen, side by side. Only an experts' matmul may have this."""

    buffer: int
    width: int  # of each
    routes: Read


@dataclass(frozen=True)
class Adapted:
    """What a row's adapter adds to the outputs of some weights. See `AdaptUp`."""

    inputs: Read
    adapters: int  # the buffer of each row's number
    terms: int  # and that of the table of Bs
    widths: tuple[int, ...]  # of the weights' outputs
    rank: int


@dataclass(frozen=True)
class Apply:
    function: Function
    operands: tuple["Expression", ...]


Expression: TypeAlias = Produced | Read | ReadChosen | Adapted | Apply | float
Producer: TypeAlias = Callable[[int, Value, int], Value]  # (result, column within the span, lanes)


@dataclass(frozen=True)
class Write:
    buffer: int
    stride: int
    activations: Activations | None


@dataclass(frozen=True)
class Epilogue:
    """Buffers are numbered among the kernel's last arguments."""

    expression: Expression
    writes: tuple[Write, ...]
    width: int

    def span(self, natural: int) -> int:
        """The fewest columns that are whole runs of `natural` and whole blocks of every result."""
        return lcm(natural, *(write.activations.size for write in self.writes if write.activations))

    def even_span(self) -> int:
        """For kernels that may cut a row anywhere: an item of fewer columns would cost more to hand out than to do."""
        return self.span(gcd(self.width, 1024) if self.width % 256 == 0 else self.width)

    def emit(
        self,
        buffers: Rest,
        row: Value,
        column: Index,
        span: int,
        produce: Producer | None,
        only: tuple[Value, int] | None = None,
    ) -> None:
        """Finish `span` columns of a row. Where spans do not divide a run of columns, `only` is (how many, the run)."""
        count, unit = only or (span, span)
        lanes = vector_lanes(gcd(span, unit, 2 * target().lanes))
        floats = [write for write in self.writes if not write.activations]
        result = (
            (buffers[floats[0].buffer] + row * floats[0].stride).cast(f32) + column if floats else scratch(f32, span)
        )

        def evaluate(expression: Expression, offset: Value) -> Value:
            match expression:
                case Produced(index):
                    assert produce
                    return produce(index, offset, lanes)
                case Read(buffer, stride, rows):
                    source = row if rows is None else buffers[rows].cast(i64)[row]
                    return (buffers[buffer] + source * stride).cast(f32).load(column + offset, lanes)
                case ReadChosen(buffer, width, routes):
                    choice = column // width
                    expert = (buffers[routes.buffer] + row * routes.stride).cast(f32)[choice].to(i64)
                    return buffers[buffer].cast(f32).load((expert - choice) * width + column + offset, lanes)
                case Adapted(inputs, adapters, terms, widths, rank):
                    own = Table(buffers[terms], Term), buffers[adapters].cast(i32)[row].to(i64)
                    x, run = (buffers[inputs.buffer] + row * inputs.stride).cast(f32), gcd(lanes, tile_of(widths))
                    starts = (column + offset + start for start in range(0, lanes, run))
                    return concatenate([up_product(*own, x, rank, widths, start, run) for start in starts])
                case Apply(function, operands):
                    return FUNCTIONS[function](*(evaluate(operand, offset) for operand in operands))
            return full(expression, f32, lanes)

        for offset in team_loop(0, count, lanes):
            result.store(offset, evaluate(self.expression, offset))
        for write in self.writes:
            if layout := write.activations:
                blocks = buffers[write.buffer] + row * write.stride
                for offset in warps(0, span, layout.size):
                    layout.write(blocks + (column + offset) // layout.size * layout.block_bytes, result + offset)


def from_memory(values: Ptr[f32]) -> Producer:
    return lambda _, column, lanes: values.load(column, lanes)
