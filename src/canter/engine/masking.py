"""Grammar work, kept off the step's path for every sequence but its own."""

import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import TypeAlias

from canter.decoding.constraints import Cursor, Guesses
from canter.decoding.job import Ending
from canter.decoding.sequence import Sequence
from canter.graph.batch import Tree

LEAST_PATIENCE = 0.003  # seconds
_QUICK_THREADS = 4  # one does the work; the others take over when that one meets a slow grammar

_Task: TypeAlias = tuple[Cursor, Callable[[], None]]


class Masking:
    """A step waits for masks only so long: half as long as the last step took. A sequence whose mask is late sits out.

    Its next masks are then made on a thread that no step waits for, one at a time for each group of sequences, until
    one is quick again. A group that has the engine to itself holds nobody up, so its quick masks need no thread.
    """

    def __init__(self, wake: Callable[[], None]) -> None:
        """`wake` is called from another thread when a late mask is ready."""
        self.unsettled: dict[Sequence, Hashable] = {}  # with their groups
        self.step_seconds = 0.0
        self._wake = wake
        self._quick: deque[_Task] = deque()
        self._quick_threads = ThreadPoolExecutor(_QUICK_THREADS, "canter-masks")
        self._slow_thread = ThreadPoolExecutor(1, "canter-slow-masks")
        self._slow: dict[Hashable, Cursor] = {}  # each group's that is on the slow thread
        self._started: set[Sequence] = set()

    def settle(self, *, alone: bool) -> Iterator[tuple[Sequence, Ending | Exception]]:
        """Make the `unsettled` sequences ready, as far as time allows. Give those that turn out to have ended."""
        self._slow = {group: cursor for group, cursor in self._slow.items() if cursor.busy}
        awaited: list[Cursor] = []  # whose earlier work holds a sequence back
        for sequence, group in self.unsettled.items():
            cursor = sequence.cursor
            assert cursor
            if sequence in self._started:
                continue
            if cursor.busy or (cursor.slow and group in self._slow):
                awaited.append(cursor if cursor.busy else self._slow.get(group, cursor))
                continue
            self._started.add(sequence)
            cursor.busy = True
            if cursor.slow:
                self._slow[group] = cursor
                self._slow_thread.submit(self._do, (cursor, cursor.settle)).add_done_callback(self._done)
            else:
                self._quick.append((cursor, cursor.settle))
        self._finish_quick(time.perf_counter() + self._patience, alone)
        if not all(cursor.busy for cursor in awaited):  # this thread may have done that work, and then none would wake
            self._wake()
        for sequence in list(self._started):
            assert sequence.cursor
            if not sequence.cursor.busy:
                self.forget(sequence)
                sequence.cursor.ready = not sequence.cursor.ending
                if sequence.cursor.ending:
                    yield sequence, sequence.cursor.ending

    def prune(self, trees: Mapping[Sequence, Tree], *, alone: bool) -> dict[Sequence, Guesses]:
        """The guesses that each sequence's grammar allows, for those that are done in time."""
        deadline = time.perf_counter() + self._patience
        pruned: dict[Sequence, Guesses] = {}

        def prune(sequence: Sequence, cursor: Cursor, tree: Tree) -> None:
            pruned[sequence] = cursor.prune(tree, deadline)

        for sequence, tree in trees.items():
            if (cursor := sequence.cursor) and tree.tokens and not (cursor.slow or cursor.busy):
                cursor.busy = True
                self._quick.append((cursor, partial(prune, sequence, cursor, tree)))
        self._finish_quick(deadline, alone)
        return pruned.copy()

    def forget(self, sequence: Sequence) -> None:
        self.unsettled.pop(sequence, None)
        self._started.discard(sequence)

    def close(self) -> None:
        self._quick.clear()
        for threads in self._quick_threads, self._slow_thread:
            threads.shutdown(wait=False, cancel_futures=True)

    @property
    def _patience(self) -> float:
        return max(self.step_seconds / 2, LEAST_PATIENCE)

    def _finish_quick(self, deadline: float, alone: bool) -> None:
        if alone:
            self._drain(deadline)
        if self._quick:
            draining = self._quick_threads.submit(self._drain, float("inf"))
            wait([draining], deadline - time.perf_counter())

    def _drain(self, deadline: float) -> None:
        while time.perf_counter() < deadline:
            try:
                task = self._quick.popleft()
            except IndexError:
                break
            self._do(task)
            if deadline == float("inf"):
                self._wake()

    def _do(self, task: _Task) -> None:
        (cursor, work), start = task, time.perf_counter()
        try:
            work()
        finally:
            cursor.slow = time.perf_counter() - start > 2 * self._patience
            cursor.busy = False

    def _done(self, _: Future[None]) -> None:
        self._wake()
