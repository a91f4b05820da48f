"""The random numbers that pick tokens. No history enters them, so no guess can change them."""

_WORD = (1 << 64) - 1


def stream_of(seed: int) -> int:
    return _mix(seed & _WORD)


def uniform(stream: int, position: int) -> float:
    return (_mix((stream + position * 0x9E3779B97F4A7C15) & _WORD) >> 11) * 2.0**-53


def _mix(bits: int) -> int:
    """The output function of SplitMix64."""
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _WORD
    return bits ^ bits >> 31
