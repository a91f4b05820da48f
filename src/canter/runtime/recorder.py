"""Where the time of a run of steps goes, stage by stage."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from canter.devices.device import Device, Launch
from canter.graph.batch import Segment
from canter.runtime.costs import Size, cost_of, highest_code, label_of


@dataclass
class Total:
    """One kernel's part of all the steps. Seconds are a worker's, on average."""

    highest: int | None = None  # the largest code that it multiplies; `None` for floats
    calls: int = 0
    working: float = 0.0
    waiting: float = 0.0  # for the other workers to finish the stage
    bytes: float = 0.0
    multiply_adds: float = 0.0

    @property
    def seconds(self) -> float:
        return self.working + self.waiting


@dataclass(frozen=True)
class _Step:
    start: float
    stop: float
    ticks: NDArray[np.int64]  # [worker, stage, (began, ended)]; zeros for a worker that never came
    size: Size

    def seconds(self) -> NDArray[np.float64]:
        """The ticks on the clock of `start`. The leader is there from the call's first moment to its last."""
        first, last = self.ticks[0, 0, 0], self.ticks[0, -1, 1]
        seconds: NDArray[np.float64] = self.start + (self.ticks - first) * ((self.stop - self.start) / (last - first))
        return np.clip(seconds, self.start, self.stop)


class Recorder:
    """Runs steps in place of a runner's own call."""

    def __init__(self, device: Device, launches: Sequence[Launch]) -> None:
        self.launches, self.target = launches, device.target
        self._ticks = np.zeros((device.threads, len(launches), 2), np.int64)
        self._run = device.bind(launches, self._ticks.ctypes.data)
        self.steps: list[_Step] = []
        self._own_seconds = 0.0

    def run(self, batch: Sequence[Segment]) -> None:
        """The steps' clock stands still while the recorder keeps its books, which no other step pays for."""
        called = time.perf_counter()
        self._ticks[:] = 0
        start = time.perf_counter()
        self._run()
        stop = time.perf_counter()
        self._own_seconds += start - called
        self.steps.append(
            _Step(start - self._own_seconds, stop - self._own_seconds, self._ticks.copy(), Size.of(batch))
        )
        self._own_seconds += time.perf_counter() - stop

    def python_seconds(self) -> float:
        """Between the native calls."""
        return sum(after.start - before.stop for before, after in pairwise(self.steps))

    def totals(self) -> dict[str, Total]:
        totals: dict[str, Total] = defaultdict(Total)
        labels = [label_of(launch) for launch in self.launches]
        for step in self.steps:
            seconds = step.seconds()
            # A stage lasts from when the first worker enters it until the first enters the next.
            entered = np.where(step.ticks[..., 0] > 0, seconds[..., 0], step.stop).min(axis=0)
            lengths = np.diff(entered, append=step.stop)
            # A worker that loses its core may note the end of its work long after the others have gone on.
            work = np.minimum(np.diff(seconds)[..., 0].mean(axis=0), lengths)
            for launch, label, length, working in zip(self.launches, labels, lengths, work, strict=True):
                read, multiply_adds = cost_of(launch, step.size)
                total = totals[label]
                total.highest = highest_code(launch)
                total.calls += 1
                total.working += working
                total.waiting += length - working
                total.bytes += read
                total.multiply_adds += multiply_adds
        return totals

    def events(self, most_steps: int) -> Iterator[dict[str, Any]]:
        """In the Trace Event Format, which Perfetto opens."""

        def event(name: str, thread: int, start: float, stop: float) -> dict[str, Any]:
            return {"name": name, "ph": "X", "pid": 1, "tid": thread, "ts": start * 1e6, "dur": (stop - start) * 1e6}

        steps, labels = self.steps[:most_steps], [label_of(launch) for launch in self.launches]
        for before, after in pairwise(steps):
            yield event("Python", 0, before.stop, after.start)
        for step in steps:
            for worker, stages in enumerate(step.seconds().tolist()):
                yield from (
                    event(label, worker, *span) for label, span in zip(labels, stages, strict=True) if span[1] > span[0]
                )
