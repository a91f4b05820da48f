"""Functions of traced values that every target computes exactly."""

from collections.abc import Callable, Sequence

from llvmlite import ir

from canter.compiler.dtypes import DType, boolean, i32, i64, u64
from canter.compiler.trace import active, target
from canter.compiler.values import Number, Value, shuffle, unify, vector


def _intrinsic(name: str, *operands: Number) -> Value:
    first, *_ = values = unify(*operands)
    overload = f"llvm.{name}.{first.dtype.suffix(first.lanes)}"
    return first.like(active().intrinsic(overload, first.llvm.type, [value.llvm for value in values]))


def fma(a: Number, b: Number, c: Number) -> Value:
    """a × b + c, rounded once."""
    return _intrinsic("fma", a, b, c)


def sqrt(x: Value) -> Value:
    return _intrinsic("sqrt", x)


def absolute(x: Value) -> Value:
    return _intrinsic("fabs", x)


def floor(x: Value) -> Value:
    return _intrinsic("floor", x)


def where(condition: Value, chosen: Number, otherwise: Number) -> Value:
    left, right = (value.spread(max(value.lanes, condition.lanes)) for value in unify(chosen, otherwise))
    return left.like(active().builder.select(condition.llvm, left.llvm, right.llvm))


def maximum(a: Number, b: Number) -> Value:
    """`b` if either is NaN."""
    left, right = unify(a, b)
    return where(left > right, left, right)


def minimum(a: Number, b: Number) -> Value:
    """`b` if either is NaN."""
    left, right = unify(a, b)
    return where(left < right, left, right)


def reduce(combine: Callable[[Value, Value], Value], x: Value) -> Value:
    """Fold the lanes by halves: an order that depends on their number alone."""
    while x.lanes > 1:
        x = combine(x[: x.lanes // 2], x[x.lanes // 2 :])
    return x


def total(x: Value) -> Value:
    return reduce(Value.__add__, x)


def concatenate(parts: Sequence[Value]) -> Value:
    """A power of two of equal vectors, end to end."""
    if len(parts) == 1:
        return parts[0]
    left, right = concatenate(parts[: len(parts) // 2]), concatenate(parts[len(parts) // 2 :])
    if left.lanes == 1:
        return shuffle(left.spread(2), right.spread(2), (0, 2))
    return shuffle(left, right, range(2 * left.lanes))


def transpose(rows: Sequence[Value]) -> Sequence[Value]:
    """Of a square whose side is a power of two, by rounds of interleaving."""
    size = len(rows)
    halves = [[start + lane // 2 + lane % 2 * size for lane in range(size)] for start in (0, size // 2)]
    for _ in range(size.bit_length() - 1):
        rows = [shuffle(rows[row], rows[row + size // 2], half) for row in range(size // 2) for half in halves]
    return rows


def iota(lanes: int, dtype: type[DType] = i32) -> Value:
    return vector(range(lanes), dtype)


def pack_bits(mask: Value) -> Value:
    """An integer with a bit for each lane."""
    builder = active().builder
    return Value(builder.zext(builder.bitcast(mask.llvm, ir.IntType(mask.lanes)), u64.llvm()), u64)


def unpack_bits(word: Value) -> Value:
    """A lane for each bit."""
    return word.view(boolean)


def lowest_bit(word: Value) -> Value:
    """The index of the lowest set bit of a 64-bit word that has one."""
    return Value(active().intrinsic("llvm.cttz.i64", i64.llvm(), [word.llvm, boolean.llvm()(0)]), i64)


def pin(x: Value) -> Value:
    """Hold a register's worth of lanes in a register, in program order.

    LLVM reassociates long integer sums and hoists loads until a tile no longer fits, and then spills it.
    """
    if x.lanes * x.dtype.bits != 32 * target().lanes:
        return x
    if target().dot == "portable" and target().lanes > 4:
        return x  # another CPU's tiles, under test: this one may have no such register
    constraint = "=w,0" if target().is_arm else "=v,0"
    return x.like(active().builder.asm(ir.FunctionType(x.llvm.type, [x.llvm.type]), "", constraint, [x.llvm], True))


def relax() -> None:
    """Tell the core that it is spinning."""
    if target().is_arm:
        active().intrinsic("llvm.aarch64.isb", ir.VoidType(), [i32.llvm()(15)])  # `yield` does nothing on most cores
    else:
        active().intrinsic("llvm.x86.sse2.pause", ir.VoidType(), [])


def clock() -> Value:
    """Ticks of a steady counter that all cores share."""
    if not target().is_arm:
        return Value(active().intrinsic("llvm.readcyclecounter", i64.llvm(), []), i64)
    # The timer is read by name, since on Arm LLVM's `readsteadycounter` is the constant 0.
    register = active().module.add_metadata(["cntvct_el0"])
    return Value(active().intrinsic("llvm.read_volatile_register.i64", i64.llvm(), [register]), i64)
