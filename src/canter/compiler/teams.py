"""The threads that work on one item together. On a CPU a team is one thread, and all of this is plain loops.

On a GPU the team is a block, or a warp or a thread within it. All its members run the same lines with the same values,
except within the loops here. So they may read anything, but write only in those loops, or `alone`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from canter.compiler.control import loop, when
from canter.compiler.cuda import WARP, exchange, synchronize
from canter.compiler.dtypes import DType, i64
from canter.compiler.memory import Ptr, scratch
from canter.compiler.target import CUDA
from canter.compiler.trace import active, target
from canter.compiler.values import Index, Value, full


def parallel(count: Index, threads: int = 1) -> Iterator[Value]:
    """A kernel's one outer loop, whose items any team may run, in any order. A GPU gives each item `threads` threads.

    A late worker may ask for the count at any time before the step ends, so no later stage may change it. On a GPU the
    blocks stride over the items, so one grid serves every count.
    """
    trace = active()
    if target() is not CUDA:
        item = Value(trace.item, i64)
        with when(item < 0):
            trace.builder.ret(full(count, i64).llvm)
        yield item
        return
    assert threads == 1 or (WARP <= threads <= 1024 and threads.bit_count() == 1)
    trace.threads = trace.team = threads
    for item in loop(Value(trace.register("ctaid"), i64), count, Value(trace.register("nctaid"), i64)):
        yield item
        barrier()


def threads_for(count: int) -> int:
    """A team's size for so many independent pieces of work."""
    return min(max(1 << (count - 1).bit_length(), WARP), 512)


def vector_lanes(on_cpu: int, on_gpu: int = 1) -> int:
    """Neighbouring elements go to the lanes of a CPU's vector, but to neighbouring threads of a GPU."""
    return on_gpu if target() is CUDA else on_cpu


def team_size() -> int:
    return active().team


def member() -> Value:
    """Which of its team this thread is."""
    return Value(active().register("tid"), i64) % team_size() if team_size() > 1 else full(0, i64)


def barrier() -> None:
    if team_size() > 1:
        synchronize(team_size())


@contextmanager
def _divided(size: int) -> Iterator[None]:
    trace, whole = active(), team_size()
    trace.team = size
    yield
    trace.team = whole
    barrier()


def team_loop(start: Index, stop: Index | None = None, step: int = 1, *, size: int = 1) -> Iterator[Value]:
    """As `loop`, with independent iterations dealt to threads. All are done when it ends."""
    first, last = (0, start) if stop is None else (start, stop)
    size = min(size, team_size())
    if (parts := team_size() // size) > 1:
        first = member() // size * step + first
    with _divided(size):
        yield from loop(first, last, parts * step)


def warps(start: Index, stop: Index | None = None, step: int = 1) -> Iterator[Value]:
    """As `team_loop`, with each iteration run by a warp as a team of its own."""
    return team_loop(start, stop, step, size=WARP)


@contextmanager
def alone() -> Iterator[None]:
    """One member runs the body, after all have read what it may overwrite."""
    barrier()
    first = member() == 0
    with _divided(1), when(first):
        yield


def butterfly(combine: Callable[[Value, Value], Value], x: Value, lanes: int) -> Value:
    """Fold the words of each run of `lanes` threads of a warp, in a fixed order. Each of them gets the result."""
    for level in range(lanes.bit_length() - 1):
        x = combine(x, exchange(x, 1 << level))
    return x


def across(combine: Callable[[Value, Value], Value], x: Value) -> Value:
    """Fold a word of each member. So that all get the same result, `combine` must commute."""
    x = butterfly(combine, x, min(team_size(), WARP))
    if (count := team_size() // WARP) > 1:
        folded = scratch(x.dtype, count)
        with when(member() % WARP == 0):
            folded[member() // WARP] = x
        barrier()
        x = butterfly(combine, folded[member() % count], count)
        barrier()
    return x


def update(place: Ptr[DType], how: Literal["add", "xchg"], operand: Index) -> Value:
    """Add to an integer that other threads of the block may be changing too, or replace it. Returns what it was."""
    new = full(operand, place.dtype)
    if active().threads > 1:
        return new.like(active().builder.atomic_rmw(how, place.llvm, new.llvm, "monotonic"))
    before = place[0]
    place[0] = before + new if how == "add" else new
    return before
