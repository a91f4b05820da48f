"""A sequence as samplers and drafters see it."""

from array import array
from collections.abc import Sequence

from canter.decoding.settings import Constraint, Sampling

_WORD = (1 << 64) - 1


class Answer:
    """A prompt with its answer so far. The engine adds the tokens."""

    def __init__(
        self,
        prompt: Sequence[int],
        limit: int,
        sampling: Sampling,
        constraint: Constraint | None,
        end_tokens: frozenset[int],
        short_length: int | None = None,
    ) -> None:
        self.tokens = array("i", prompt)
        self.prompt_length = len(prompt)
        self.limit = limit  # on the length of `tokens`
        self.sampling, self.constraint, self.end_tokens = sampling, constraint, end_tokens
        self._stream = _mix(sampling.seed & _WORD)
        self.short_length = short_length or limit  # see `StateLayout`

    @property
    def long(self) -> bool:
        return len(self.tokens) > self.short_length

    def uniform(self, position: int) -> float:
        """The random number that picks the token at `position`. No history enters it, so no guess can change it."""
        return (_mix((self._stream + position * 0x9E3779B97F4A7C15) & _WORD) >> 11) * 2.0**-53


def _mix(bits: int) -> int:
    """The output function of SplitMix64."""
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _WORD
    return bits ^ bits >> 31
