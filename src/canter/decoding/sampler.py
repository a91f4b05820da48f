"""The last stages of a step, which turn each wanted row's logits into a token."""

import struct
from array import array
from collections import abc
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from canter.compiler.memory import record_format
from canter.decoding.constraints import Guesses
from canter.decoding.job import Alternatives
from canter.decoding.limits import MAX_LOGPROBS
from canter.decoding.sequence import Sequence
from canter.devices.device import Launch
from canter.kernels import logits as processors
from canter.kernels import sampling
from canter.kernels.logits import Rule, Sampling, padded
from canter.kernels.sampling import Choice
from canter.kernels.scans import Ranked
from canter.runtime import Program

_RULE, _SAMPLING, _CHOICE = (struct.Struct(record_format(record)) for record in (Rule, Sampling, Choice))
_RANKED = np.dtype(list(zip(Ranked._fields, record_format(Ranked), strict=True)))
_BIAS = np.dtype([("token", np.int32), ("bias", np.float32)])


class RuleTable:
    """How each wanted row's token is chosen, where kernels read it. Before a step: `clear`, then add the rows."""

    def __init__(self, program: Program) -> None:
        self._device, logits, batch = program.device, program.outputs["logits"], program.batch
        self._mask_bytes = padded(logits.width) // 8
        sizes = _RULE.size, _SAMPLING.size, self._mask_bytes
        self._buffers = rules, samplings, masks = [self._device.share(batch.max_rows * size) for size in sizes]
        self._rules, self._samplings, self._masks = rules.bytes.data, samplings.bytes.data, masks.bytes.data
        self._masks_address, self.samplings = masks.address, samplings.address
        self.arguments = [batch.wanted_count, rules.address, *logits.place]  # which every processor starts with
        self.rows = 0

    def clear(self) -> None:
        self.rows = 0

    def add(self, rule: Rule, sampling: Sampling, mask: bytes | None = None) -> None:
        address = 0
        if mask is not None:
            start, size = self.rows * self._mask_bytes, self._mask_bytes
            self._masks[start : start + size] = mask[:size].ljust(size, b"\0")
            address = self._masks_address + start
        self.add_packed(_RULE.pack(address, *rule[1:]), _SAMPLING.pack(*sampling), 1)

    def add_packed(self, rule: bytes, sampling: bytes, rows: int) -> None:
        start, self.rows = self.rows, self.rows + rows
        self._rules[start * len(rule) : self.rows * len(rule)] = rule * rows
        self._samplings[start * len(sampling) : self.rows * len(sampling)] = sampling * rows

    def with_history(self, rule: Rule, tokens: "array[int]") -> Rule:
        address = self._device.lend(tokens.buffer_info()[0], 4 * len(tokens))
        return rule._replace(history=address, history_length=len(tokens))

    def with_biases(self, rule: Rule, biases: NDArray[np.void]) -> Rule:
        return rule._replace(bias=self._device.lend(biases.ctypes.data, biases.nbytes), bias_count=len(biases))


class _Kept(NamedTuple):
    """What is the same in all of a sequence's steps."""

    rule: Rule
    biases: NDArray[np.void]
    packed: tuple[bytes, bytes] | None  # its rule and its sampling, if that is all that its rows need


class Sampler:
    """Every row's rule, masks included, is ready before the step, so that a whole tree is sampled in the same call.

    Before each step: clear the `rules`, then `score` or `choose` for the wanted rows in order. After it: `choices`.
    """

    def __init__(self, program: Program) -> None:
        device, vocabulary, batch = program.device, program.outputs["logits"].width, program.batch
        self.rules = RuleTable(program)
        choices = device.share(batch.max_rows * _CHOICE.size)
        alternatives = device.share(batch.max_rows * MAX_LOGPROBS * _RANKED.itemsize)
        logprobs = device.reserve(batch.max_rows * 4 * padded(vocabulary), huge=False)
        self._buffers, self._choices = (choices, alternatives, logprobs), choices.bytes.data
        self._alternatives = alternatives.bytes.view(_RANKED).reshape(batch.max_rows, MAX_LOGPROBS)
        self._kept: dict[Sequence, _Kept] = {}

        rows, size = self.rules.arguments, {"vocabulary": vocabulary}
        settings = [*rows, self.rules.samplings, batch.wanted, batch.rows]
        measure = sampling.measure_logits(**size, most_alternatives=MAX_LOGPROBS)
        self.launches = [
            Launch(measure, [*rows, choices.address, alternatives.address, logprobs.address]),
            Launch(processors.apply_bias(), rows),
            Launch(processors.apply_penalties(**size), settings),
            Launch(processors.apply_bitmask(**size), rows),
            Launch(sampling.choose_tokens(**size), [*settings, choices.address, logprobs.address]),
        ]

    def score(self, sequence: Sequence, tokens: abc.Sequence[int]) -> None:
        """Rows that only report the logprob of a token that is already known. Their logits stay as they are."""
        for token in tokens:
            self.rules.add(Rule(given=token, logprobs=_logprobs_of(sequence)), Sampling())

    def choose(self, sequence: Sequence, guesses: Guesses) -> None:
        """The rows of the sequence's last token and of its guesses."""
        rule, biases, packed = self._kept.get(sequence) or self._keep(sequence)
        rows = 1 + len(guesses.tree.tokens)
        if packed:
            self.rules.add_packed(*packed, rows)
            return
        if sequence.job.sampling.penalizes:
            rule = self.rules.with_history(rule, sequence.tokens)
        if len(biases):
            rule = self.rules.with_biases(rule, biases)
        for mask in [sequence.cursor.mask, *guesses.masks] if sequence.cursor else [None] * rows:
            self.rules.add(rule, sequence.job.sampling, mask)

    def choices(self) -> list[Choice]:
        return list(map(Choice._make, _CHOICE.iter_unpack(self._choices[: self.rules.rows * _CHOICE.size])))

    def alternatives(self, row: int, count: int) -> Alternatives:
        return Alternatives(self._alternatives[row, :count].astype(Alternatives.DTYPE).tobytes())

    def release(self, sequence: Sequence) -> None:
        self._kept.pop(sequence, None)

    def _keep(self, sequence: Sequence) -> _Kept:
        job = sequence.job
        rule = Rule(seed=job.signed_seed, prompt_length=sequence.prompt_length, logprobs=_logprobs_of(sequence))
        varies = job.sampling.penalizes or job.logit_bias or sequence.cursor
        packed = None if varies else (_RULE.pack(*rule), _SAMPLING.pack(*job.sampling))
        kept = self._kept[sequence] = _Kept(rule, np.array(list(job.logit_bias.items()), _BIAS), packed)
        return kept


def _logprobs_of(sequence: Sequence) -> int:
    return -1 if sequence.job.logprobs is None else sequence.job.logprobs
