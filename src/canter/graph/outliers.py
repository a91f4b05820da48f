"""Sharing out a row's few large numbers before it is rounded to bytes.

An encoder's rows have a few numbers many times the rest. One of them sets the scale of its whole block, and leaves
its neighbours few levels. The Hadamard transform spreads it over the block. The transform is orthogonal, so a matrix
whose rows have had it too gives the same products.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from canter.graph.graph import Graph
from canter.graph.ops import Linear
from canter.graph.tensor import Op, Tensor
from canter.quant import F32, Float, Weight

BLOCK = 32
ROUNDS = 5  # of sums and differences, which multiply a block's squared length by BLOCK
_BLOCKS_AT_ONCE = 2048  # they fit the CPU's cache


@dataclass(frozen=True)
class Hadamard(Op):
    """Of each block of columns."""


def hadamard(x: NDArray[np.float32]) -> NDArray[np.float32]:
    """By sums alone, since a matrix product's bits vary by CPU."""
    blocks = x.reshape(-1, BLOCK)
    result = np.empty(blocks.shape, np.float32)
    for start in range(0, len(blocks), _BLOCKS_AT_ONCE):
        columns = np.ascontiguousarray(blocks[start : start + _BLOCKS_AT_ONCE].T)
        for _ in range(ROUNDS):
            columns = np.concatenate([columns[::2] + columns[1::2], columns[::2] - columns[1::2]])
        result[start : start + _BLOCKS_AT_ONCE] = columns.T
    return result.reshape(x.shape)


def with_outliers_spread(graph: Graph) -> Graph:
    """For a graph whose float matrices are about to be quantized."""
    spread: dict[Tensor, Tensor] = {}

    def transformed(weight: Weight) -> Weight:
        return replace(
            weight, format=F32, read=lambda: Weight.of(weight.name, hadamard(weight.values()) / BLOCK).read()
        )

    def rebuild(tensor: Tensor, inputs: list[Tensor]) -> Tensor:
        op = tensor.op
        if isinstance(op, Linear) and op.blocks == 1 and all(isinstance(each.format, Float) for each in op.weights):
            [x] = inputs
            if x.width % BLOCK == 0:
                x = spread.setdefault(x, Tensor(Hadamard(), (x,), x.width))
                return Tensor(replace(op, weights=tuple(map(transformed, op.weights))), (x,), tensor.width)
        return replace(tensor, inputs=tuple(inputs))

    return graph.rebuilt(rebuild)
