"""The native loop that each thread runs.

All the items of all stages ever run are numbered in one sequence, so no counter is ever reset. A stage's items are
dealt to the workers in equal runs, which keeps each one's reads contiguous. A worker that finishes its run takes items
from the others' runs. A stage ends when its items are done, not when every worker has arrived, so a worker that is off
its core between items holds nobody up.
"""

from typing import NamedTuple

from canter.compiler.language import *

# The words of a team's shared memory. Those that different threads write are two cache lines apart.
SPACING = 16
GATE, STAGES, STAGE_COUNT, FIRST_ITEM, CLOCKS, YIELD, WORKERS = range(7)
DONE = SPACING
CLAIMS = 2 * SPACING
# The gate counts the helpers inside a step, below the count of openings and closings: odd while a step is open.
PHASE = 1 << 20
SPINS = 1024  # between offers of the core to other threads: some tens of microseconds
READ_AHEAD = 1 << 15  # bytes of each stream of a coming stage that a waiting worker may fetch: a part of any L2 cache


class Task(NamedTuple):
    """A launch, as workers see it."""

    function: int
    arguments: int
    weights: int  # the `Stream` of this stage, or of the next one that has weights
    places: int
    apart: int
    weight_items: int
    item_bytes: int


@kernel
def lead(team: Ptr[i64], workers: Value, scratch: Ptr[u8], stages: Value, count: Value, clocks: Value) -> None:
    """Run a list of stages, with whichever helpers come.

    If `clocks` is an address, it gets [worker, stage, (when its work began, when that ended)].
    """
    team[CLOCKS], team[WORKERS] = clocks, workers
    team[STAGES], team[STAGE_COUNT], team[FIRST_ITEM] = stages, count, team[DONE]
    (team + GATE).atomic_add(PHASE)
    _run_stages(team, full(0, i64), workers, scratch)
    (team + GATE).atomic_add(PHASE)
    spins = Var(0)
    with repeat_while(lambda: (team + GATE).atomic_load() % PHASE != 0):
        _spin(team, spins)


@kernel
def assist(team: Ptr[i64], scratch: Ptr[u8], worker: Value, patience: Value) -> None:
    """Join each step that opens with a place for this worker, and return after `patience` spins without one."""
    joined, spins = Var(0), Var(0)
    with repeat_while(lambda: spins.value < patience):
        _spin(team, spins)
        gate = (team + GATE).atomic_load()
        phase = gate // PHASE
        newly_open = (phase % 2 == 1) & (phase != joined.value)
        with when(newly_open), when((team + GATE).atomic_replace(gate, gate + 1)):
            with when(worker < team[WORKERS]):
                _run_stages(team, worker, team[WORKERS], scratch)
                spins.value = 0
            (team + GATE).atomic_add(-1)
            joined.value = phase


def _run_stages(team: Ptr[i64], worker: Value, workers: Value, scratch: Ptr[u8]) -> None:
    stages, done = Table(pointer(team[STAGES], i64), Task), team + DONE
    issued = Var(team[FIRST_ITEM])
    fetching, fetched = Var(0), Var(0)
    count = team[STAGE_COUNT]
    clocks = team[CLOCKS]

    def note(index: Value, moment: int) -> None:
        with when(clocks != 0):
            pointer(clocks, i64)[2 * (worker * count + index) + moment] = clock()

    for index in loop(count):
        note(index, 0)
        stage, following = stages[index], stages[minimum(index + 1, count - 1)]
        routine, arguments = Routine(stage.function), pointer(stage.arguments, i64)
        pointer(following.arguments, u8).prefetch(64)
        pointer(following.arguments, u8).prefetch()
        first, items = issued.value, routine.launch(arguments, -1, scratch)
        issued.value = last = first + items

        turn = Var(0)
        with repeat_while(lambda: (turn.value < workers) & (done.atomic_load() < last)):
            owner = (worker + turn.value) % workers
            _run_share(team, owner, workers, routine, arguments, first, items, scratch)
            turn.value += 1
        note(index, 1)

        own = following.weights + _share(following.weight_items, worker, workers) * following.item_bytes
        with when(own != fetching.value):
            fetching.value, fetched.value = own, 0
        _wait(team, last, following, pointer(own, u8), fetched)


def _share(items: Value, owner: Value, workers: Value) -> Value:
    """Where a worker's run of items begins."""
    return (items * owner + workers - 1) // workers


def _run_share(
    team: Ptr[i64], owner: Value, workers: Value, routine: Routine, arguments: Ptr[i64], first: Value, items: Value,
    scratch: Ptr[u8],
) -> None:  # fmt: skip
    """Claim and run items of `owner`'s run until none is left."""
    claims = team + (CLAIMS + SPACING * owner)
    start, stop = first + _share(items, owner, workers), first + _share(items, owner + 1, workers)
    finished, seen = Var(0), Var(claims.atomic_load())
    with repeat_while(lambda: maximum(seen.value, start) < stop):
        item = maximum(seen.value, start)
        with when(claims.atomic_replace(seen.value, item + 1)):
            routine.launch(arguments, item - first, scratch)
            finished.value += 1
        seen.value = claims.atomic_load()
    with when(finished.value > 0):
        (team + DONE).atomic_add(finished.value)


def _wait(team: Ptr[i64], last: Value, stage: Task, weights: Ptr[u8], fetched: Var) -> None:
    """Decoding is bound by memory, so a worker with nothing to compute still has something to read."""
    spins = Var(0)
    with repeat_while(lambda: (team + DONE).atomic_load() < last):
        with when(fetched.value < READ_AHEAD):
            for place in loop(stage.places):
                weights.prefetch(place * stage.apart + fetched.value, once=True)
            fetched.value += 64
        with when(fetched.value >= READ_AHEAD):
            _spin(team, spins)


def _spin(team: Ptr[i64], spins: Var) -> None:
    """On a busy machine, the thread that this one waits for may be waiting for this one's core."""
    relax()
    spins.value += 1
    with when(spins.value % SPINS == 0):
        Routine(team[YIELD]).launch(team, 0, team.cast(u8))  # which takes no arguments, and so ignores these
