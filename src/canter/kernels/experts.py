"""Mixtures of experts. Rows are grouped by expert, so a step reads each expert that it uses once, and no other."""

from typing import NamedTuple

from canter.compiler.language import *
from canter.kernels.epilogue import Epilogue, from_memory
from canter.kernels.math import decay


class Group(NamedTuple):
    """An expert's run of the members, each of which is row × chosen + which of that row's choices it is."""

    expert: int
    first: int
    stop: int


@kernel
def route(
    count: Ptr[i64], scores: Rows[f32], priorities: Rows[f32], scales: Ptr[f32], buffers: Rest,
    *, experts: int, softmax: bool, normalized: bool, scaled: bool, epilogue: Epilogue,
) -> None:  # fmt: skip
    """Even priorities that are NaN choose distinct experts that exist."""
    chosen = epilogue.width // 2
    for row in parallel(count[0]):
        taken, routes = scratch(i32, experts), scratch(f32, 2 * chosen)
        largest, mass = Var(scores[row][0]), Var(0.0)
        for expert in loop(experts):
            taken[expert], largest.value = 0, maximum(scores[row][expert], largest.value)
        for _ in loop(chosen):
            best, highest = Var(-1), Var(0.0)
            for expert in loop(experts):
                with when((taken[expert] == 0) & ((best.value < 0) | (priorities[row][expert] > highest.value))):
                    best.value, highest.value = expert, priorities[row][expert]
            taken[best.value] = 1
        found = Var(0)
        for expert in loop(experts):
            counted = taken[expert] == 1
            with when(counted | (softmax and not normalized)):
                weight = decay(scores[row][expert] - largest.value) if softmax else scores[row][expert]
                mass.value += weight
                with when(counted):
                    routes[found.value], routes[chosen + found.value] = expert, weight
                    found.value += 1
        for index in loop(chosen, 2 * chosen) if softmax or normalized else ():
            routes[index] /= mass.value + 1e-20
        for index in loop(chosen) if scaled else ():
            routes[chosen + index] *= scales[routes[index].to(i64)]
        epilogue.emit(buffers, row, 0, 2 * chosen, from_memory(routes))


@kernel
def group_rows(
    count: Ptr[i64],
    routes: Rows[f32],
    used: Ptr[i64],
    groups: Table[Group],
    members: Ptr[i32],
    *,
    experts: int,
    chosen: int,
) -> None:
    """A counting sort."""
    for _ in parallel(1):
        places, found, first = scratch(i64, experts), Var(0), Var(0)
        for expert in loop(experts):
            places[expert] = 0
        for member in loop(count[0] * chosen):
            places[routes[member // chosen][member % chosen].to(i64)] += 1
        for expert in loop(experts):
            size = places[expert]
            places[expert] = first.value
            with when(size > 0):
                groups[found.value] = expert, first.value, first.value + size
                found.value, first.value = found.value + 1, first.value + size
        for member in loop(count[0] * chosen):
            place = places + routes[member // chosen][member % chosen].to(i64)
            members[place[0]] = member
            place[0] += 1
        used[0] = found.value


@kernel
def mix_experts(
    count: Ptr[i64], results: Rows[f32], routes: Rows[f32], buffers: Rest, *, chosen: int, epilogue: Epilogue
) -> None:
    span = epilogue.even_span()
    spans = epilogue.width // span
    for item in parallel(count[0] * spans, threads_for(span)):
        row, start = item // spans, item % spans * span

        def mixed(_: int, column: Value, lanes: int) -> Value:
            total = full(0.0, f32, lanes)
            for choice in range(chosen):
                total = fma(
                    results[row].load(choice * epilogue.width + start + column, lanes),
                    routes[row][chosen + choice],
                    total,
                )
            return total

        epilogue.emit(buffers, row, start, span, mixed)
