"""One step: pack a batch, run it in one native call, and hand out its tokens."""

import time
from collections.abc import Callable
from typing import NamedTuple

from canter.decoding.drafter import Drafter
from canter.decoding.sampler import Sampler
from canter.devices.device import Device
from canter.engine.cache import Cache
from canter.engine.job import Ending, Token
from canter.engine.scheduler import Scheduler
from canter.engine.sequence import Sequence
from canter.errors import ModelError, RequestError
from canter.graph.batch import MAX_ROWS, Segment, Tree
from canter.kernels.sampling import ALL_BANNED, NOT_FINITE, Choice
from canter.runtime import Program
from canter.runtime.recorder import Recorder

_NO_GUESSES = Tree()


class _Part(NamedTuple):
    sequence: Sequence
    segment: Segment
    row: int  # its first among the wanted rows
    scored: int  # wanted rows that only score the prompt
    chooses: bool


class Stepper:
    def __init__(
        self, program: Program, device: Device, cache: Cache, scheduler: Scheduler, drafter: Drafter,
        end: Callable[[Sequence, Ending | Exception], None],
    ) -> None:  # fmt: skip
        self._program, self._cache, self._scheduler, self.drafter, self._end = program, cache, scheduler, drafter, end
        self._sampler = Sampler(program.logits, program.inputs)
        self.launches = [*program.launches, *self._sampler.launches]
        self._run = device.bind(self.launches)
        self.recorder: Recorder | None = None

    def step(self) -> None:
        start = time.perf_counter()
        parts = self._pack()
        if not parts:
            return
        self._program.write(batch := [part.segment for part in parts])
        if recorder := self.recorder:
            recorder.run(batch)
        else:
            self._run()
        choices = self._sampler.choices()
        for part in parts:
            try:
                ending: Ending | Exception | None = self._take(part, choices)
            except Exception as error:  # a listener's or a grammar's, which is no other job's concern
                ending = error
            if ending:
                self._end(part.sequence, ending)
        if all(len(part.segment.trunk) == part.segment.wanted == 1 for part in parts):
            self.drafter.timed(len(parts), len(choices), time.perf_counter() - start)

    def _pack(self) -> list[_Part]:
        trunks = self._scheduler.trunks()
        rows = sum(trunks.values())
        flowing = [sequence for sequence in trunks if sequence.completion_tokens and sequence.pending == 1]
        trees: dict[Sequence, Tree] = {}
        if flowing and not self._scheduler.waiting:  # otherwise memory or rows are short
            proposed = self.drafter.propose([sequence.answer for sequence in flowing], rows, MAX_ROWS - rows)
            trees = dict(zip(flowing, proposed, strict=True))
        self._sampler.clear()
        parts, row = [], 0
        for sequence, trunk in trunks.items():
            try:
                part = self._part(sequence, trunk, trees.get(sequence, _NO_GUESSES), row)
            except RequestError as error:
                self._end(sequence, error)
                continue
            if part:
                parts.append(part)
                row += part.segment.wanted + len(part.segment.tree.tokens)
        return parts

    def _part(self, sequence: Sequence, trunk: int, tree: Tree, row: int) -> _Part | None:
        lease, answer = sequence.lease, sequence.answer
        if not lease:
            return None  # preempted for an older sequence
        start, stop = lease.length, lease.length + trunk
        chooses = stop == len(answer.tokens) < answer.limit
        masks: list[int] = []
        if chooses and answer.constraint:
            tree, masks = self._sampler.constrain(answer.constraint, tree)
        if not (tree.tokens and self._cache.reserve(lease, trunk, len(tree.tokens))):
            tree = _NO_GUESSES
            if not self._scheduler.make_room(sequence, trunk):
                return None
        scored = 0
        if sequence.scores:
            first = min(max(start, sequence.skippable), stop)
            scored = stop - first - chooses
            # The prompt's last row has no token to score, but its logits may be wanted.
            self._sampler.score(answer, [*answer.tokens[first + 1 : stop + 1], 0][:scored])
        if chooses:
            self._sampler.choose(answer, tree, masks)
        segment = Segment(
            start, answer.tokens[start:stop], tree, scored + chooses, lease.tables, lease.slots, answer.long
        )
        return _Part(sequence, segment, row, scored, chooses)

    def _take(self, part: _Part, choices: list[Choice]) -> Ending | None:
        sequence, segment, row, scored, chooses = part
        assert sequence.lease
        trunk, tree = len(segment.trunk), segment.tree
        read_all = segment.start + trunk == len(sequence.tokens)
        if sequence.scores:
            self._score(part, choices, read_all)
        path: list[int] = []
        ending: Ending | None = "length" if read_all else None
        if chooses:
            ending = self._follow(sequence, tree, choices, row + scored, path)
        rows = [*range(trunk), *(trunk + node for node in path)]
        if path and path[-1] != len(path) - 1:
            self._program.move(self._cache.moves(sequence.lease, rows))
        self._cache.commit(sequence.lease, sequence.tokens, rows)
        if chooses and not ending:
            sequence.job.listener.flush()
            self.drafter.observe(
                sequence.answer, tree, choices[row + scored : row + scored + 1 + len(tree.tokens)], path
            )
            if sequence.answer.long != segment.long:
                self._scheduler.set_aside(sequence)
        return ending

    def _score(self, part: _Part, choices: list[Choice], read_all: bool) -> None:
        sequence, rows = part.sequence, range(part.row, part.row + part.scored)
        assert sequence.scores
        if sequence.logits is not None:
            first = sequence.skippable
            sequence.logits[first : first + len(rows)] = self._program.logits[rows.start : rows.stop]
        sequence.scores += [self._token(sequence, choices, row, guessed=False) for row in rows]
        if read_all:
            scores, sequence.scores = sequence.scores[: len(sequence.tokens)], None
            sequence.job.listener.scored(scores)

    def _follow(
        self, sequence: Sequence, tree: Tree, choices: list[Choice], root: int, path: list[int]
    ) -> Ending | None:
        """Take the trunk's token, and go on down the tree for as long as a guess was that token."""
        sequence.steps += 1
        sequence.guesses += len(tree.tokens)
        children, node = {guess: index for index, guess in enumerate(zip(*tree, strict=True))}, -1
        while True:
            child = children.get((choices[root + node + 1].token, node))
            ending = sequence.accept(self._token(sequence, choices, root + node + 1, guessed=child is not None))
            if ending or child is None:
                return ending
            path.append(node := child)

    def _token(self, sequence: Sequence, choices: list[Choice], row: int, *, guessed: bool) -> Token:
        choice, alternatives = choices[row], sequence.job.sampling.logprobs
        if choice.token == NOT_FINITE:
            raise ModelError("the model's logits are not finite numbers: its weights are damaged")
        if choice.token == ALL_BANNED:
            raise RequestError("logit_bias bans every token that may come next", "logit_bias")
        if alternatives is None:
            return Token(choice.token, guessed)
        return Token(choice.token, guessed, choice.logprob, self._sampler.alternatives(row, alternatives))
