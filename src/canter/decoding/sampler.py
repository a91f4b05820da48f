"""The last stages of a step, which turn each wanted row's logits into a token."""

import struct
from collections import abc
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from canter.compiler.memory import record_format
from canter.decoding.constraints import Guesses
from canter.decoding.job import Alternatives
from canter.decoding.limits import MAX_LOGPROBS
from canter.decoding.noise import stream_of, uniform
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
_PLAIN = _SAMPLING.pack(*Sampling())


class _Kept(NamedTuple):
    """What is the same in all of a sequence's steps."""

    sampling: bytes
    rule: Rule
    biases: NDArray[np.void]
    stream: int
    fixed_rule: bytes | None  # if nothing in it changes from row to row


class Sampler:
    """Every row's rule, masks included, is ready before the step, so that a whole tree is sampled in the same call.

    Before each step: `clear`, then `score` or `choose` for the wanted rows in order. After it: `choices`.
    """

    def __init__(self, program: Program) -> None:
        self._device, logits, batch = program.device, program.outputs["logits"], program.batch
        self._mask_bytes = padded(logits.width) // 8
        sizes = _RULE.size, _SAMPLING.size, _CHOICE.size, MAX_LOGPROBS * _RANKED.itemsize, self._mask_bytes
        self._buffers = [self._device.share(batch.max_rows * size) for size in sizes]
        rules, samplings, choices, alternatives, masks = self._buffers
        self._rules, self._samplings, self._choices = rules.bytes.data, samplings.bytes.data, choices.bytes.data
        self._alternatives = alternatives.bytes.view(_RANKED).reshape(batch.max_rows, MAX_LOGPROBS)
        self._masks, self._masks_address = masks.bytes.data, masks.address
        self._logprobs = self._device.reserve(batch.max_rows * 4 * padded(logits.width), huge=False)
        self._kept: WeakKeyDictionary[Sequence, _Kept] = WeakKeyDictionary()
        self.rows = 0

        rows, size = [batch.wanted_count, rules.address, *logits.place], {"vocabulary": logits.width}
        measure = sampling.measure_logits(**size, most_alternatives=MAX_LOGPROBS)
        self.launches = [
            Launch(measure, [*rows, choices.address, alternatives.address, self._logprobs.address]),
            Launch(processors.apply_bias(), rows),
            Launch(processors.apply_penalties(**size), [*rows, samplings.address, batch.wanted, batch.rows]),
            Launch(processors.apply_bitmask(**size), rows),
            Launch(sampling.choose_tokens(**size), [*rows, samplings.address, choices.address, self._logprobs.address]),
        ]

    def clear(self) -> None:
        self.rows = 0

    def score(self, sequence: Sequence, tokens: abc.Sequence[int]) -> None:
        """Rows that only report the logprob of a token that is already known. Their logits stay as they are."""
        for token in tokens:
            self._add(_RULE.pack(*Rule(given=token, logprobs=_logprobs_of(sequence))), _PLAIN)

    def choose(self, sequence: Sequence, guesses: Guesses) -> None:
        """The rows of the sequence's last token and of its guesses."""
        kept = self._kept.get(sequence) or self._keep(sequence)
        if kept.fixed_rule:
            self._add(kept.fixed_rule, kept.sampling, 1 + len(guesses.tree.tokens))
            return
        rule, length = kept.rule, len(sequence.tokens)
        if sequence.job.sampling.penalizes:
            history = self._device.lend(sequence.tokens.buffer_info()[0], 4 * length)
            rule = rule._replace(history=history, history_length=length)
        if len(kept.biases):
            rule = rule._replace(bias=self._device.lend(kept.biases.ctypes.data, kept.biases.nbytes))
        positions = [length]
        for parent in guesses.tree.parents:
            positions.append(positions[parent + 1] + 1)
        masks = [sequence.cursor.mask, *guesses.masks] if sequence.cursor else [None] * len(positions)
        for position, mask in zip(positions, masks, strict=True):
            own = _RULE.pack(uniform(kept.stream, position), self._place_mask(mask), *rule[2:])
            self._add(own, kept.sampling)

    def choices(self) -> list[Choice]:
        return list(map(Choice._make, _CHOICE.iter_unpack(self._choices[: self.rows * _CHOICE.size])))

    def alternatives(self, row: int, count: int) -> Alternatives:
        return Alternatives(self._alternatives[row, :count].astype(Alternatives.DTYPE).tobytes())

    def _add(self, rule: bytes, sampling: bytes, rows: int = 1) -> None:
        start, self.rows = self.rows, self.rows + rows
        self._rules[start * len(rule) : self.rows * len(rule)] = rule * rows
        self._samplings[start * len(sampling) : self.rows * len(sampling)] = sampling * rows

    def _place_mask(self, mask: bytes | None) -> int:
        """The address of the next row's."""
        if mask is None:
            return 0
        start, size = self.rows * self._mask_bytes, self._mask_bytes
        self._masks[start : start + size] = mask[:size].ljust(size, b"\0")
        return self._masks_address + start

    def _keep(self, sequence: Sequence) -> _Kept:
        job = sequence.job
        biases = np.array(list(job.logit_bias.items()), _BIAS)
        rule = Rule(prompt_length=sequence.prompt_length, bias_count=len(biases), logprobs=_logprobs_of(sequence))
        varies = job.sampling.temperature or job.sampling.penalizes or len(biases) or sequence.cursor
        kept = _Kept(
            sampling=_SAMPLING.pack(*job.sampling),
            rule=rule,
            biases=biases,
            stream=stream_of(job.seed),
            fixed_rule=None if varies else _RULE.pack(*rule),
        )
        self._kept[sequence] = kept
        return kept


def _logprobs_of(sequence: Sequence) -> int:
    return -1 if sequence.job.logprobs is None else sequence.job.logprobs
