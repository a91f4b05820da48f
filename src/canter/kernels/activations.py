"""Activations as bytes, for integer dot products with quantized weights."""

from dataclasses import dataclass

from canter.compiler.language import *
from canter.kernels.math import nearest
from canter.quant import Format, Quantized

LANES = 8  # the narrowest group of any format is a multiple of it


@dataclass(frozen=True)
class Activations:
    """A block is `size` codes in ±127, their float32 scale, then for each group `factor` × scale × Σ code.

    That last number carries the weights' zero point or offset. Each row is quantized alone, by a rule that depends on
    the weights' format alone.
    """

    size: int
    group: int
    factor: int

    @staticmethod
    def of(format: Format) -> "Activations | None":
        """What weights in `format` are multiplied with. `None` is float32."""
        return Activations(format.span, format.group, -format.zero or 1) if isinstance(format, Quantized) else None

    @property
    def block_bytes(self) -> int:
        return self.size + 4 + 4 * (self.size // self.group)

    def locate(self, first: Ptr[u8], group: Index) -> tuple[Ptr[u8], Index]:
        """The block that has a group, counted from the `first` block's, and which of that block's groups it is."""
        groups = self.size // self.group
        return first + group // groups * self.block_bytes, group % groups

    def quad(self, block: Ptr[u8], quad: Index) -> Value:
        return block.cast(u32)[quad]

    def scale(self, block: Ptr[u8]) -> Value:
        return (block + self.size).cast(f32)[0]

    def group_sum(self, block: Ptr[u8], group: Index) -> Value:
        return (block + self.size).cast(f32)[1 + group]

    def write(self, block: Ptr[u8], values: Ptr[f32]) -> None:
        if team_size() > 1:
            self._write_together(block, values)
            return
        largest = Var(full(0, i32, LANES))
        for start in loop(0, self.size, 32):
            for column in range(0, 32, LANES):
                largest.value = maximum(largest.value, _magnitudes(values.load(start + column, LANES)))
        scale, inverse = _scale_and_inverse(reduce(maximum, largest.value))
        trailer = (block + self.size).cast(f32)
        trailer[0] = scale
        for group in loop(self.size // self.group):
            codes = nearest(values.load(group * self.group, self.group) * inverse)
            block.cast(i8).store(group * self.group, minimum(maximum(codes, -128), 127))  # a saturating pack is faster
            trailer[1 + group] = scale * (total(codes) * self.factor).to(f32)

    def _write_together(self, block: Ptr[u8], values: Ptr[f32]) -> None:
        """Each member of a warp takes a run of the values."""
        run, trailer = self.size // team_size(), (block + self.size).cast(f32)
        start = member() * run
        own = values.load(start, run)
        scale, inverse = _scale_and_inverse(across(maximum, reduce(maximum, _magnitudes(own))))
        codes = nearest(own * inverse)
        block.cast(i8).store(start, codes)
        group_sum = butterfly(Value.__add__, total(codes), self.group // run)
        with when(start == 0):
            trailer[0] = scale
        with when(start % self.group == 0):
            trailer[1 + start // self.group] = scale * (group_sum * self.factor).to(f32)


def _magnitudes(values: Value) -> Value:
    """Compared as integers, NaN is the largest magnitude, so it reaches the scale and is not lost."""
    return values.view(i32) & 0x7FFFFFFF


def _scale_and_inverse(largest: Value) -> tuple[Value, Value]:
    magnitude = largest.view(f32)
    return magnitude * (1 / 127), where(magnitude > 1e-30, 127.0 / magnitude, 0.0)


def row_bytes(activations: Activations | None, width: int) -> int:
    return width // activations.size * activations.block_bytes if activations else 4 * width
