"""Ops on a residual of several streams, which lie side by side in a row."""

from dataclasses import dataclass

from canter.graph.tensor import Op, Tensor

LEAST_MATCH = 1e-6


@dataclass(frozen=True)
class Spread(Op):
    """For each column of the first input, the whole second input times that column."""


@dataclass(frozen=True)
class MatchStreams(Op):
    """A column for each stream."""


def spread(x: Tensor, shares: Tensor) -> Tensor:
    """A stream for each column of `shares`, which is `x` times that share."""
    return Tensor(Spread(), (shares, x), shares.width * x.width)


def match(queries: Tensor, keys: Tensor, streams: int) -> Tensor:
    """For each stream, sign(a) √max(|a|, LEAST_MATCH), where a is the dot product over the root of its width."""
    assert queries.width == keys.width and keys.width % streams == 0
    return Tensor(MatchStreams(), (queries, keys), streams)
