"""Lookahead decoding by Jacobi iteration (Fu, Bailis, Stoica and Zhang, 2024)."""

from collections import abc
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from canter.decoding.sequence import Sequence
from canter.graph.batch import Tree
from canter.kernels.sampling import Choice
from canter.lookahead.drafter import Drafter
from canter.lookahead.trees import Path, paths_of, tree_of, usable_prefixes


@dataclass(frozen=True)
class JacobiSettings:
    window: int = 3  # W: the positions that are refined
    ngram: int = 3  # N: a trajectory of N − 1 steps, with the token that it predicts, is an n-gram
    guesses: int = 3  # G: the n-grams that are kept for each first token


class Window:
    """One answer's last N − 1 iterates of W future positions, and the pool of n-grams that they have traced.

    The oldest iterate is a chain that starts at the answer's last token, and each of its tokens has the later iterates
    of its own column hanging from it. That is the paper's attention mask, as a tree.
    """

    def __init__(self, sequence: Sequence, settings: JacobiSettings) -> None:
        self._settings, tokens = settings, sequence.tokens
        # Any tokens will do to start from.
        self._iterates = [
            [tokens[(level - column * settings.ngram) % len(tokens)] for column in range(settings.window)]
            for level in range(settings.ngram - 1)
        ]
        self.pool: dict[int, dict[Path, None]] = {}  # at most G for each token of the vocabulary, oldest first

    def columns(self) -> Iterator[Path]:
        oldest, *later = self._iterates
        for column in range(self._settings.window):
            yield (*oldest[1 : column + 1], *(iterate[column] for iterate in later))

    def advance(self, root: int, predictions: Mapping[Path, Choice]) -> None:
        """Take a step's predictions below the token `root`. A column that the step left out keeps its token."""
        newest = list(self._iterates[-1])
        self._iterates[0][0] = root
        for column, path in enumerate(self.columns()):
            if path in predictions:
                newest[column] = predictions[path].likeliest
                first, *rest = (iterate[column] for iterate in (*self._iterates, newest))
                ngrams = self.pool.setdefault(first, {})
                ngrams.pop(tuple(rest), None)
                ngrams[tuple(rest)] = None
                if len(ngrams) > self._settings.guesses:
                    del ngrams[next(iter(ngrams))]
        self._iterates = [*self._iterates[1:], newest]


class Jacobi(Drafter):
    """Every step has the window, and the n-grams that start with the last token, whatever they cost."""

    def __init__(self, settings: JacobiSettings) -> None:
        self._settings = settings
        self._windows: dict[Sequence, Window] = {}

    def propose(self, sequences: abc.Sequence[Sequence], rows: int, spare: int) -> list[Tree]:
        return [
            tree_of(list(dict.fromkeys(self._paths(sequence)))[: spare // len(sequences)]) for sequence in sequences
        ]

    def observe(self, sequence: Sequence, tree: Tree, choices: abc.Sequence[Choice], path: abc.Sequence[int]) -> None:
        if window := self._windows.get(sequence):
            window.advance(sequence.tokens[-len(path) - 2], dict(zip(paths_of(tree), choices, strict=True)))

    def release(self, sequence: Sequence) -> None:
        self._windows.pop(sequence, None)

    def _paths(self, sequence: Sequence) -> Iterator[Path]:
        if sequence not in self._windows:
            self._windows[sequence] = Window(sequence, self._settings)
        window = self._windows[sequence]
        for tokens in (*reversed(window.pool.get(sequence.tokens[-1], {})), *window.columns()):
            yield from usable_prefixes(tokens, sequence.guess_depth(), sequence.job.end_tokens)
