"""Drafters that run a network: what they have in common."""

import struct
from abc import ABC, abstractmethod
from array import array
from collections import abc
from operator import itemgetter
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from canter.compiler.memory import record_format
from canter.decoding.sampler import RuleTable
from canter.decoding.sequence import Sequence
from canter.devices.device import Launch
from canter.graph.batch import Segment
from canter.kernels import logits as processors
from canter.kernels.guessing import CONTENDERS, weigh_guesses
from canter.kernels.logits import Rule
from canter.kernels.scans import Ranked
from canter.lookahead.drafter import Progress
from canter.lookahead.trees import Path
from canter.runtime import Program, Runner

MOST_BELIEFS = 3
LEAST_BELIEF = 0.04
RECENT, MOST_RARE = 32, 0.2  # so many last tokens, and the share of them that may be missing from a short vocabulary

_RANKED = struct.Struct(record_format(Ranked))

Beliefs: TypeAlias = list[tuple[int, float]]  # tokens that may come next, with the network's own chances, best first


class Network(ABC):
    """It guesses a chain for each sequence, one token a run, and names rivals for each link."""

    @abstractmethod
    def predict(self, paths: abc.Mapping[Sequence, Path]) -> dict[Sequence, Beliefs]:
        """What follows each sequence and its path. The paths of a step begin empty, and grow by a token a call.

        A sequence is left out if there is no memory for it, or if the network has more of it to read than fits a run.
        """

    @abstractmethod
    def lag(self, sequence: Sequence) -> int:
        """The tokens that it must read before it can predict."""

    @abstractmethod
    def follow(self, progress: abc.Sequence[Progress]) -> None:
        """See `Drafter`."""

    @abstractmethod
    def release(self, sequence: Sequence) -> None:
        """See `Drafter`."""


class Question(NamedTuple):
    """A segment for the network. If it has a wanted row, that gets beliefs."""

    sequence: Sequence
    segment: Segment
    history: "array[int]"  # for the penalties, in the network's own ids
    first: bool  # of a chain, so that the sequence's mask applies
    lag: int = 0  # see `Rule`


class Guesser:
    """A network's runners, whose tails turn logits into beliefs by each sequence's own settings and noise."""

    def __init__(
        self, programs: abc.Sequence[Program], *, ahead: int, vocabulary: int, ids: NDArray[np.int32] | None = None
    ) -> None:
        """A row predicts the token `ahead` positions after its own, among `vocabulary`, which is the model's.

        A second program is the first with fewer logits. `ids` has the model's id for each logit, if those differ.
        """
        self.context, self.tokens, self.max_rows = programs[0].context, programs[0].tokens, programs[0].batch.max_rows
        device, self._vocabulary, table = programs[0].device, vocabulary, 0
        self._guesses = device.share(self.max_rows * CONTENDERS * _RANKED.size)
        if ids is not None:
            device.write(table := device.allocate(4 * len(ids)), ids.astype(np.int32).tobytes())
        self._runners = [self._runner_of(program, ahead, table) for program in programs]
        self.runner = self._runners[0][0]  # that ran last

    def ask(self, questions: abc.Sequence[Question], **inputs: NDArray[np.float32]) -> dict[Sequence, Beliefs]:
        asked = [question for question in questions if question.segment.wanted]
        self.runner, rules = self._runners[-1]
        if len(self._runners) > 1 and not all(self._is_common(each.history[-RECENT:]) for each in asked):
            self.runner, rules = self._runners[0]
        rules.clear()
        for sequence, _, history, first, lag in asked:
            rule = Rule(seed=sequence.job.signed_seed, prompt_length=sequence.prompt_length, lag=lag)
            if sequence.job.sampling.penalizes:
                rule = rules.with_history(rule, history)
            rules.add(rule, sequence.job.sampling, sequence.cursor.mask if first and sequence.cursor else None)
        for name, rows in inputs.items():
            self.runner.inputs[name].write(rows)
        self.runner.run([question.segment for question in questions])
        size, guesses = CONTENDERS * _RANKED.size, self._guesses.bytes.data
        return {each.sequence: self._beliefs(guesses[row * size : (row + 1) * size]) for row, each in enumerate(asked)}

    def _runner_of(self, program: Program, ahead: int, ids: int) -> tuple[Runner, RuleTable]:
        rules, size = RuleTable(program), {"vocabulary": program.outputs["logits"].width}
        settings = [*rules.arguments, rules.samplings, program.batch.wanted, program.batch.rows]
        tail = []
        if not ids:  # penalties and masks are by the model's ids
            tail.append(Launch(processors.apply_penalties(**size), settings))
            tail.append(Launch(processors.apply_bitmask(**size), rules.arguments))
        tail.append(
            Launch(weigh_guesses(**size, mapped=ids != 0, ahead=ahead), [*settings, ids, self._guesses.address])
        )
        return Runner(program, tail), rules

    def _is_common(self, tokens: "array[int]") -> bool:
        """Whether the runner with fewer logits has nearly all of these. In another language, it may have few."""
        common = self._runners[-1][0].outputs["logits"].width
        return len([token for token in tokens if token >= common]) <= MOST_RARE * len(tokens)

    def _beliefs(self, contenders: memoryview) -> Beliefs:
        """A network that is damaged gives chances that are not numbers, and so no beliefs."""
        likely = [
            each for each in _RANKED.iter_unpack(contenders) if each[1] > LEAST_BELIEF and each[0] < self._vocabulary
        ]
        return sorted(likely, key=itemgetter(1), reverse=True)[:MOST_BELIEFS]
