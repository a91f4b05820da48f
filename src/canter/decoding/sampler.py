"""The last stages of a step, which turn each wanted row's logits into a token."""

import struct
from collections.abc import Sequence
from contextlib import suppress
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from canter.compiler.memory import record_format
from canter.decoding.answer import Answer
from canter.decoding.settings import MAX_LOGPROBS, Constraint
from canter.devices.device import Launch
from canter.errors import RequestError
from canter.graph.batch import MAX_ROWS, Tree
from canter.kernels import logits as processors
from canter.kernels import sampling
from canter.kernels.logits import Rule, padded
from canter.kernels.sampling import Choice
from canter.kernels.scans import Ranked
from canter.runtime.buffers import Logits
from canter.runtime.inputs import Inputs

_RULE, _CHOICE, _RANKED = (struct.Struct(record_format(record)) for record in (Rule, Choice, Ranked))
_BIAS = np.dtype([("token", np.int32), ("bias", np.float32)])
_AS_THEY_ARE = (0, 0, 0.0, 0.0, 1.0, 0, 0.0, 0, 1.0, 0.0)


class Sampler:
    """Every row's rule, masks included, is ready before the step, so that a whole tree is sampled in the same call.

    Before each step: `clear`, then `score` or `choose` for the wanted rows in order. After it: `choices`.
    """

    def __init__(self, logits: Logits, inputs: Inputs) -> None:
        self._device, vocabulary = logits.device, logits.vocabulary
        self._mask_bytes = padded(vocabulary) // 8
        sizes = _RULE.size, _CHOICE.size, MAX_LOGPROBS * _RANKED.size, self._mask_bytes
        self._buffers = rules, choices, alternatives, masks = [self._device.share(MAX_ROWS * size) for size in sizes]
        self._logprobs = logprobs = self._device.reserve(MAX_ROWS * 4 * padded(vocabulary), huge=False)
        self._rules, self._choices, self._alternatives, self._masks = (each.bytes.data for each in self._buffers)
        self._mask_address = masks.address
        self._settings: WeakKeyDictionary[Answer, tuple[NDArray[np.void], tuple[float, ...]]] = WeakKeyDictionary()
        self._rows = self._masks_used = 0
        rows, size = [inputs.wanted_count, rules.address, *logits.place], {"vocabulary": vocabulary}
        measure = sampling.measure_logits(**size, most_alternatives=MAX_LOGPROBS)
        self.launches = [
            Launch(measure, [*rows, choices.address, alternatives.address, logprobs.address]),
            Launch(processors.apply_bias(), rows),
            Launch(processors.apply_penalties(**size), [*rows, inputs.wanted, inputs.rows]),
            Launch(processors.apply_bitmask(**size), rows),
            Launch(sampling.choose_tokens(**size), [*rows, choices.address, logprobs.address]),
        ]

    def clear(self) -> None:
        self._rows = self._masks_used = 0

    def constrain(self, constraint: Constraint, tree: Tree) -> tuple[Tree, list[int]]:
        """Drop the guesses that the grammar forbids or ends at. Give the mask of the trunk and of each that is left."""
        masks, kept = [self._write_mask(constraint)], {-1: (-1, constraint)}
        tokens: list[int] = []
        parents: list[int] = []
        for index, (token, parent) in enumerate(zip(*tree, strict=True)):
            if parent not in kept or not self._masks[masks[kept[parent][0] + 1] + token // 8] >> token % 8 & 1:
                continue
            with suppress(RequestError):  # a dead end is the answer's concern only if the answer goes there
                state = kept[parent][1].copy()
                state.advance(token)
                if not state.complete():
                    masks.append(self._write_mask(state))
                    kept[index] = len(tokens), state
                    tokens.append(token)
                    parents.append(kept[parent][0])
        return Tree(tokens, parents), [self._mask_address + offset for offset in masks]

    def score(self, answer: Answer, tokens: Sequence[int]) -> None:
        """Rows that only report the logprob of a token that is already known. Their logits stay as they are."""
        for token in tokens:
            self._add(token, 0.0, 0, 0, 0, 0, *_AS_THEY_ARE, self._settings_of(answer)[1][-1])

    def choose(self, answer: Answer, tree: Tree, masks: Sequence[int]) -> None:
        """The rows of the answer's last token and of its guesses."""
        (biases, settings), options, length = self._settings_of(answer), answer.sampling, len(answer.tokens)
        penalized = options.presence_penalty or options.frequency_penalty or options.repetition_penalty != 1
        history = self._device.lend(answer.tokens.buffer_info()[0], 4 * length) if penalized else 0
        bias = self._device.lend(biases.ctypes.data, biases.nbytes) if len(biases) else 0
        positions = [length]
        for parent in tree.parents:
            positions.append(positions[parent + 1] + 1)
        for row, position in enumerate(positions):
            uniform = answer.uniform(position) if options.temperature else 0.0
            self._add(-1, uniform, masks[row] if masks else 0, history, length, answer.prompt_length, bias, *settings)

    def choices(self) -> list[Choice]:
        return list(map(Choice._make, _CHOICE.iter_unpack(self._choices[: self._rows * _CHOICE.size])))

    def alternatives(self, row: int, count: int) -> tuple[tuple[int, float], ...]:
        start = row * MAX_LOGPROBS * _RANKED.size
        return tuple(_RANKED.iter_unpack(self._alternatives[start : start + count * _RANKED.size]))

    def _add(self, *rule: float) -> None:
        _RULE.pack_into(self._rules, self._rows * _RULE.size, *rule)
        self._rows += 1

    def _write_mask(self, constraint: Constraint) -> int:
        offset = self._masks_used * self._mask_bytes
        assert self._masks_used < MAX_ROWS
        constraint.write_mask(self._mask_address + offset, self._mask_bytes)
        self._masks_used += 1
        return offset

    def _settings_of(self, answer: Answer) -> tuple[NDArray[np.void], tuple[float, ...]]:
        """The biases and the end of a `Rule`, which are the same in every step."""
        if answer not in self._settings:
            options = answer.sampling
            bias = np.array(list(options.logit_bias.items()), _BIAS)
            self._settings[answer] = bias, (
                len(bias),
                options.presence_penalty, options.frequency_penalty, options.repetition_penalty,
                answer.limit if options.repetition_window is None else min(options.repetition_window, answer.limit),
                options.temperature, min(options.top_k, 1 << 31), options.top_p, options.min_p,
                -1 if options.logprobs is None else options.logprobs,
            )  # fmt: skip
        return self._settings[answer]
