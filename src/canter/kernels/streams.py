"""Kernels for a residual of several streams."""

from math import gcd

from canter.compiler.language import *
from canter.graph.streams import LEAST_MATCH
from canter.kernels.epilogue import Epilogue, from_memory


@kernel
def spread(
    count: Ptr[i64], shares: Rows[f32], inputs: Rows[f32], buffers: Rest, *, width: int, epilogue: Epilogue
) -> None:
    """`width` is one stream's."""
    span, lanes = epilogue.span(width), vector_lanes(gcd(width, 16))
    spans = epilogue.width // span
    for item in parallel(count[0] * spans, threads_for(span)):
        row, start = item // spans, item % spans * span
        products = scratch(f32, span)
        for offset in loop(0, span, width):
            share = shares[row][(start + offset) // width]
            for column in team_loop(0, width, lanes):
                products.store(offset + column, inputs[row].load(column, lanes) * share)
        epilogue.emit(buffers, row, start, span, from_memory(products))


@kernel
def match(
    count: Ptr[i64], queries: Rows[f32], keys: Rows[f32], buffers: Rest, *, width: int, epilogue: Epilogue
) -> None:
    """`width` is one stream's."""
    lanes = vector_lanes(gcd(width, 32))  # the width of a sum is part of its definition
    for row in parallel(count[0], threads_for(width)):
        matches = scratch(f32, epilogue.width)
        for stream in loop(epilogue.width):
            query, key = queries[row] + stream * width, keys[row] + stream * width
            sums = Var(full(0.0, f32, lanes))
            for column in team_loop(0, width, lanes):
                sums.value = fma(query.load(column, lanes), key.load(column, lanes), sums.value)
            product = across(Value.__add__, total(sums.value)) * width**-0.5
            root = sqrt(maximum(LEAST_MATCH, absolute(product)))
            with alone():
                matches[stream] = where(product == 0.0, 0.0, where(product < 0.0, -root, root))
        epilogue.emit(buffers, row, 0, epilogue.width, from_memory(matches))
