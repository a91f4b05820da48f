"""Ways to take words apart, which the descriptions of formats share."""

from collections.abc import Callable

from canter.quant.format import Block, Word

EACH_BYTE = 0x01010101


def bits(word: Word, start: int, count: int, to: int = 0) -> Word:
    """From each byte of `word`, the `count` bits at `start`, moved to bit `to`."""
    moved = word >> (start - to) if start >= to else word << (to - start)
    return moved & (((1 << count) - 1 << to) * EACH_BYTE)


def byte(word: Word, index: int) -> Word:
    return word >> 8 * index & 0xFF


def signed_byte(word: Word, index: int) -> Word:
    return (byte(word, index) ^ 0x80) - 0x80


def nibbles(block: Block, quad: int, run: int = 4, field: str = "qs") -> Word:
    """Four-bit codes stored as the low nibbles of `run` words, then their high nibbles, and so on."""
    return bits(block.word(field, quad // (2 * run) * run + quad % run), quad // run % 2 * 4, 4)


def pairs(block: Block, quad: int, field: str, to: int = 0) -> Word:
    """Two-bit codes stored as the lowest pairs of bits in eight words, then their next pairs, and so on."""
    return bits(block.word(field, quad // 32 * 8 + quad % 8), quad // 8 % 4 * 2, 2, to)


def permuted(word: Word, place: Callable[[int], int], count: int = 32) -> Word:
    """The low `count` bits, each moved to its `place`."""
    return sum((word >> index & 1) << place(index) for index in range(count))


def _exchanged(word: Word, low: int, high: int) -> Word:
    """Each bit moved to the place whose number has its binary digits `low` and `high` exchanged."""
    rising = sum(1 << place for place in range(32) if place >> low & 1 and not place >> high & 1)
    distance = (1 << high) - (1 << low)
    differing = (word ^ word >> distance) & rising
    return word ^ differing ^ differing << distance


def bit_per_byte(word: Word) -> Word:
    """Move bit 4 × q + b to bit q of byte b, so that one shift finds a quad's four bits."""
    for digits in ((0, 2), (1, 3), (2, 4), (3, 4)):
        word = _exchanged(word, *digits)
    return word


def pair_per_byte(word: Word) -> Word:
    """The same for pairs of bits."""
    return _exchanged(_exchanged(word, 1, 3), 2, 4)


def trits(word: Word, place: int) -> Word:
    """Each byte is a fraction of 256. This is its digit in base 3 at `place` after the point."""
    lows = 0x00FF00FF  # every other byte, so that each has room for its product
    even, odd = (((word >> shift & lows) * 3**place & lows) * 3 for shift in (0, 8))
    return even >> 8 & lows | odd & lows << 8
