"""A draft head that keeps no keys: its queries read the model's own, as in Gemma 4's assistant.

So it never reads a prompt. Every guess of a chain is made from one position, the first that the model has yet to read,
and knows of the guesses before it only through its token and the head's last output.
"""

from collections import abc

import numpy as np
from numpy.typing import NDArray

from canter.cache import Cache
from canter.decoding.sequence import Sequence
from canter.graph.batch import Segment, Tree
from canter.lookahead.drafter import Progress
from canter.lookahead.network import Beliefs, Guesser, Network, Question
from canter.lookahead.trees import Path
from canter.runtime.buffers import Port


class BorrowingHead(Network):
    def __init__(self, guesser: Guesser, features: Port, cache: Cache) -> None:
        """`features` are the model's output for its wanted rows, and `cache` is the model's."""
        self._guesser, self._features, self._cache = guesser, features, cache
        self._latest: dict[Sequence, NDArray[np.float32]] = {}  # the features of the last position that was read
        self._hidden: dict[Sequence, NDArray[np.float32]] = {}  # the head's own output, at the end of each chain

    def predict(self, paths: abc.Mapping[Sequence, Path]) -> dict[Sequence, Beliefs]:
        questions, inputs = [], []
        for sequence, path in paths.items():
            lease = sequence.lease
            assert lease
            if sequence in self._latest and self._cache.reserve_pages(lease, lease.length + 1):
                segment = Segment(lease.length, (path or sequence.tokens)[-1:], Tree(), 1, lease.tables, ())
                questions.append(Question(sequence, segment, sequence.tokens, first=not path, lag=len(path)))
                inputs.append((self._hidden if path else self._latest)[sequence])
        if not questions:
            return {}
        beliefs = self._guesser.ask(questions, hidden=np.stack(inputs))
        self._hidden = dict(zip(beliefs, self._guesser.runner.outputs["hidden"][: len(beliefs)].copy(), strict=True))
        return beliefs

    def lag(self, sequence: Sequence) -> int:
        return 1

    def follow(self, progress: abc.Sequence[Progress]) -> None:
        for sequence, _, _, wanted in progress:
            if wanted is None:
                self._latest.pop(sequence, None)
            else:
                self._latest[sequence] = self._features[wanted : wanted + 1][0].copy()

    def release(self, sequence: Sequence) -> None:
        self._latest.pop(sequence, None)
        self._hidden.pop(sequence, None)
