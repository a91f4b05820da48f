"""The ops that only a rank's share of a model has. No model is written in them."""

from dataclasses import dataclass

from canter.graph.ops import Embed
from canter.graph.tensor import Op


@dataclass(frozen=True)
class EmbedShare(Embed):
    """The table has the tokens from `first` on. Any other token gets a row that nobody uses."""

    first: int
    vocabulary: int

    @property
    def tokens(self) -> int:
        return self.vocabulary

    @property
    def held(self) -> range:
        return range(self.first, self.first + self.table.rows)


@dataclass(frozen=True)
class Gather(Op):
    """Every rank's columns, side by side. A row of several `parts`, one for each chosen expert, is joined by part."""

    widths: tuple[int, ...]  # of each rank's run in a part: 0 for a rank that only repeats another's work
    parts: int


@dataclass(frozen=True)
class FromOwner(Op):
    """Of a run of columns from each rank, the one from the rank whose embeddings have the row's token."""

    firsts: tuple[int, ...]  # each run's first token
