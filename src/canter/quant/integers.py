"""Tensors of exact integers, such as the constants of a hash. No kernel reads them."""

from collections.abc import Sequence

import numpy as np

from canter.errors import ModelError
from canter.quant.format import Field, Format
from canter.quant.weight import Weight


class I64(Format):
    size = 1
    fields = (Field("value", 8),)


INTEGERS = {"I64": I64()}


def of_integers(name: str, values: Sequence[int]) -> Weight:
    return Weight(name, INTEGERS["I64"], (len(values),), lambda: np.array([values], "<i8").view(np.uint8))


def integers_in(weight: Weight) -> tuple[int, ...]:
    if not isinstance(weight.format, I64):
        raise ModelError(f"tensor {weight.name} must hold integers, not {weight.format}")
    return tuple(weight.read().view("<i8").ravel().tolist())
