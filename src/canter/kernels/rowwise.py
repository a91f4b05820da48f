"""Kernels that work on each row alone."""

from math import gcd

from canter.compiler.language import *
from canter.kernels.epilogue import Epilogue, from_memory


def copy(destination: Ptr[f32], source: Ptr[f32], count: int) -> None:
    lanes = vector_lanes(16)
    whole = count - count % lanes
    for index in team_loop(0, whole, lanes):
        destination.store(index, source.load(index, lanes))
    for rest in range(whole, count):
        destination[rest] = source[rest]


@kernel
def elementwise(count: Ptr[i64], buffers: Rest, *, epilogue: Epilogue) -> None:
    """An epilogue with nothing before it."""
    span = epilogue.even_span()
    spans = epilogue.width // span
    for item in parallel(count[0] * spans, threads_for(span)):
        epilogue.emit(buffers, item // spans, item % spans * span, span, None)


@kernel
def normalize(
    count: Ptr[i64],
    inputs: Rows[f32],
    buffers: Rest,
    *,
    eps: float,
    group: int,
    centred: bool,
    epilogue: Epilogue,
) -> None:
    lanes = vector_lanes(gcd(group, 32))  # the width of a sum is part of its definition, so no CPU may choose it
    for row in parallel(count[0], threads_for(epilogue.width // 2)):
        normalized = scratch(f32, epilogue.width)
        for start in (loop if group == epilogue.width else warps)(0, epilogue.width, group):
            x = inputs[row] + start
            sums, squares = Var(full(0.0, f32, lanes)), Var(full(0.0, f32, lanes))
            for column in team_loop(0, group, lanes) if centred else ():
                sums.value += x.load(column, lanes)
            mean = across(Value.__add__, total(sums.value)) / group if centred else 0.0
            for column in team_loop(0, group, lanes):
                deviation = x.load(column, lanes) - mean
                squares.value = fma(deviation, deviation, squares.value)
            inverse = 1.0 / sqrt(across(Value.__add__, total(squares.value)) / group + eps)
            for column in team_loop(0, group, lanes):
                normalized.store(start + column, (x.load(column, lanes) - mean) * inverse)
        epilogue.emit(buffers, row, 0, epilogue.width, from_memory(normalized))


@kernel
def pick(
    count: Ptr[i64], columns: Ptr[i32], parts: Ptr[i64], buffers: Rest, *, widths: tuple[int, ...], epilogue: Epilogue
) -> None:
    """`parts` has the address and stride of each input."""
    for row in parallel(count[0], threads_for(epilogue.width)):
        joined, picked = scratch(f32, sum(widths)), scratch(f32, epilogue.width)
        for index, width in enumerate(widths):
            part = Rows(pointer(parts[2 * index], f32), parts[2 * index + 1])[row]
            copy(joined + sum(widths[:index]), part, width)
        for column in team_loop(epilogue.width):
            picked[column] = joined[columns[column]]
        epilogue.emit(buffers, row, 0, epilogue.width, from_memory(picked))
