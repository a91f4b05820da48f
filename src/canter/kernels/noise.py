"""The random numbers that pick tokens: one for each seed, position and token.

Each token waits an exponential time over its weight, and the first to arrive wins. That is the same as adding Gumbel
noise to the logits. No history enters the numbers, so no guess can change them, and a drafter that uses the same ones
tends to pick the same token (Daliri, Musco and Suresh, 2024).
"""

from canter.compiler.language import *
from canter.kernels.math import log, log_one_minus

_GOLDEN = 0x9E3779B97F4A7C15


class Noise:
    """Of one position."""

    def __init__(self, seed: Value, position: Value) -> None:
        key = _mix64(_mix64(seed.view(u64)) + position.view(u64) * _GOLDEN)
        self._low, self._high = key.to(u32), (key >> 32).to(u32)

    def least_wait(self, tokens: Value) -> Value:
        """A little less than `wait`, and far cheaper."""
        return (self._bits(tokens) >> 1).view(i32).to(f32) * (0.99 * 2.0**-31)

    def wait(self, tokens: Value) -> Value:
        """−ln(1 − u) for a uniform u of 32 bits, accurate at both ends: unlikely tokens win only by short waits."""
        bits = self._bits(tokens)
        uniform, rest = ((each.to(f32) + 0.5) * 2.0**-32 for each in (bits, ~bits))
        return -where(uniform < 0.5, log_one_minus(uniform), log(rest))

    def _bits(self, tokens: Value) -> Value:
        return _mix32(_mix32(tokens.to(u32) ^ self._low) + self._high)


def _mix64(bits: Value) -> Value:
    """The output function of SplitMix64."""
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    return bits ^ bits >> 31


def _mix32(bits: Value) -> Value:
    """The finalizer of MurmurHash3."""
    bits = (bits ^ bits >> 16) * 0x85EBCA6B
    bits = (bits ^ bits >> 13) * 0xC2B2AE35
    return bits ^ bits >> 16
