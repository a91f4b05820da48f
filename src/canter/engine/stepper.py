"""One step: pack a batch, run it in one native call, and hand out its tokens."""

import logging
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from canter.cache import Cache
from canter.decoding.constraints import Guesses
from canter.decoding.job import Ending, Token
from canter.decoding.sampler import Sampler
from canter.decoding.sequence import Sequence
from canter.engine.masking import Masking
from canter.engine.scheduler import Scheduler
from canter.errors import ModelError, RequestError, ResourceError
from canter.graph.batch import MAX_ROWS, Segment
from canter.kernels.sampling import NOT_FINITE, Choice
from canter.lookahead.drafter import Drafter, Progress
from canter.runtime import Runner

logger = logging.getLogger(__name__)

_NO_GUESSES = Guesses()


class _Part(NamedTuple):
    """One sequence's part of a step."""

    sequence: Sequence
    segment: Segment
    guesses: Guesses
    row: int  # its first among the wanted rows
    scored: int  # wanted rows that only score the prompt; any other chooses a token


class Stepper:
    """It belongs to the host's thread."""

    def __init__(
        self, runner: Runner, sampler: Sampler, cache: Cache, drafter: Drafter | None, wake: Callable[[], None]
    ) -> None:
        self.runner, self.cache, self.drafter = runner, cache, drafter
        self.scheduler = Scheduler(cache, runner.max_rows, partial(_release, sampler, drafter))
        self._sampler, self._masking = sampler, Masking(wake)

    def add(self, sequences: list[Sequence]) -> None:
        try:
            self.scheduler.add(sequences)
        except Exception as error:  # their callers would wait for ever
            for sequence in sequences:
                sequence.listener.fail(error)

    def step(self) -> bool:
        """Say whether anything happened."""
        if not self.scheduler.groups:
            return False
        try:
            return self._step()
        except Exception as error:  # a fault of our own, after which no caller may be left waiting
            self.end_all(error)
            return True

    def end(self, sequence: Sequence, ending: Ending | Exception) -> None:
        """A sequence that has ended already is left alone."""
        if sequence not in self.scheduler.group_of:
            return
        self._masking.forget(sequence)
        try:
            self.scheduler.remove(sequence)
        except Exception as error:
            ending = error
        try:
            if isinstance(ending, Exception):
                sequence.listener.fail(ending)
            else:
                sequence.listener.finish(ending, sequence.usage())
        except Exception:
            logger.exception("a listener failed as its sequence ended")

    def end_all(self, error: Exception) -> None:
        for sequence in list(self.scheduler.group_of):
            self.end(sequence, error)

    def close(self) -> None:
        self._masking.close()
        self.scheduler.close()

    def _step(self) -> bool:
        scheduler = self.scheduler
        before = len(scheduler.group_of), scheduler.preemptions
        if scheduler.waiting:
            for sequence in scheduler.admit():
                if sequence.cursor and not sequence.cursor.ready:
                    self._masking.unsettled[sequence] = scheduler.group_of[sequence]
        if self._masking.unsettled:
            for sequence, ending in self._masking.settle(alone=self._is_alone()):
                self.end(sequence, ending)
        if trunks := scheduler.schedule():
            self._run(trunks)
            return True
        for sequence in scheduler.hopeless():
            message = f"other models have left too little memory for a sequence of {len(sequence.tokens):,} tokens"
            self.end(sequence, ResourceError(message))
        return before != (len(scheduler.group_of), scheduler.preemptions)

    def _is_alone(self) -> bool:
        """Whether one group has the host to itself."""
        account = self.cache.account
        return len(self.scheduler.groups) == 1 and account.allowance() >= account.ceiling()

    def _run(self, trunks: dict[Sequence, int]) -> None:
        guesses = self._guess(self.drafter, trunks) if self.drafter else {}
        start = time.perf_counter()
        self._sampler.rules.clear()
        parts = [self._pack(sequence, trunk, guesses.get(sequence, _NO_GUESSES)) for sequence, trunk in trunks.items()]
        self.runner.run([part.segment for part in parts])
        choices = self._sampler.choices()
        paths: list[list[int]] = [[] for _ in parts]  # of the guesses that each sequence keeps
        endings: dict[Sequence, Ending] = {}
        for part, path in zip(parts, paths, strict=True):
            try:
                if ending := self._take(part, choices, path):
                    endings[part.sequence] = ending
            except Exception as error:  # a listener's, say, which is no other sequence's concern
                self.end(part.sequence, error)
        self._masking.step_seconds = seconds = time.perf_counter() - start
        if self.drafter:
            if self.drafter.follows and (progress := _progress_of(parts, paths)):
                self.drafter.follow(progress)
            decoded = all(len(part.segment.trunk) == part.segment.wanted == 1 for part in parts)
            self.drafter.timed(len(parts) if decoded else 0, len(choices), seconds)
        for sequence in endings:
            self.end(sequence, endings[sequence])
        for sequence, segment, *_ in parts if self.runner.state.layout.short_length else ():
            if sequence.lease and len(sequence.tokens) > sequence.short_length and not segment.long:
                self.scheduler.set_aside(sequence)  # to be read again with LongRoPE's long factors

    def _guess(self, drafter: Drafter, trunks: dict[Sequence, int]) -> dict[Sequence, Guesses]:
        """For the answers that are flowing, unless memory or rows are short."""
        flowing = [each for each in trunks if each.steps and each.pending == 1]
        if not flowing or self.scheduler.waiting:
            return {}
        rows = sum(trunks.values())
        trees = dict(zip(flowing, drafter.propose(flowing, rows, MAX_ROWS - rows), strict=True))
        guesses = {sequence: Guesses(tree) for sequence, tree in trees.items() if not sequence.cursor}
        if len(guesses) < len(trees):
            guesses |= self._masking.prune(trees, alone=self._is_alone())
        return guesses

    def _pack(self, sequence: Sequence, trunk: int, guesses: Guesses) -> _Part:
        lease, tokens, row = sequence.lease, sequence.tokens, self._sampler.rules.rows
        assert lease
        if guesses.tree.tokens and not self.cache.reserve_guesses(lease, len(guesses.tree.tokens)):
            guesses = _NO_GUESSES
        start, stop = lease.length, lease.length + trunk
        chooses = stop == len(tokens) < sequence.max_length
        scored = 0
        if sequence.scores:
            first = min(max(start, sequence.skippable), stop)
            scored = stop - first - chooses
            # The prompt's last row has no token to score, but its logits may be wanted.
            self._sampler.score(sequence, [*tokens[first + 1 : stop + 1], 0][:scored])
        if chooses:
            self._sampler.choose(sequence, guesses)
        long = len(tokens) > sequence.short_length
        state = lease.tables, lease.slots
        segment = Segment(start, tokens[start:stop], guesses.tree, scored + chooses, *state, long, sequence.adapter)
        return _Part(sequence, segment, guesses, row, scored)

    def _take(self, part: _Part, choices: list[Choice], path: list[int]) -> Ending | None:
        sequence, segment, guesses, row, scored = part
        lease, trunk = sequence.lease, len(segment.trunk)
        assert lease
        read_all = segment.start + trunk == len(sequence.tokens)
        if sequence.scores:
            self._score(part, choices, read_all)
        if segment.wanted == scored:
            self.cache.commit(lease, sequence.tokens, trunk)
            return "length" if read_all else None

        root = row + scored
        ending = self._descend(sequence, guesses, choices, root, path)
        if path and path[-1] != len(path) - 1:
            self.runner.state.move(self.cache.moves(lease, trunk, path))
        self.cache.commit(lease, sequence.tokens, trunk, path)
        if sequence.cursor:  # the grammar has the last word on how the answer ends
            sequence.cursor.take(sequence.tokens[-1], ending, guesses.places[path[-1]] if path else None)
            self._masking.unsettled[sequence] = self.scheduler.group_of[sequence]
        elif ending:
            return ending
        if not ending:
            sequence.listener.flush()
            if self.drafter:
                self.drafter.observe(sequence, guesses.tree, choices[root : root + 1 + len(guesses.tree.tokens)], path)
        return None

    def _score(self, part: _Part, choices: list[Choice], read_all: bool) -> None:
        sequence, rows = part.sequence, range(part.row, part.row + part.scored)
        assert sequence.scores
        if sequence.logits is not None:
            first = sequence.skippable
            sequence.logits[first : first + len(rows)] = self.runner.outputs["logits"][rows.start : rows.stop]
        sequence.scores += [self._token(sequence, choices, row, guessed=False) for row in rows]
        if read_all:
            scores, sequence.scores = sequence.scores[: len(sequence.tokens)], None
            sequence.listener.scored(scores)

    def _descend(
        self, sequence: Sequence, guesses: Guesses, choices: list[Choice], root: int, path: list[int]
    ) -> Ending | None:
        """Take the trunk's token, and go on down the tree for as long as a guess was that token."""
        tokens, parents = guesses.tree
        sequence.steps += 1
        sequence.guesses += len(tokens)
        children = {guess: index for index, guess in enumerate(zip(tokens, parents, strict=True))} if tokens else {}
        node = -1
        while True:
            row = root + node + 1
            child = children.get((choices[row].token, node))
            ending = sequence.accept(self._token(sequence, choices, row, guessed=child is not None))
            if ending or child is None:
                return ending
            path.append(node := child)

    def _token(self, sequence: Sequence, choices: list[Choice], row: int, *, guessed: bool) -> Token:
        choice, alternatives = choices[row], sequence.job.logprobs
        if choice.token == NOT_FINITE:
            raise ModelError("the model's logits are not finite numbers: its weights are damaged")
        if choice.token < 0:
            raise RequestError("logit_bias bans every token that may come next", "logit_bias")
        if alternatives is None:
            return Token(choice.token, guessed)
        return Token(choice.token, guessed, choice.logprob, self._sampler.alternatives(row, alternatives))


def _release(sampler: Sampler, drafter: Drafter | None, sequence: Sequence) -> None:
    sampler.release(sequence)
    if drafter:
        drafter.release(sequence)


def _progress_of(parts: list[_Part], paths: list[list[int]]) -> list[Progress]:
    progress, first = [], 0
    for (sequence, segment, _, row, _), path in zip(parts, paths, strict=True):
        guesses = first + len(segment.trunk)
        if sequence.lease:
            rows = [*range(first, guesses), *(guesses + node for node in path)]
            wanted = row + segment.wanted + rows[-1] - guesses if segment.wanted else None
            progress.append(Progress(sequence, segment.start, rows, wanted))
        first = guesses + len(segment.tree.tokens)
    return progress
