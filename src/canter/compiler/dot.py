"""The two primitives that each instruction set does its own way: integer dot products, and lookups in tables.

Integer sums are exact, so every lowering gives the same result. The portable ones are the oracle for the rest.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any, TypeAlias, cast

from canter.compiler.dtypes import DType, i8, i16, i32, u8, u16, u32
from canter.compiler.functions import concatenate, pin, total, where
from canter.compiler.memory import Var
from canter.compiler.trace import active, target
from canter.compiler.values import Value, full, shuffle, vector

Tile: TypeAlias = dict[tuple[int, int], Value]  # by (vector of weights, token)
Sums: TypeAlias = dict[tuple[int, int], Var]


@dataclass(frozen=True)
class Operands:
    """A lane is one output. A quad is four bytes in a 32-bit word: unsigned codes, or signed inputs in ±127.

    Codes and scales come through `prepare_codes` and `prepare_scale`, which a caller with many tokens does only once.
    """

    vectors: int
    tokens: int
    highest: int  # the largest code
    codes: Callable[[int, int, int], Value]  # (vector, quad, plane), asked for with quads in order
    inputs: Callable[[int, int], Value]  # (token, quad) -> one u32
    scale: Callable[[int], Value] | None = None  # of a vector


@dataclass(frozen=True, eq=False, kw_only=True)
class _Translated(Value):
    """It remembers its lookup, so that more work on each byte can be done to the table instead."""

    table: Sequence[int]
    quads: Value


def planes(highest: int) -> int:
    """`vpmaddubsw` adds pairs of products in 16 bits, and saturates. So AVX2 takes full bytes a nibble at a time."""
    return 2 if target().dot == "avx2" and highest > 127 else 1


def prepare_codes(codes: Value, highest: int, plane: int) -> Value:
    def prepare(word: Any) -> Any:
        if planes(highest) == 2:
            return word >> 4 * plane & 0x0F0F0F0F
        return word ^ 0x80808080 if target().dot == "sdot" and highest > 127 else word

    if isinstance(codes, _Translated) and highest > 127:
        return translate([prepare(entry) & 0xFF for entry in codes.table], codes.quads)
    return cast(Value, prepare(codes))


def prepare_scale(scale: Value) -> Value:
    """`scale` is a signed byte's worth in each 32-bit lane."""
    if target().dot != "avx2":
        return scale
    return shuffle(scale.view(i16), scale.view(i16), [half // 2 * 2 for half in range(16)]).view(u32)


def dot(operands: Operands, quads: range, tile: Sums) -> None:
    """Add scale × Σ code × input to each sum, as i32."""
    lowering = {"portable": _portable, "avx2": _avx2, "vnni": _vnni, "sdot": _sdot}[target().dot]
    lowering(operands, quads, tile)


def _call(name: str, dtype: type[DType], lanes: int, *arguments: Value) -> Value:
    return Value(active().intrinsic(name, dtype.llvm(lanes), [value.llvm for value in arguments]), dtype, lanes)


def _accumulate(
    operands: Operands, quads: Sequence[int], planes: Sequence[int], step: Callable[[Value | None, Value, Value], Value]
) -> Tile:
    """Fold `step(sum, codes, inputs)` over the quads, reading each operand once. Each plane counts as a vector."""
    sums: Tile = {}
    for quad in quads:
        codes = [operands.codes(index, quad, plane) for index, plane in product(range(operands.vectors), planes)]
        for token in range(operands.tokens):
            inputs = pin(operands.inputs(token, quad).spread(codes[0].lanes))
            for index, weights in enumerate(codes):
                sums[index, token] = pin(step(sums.get((index, token)), weights, inputs))
    return sums


def _add(tile: Sums, key: tuple[int, int], value: Value) -> None:
    tile[key].value = pin(tile[key].value + value)


def _add_scaled(operands: Operands, sums: Tile, tile: Sums) -> None:
    for (index, token), value in sums.items():
        _add(tile, (index, token), value * operands.scale(index).view(i32) if operands.scale else value)


def _portable(operands: Operands, quads: range, tile: Sums) -> None:
    def step(before: Value | None, codes: Value, inputs: Value) -> Value:
        # One product fits 16 bits, so the even bytes multiply in place, and then the odd ones.
        even = (codes.view(u16) & 0xFF).view(i16) * (inputs.view(i16) << 8 >> 8)
        odd = (codes.view(u16) >> 8).view(i16) * (inputs.view(i16) >> 8)
        pairs = [(products.view(i32) << 16 >> 16) + (products.view(i32) >> 16) for products in (even, odd)]
        return pairs[0] + pairs[1] + (0 if before is None else before)

    _add_scaled(operands, _accumulate(operands, quads, [0], step), tile)


def _avx2(operands: Operands, quads: range, tile: Sums) -> None:
    def step(before: Value | None, codes: Value, inputs: Value) -> Value:
        pairs = _call("llvm.x86.avx2.pmadd.ub.sw", i16, 16, codes.view(u8), inputs.view(i8))
        return pairs if before is None else before + pairs

    count = planes(operands.highest)
    run = 32767 // (2 * 127 * (operands.highest if count == 1 else 15))  # quads whose sums fit 16 bits
    spare = operands.vectors * operands.tokens <= 4  # registers, for both planes at once and for the scales

    def scale(index: int) -> Value:
        return operands.scale(index).view(i16) if operands.scale else full(1, i16, 16)

    scale = cache(scale) if spare else scale
    passes = [range(count)] if spare else [range(plane, plane + 1) for plane in range(count)]
    for pass_planes in passes:
        for start in range(0, len(quads), run):
            sums = _accumulate(operands, quads[start : start + run], pass_planes, step)
            for place, (index, plane) in enumerate(product(range(operands.vectors), pass_planes)):
                factor = scale(index) << 4 * plane
                for token in range(operands.tokens):
                    _add(tile, (index, token), _call("llvm.x86.avx2.pmadd.wd", i32, 8, sums[place, token], factor))


def _vnni(operands: Operands, quads: range, tile: Sums) -> None:
    def step(before: Value | None, codes: Value, inputs: Value) -> Value:
        start = full(0, i32, codes.lanes) if before is None else before
        name = f"llvm.x86.avx512.vpdpbusd.{32 * codes.lanes}"  # the 256-bit one is AVX-VNNI's too
        return _call(name, i32, codes.lanes, start, codes.view(u8), inputs.view(i8))

    _add_scaled(operands, _accumulate(operands, quads, [0], step), tile)


def _sdot(operands: Operands, quads: range, tile: Sums) -> None:
    """`sdot` takes both sides as signed. So full bytes lose 128, and 128 × Σ input is added back."""

    def step(before: Value | None, codes: Value, inputs: Value) -> Value:
        start = full(0, i32, 4) if before is None else before
        return _call("llvm.aarch64.neon.sdot.v4i32.v16i8", i32, 4, start, codes.view(i8), inputs.view(i8))

    sums = _accumulate(operands, quads, [0], step)
    for token in range(operands.tokens if operands.highest > 127 else 0):
        inputs = full(0, i32, 4)
        for start in range(0, len(quads), 4):
            four = concatenate([operands.inputs(token, quad) for quad in quads[start : start + 4]])
            inputs = step(inputs, full(0x01010101, u32, 4), four)
        correction = total(inputs) << 7
        for index in range(operands.vectors):
            sums[index, token] = pin(sums[index, token] + correction)
    _add_scaled(operands, sums, tile)


def translate(table: Sequence[int], quads: Value) -> Value:
    """Each byte, which must be below 16, replaced by its entry in `table`."""
    indices = quads.view(u8)
    if (target().dot == "portable" and not target().is_arm) or quads.lanes != target().lanes:
        found = full(0, u8, indices.lanes)
        for index, entry in enumerate(table):
            found = where(indices == index, entry, found)
        return found.view(u32)
    name = {16: "aarch64.neon.tbl1.v16i8", 32: "x86.avx2.pshuf.b", 64: "x86.avx512.pshuf.b.512"}[indices.lanes]
    entries = vector([table[index % 16] for index in range(indices.lanes)], u8)
    found = _call(f"llvm.{name}", u8, indices.lanes, entries, indices).view(u32)
    return _Translated(found.llvm, u32, found.lanes, table=table, quads=quads)


def can_permute(lanes: int) -> bool:
    """AVX-512 has the registers to hold a table of 256 words, and picks from two of them in one instruction."""
    return lanes == 16 and target().dot == "vnni"


def permute(table: Sequence[int], indices: Value) -> Value:
    """Each lane's word of `table`, whose length is a power of two from 32 up."""
    half = len(table) // 2
    if half == 16:
        low, high = vector(table[:half], u32), vector(table[half:], u32)
        return _call("llvm.x86.avx512.vpermi2var.d.512", u32, 16, low, indices, high)
    return where(indices & half != 0, permute(table[half:], indices), permute(table[:half], indices))
