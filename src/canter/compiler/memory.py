"""Traced pointers, variables and tables of records."""

from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar, get_type_hints

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from canter.compiler.dtypes import DType, boolean, f64, i32, i64, u8
from canter.compiler.target import CUDA
from canter.compiler.trace import POINTER, SCRATCH_BYTES, active, target
from canter.compiler.values import Index, Number, Value, full, unify
from canter.errors import UnsupportedError

T = TypeVar("T", bound=DType, covariant=True)
U = TypeVar("U", bound=DType)
Record = TypeVar("Record", bound=tuple[Any, ...])
SHARED_BYTES = 48 << 10  # the most shared memory that a GPU's kernel may declare
Traced: TypeAlias = Any  # a record whose fields are values, whatever its class says that they are


@dataclass(frozen=True, eq=False)
class Ptr(Generic[T]):
    """Indices count elements. On a GPU each element must be aligned, and on a CPU nothing."""

    llvm: ir.Value
    dtype: type[T]

    def __add__(self, index: Index) -> "Ptr[T]":
        if isinstance(index, int) and index == 0:
            return self
        return Ptr(active().builder.gep(self.llvm, [full(index, i64).llvm], source_etype=self.dtype.llvm()), self.dtype)

    def __getitem__(self, index: Index) -> Value:
        return self.load(index, 1)

    def __setitem__(self, index: Index, value: Number) -> None:
        self.store(index, value)

    def cast(self, dtype: type[U]) -> "Ptr[U]":
        return Ptr(self.llvm, dtype)

    def load(self, index: Index, lanes: int) -> Value:
        loaded = active().builder.load((self + index).llvm, typ=self.dtype.llvm(lanes), align=self._alignment)
        return Value(loaded, self.dtype, lanes)

    def store(self, index: Index, value: Number) -> None:
        """Converts `value` to the pointer's type."""
        lanes = value.lanes if isinstance(value, Value) else 1
        active().builder.store(full(value, self.dtype, lanes).llvm, (self + index).llvm, align=self._alignment)

    @property
    def _alignment(self) -> int:
        return self.dtype.bits // 8 if active().target is CUDA else 1

    def prefetch(self, index: Index = 0, *, once: bool = False) -> None:
        """Ask for a cache line. Any address will do: a prefetch never faults."""
        # A line that is read `once` need not push others out of the outer caches. Only on AMD has that been timed.
        passing = once and target().cpu.startswith("znver")
        read, keep, data = (i32.llvm()(flag) for flag in (0, 0 if passing else 3, 1))
        active().intrinsic("llvm.prefetch.p0", ir.VoidType(), [(self + index).llvm, read, keep, data])

    @property
    def address(self) -> Value:
        return Value(active().builder.ptrtoint(self.llvm, i64.llvm()), i64)

    def atomic_load(self) -> Value:
        loaded = active().builder.load_atomic(self.llvm, "acquire", self.dtype.bits // 8, typ=self.dtype.llvm())
        return Value(loaded, self.dtype)

    def atomic_add(self, amount: Index) -> Value:
        """Returns the value before."""
        return Value(
            active().builder.atomic_rmw("add", self.llvm, full(amount, self.dtype).llvm, "acq_rel"), self.dtype
        )

    def atomic_replace(self, expected: Value, new: Value) -> Value:
        """Store `new` if the memory holds `expected`, and return whether it did."""
        builder = active().builder
        return Value(
            builder.extract_value(builder.cmpxchg(self.llvm, expected.llvm, new.llvm, "acq_rel", "acquire"), 1), boolean
        )


@dataclass(frozen=True, eq=False)
class Rows(Generic[T]):
    """Arrays a fixed number of bytes apart. As a parameter it takes two arguments: the address and the stride."""

    first: Ptr[T]
    stride: Index

    def __getitem__(self, row: Index) -> Ptr[T]:
        return (self.first.cast(u8) + row * self.stride).cast(self.first.dtype)


def pointer(address: Value, dtype: type[U]) -> Ptr[U]:
    return Ptr(active().builder.inttoptr(address.llvm, POINTER), dtype)


def scratch(dtype: type[U], count: int) -> Ptr[U]:
    """Memory of the team's own, valid for one item. On a GPU it is shared memory, for as long as that lasts."""
    trace, each = active(), -(-count * dtype.bits // 512) * 64
    size = each * trace.threads // trace.team
    if trace.target is CUDA and trace.shared_used + size <= SHARED_BYTES:
        shared = ir.GlobalVariable(trace.module, ir.ArrayType(u8.llvm(), size), f"shared{trace.shared_used}", 3)
        shared.linkage, shared.align, shared.type = "internal", 16, ir.PointerType(addrspace=3)
        start = Ptr(trace.builder.addrspacecast(shared, POINTER), u8)
        trace.shared_used += size
    else:
        offset: Index = trace.scratch_used
        if trace.target is CUDA:
            offset = Value(trace.register("nctaid"), i64) * offset + Value(trace.register("ctaid"), i64) * size
        start = Ptr(trace.scratch, u8) + offset
        trace.scratch_used += size
    if trace.scratch_used > SCRATCH_BYTES:
        raise UnsupportedError(
            f"the model's widths or vocabulary are too large: a kernel needs {count:,} numbers at once"
        )
    if trace.team < trace.threads:
        start += Value(trace.register("tid"), i64) // trace.team * each
    return start.cast(dtype)


def constants(values: NDArray[np.generic], dtype: type[U]) -> Ptr[U]:
    """A table that is stored with the code."""
    trace, data = active(), values.tobytes()
    if data not in trace.tables:
        contents = ir.Constant(ir.ArrayType(u8.llvm(), len(data)), bytearray(data))
        table = ir.GlobalVariable(trace.module, contents.type, f"table{len(trace.tables)}")
        table.initializer, table.global_constant, table.linkage, table.align = contents, True, "private", 64
        table.type = POINTER
        trace.tables[data] = table
    return Ptr(trace.tables[data], dtype)


class Var:
    """A value that changes across branches and the iterations of a loop."""

    def __init__(self, initial: Number) -> None:
        (self._initial,) = unify(initial)
        self._slot = active().allocate(self._initial.llvm.type)
        self.value = self._initial

    @property
    def value(self) -> Value:
        return self._initial.like(active().builder.load(self._slot, typ=self._initial.llvm.type))

    @value.setter
    def value(self, new: Number) -> None:
        active().builder.store(full(new, self._initial.dtype, self._initial.lanes).llvm, self._slot)


class Table(Generic[Record]):
    """An array of named tuples, whose `int` and `float` fields take 8 bytes each. A record read has traced fields."""

    def __init__(self, start: Ptr[DType], record: type[Record]) -> None:
        self.start, self._record = start.cast(i64), record
        self._dtypes = [f64 if hint is float else i64 for hint in get_type_hints(record).values()]

    def __getitem__(self, index: Index) -> Traced:
        record: Any = self._record
        return record(*(field[0] for field in self._fields(index)))

    def __setitem__(self, index: Index, values: tuple[Number, ...]) -> None:
        for field, value in zip(self._fields(index), values, strict=True):
            field[0] = value

    def _fields(self, index: Index) -> list[Ptr[DType]]:
        start = self.start + index * len(self._dtypes)
        return [(start + offset).cast(dtype) for offset, dtype in enumerate(self._dtypes)]


def record_format(record: type[tuple[Any, ...]]) -> str:
    """The `struct` format with which Python writes one record of a `Table`."""
    return "".join("d" if hint is float else "q" for hint in get_type_hints(record).values())
