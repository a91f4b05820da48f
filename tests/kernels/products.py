"""One awkward matrix product for each format. Several tests use it, and so share its compiled code."""

import numpy as np

from canter.graph import ops
from canter.quant import FORMATS
from tests.kernels.running import given
from tests.quant.blocks import random_weight, uniform

ROWS, OUTPUTS = 256, 333
SLOW_TO_COMPILE = ("TQ1_0", "TQ2_0")  # a block of 256 is one unrolled sum


def product_of(name):
    """The inputs, the weight, and their product's graph. Rows are longer than one burst of unpacking."""
    rng, columns = (
        np.random.default_rng(0),
        {1: 77, 32: 19 * 32, 64: 11 * 64, 128: 5 * 128, 256: 3 * 256}[FORMATS[name].size],
    )
    inputs = np.ldexp(uniform(rng, ROWS, columns), rng.integers(-8, 8, (ROWS, 1)))
    inputs[:3], inputs[-3:] = [[1], [-1], [0]], [[1], [-1], [0]]  # every code is ±127, or 0
    weight = random_weight(rng, name, OUTPUTS, columns)
    return inputs, weight, ops.linear(given(inputs), weight)
