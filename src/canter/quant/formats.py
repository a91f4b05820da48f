"""The formats, under their GGUF names and with ggml's names for their fields."""

from typing import ClassVar

from canter.quant.bits import EACH_BYTE, bit_per_byte, bits, byte, nibbles, pair_per_byte, pairs, signed_byte, trits
from canter.quant.codebooks import IQ1_M, IQ1_S, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS
from canter.quant.format import Block, Field, Float, Format, Quantized, Real, Separate, Word


class Float32(Float):
    name = "F32"
    fields = (Field("value", 4),)

    def value(self, block: Block) -> Real:
        return block.single(block.word("value"))


class Float16(Float):
    name = "F16"
    fields = (Field("value", 2),)

    def value(self, block: Block) -> Real:
        return block.half(block.word("value"))


class BFloat16(Float):
    name = "BF16"
    fields = (Field("value", 2),)

    def value(self, block: Block) -> Real:
        return block.single(block.word("value") << 16)


class F8_E4M3(Float):
    fields = (Field("value", 1),)

    def value(self, block: Block) -> Real:
        """As a float16 it is 256 times too small. Only seven ones are NaN, and they carry into the exponent's top."""
        word = block.word("value")
        magnitude = word & 0x7F
        return block.half((word & 0x80) << 8 | (magnitude | magnitude + 1 & 0x80) << 7) * 256.0


class Q1_0(Separate):
    size, highest, zero = 128, 2, 1
    fields = (Field("d", 2), Field("qs", 4, 4, arrange=bit_per_byte))

    def codes(self, block: Block, quad: int) -> Word:
        return bits(block.word("qs", quad // 8), quad % 8, 1, to=1)


class Q2_0(Separate):
    size, highest, zero = 64, 3, 1
    fields = (Field("d", 2), Field("qs", 4, 4, arrange=pair_per_byte))

    def codes(self, block: Block, quad: int) -> Word:
        return bits(block.word("qs", quad // 4), quad % 4 * 2, 2)


class TQ1_0(Quantized):
    """Five digits to a byte: the first digits of eight words, then their second, and so on; then of four, and one."""

    size, group, highest, zero = 256, 256, 2, 1
    fields = (Field("qs", 4, 12), Field("qh", 4), Field("d", 2))

    def codes(self, block: Block, quad: int) -> Word:
        if quad < 40:
            return trits(block.word("qs", quad % 8), quad // 8)
        if quad < 60:
            return trits(block.word("qs", 8 + quad % 4), (quad - 40) // 4)
        return trits(block.word("qh"), quad - 60)


class TQ2_0(Quantized):
    size, group, highest, zero = 256, 256, 3, 1
    fields = (Field("qs", 4, 16), Field("d", 2))

    def codes(self, block: Block, quad: int) -> Word:
        return pairs(block, quad, "qs")


class Q4_0(Quantized):
    size, highest, zero = 32, 15, 8
    fields = (Field("d", 2), Field("qs", 4, 4))

    def codes(self, block: Block, quad: int) -> Word:
        return nibbles(block, quad)


class Q4_1(Quantized):
    size, highest = 32, 15
    fields: ClassVar[tuple[Field, ...]] = (Field("d", 2), Field("m", 2), Field("qs", 4, 4))

    def codes(self, block: Block, quad: int) -> Word:
        return nibbles(block, quad)

    def offset(self, block: Block) -> Real:
        return block.half(block.word("m"))


class Q5_0(Quantized):
    size, highest, zero = 32, 31, 16
    fields: ClassVar[tuple[Field, ...]] = (Field("d", 2), Field("qh", 4, arrange=bit_per_byte), Field("qs", 4, 4))

    def codes(self, block: Block, quad: int) -> Word:
        return nibbles(block, quad) | bits(block.word("qh"), quad, 1, to=4)


class Q5_1(Q5_0):
    zero = 0
    fields = (Field("d", 2), Field("m", 2), Field("qh", 4, arrange=bit_per_byte), Field("qs", 4, 4))

    def offset(self, block: Block) -> Real:
        return block.half(block.word("m"))


class Q8_0(Quantized):
    size, highest, zero = 32, 255, 128
    fields = (Field("d", 2), Field("qs", 4, 8, arrange=lambda word: word ^ 0x80 * EACH_BYTE))

    def codes(self, block: Block, quad: int) -> Word:
        return block.word("qs", quad)


class Q2_K(Quantized):
    size, group, highest = 256, 16, 3
    fields = (Field("scales", 4, 4), Field("qs", 4, 16), Field("d", 2), Field("dmin", 2))

    def codes(self, block: Block, quad: int) -> Word:
        return pairs(block, quad, "qs")

    def offset(self, block: Block) -> Real:
        return -block.half(block.word("dmin"))

    def group_scale(self, block: Block, group: int) -> Word:
        return block.word("scales", group // 4) >> group % 4 * 8 & 0xF

    def group_offset(self, block: Block, group: int) -> Word:
        return block.word("scales", group // 4) >> group % 4 * 8 + 4 & 0xF


class Q3_K(Quantized):
    size, group, highest, zero = 256, 16, 7, 4
    fields = (Field("hmask", 4, 8), Field("qs", 4, 16), Field("scales", 4, 3), Field("d", 2))

    def codes(self, block: Block, quad: int) -> Word:
        return pairs(block, quad, "qs") | bits(block.word("hmask", quad % 8), quad // 8, 1, to=2)

    def group_scale(self, block: Block, group: int) -> Word:
        low = nibbles(block, group // 4, run=2, field="scales")
        return byte(low | bits(block.word("scales", 2), group // 4 * 2, 2, to=4), group % 4) - 32


class Q4_K(Quantized):
    size, highest = 256, 15
    fields: ClassVar[tuple[Field, ...]] = (Field("d", 2), Field("dmin", 2), Field("scales", 4, 3), Field("qs", 4, 32))

    def codes(self, block: Block, quad: int) -> Word:
        return nibbles(block, quad, run=8)

    def offset(self, block: Block) -> Real:
        return -block.half(block.word("dmin"))

    def group_scale(self, block: Block, group: int) -> Word:
        return self._six_bits(block, 0, group)

    def group_offset(self, block: Block, group: int) -> Word:
        return self._six_bits(block, 1, group)

    @staticmethod
    def _six_bits(block: Block, which: int, group: int) -> Word:
        """Groups 0 to 3 have a byte each; groups 4 to 7 take those bytes' spare bits, above a nibble of word 2."""
        own, shared = block.word("scales", which), block.word("scales", 2)
        four = bits(own, 0, 6) if group < 4 else bits(shared, 4 * which, 4) | bits(own, 6, 2, to=4)
        return byte(four, group % 4)


class Q5_K(Q4_K):
    highest = 31
    fields = (Field("d", 2), Field("dmin", 2), Field("scales", 4, 3), Field("qh", 4, 8), Field("qs", 4, 32))

    def codes(self, block: Block, quad: int) -> Word:
        return super().codes(block, quad) | bits(block.word("qh", quad % 8), quad // 8, 1, to=4)


class Q6_K(Quantized):
    size, group, highest, zero = 256, 16, 63, 32
    fields = (Field("ql", 4, 32), Field("qh", 4, 16), Field("scales", 4, 4), Field("d", 2))

    def codes(self, block: Block, quad: int) -> Word:
        return nibbles(block, quad, run=16, field="ql") | pairs(block, quad, "qh", to=4)

    def group_scale(self, block: Block, group: int) -> Word:
        return signed_byte(block.word("scales", group // 4), group % 4)


class Levels(Quantized):
    """Four bits choose one of 16 unevenly spaced levels."""

    levels: ClassVar[tuple[int, ...]]

    def codes(self, block: Block, quad: int) -> Word:
        table = tuple(level + self.zero for level in self.levels)
        return block.translate(table, nibbles(block, quad, self.group // 8))


class IQ4_NL(Levels):
    size, highest, zero = 32, 240, 127
    levels = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
    fields: ClassVar[tuple[Field, ...]] = (Field("d", 2), Field("qs", 4, 4))


class IQ4_XS(IQ4_NL):
    size = 256
    fields = (Field("d", 2), Field("scales_h", 2), Field("scales_l", 4), Field("qs", 4, 32))

    def group_scale(self, block: Block, group: int) -> Word:
        return (block.word("scales_l") >> 4 * group & 0xF | (block.word("scales_h") >> 2 * group & 3) << 4) - 32


class MXFP4(Levels):
    size, highest, zero = 32, 24, 12
    levels = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # twice the E2M1 floats
    fields = (Field("e", 1), Field("qs", 4, 4))

    def scale(self, block: Block) -> Real:
        """2 to the power e − 128, in two factors, since the smallest are subnormal."""
        exponent = block.word("e") + 126
        return block.single(exponent >> 1 << 23) * block.single(exponent + 1 >> 1 << 23)


def _without_nans(scales: Word) -> Word:
    """Four unsigned E4M3 floats. ggml takes 0x7F for zero, and ignores the top bit of any other."""
    others = ((scales ^ 0x7F * EACH_BYTE) & 0x7F * EACH_BYTE) + 0x7F * EACH_BYTE | scales
    return scales & bits(others, 7, 1) * 0x7F


class NVFP4(Levels, Separate):
    size, group, highest, zero = 64, 16, 24, 12
    levels = MXFP4.levels
    fields = (Field("e", 4, arrange=_without_nans), Field("qs", 4, 8))

    def own_scale(self, block: Block, group: int) -> Real:
        """As a float16 it is 256 times too small, and the levels are twice too large."""
        return block.half(byte(block.word("e"), group) << 7) * 128.0


F32, F16, BF16 = Float32(), Float16(), BFloat16()
_QUANTIZED = (
    Q4_0(), Q4_1(), Q5_0(), Q5_1(), Q8_0(), Q2_K(), Q3_K(), Q4_K(), Q5_K(), Q6_K(),
    IQ4_NL(), IQ4_XS(), MXFP4(), IQ3_XXS(), IQ3_S(), IQ2_XXS(), IQ2_XS(), IQ2_S(),
    IQ1_S(), IQ1_M(), TQ1_0(), TQ2_0(), Q1_0(), Q2_0(), NVFP4(),
)  # fmt: skip
FORMATS: dict[str, Format] = {format.name: format for format in (F32, F16, BF16, F8_E4M3(), *_QUANTIZED)}
