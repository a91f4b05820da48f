"""Multiplying by packed weights, a strip at a time."""

from collections.abc import Callable

from canter.compiler.language import *
from canter.graph.batch import MAX_ROWS
from canter.kernels.epilogue import Epilogue
from canter.kernels.experts import Group
from canter.kernels.matrices import Shape
from canter.kernels.panels import STRIP, Packed
from canter.kernels.rowwise import copy

GATHERED = 64  # an expert's rows that are copied together for one product
BAND = 128  # rows, at most


def _multiply(
    shape: Shape, product: Routine, weights: Packed, strip: Value, inputs: Rows[u8], count: Value,
    epilogue: Epilogue, buffers: Rest, destination: Callable[[Value], tuple[Value, Value]],
) -> None:  # fmt: skip
    """One strip of each product, from the start of `weights`.

    `destination` gives each input's row, and its run of `outputs` columns there.
    """
    results = [scratch(f32, min(shape.max_rows, MAX_ROWS) * STRIP) for _ in range(shape.products)]
    for index, result in enumerate(results):
        start = weights.strip(index).start
        product(start, weights.stream_bytes, weights.blocks, inputs.first, inputs.stride, count, result)
    for input in loop(count):
        shape.finish(
            epilogue, buffers, *destination(input), strip,
            lambda index, column, lanes: results[index].load(input * STRIP + column, lanes),
        )  # fmt: skip


@kernel
def matmul(
    count: Ptr[i64], product: Routine, start: Ptr[u8], stream_bytes: Value, inputs: Rows[u8], buffers: Rest,
    *, shape: Shape, epilogue: Epilogue,
) -> None:  # fmt: skip
    """A step of whole texts may have thousands of rows. It is cut into equal bands, which stay in the CPU's cache."""
    weights = Packed(shape.format, start, stream_bytes, shape.columns // shape.format.size)
    across, banded = epilogue.width // shape.outputs * shape.strips, shape.max_rows > MAX_ROWS
    bands = (count[0] + BAND - 1) // BAND if banded else (count[0] > 0).to(i64)
    for item in parallel(bands * across):
        band, index = (item // across, item % across) if banded else (0, item)
        first, stop = (band * count[0] // bands, (band + 1) * count[0] // bands) if banded else (0, count[0])
        block, strip = index // shape.strips, index % shape.strips
        own = Rows(inputs[first] + block * shape.input_bytes, inputs.stride)
        strips = weights.strip(index * shape.products)
        _multiply(shape, product, strips, strip, own, stop - first, epilogue, buffers, lambda row: (first + row, block))


@kernel
def expert_matmul(
    used: Ptr[i64], groups: Table[Group], members: Ptr[i32], product: Routine, start: Ptr[u8], stream_bytes: Value,
    inputs: Rows[u8], buffers: Rest, *, shape: Shape, shared_input: bool, epilogue: Epilogue,
) -> None:  # fmt: skip
    weights = Packed(shape.format, start, stream_bytes, shape.columns // shape.format.size)
    for item in parallel(used[0] * shape.strips):
        group, strip = groups[item // shape.strips], item % shape.strips
        strips = weights.strip((group.expert * shape.strips + strip) * shape.products)
        multiply_group(shape, product, strips, group, members, strip, inputs, shared_input, epilogue, buffers)


def multiply_group(
    shape: Shape, product: Routine, weights: Packed, group: Traced, members: Ptr[i32], strip: Value, inputs: Rows[u8],
    shared_input: bool, epilogue: Epilogue, buffers: Rest,
) -> None:  # fmt: skip
    """One strip of each product, for the rows that chose an expert."""
    chosen, stride = epilogue.width // shape.outputs, shape.input_bytes + 64
    gathered = Rows(scratch(u8, GATHERED * stride), stride)
    for first in loop(group.first, group.stop, GATHERED):
        count = minimum(GATHERED, group.stop - first)

        def destination(index: Value) -> tuple[Value, Value]:
            member = members[first + index].to(i64)
            return member // chosen, member % chosen

        for index in loop(count):
            row, choice = destination(index)
            source = inputs[row] + (0 if shared_input else choice * shape.input_bytes)
            copy(gathered[index].cast(f32), source.cast(f32), shape.input_bytes // 4)
        _multiply(shape, product, weights, strip, gathered, count, epilogue, buffers, destination)
