"""LoRA adapters. An adapter adds the product of two thin matrices to some of a model's own.

A matrix carries its adapters' terms with it, so families and sharding need not know of them. Adapters are numbered
from 1, and a row with the number 0 has none.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, pairwise
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from canter.graph.tensor import Op, Tensor
from canter.quant import Weight

RANK_GROUP = 4  # rows of A that a kernel multiplies together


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
    def padded_rank(self) -> int:
        return -(-len(self.down) // RANK_GROUP) * RANK_GROUP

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
class AdaptDown(Op):
    """For each weight, a run of `rank` columns: the input times A and the factor of the row's adapter, then zeros."""

    weights: tuple[Weight, ...]
    rank: int


@dataclass(frozen=True)
class AdaptUp(Op):
    """Each of those runs times its B: what the row's adapter adds to these weights' outputs, side by side.

    Where it adds nothing, that is −0.0: the one number whose addition changes no bit of any other.
    """

    weights: tuple[Weight, ...]


def additions(x: Tensor, products: Sequence[tuple[Weight, ...]]) -> list[Tensor]:
    """What adapters add to each of some products of `x`. A product is some weights, one below another."""
    weights = tuple(chain(*products))
    rank = max(term.padded_rank for weight in weights for term in terms_of(weight).values())
    narrow = Tensor(AdaptDown(weights, rank), (x,), len(weights) * rank)
    bounds = pairwise(accumulate((len(product) * rank for product in products), initial=0))
    return [
        Tensor(AdaptUp(product), (narrow.columns(start, stop),), sum(weight.rows for weight in product))
        for product, (start, stop) in zip(products, bounds, strict=True)
    ]
