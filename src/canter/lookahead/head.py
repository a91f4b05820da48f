"""A draft head: a layer or so that reads the model's own hidden states.

Its row at a position takes the model's features there, and the next token. Its keys are kept in the model's own pages,
so whatever the cache does with a sequence, sharing its prefix or preempting it, it does with the head's part too. The
head must therefore have read a page by the end of the step that fills it. The rest can wait until a guess is wanted.
"""

from bisect import bisect_right
from collections import abc
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from canter.cache import Cache
from canter.decoding.sequence import Sequence
from canter.graph.batch import PAGE, Segment, Tree
from canter.lookahead.drafter import Progress
from canter.lookahead.network import Beliefs, Guesser, Network, Question
from canter.lookahead.trees import Path
from canter.runtime.buffers import Port


@dataclass
class _Unread:
    """The features of a sequence's last positions. The last of all is always here, since a first guess needs it."""

    start: int
    features: NDArray[np.float32]


class DraftHead(Network):
    def __init__(self, guesser: Guesser, features: Port, cache: Cache) -> None:
        """`features` are the model's output, and `cache` is the model's."""
        self._guesser, self._features, self._cache = guesser, features, cache
        self._unread: dict[Sequence, _Unread] = {}
        self._hidden: dict[Sequence, NDArray[np.float32]] = {}  # the head's own output, at the end of each chain

    def predict(self, paths: abc.Mapping[Sequence, Path]) -> dict[Sequence, Beliefs]:
        asked = []
        for sequence, path in paths.items():
            assert sequence.lease
            if sequence not in self._unread:  # it has resumed from the cache, which keeps no features
                continue
            if not path:
                asked.append(self._catch_up(sequence, wanted=1))
            elif self._cache.reserve_pages(sequence.lease, sequence.lease.length + len(path)):
                question = self._question(sequence, sequence.lease.length + len(path) - 1, path[-1:], 1, first=False)
                asked.append((question, self._hidden[sequence]))
        return self._ask(asked)

    def lag(self, sequence: Sequence) -> int:
        return 1

    def follow(self, progress: abc.Sequence[Progress]) -> None:
        features, due = self._features[: max(each.rows[-1] for each in progress) + 1], []
        for sequence, start, rows, _ in progress:
            if unread := self._unread.get(sequence):
                unread.features = np.concatenate([unread.features, features[rows]])
            else:
                self._unread[sequence] = _Unread(start, features[rows])
            if start // PAGE != (start + len(rows)) // PAGE:
                due.append(sequence)
        self._ask([self._catch_up(sequence, wanted=0) for sequence in due])

    def release(self, sequence: Sequence) -> None:
        self._unread.pop(sequence, None)
        self._hidden.pop(sequence, None)

    def _catch_up(self, sequence: Sequence, wanted: int) -> tuple[Question, NDArray[np.float32]]:
        unread = self._unread[sequence]
        start, features = unread.start, unread.features
        self._unread[sequence] = _Unread(start + len(features) - 1, features[-1:].copy())
        following = sequence.tokens[start + 1 : start + len(features) + 1]
        following.extend([0] * (len(features) - len(following)))  # a prompt that is only read has no next token
        return self._question(sequence, start, following, wanted, first=True), features

    def _question(
        self, sequence: Sequence, start: int, tokens: abc.Sequence[int], wanted: int, first: bool
    ) -> Question:
        assert sequence.lease
        long = len(sequence.tokens) > sequence.short_length
        segment = Segment(start, tokens, Tree(), wanted, sequence.lease.tables, (), long)
        return Question(sequence, segment, sequence.tokens, first)

    def _ask(self, asked: list[tuple[Question, NDArray[np.float32]]]) -> dict[Sequence, Beliefs]:
        """In as many runs as the rows need. One question has at most a step's rows and a page's."""
        beliefs: dict[Sequence, Beliefs] = {}
        while asked:
            count = bisect_right(list(accumulate(len(rows) for _, rows in asked)), self._guesser.max_rows)
            (questions, rows), asked = zip(*asked[:count], strict=True), asked[count:]
            answered = self._guesser.ask(questions, hidden=np.concatenate(rows))
            hidden = self._guesser.runner.outputs["hidden"][: len(answered)].copy()
            self._hidden.update((sequence, hidden[row : row + 1]) for row, sequence in enumerate(answered))
            beliefs |= answered
        return beliefs
