"""LoRA adapters. An adapter adds the product of two thin matrices to some of a model's own.

A matrix carries its adapters' terms with it, so families and sharding need not know of them. Adapters are numbered
from 1, and a row with the number 0 has none.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from canter.graph.tensor import Op
from canter.quant import Weight


@dataclass(frozen=True, eq=False)
class LowRank:
    """What one adapter adds to one matrix: `factor` × `up` @ `down`."""

    down: NDArray[np.float16]  # (rank, inputs): LoRA's A
    up: NDArray[np.float16]  # (outputs, rank): its B
    factor: float

    @staticmethod
    def of(down: NDArray[np.float32], up: NDArray[np.float32], factor: float) -> "LowRank":
        """Powers of two move into the factor, so that the small numbers of a trained adapter keep their precision."""
        down_shift, up_shift = (15 - int(np.frexp(np.abs(each).max())[1]) for each in (down, up))
        halves = np.ldexp(down, down_shift).astype(np.float16), np.ldexp(up, up_shift).astype(np.float16)
        return LowRank(*halves, factor * 2.0 ** -(down_shift + up_shift))

    @property
    def nbytes(self) -> int:
        return self.down.nbytes + self.up.nbytes


Terms: TypeAlias = Mapping[int, LowRank]  # by the numbers of the adapters that change a matrix


@dataclass(frozen=True, eq=False)
class AdaptedWeight(Weight):
    terms: Terms = field(repr=False)

    def take(self, run: range, blocks: int = 1) -> Weight:
        share = super().take(run, blocks)
        terms = {number: replace(term, up=term.up[run.start : run.stop]) for number, term in self.terms.items()}
        return AdaptedWeight(share.name, share.format, share.shape, share.read, terms)


def terms_of(weight: Weight) -> Terms:
    return weight.terms if isinstance(weight, AdaptedWeight) else {}


@dataclass(frozen=True)
class Adapt(Op):
    """What each row's adapter adds to these weights' outputs, side by side.

    Where it adds nothing, that is −0.0: the one number whose addition changes no bit of any other.
    """

    weights: tuple[Weight, ...]

    @property
    def terms(self) -> list[LowRank]:
        return [term for weight in self.weights for term in terms_of(weight).values()]
