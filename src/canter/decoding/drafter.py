"""What the engine asks of lookahead. A drafter decides only how many steps an answer takes, never what it says."""

from collections.abc import Sequence

from canter.decoding.answer import Answer
from canter.graph.batch import Tree
from canter.kernels.sampling import Choice


class Drafter:
    """This one guesses nothing."""

    def propose(self, answers: Sequence[Answer], rows: int, spare: int) -> list[Tree]:
        """A tree for each answer, with at most `spare` guesses in all, for a step that has `rows` rows without them.

        No guess may be an end token, or be deeper than `depth_limit`.
        """
        return [Tree()] * len(answers)

    def observe(self, answer: Answer, tree: Tree, choices: Sequence[Choice], path: Sequence[int]) -> None:
        """The answer has grown by the guesses in `path` and one token more. `choices` start with the trunk's."""

    def timed(self, answers: int, rows: int, seconds: float) -> None:
        """How long a step took that read no prompt."""


def depth_limit(answer: Answer) -> int:
    """A guess is of use only if another token may follow it, and if it leaves the sequence's state valid."""
    longest = answer.limit - 1 if answer.long else min(answer.limit - 1, answer.short_length)
    return longest - len(answer.tokens)
