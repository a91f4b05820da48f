"""A smaller model as a drafter."""

from array import array
from collections import abc
from dataclasses import dataclass, field

from canter.cache import Cache, Lease
from canter.decoding.sequence import Sequence
from canter.graph.batch import MAX_ROWS, Segment, Tree
from canter.lookahead.drafter import Progress
from canter.lookahead.network import Beliefs, Guesser, Network, Question
from canter.lookahead.trees import Path


@dataclass
class _Draft:
    """One sequence, as the draft model has it."""

    lease: Lease
    tokens: "array[int]"  # the sequence's, but for those that the draft model has no embedding of
    long: bool  # see `Segment`
    trunk: int = 0  # tokens that have been read, and not yet committed
    chain: list[int] = field(default_factory=list)  # the guesses that were read after them


class DraftModel(Network):
    """It has a cache of its own, and reads a sequence only when it is asked about it. So it may lag far behind."""

    def __init__(self, guesser: Guesser, cache: Cache) -> None:
        self._guesser, self._cache = guesser, cache
        self._context, self._known = guesser.context, guesser.tokens
        self._short_length = guesser.runner.state.layout.short_length or guesser.context
        self._drafts: dict[Sequence, _Draft] = {}

    def predict(self, paths: abc.Mapping[Sequence, Path]) -> dict[Sequence, Beliefs]:
        questions, rows = [], MAX_ROWS
        for sequence, path in sorted(paths.items(), key=lambda pair: self.lag(pair[0])):
            if rows and len(sequence.tokens) + len(path) <= self._context:
                question = self._extend(sequence, path[-1]) if path else self._catch_up(sequence, rows)
                if question:
                    questions.append(question)
                    rows -= len(question.segment.trunk)
        return self._guesser.ask(questions) if questions else {}

    def lag(self, sequence: Sequence) -> int:
        draft = self._drafts.get(sequence)
        return len(sequence.tokens) - (draft.lease.length + draft.trunk if draft else 0)

    def follow(self, progress: abc.Sequence[Progress]) -> None:
        pass

    def release(self, sequence: Sequence) -> None:
        if draft := self._drafts.pop(sequence, None):
            self._settle(draft, sequence)
            self._cache.close(draft.lease)

    def _catch_up(self, sequence: Sequence, rows: int) -> Question | None:
        long = len(sequence.tokens) > self._short_length
        if sequence not in self._drafts or self._drafts[sequence].long != long:
            self.release(sequence)  # with LongRoPE's long factors, all is read again
            tokens, salt = self._readable(sequence.tokens), bytes([long]) + sequence.job.salt
            self._drafts[sequence] = _Draft(self._cache.open(tokens, len(tokens) - 1, salt), tokens, long)
        draft = self._drafts[sequence]
        self._settle(draft, sequence)
        lease, start = draft.lease, draft.lease.length
        trunk = draft.tokens[start : start + rows]
        if not trunk or not self._cache.reserve(lease, len(trunk)):
            return None
        draft.trunk = len(trunk)
        wanted = int(start + len(trunk) == len(draft.tokens))
        segment = Segment(start, trunk, Tree(), wanted, lease.tables, lease.slots, long)
        return Question(sequence, segment, draft.tokens, True)

    def _extend(self, sequence: Sequence, token: int) -> Question | None:
        draft = self._drafts[sequence]
        lease = draft.lease
        if token >= self._known or not self._cache.reserve_guesses(lease, 1):
            return None
        start = lease.length + draft.trunk + len(draft.chain)
        draft.chain.append(token)
        segment = Segment(start, [token], Tree(), 1, lease.tables, lease.slots[-2:], draft.long)
        return Question(sequence, segment, draft.tokens, False)

    def _settle(self, draft: _Draft, sequence: Sequence) -> None:
        """Keep the guesses that came true, short of the last token, whose row gives the next guess."""
        draft.tokens += self._readable(sequence.tokens[len(draft.tokens) :])
        if not draft.trunk:
            return
        start, right = draft.lease.length + draft.trunk, 0
        for guess, token in zip(draft.chain, draft.tokens[start:-1], strict=False):
            if guess != token:
                break
            right += 1
        self._cache.commit(draft.lease, draft.tokens, draft.trunk, range(right))
        draft.trunk, draft.chain = 0, []

    def _readable(self, tokens: "array[int]") -> "array[int]":
        if max(tokens, default=0) < self._known:
            return tokens[:]
        return array("i", (token if token < self._known else 0 for token in tokens))
