"""Formats in which an index picks the magnitudes of four or eight weights from a codebook, and each has a sign bit.

Here a weight is a nibble, its sign above the rank of its magnitude, which `translate` turns into a code. Eight weights,
an octet, then fit a word, so that one gather finds them all: the first quad in the low nibbles, the second in the high.
"""

from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property, partial
from itertools import chain, islice, pairwise
from typing import ClassVar

import numpy as np

from canter.quant.bits import EACH_BYTE, bits, byte, permuted
from canter.quant.format import Block, Entries, Field, Quantized, Real, Word

EACH_NIBBLE = 0x11 * EACH_BYTE


def _nibble(weight: int) -> int:
    """The first bit of a weight's nibble in its octet's word."""
    return weight % 4 * 8 + weight // 4 * 4


def _eight_signs(word: Word) -> Word:
    """Move the signs of four octets to their weights' nibbles, the first octet's on top."""
    return permuted(word, lambda index: _nibble(index % 8) + 3 - index // 8)


def _seven_signs(word: Word) -> Word:
    """The same where an octet's last sign is the parity of the rest, and a scale takes the top nibble.

    Each nibble becomes the exclusive or of those up to it, so that `_with_parity` needs only one shift.
    """
    signs = permuted(word, lambda index: _nibble(index % 7) + 3 - index // 7, 28)
    for shift in (4, 8, 16):
        signs = signs ^ signs << shift
    return signs & 0x0FFFFFFF | word & 0xF0000000


def _with_parity(word: Word) -> Word:
    return word & 0x0FFFFFFF ^ word << 4


def _running_parity(word: Word) -> Word:
    """The same running parity, in the order of nibbles, for the seven signs on top of each half of a word."""
    for earlier, weight in pairwise(sorted(range(7), key=_nibble)):
        word = word ^ (word >> 9 + earlier & 0x10001) << 9 + weight
    return word


def _entries(name: str) -> Entries:
    """A word for each entry of a format's codebook, with the ranks of its weights in their nibbles."""
    from gguf import quants  # slow to import

    source = getattr(quants, name)
    source.init_grid()
    ranks = np.searchsorted(source.grid_map, source.grid.reshape(source.grid_shape))
    return np.asarray((ranks << [_nibble(weight) for weight in range(ranks.shape[1])]).sum(axis=1), np.uint32)


class ByGroup(Quantized):
    """A group's quads share their lookups, so a subclass writes `group_codes`."""

    size, rolled = 256, True

    def codes(self, block: Block, quad: int) -> Word:
        group, within = divmod(quad, self.group // 4)
        return next(islice(self.group_codes(block, group), within, None))


class Codebook(ByGroup):
    """Only an index's low byte is gathered by, since a byte takes one load. Its other bits name a page of 256 entries.

    Ranks leave half of a word unused, so pages come in pairs, `apart` bits from one another.
    """

    magnitudes: ClassVar[tuple[int, ...]]
    unit: ClassVar[float]  # of the block's scale
    paged: ClassVar[bool] = False
    apart: ClassVar[int]
    ranks: ClassVar[int]  # the mask of a pair's first page

    @abstractmethod
    def quads(self, block: Block, group: int) -> Iterator[Word]:
        """The group's nibbles, a byte each."""

    @abstractmethod
    def index(self, block: Block, group: int, entry: int) -> Word:
        """The low byte of the index of one of the group's entries."""

    def page(self, block: Block, group: int, entry: int) -> Word:
        """The rest of it, with any bits above."""
        raise NotImplementedError

    @abstractmethod
    def signs(self, block: Block, group: int) -> Word:
        """As `_eight_signs` leaves them."""

    @abstractmethod
    def stored_scale(self, block: Block, group: int) -> Word:
        """The four bits of the group's odd scale that vary, with any bits above."""

    def scale(self, block: Block) -> Real:
        return super().scale(block) * self.unit

    def group_scale(self, block: Block, group: int) -> Word:
        return (self.stored_scale(block, group) & 0xF) << 1 | 1

    def group_codes(self, block: Block, group: int) -> Iterator[Word]:
        table = tuple(self.zero + sign * magnitude for sign in (1, -1) for magnitude in (self.magnitudes * 3)[:8])
        return (block.translate(table, quad) for quad in self.quads(block, group))

    def entry(self, block: Block, group: int, entry: int) -> Word:
        """Its weights' ranks."""
        found, *others = block.gather(self._table, lambda row: self.index(row, group, entry))
        if not self.paged:
            return found
        page = self.page(block, group, entry)
        for other in others:
            found = found ^ (found ^ other) & 0 - (page >> 1 & 1)
        return found >> (page & 1) * self.apart & self.ranks

    @cached_property
    def _table(self) -> Entries:
        pages = _entries(self.name).reshape(-1, 256)
        return np.array((pages[::2] | pages[1::2] << self.apart if self.paged else pages).T, np.uint32)


class Quads(Codebook):
    """An entry is four weights, of eight magnitudes."""

    apart, ranks = 4, 7 * EACH_BYTE

    def index(self, block: Block, group: int, entry: int) -> Word:
        return byte(block.word("qs", 2 * group + entry // 4), entry % 4)

    def quads(self, block: Block, group: int) -> Iterator[Word]:
        signs = self.signs(block, group)
        for quad in range(8):
            yield self.entry(block, group, quad) | bits(signs, quad % 2 * 4 + 3 - quad // 2, 1, to=3)


class IQ3_XXS(Quads):
    magnitudes, unit = (2, 6, 10, 14, 18, 22, 26, 31), 0.5  # half of ggml's, so that sums stay longer in 16 bits
    highest, zero = 62, 31
    fields = (Field("d", 2), Field("qs", 4, 16), Field("signs", 4, 8, arrange=_seven_signs))

    def signs(self, block: Block, group: int) -> Word:
        return _with_parity(block.word("signs", group))

    def stored_scale(self, block: Block, group: int) -> Word:
        return block.word("signs", group) >> 28


class IQ3_S(Quads):
    magnitudes, unit = (1, 3, 5, 7, 9, 11, 13, 15), 1.0
    highest, zero = 30, 15
    paged = True
    fields = (
        Field("d", 2), Field("qs", 4, 16), Field("qh", 1, 8), Field("signs", 4, 8, arrange=_eight_signs),
        Field("scales", 4),
    )  # fmt: skip

    def page(self, block: Block, group: int, entry: int) -> Word:
        return block.word("qh", group) >> entry

    def signs(self, block: Block, group: int) -> Word:
        return block.word("signs", group)

    def stored_scale(self, block: Block, group: int) -> Word:
        return block.word("scales") >> block.number(4 * group)


class Octets(Codebook):
    """An entry is eight weights, of three magnitudes."""

    magnitudes, unit = (8, 25, 43), 0.125
    highest, zero = 86, 43
    apart, ranks = 2, 3 * EACH_NIBBLE

    def quads(self, block: Block, group: int) -> Iterator[Word]:
        signs = self.signs(block, group)
        for entry in range(self.group // 8):
            octet = self.entry(block, group, entry) | signs << entry & 8 * EACH_NIBBLE
            yield from (bits(octet, start, 4) for start in (0, 4))

    def stored_scale(self, block: Block, group: int) -> Word:
        return block.word("scales", group // 8) >> block.number(group % 8 * 4)


class IQ2_XXS(Octets):
    """A group is a word of indices and a word of signs, so group g's are 2g words past the first group's."""

    fields = (Field("d", 2), *chain.from_iterable(
        (Field(f"qs{group}", 4), Field(f"signs{group}", 4, arrange=_seven_signs)) for group in range(8)
    ))  # fmt: skip

    def index(self, block: Block, group: int, entry: int) -> Word:
        return byte(block.word("qs0", 2 * group), entry)

    def signs(self, block: Block, group: int) -> Word:
        return _with_parity(block.word("signs0", 2 * group))

    def stored_scale(self, block: Block, group: int) -> Word:
        return block.word("signs0", 2 * group) >> 28


class IQ2_XS(Octets):
    """Each half of a word is an index of nine bits below seven signs."""

    group, paged = 16, True
    fields = (Field("d", 2), Field("qs", 4, 16, arrange=_running_parity), Field("scales", 4, 2))

    def index(self, block: Block, group: int, entry: int) -> Word:
        return byte(block.word("qs", group), 2 * entry)

    def page(self, block: Block, group: int, entry: int) -> Word:
        return block.word("qs", group) >> 16 * entry + 8

    def signs(self, block: Block, group: int) -> Word:
        # The product is four copies of seven bits, which puts each bit in its weight's nibble in one of them.
        first, second = (
            (block.word("qs", group) >> 9 + 16 * entry & 0x7F) * (0x204081 << 3 - entry) & EACH_NIBBLE << 3 - entry
            for entry in range(2)
        )
        return (first | second) ^ (first | second) << 4


class IQ2_S(Octets):
    group, paged = 16, True
    fields = (
        Field("d", 2), Field("qs", 2, 16), Field("signs", 4, 8, arrange=_eight_signs), Field("qh", 4, 2),
        Field("scales", 4, 2),
    )  # fmt: skip

    def index(self, block: Block, group: int, entry: int) -> Word:
        return byte(block.word("qs", group), entry)

    def page(self, block: Block, group: int, entry: int) -> Word:
        return block.word("qh", group // 8) >> block.number(group % 8 * 4) >> 2 * entry

    def signs(self, block: Block, group: int) -> Word:
        return block.word("signs", group // 2) << block.number(group % 2 * 2)


class Ternary(ByGroup):
    """An entry is eight weights of −1, 0 or 1, with no signs apart. One more bit moves them an eighth up or down."""

    highest, zero = 18, 9  # in eighths

    @abstractmethod
    def index(self, block: Block, group: int, entry: int) -> Word:
        """Eleven bits."""

    @abstractmethod
    def down(self, block: Block, group: int, entry: int) -> Word:
        """That one bit, with any bits above."""

    def group_codes(self, block: Block, group: int) -> Iterator[Word]:
        for entry in range(self.group // 8):
            [ranks] = block.gather(self._table, partial(self.index, group=group, entry=entry))
            up = (self.down(block, group, entry) & 1) - 1 & 2 * EACH_BYTE
            yield from (bits(ranks, start, 2, to=3) | up for start in (0, 4))

    @cached_property
    def _table(self) -> Entries:
        return _entries(self.name)[:, None]


class IQ1_S(Ternary):
    """A group's `qh` is the top three bits of four indices, three bits of scale, and the bit that moves them all."""

    fields = (Field("d", 2), Field("qs", 4, 8), Field("qh", 2, 8))

    def index(self, block: Block, group: int, entry: int) -> Word:
        return byte(block.word("qs", group), entry) | (block.word("qh", group) >> 3 * entry & 7) << 8

    def down(self, block: Block, group: int, entry: int) -> Word:
        return block.word("qh", group) >> 15

    def scale(self, block: Block) -> Real:
        return super().scale(block) * 0.125

    def group_scale(self, block: Block, group: int) -> Word:
        return block.word("qh", group) >> 11 & 0xE | 1


class IQ1_M(Ternary):
    """An entry has a nibble of `qh`. Each of `scales` has four groups', below a nibble of the block's float16."""

    group = 16
    fields = (Field("qs", 2, 16), Field("qh", 1, 16), Field("scales", 2, 4))

    def index(self, block: Block, group: int, entry: int) -> Word:
        return byte(block.word("qs", group), entry) | (block.word("qh", group) >> 4 * entry & 7) << 8

    def down(self, block: Block, group: int, entry: int) -> Word:
        return block.word("qh", group) >> 4 * entry + 3

    def scale(self, block: Block) -> Real:
        return block.half(sum(block.word("scales", part) >> 12 << 4 * part for part in range(4))) * 0.125

    def group_scale(self, block: Block, group: int) -> Word:
        return (block.word("scales", group // 4) >> block.number(group % 4 * 3) & 7) << 1 | 1
