"""What the engine asks of lookahead. A drafter decides only how many steps an answer takes, never what it says."""

from abc import ABC, abstractmethod
from collections import abc

from canter.decoding.sequence import Sequence
from canter.graph.batch import Tree
from canter.kernels.sampling import Choice


class Drafter(ABC):
    @abstractmethod
    def propose(self, sequences: abc.Sequence[Sequence], rows: int, spare: int) -> list[Tree]:
        """A tree for each, with at most `spare` guesses in all, for a step that has `rows` rows without them.

        No guess may be an end token, or be deeper than its sequence's `guess_depth`.
        """

    @abstractmethod
    def observe(self, sequence: Sequence, tree: Tree, choices: abc.Sequence[Choice], path: abc.Sequence[int]) -> None:
        """The sequence has grown by the guesses in `path` and one token more. `choices` start with the trunk's."""

    def timed(self, answers: int, rows: int, seconds: float) -> None:  # noqa: B027 (most have no use for it)
        """How long a step took that read no prompt."""
