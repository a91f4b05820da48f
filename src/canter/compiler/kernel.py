"""Kernels: Python functions whose positional parameters are traced, and whose keyword parameters specialize them."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any, get_args, get_origin

from llvmlite import ir

from canter.compiler.dtypes import DType, i64, u8
from canter.compiler.memory import Ptr, Rows, Table, pointer
from canter.compiler.target import Target
from canter.compiler.trace import INTEGER, SIGNATURE, active, tracing
from canter.compiler.values import Index, Value, full


@dataclass(frozen=True)
class Kernel:
    """A function with its keyword arguments. Each must be hashable, and have a `repr` that tells all about it."""

    function: Callable[..., None]
    settings: tuple[tuple[str, Any], ...]

    @property
    def name(self) -> str:
        return self.function.__name__

    def trace(self, symbol: str, target: Target) -> ir.Module:
        """The arguments arrive as an array of 64-bit words, in the order of the positional parameters."""
        with tracing(symbol, target) as trace:
            words = (Ptr(trace.arguments, i64) + index for index in count())
            parameters = inspect.signature(self.function).parameters.values()
            hints = [each.annotation for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
            self.function(*(_argument(hint, words) for hint in hints), **dict(self.settings))
        return trace.module


def kernel(function: Callable[..., None]) -> Callable[..., Kernel]:
    """Calling the result with the keyword arguments gives a `Kernel`."""
    return lambda **settings: Kernel(function, tuple(sorted(settings.items())))


@dataclass(frozen=True)
class Rest:
    """As the last positional parameter, any number of further addresses."""

    words: Ptr[i64]

    def __getitem__(self, index: int) -> Ptr[u8]:
        return pointer(self.words[index], u8)


@dataclass(frozen=True)
class Routine:
    """The address of another kernel, so that many callers share one compilation of it."""

    address: Value

    def __call__(self, *arguments: Index | Ptr[DType]) -> Value:
        """The callee's scratch memory follows what the caller has taken so far."""
        words = Ptr(active().allocate(ir.ArrayType(INTEGER, len(arguments))), i64)
        for index, argument in enumerate(arguments):
            words[index] = argument.address if isinstance(argument, Ptr) else argument
        return self.launch(words, 0, Ptr(active().scratch, u8) + active().scratch_used)

    def launch(self, words: Ptr[i64], item: Index, scratch: Ptr[DType]) -> Value:
        """Run one item. Item −1 runs nothing, and returns how many there are."""
        builder = active().builder
        function = builder.inttoptr(self.address.llvm, SIGNATURE.as_pointer())
        return Value(builder.call(function, [words.llvm, full(item, i64).llvm, scratch.llvm]), i64)


def _argument(hint: Any, words: Iterator[Ptr[i64]]) -> object:
    word = next(words)
    if get_origin(hint) is Rows:
        return Rows(pointer(word[0], *get_args(hint)), next(words)[0])
    if get_origin(hint) is Ptr:
        return pointer(word[0], *get_args(hint))
    if get_origin(hint) is Table:
        return Table(pointer(word[0], i64), *get_args(hint))
    if hint is Value:
        return word[0]
    if hint is Routine:
        return Routine(word[0])
    return hint(word)
