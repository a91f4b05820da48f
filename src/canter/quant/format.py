"""The shape of a format's description.

A description uses only integer operators on 32-bit words and the methods of `Block`. So the same lines run on NumPy
arrays, where they decode a tensor, and on traced vectors, where they become a kernel's inner loop.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

Word: TypeAlias = Any  # unsigned 32-bit integers that wrap: a NumPy array or a traced vector
Real: TypeAlias = Any  # float32, likewise
Entries: TypeAlias = NDArray[np.uint32]  # [entries, 1 or 2 words]


@dataclass(frozen=True)
class Field:
    """`count` little-endian integers of `size` bytes. `arrange` rewrites each one at load, to save work in a step."""

    name: str
    size: int
    count: int = 1
    arrange: Callable[[Word], Word] | None = None


class Block(Protocol):
    """One block of each of several rows."""

    def word(self, field: str, index: int = 0) -> Word:
        """An element of a field, zero-extended."""

    def number(self, index: int) -> Word:
        """An index, which may be traced, as an operand for words."""

    def half(self, word: Word) -> Real:
        """The float16 whose bits are the low half of `word`."""

    def single(self, word: Word) -> Real:
        """The float32 whose bits are `word`."""

    def translate(self, table: tuple[int, ...], quad: Word) -> Word:
        """Each byte of `quad`, which must be below 16, replaced by its entry in `table`."""

    def gather(self, table: Entries, index: Callable[["Block"], Word]) -> list[Word]:
        """The words of each row's entry of `table`, at the place that `index` reads from its block."""

    def real(self, word: Word) -> Real:
        """The number that `word` is in two's complement."""


class Format(ABC):
    """A row is a run of blocks, each of which holds `size` weights in `fields`."""

    size: ClassVar[int]
    fields: ClassVar[tuple[Field, ...]]

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def block_bytes(self) -> int:
        return sum(field.size * field.count for field in self.fields)

    def row_bytes(self, columns: int) -> int:
        return columns // self.size * self.block_bytes

    def locate(self, name: str) -> tuple[Field, int]:
        """A field and its offset in the block."""
        offset = 0
        for field in self.fields:
            if field.name == name:
                return field, offset
            offset += field.size * field.count
        raise KeyError(name)

    def __repr__(self) -> str:
        return self.name


class Float(Format):
    """One weight a block."""

    size = 1

    @abstractmethod
    def value(self, block: Block) -> Real: ...


class Quantized(Format):
    """weight = scale × group_scale × (code − zero) + offset × group_offset

    Codes are unsigned. Each `group` of them shares the two integer factors, and the block shares the two real ones.
    A format has a zero point or an offset, never both; and it has integer factors only if it has several groups.
    """

    group: ClassVar[int] = 32
    highest: ClassVar[int]  # the largest code, which decides how long a sum can stay in 16 bits
    zero: ClassVar[int] = 0
    rolled: ClassVar[bool] = False  # `group` may be a traced number, so kernels loop over groups and stay short

    @property
    def groups(self) -> int:
        return self.size // self.group

    @property
    def span(self) -> int:
        """How many activations are quantized together."""
        return self.size

    def factors(self, block: Block, group: int) -> tuple[Real, Real]:
        """What a group's codes, less the zero point, are multiplied by, and what is then added."""
        scale, offset = self.scale(block), 0.0 if self.zero else self.offset(block)
        if self.groups > 1:
            scale = scale * block.real(self.group_scale(block, group))
            offset = offset if self.zero else offset * block.real(self.group_offset(block, group))
        return scale, offset

    @abstractmethod
    def codes(self, block: Block, quad: int) -> Word:
        """Codes 4 × quad to 4 × quad + 3, a byte each."""

    def group_codes(self, block: Block, group: int) -> Iterator[Word]:
        """A group's quads in order, each computed only when it is asked for."""
        return (self.codes(block, group * self.group // 4 + quad) for quad in range(self.group // 4))

    def scale(self, block: Block) -> Real:
        return block.half(block.word("d"))

    def offset(self, block: Block) -> Real:
        raise NotImplementedError

    def group_scale(self, block: Block, group: int) -> Word:
        """In two's complement, and no wider than a byte."""
        raise NotImplementedError

    def group_offset(self, block: Block, group: int) -> Word:
        raise NotImplementedError


class Separate(Quantized):
    """weight = own_scale × (code − zero)

    Each group has a real scale, and so is a sum of its own. That frees the activations from the block's size.
    """

    span = 32

    def own_scale(self, block: Block, group: int) -> Real:
        return self.scale(block)

    def factors(self, block: Block, group: int) -> tuple[Real, Real]:
        return self.own_scale(block, group), 0.0
