"""Traced control flow. Python's own `for`, over a `range`, unrolls; these stay loops and branches."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from canter.compiler.dtypes import i64
from canter.compiler.memory import Var
from canter.compiler.trace import active
from canter.compiler.values import Index, Value, full


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with active().builder.if_then(condition.llvm):
        yield


@contextmanager
def repeat_while(condition: Callable[[], Value]) -> Iterator[None]:
    builder = active().builder
    body, after = builder.append_basic_block(), builder.append_basic_block()
    builder.cbranch(condition().llvm, body, after)
    builder.position_at_end(body)
    yield
    builder.cbranch(condition().llvm, body, after)
    builder.position_at_end(after)


def loop(start: Index, stop: Index | None = None, step: Index = 1) -> Iterator[Value]:
    """As `range`, upward only."""
    first, last = (0, start) if stop is None else (start, stop)
    counter = Var(full(first, i64))
    with repeat_while(lambda: counter.value < last):
        index = counter.value
        yield index
        counter.value = index + step


def nonempty_loop(count: Index, step: int = 1) -> Iterator[Value]:
    """As `loop`, for a count that is at least 1. With no path around the body, sums stay in their registers."""
    builder, counter = active().builder, Var(0)
    body, after = builder.append_basic_block(), builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    index = counter.value
    yield index
    counter.value = index + step
    builder.cbranch((counter.value < count).llvm, body, after)
    builder.position_at_end(after)


def cases(value: Value, options: Sequence[int]) -> Iterator[int]:
    """Trace the body once for each number that `value` may be, so that the body can unroll by it."""
    builder = active().builder
    after = builder.append_basic_block()
    switch = builder.switch(value.llvm, after)
    for option in options:
        builder.position_at_end(builder.append_basic_block())
        switch.add_case(option, builder.block)
        yield option
        builder.branch(after)
    builder.position_at_end(after)
