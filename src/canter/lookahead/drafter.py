"""What the engine asks of lookahead. A drafter decides only how many steps an answer takes, never what it says."""

from abc import ABC, abstractmethod
from collections import abc
from typing import NamedTuple

from canter.decoding.sequence import Sequence
from canter.graph.batch import Tree
from canter.kernels.sampling import Choice


class Progress(NamedTuple):
    """What one sequence has kept of a step."""

    sequence: Sequence
    start: int  # the first position
    rows: list[int]  # of the batch, one for each position from there on
    wanted: int | None  # the last of those among the wanted rows, if it is one


class Drafter(ABC):
    """In each step: `propose`, if answers are flowing; `observe`, for each answer that goes on; `follow`; `timed`."""

    follows = False  # whether it needs `follow`

    @abstractmethod
    def propose(self, sequences: abc.Sequence[Sequence], rows: int, spare: int) -> list[Tree]:
        """A tree for each, with at most `spare` guesses in all, for a step that has `rows` rows without them.

        No guess may be an end token, or be deeper than its sequence's `guess_depth`.
        """

    @abstractmethod
    def observe(self, sequence: Sequence, tree: Tree, choices: abc.Sequence[Choice], path: abc.Sequence[int]) -> None:
        """The sequence has grown by the guesses in `path` and one token more. `choices` start with the trunk's."""

    def follow(self, progress: abc.Sequence[Progress]) -> None:
        """The step's outputs can still be read, and each of its sequences still has its lease."""

    def timed(self, answers: int, rows: int, seconds: float) -> None:
        """How long the step took, without the drafter. One that read a prompt counts as having no answers."""

    def release(self, sequence: Sequence) -> None:
        """It has ended, or been preempted."""
