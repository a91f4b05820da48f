"""A block of a strip of quantized weights, in the form that the dot product takes.

With a few tokens the inner loop unpacks the weights as it goes. With more, they are unpacked once into the first-level
cache. The two classes answer the same questions, so one loop serves both. A `vector` is a register's worth of rows.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from canter.compiler.language import *
from canter.kernels.panels import STRIP, Packed, PackedBlock
from canter.quant import Quantized, Separate


@dataclass(frozen=True)
class Unpacking:
    format: Quantized
    weights: Packed
    block: Index
    _begun: dict[int, tuple[int, Value, Iterator[Value]]] = field(default_factory=dict)  # each vector's latest quad

    def groups(self) -> Iterable[Any]:
        """Mostly unrolled, since each group's bits lie in other places."""
        if not self.format.rolled:
            return range(self.format.groups)
        together = 32 // self.format.group  # short groups share words
        return (turn * together + group for turn in loop(self.format.groups // together) for group in range(together))

    def codes(self, vector: Index, group: int, quad: int, plane: int) -> Value:
        """A group's quads share work, so they must be asked for in order. So do a quad's planes, if they are."""
        latest, codes, rest = self._begun.get(id(vector), (None, None, iter(())))
        if quad != latest or codes is None:
            rest = rest if quad else self.format.group_codes(self._rows(vector), group)
            codes = next(rest)
            self._begun[id(vector)] = quad, codes, rest
        return prepare_codes(codes, self.format.highest, plane)

    def group_scale(self, vector: Index, group: int) -> Value:
        return prepare_scale(self.format.group_scale(self._rows(vector), group))

    def group_factor(self, vector: Index, group: int) -> Value:
        """What multiplies the sum of the group's inputs; and in a separate group, its products too."""
        if isinstance(self.format, Separate):
            scale: Value = self.format.own_scale(self._rows(vector), group)
            return scale
        factor = self.format.group_scale if self.format.zero else self.format.group_offset
        return self._rows(vector).real(factor(self._rows(vector), group))

    def scale(self, vector: Index) -> Value:
        scale: Value = self.format.scale(self._rows(vector))
        return scale

    def offset(self, vector: Index) -> Value:
        offset: Value = self.format.offset(self._rows(vector))
        return offset

    def _rows(self, vector: Index) -> PackedBlock:
        return self.weights.vector(vector, self.block)


@dataclass(frozen=True)
class Unpacked:
    """Slots of a word for each row: the scale and the offset, then each group's codes and its factors."""

    format: Quantized
    memory: Ptr[u32]

    @staticmethod
    def words(format: Quantized) -> int:
        return (2 + format.groups * _group_slots(format)) * STRIP

    def fill(self, source: Unpacking) -> None:
        format = self.format
        for vector in loop(STRIP // target().lanes):
            if not isinstance(format, Separate):
                self._slot(vector, 0).store(0, source.scale(vector).view(u32))
            if not format.zero:
                self._slot(vector, 1).store(0, source.offset(vector).view(u32))
            for group in source.groups():
                for index, part in enumerate(_parts(source, vector, group)):
                    self._group_slot(vector, group, index).store(0, part)

    def groups(self) -> Iterable[Any]:
        return nonempty_loop(self.format.groups) if self.format.groups > 1 else [0]

    def codes(self, vector: Index, group: Index, quad: int, plane: int) -> Value:
        return _load(self._group_slot(vector, group, quad * planes(self.format.highest) + plane))

    def group_scale(self, vector: Index, group: Index) -> Value:
        return _load(self._group_slot(vector, group, _group_slots(self.format) - 2))

    def group_factor(self, vector: Index, group: Index) -> Value:
        return _load(self._group_slot(vector, group, _group_slots(self.format) - 1)).view(f32)

    def scale(self, vector: Index) -> Value:
        return _load(self._slot(vector, 0)).view(f32)

    def offset(self, vector: Index) -> Value:
        return _load(self._slot(vector, 1)).view(f32)

    def _slot(self, vector: Index, index: Index) -> Ptr[u32]:
        return self.memory + vector * target().lanes + index * STRIP

    def _group_slot(self, vector: Index, group: Index, index: int) -> Ptr[u32]:
        return self._slot(vector, group * _group_slots(self.format)) + (2 + index) * STRIP


def _parts(source: Unpacking, vector: Index, group: int) -> Iterator[Value]:
    format = source.format
    for quad in range(format.group // 4):
        yield from (source.codes(vector, group, quad, plane) for plane in range(planes(format.highest)))
    if _factors(format) == 2:
        yield source.group_scale(vector, group)
    if _factors(format):
        yield source.group_factor(vector, group).view(u32)


def _factors(format: Quantized) -> int:
    """How many a group has."""
    return 1 if isinstance(format, Separate) else 2 if format.groups > 1 else 0


def _group_slots(format: Quantized) -> int:
    return planes(format.highest) * format.group // 4 + _factors(format)


def _load(slot: Ptr[u32]) -> Value:
    return slot.load(0, target().lanes)
