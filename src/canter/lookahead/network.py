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


class Guesser:
    """A runner whose tail turns logits into beliefs, by each sequence's own settings and noise."""

    def __init__(self, program: Program, *, ahead: int, vocabulary: int, ids: NDArray[np.int32] | None = None) -> None:
        """A row predicts the token `ahead` positions after its own, among `vocabulary`, which is the model's.

        `ids`, if the network has a vocabulary of its own, has the model's id for each logit.
        """
        device, batch, logits = program.device, program.batch, program.outputs["logits"]
        self._rules, self._vocabulary, self._mapped = RuleTable(program), vocabulary, ids is not None
        self._guesses = device.share(batch.max_rows * CONTENDERS * _RANKED.size)
        table = 0
        if ids is not None:
            device.write(table := device.allocate(4 * len(ids)), ids.astype(np.int32).tobytes())
        rows, size = self._rules.arguments, {"vocabulary": logits.width}
        settings = [*rows, self._rules.samplings, batch.wanted, batch.rows]
        weigh = weigh_guesses(**size, mapped=self._mapped, ahead=ahead)
        tail = [Launch(weigh, [*settings, table, self._guesses.address])]
        if not self._mapped:  # penalties and masks are by the model's ids
            tail[:0] = (
                Launch(processors.apply_penalties(**size), settings),
                Launch(processors.apply_bitmask(**size), rows),
            )
        self.runner = Runner(program, tail)

    def ask(self, questions: abc.Sequence[Question]) -> dict[Sequence, Beliefs]:
        asked = [question for question in questions if question.segment.wanted]
        self._rules.clear()
        for sequence, _, history, first in asked:
            rule = Rule(seed=sequence.job.signed_seed, prompt_length=sequence.prompt_length)
            if sequence.job.sampling.penalizes:
                rule = self._rules.with_history(rule, history)
            self._rules.add(rule, sequence.job.sampling, sequence.cursor.mask if first and sequence.cursor else None)
        self.runner.run([question.segment for question in questions])
        size, guesses = CONTENDERS * _RANKED.size, self._guesses.bytes.data
        return {
            question.sequence: self._beliefs(guesses[row * size : (row + 1) * size])
            for row, question in enumerate(asked)
        }

    def _beliefs(self, contenders: memoryview) -> Beliefs:
        """A network that is damaged gives chances that are not numbers, and so no beliefs."""
        likely = [
            each for each in _RANKED.iter_unpack(contenders) if each[1] > LEAST_BELIEF and each[0] < self._vocabulary
        ]
        return sorted(likely, key=itemgetter(1), reverse=True)[:MOST_BELIEFS]
