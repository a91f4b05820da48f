"""The engine: a thread that steps for as long as there are jobs."""

import atexit
import bisect
import logging
import os
import threading
from collections import abc
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager
from queue import SimpleQueue

import numpy as np
from numpy.typing import NDArray

from canter.compiler import Target
from canter.decoding.drafter import Drafter
from canter.decoding.lookahead import make_drafter
from canter.decoding.settings import Sampling
from canter.devices import cpu
from canter.devices.device import Device
from canter.engine.cache import Cache
from canter.engine.job import Ending, Job, Load, Token, Usage
from canter.engine.limits import Limits
from canter.engine.scheduler import Scheduler
from canter.engine.sequence import Sequence
from canter.engine.stepper import Stepper
from canter.errors import CanterError, ResourceError, UnsupportedError
from canter.graph.batch import PAGE
from canter.graph.tensor import Tensor
from canter.runtime import Plan, Program
from canter.runtime.recorder import Recorder

logger = logging.getLogger(__name__)


class Engine:
    """Every method may be called from any thread."""

    def __init__(
        self,
        logits: Tensor,
        *,
        context: int,
        quantize: str | None = None,
        threads: int | None = None,
        device: str | Device = "cpu",
        lookahead: str | Drafter = "auto",
        jacobi: tuple[int, int, int] = (3, 3, 3),
        prefix_cache: bool = True,
        cache_memory: int | None = None,
        target: Target | None = None,
    ) -> None:
        drafter = lookahead if isinstance(lookahead, Drafter) else make_drafter(lookahead, *jacobi)
        plan = self._plan(logits, quantize)
        self.weight_bytes = plan.footprint.weight_bytes
        with ExitStack() as cleanup:
            self._device = cleanup.enter_context(closing(_open(device, threads, target, plan)))
            budgets = self._budgets(plan, cache_memory, quantize)
            cache = Cache(plan.state, *budgets, prefixes=prefix_cache, reserve=self._device.reserve)
            self.context = bisect.bisect_right(range(1, context + 1), cache.budget, key=cache.bytes_for)
            if self.context < min(context, PAGE):
                least = cache.bytes_for(PAGE)
                raise ResourceError(
                    f"the cache has {cache.budget:,} bytes of memory, and this model needs at least {least:,}"
                )
            program = self._program(plan, cache)
            self._scheduler = Scheduler(cache)
            self._cache, self._stepper = (
                cache,
                Stepper(program, self._device, cache, self._scheduler, drafter, self._end),
            )
            cleanup.pop_all()
        self.threads, self.target = self._device.threads, self._device.target.name
        self.vocabulary = program.logits.vocabulary
        readable = min(self.vocabulary, program.vocabulary)
        self.limits = Limits(self.context, self.vocabulary, readable, short_of_memory=self.context < context)
        self._short_length = plan.state.short_length
        self._sequences: dict[Job, Sequence] = {}
        self._commands: SimpleQueue[abc.Callable[[], None] | None] = SimpleQueue()
        self._lock, self._closed, self._process = threading.Lock(), False, os.getpid()
        self._thread = threading.Thread(target=self._serve, name="canter-engine", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # the interpreter must not free memory under a running kernel

    def check(self, job: Job) -> None:
        self.limits.check(job)

    def submit(self, jobs: abc.Sequence[Job]) -> None:
        for job in jobs:
            self.check(job)
        self._start([Sequence(job, self.context, self._short_length) for job in jobs])

    def cancel(self, job: Job) -> None:
        """It takes effect before the next step. A job that has ended is left alone."""
        self._commands.put(lambda: self._end(self._sequences[job], "cancelled") if job in self._sequences else None)

    def logits(self, tokens: abc.Sequence[int]) -> NDArray[np.float32]:
        """Of every position."""
        job = Job(tokens, waiter := Waiter(), Sampling(), max_tokens=0)
        self.check(job)
        logits = np.empty((len(tokens), self.vocabulary), np.float32)
        try:
            self._start([Sequence(job, self.context, self._short_length, logits)])
            waiter.result()
        finally:
            self.cancel(job)
        return logits

    @contextmanager
    def recording(self) -> abc.Iterator[Recorder]:
        """Time each stage of every step that runs meanwhile."""
        made: Future[Recorder] = Future()

        def make() -> None:
            try:
                made.set_result(Recorder(self._device, self._stepper.launches))
            except CanterError as error:
                made.set_exception(error)

        self._commands.put(make)
        self._stepper.recorder = made.result()
        try:
            yield made.result()
        finally:
            self._stepper.recorder = None

    def load(self) -> Load:
        scheduler, held = self._scheduler, self._cache.held_bytes
        cached = max(self._cache.used_bytes - held, 0)
        return Load(
            len(scheduler.running), len(scheduler.waiting), held, cached, self._cache.budget, scheduler.preemptions
        )

    def close(self) -> None:
        """Fail the jobs that are left, stop the threads, and give the memory back."""
        with self._lock:
            if self._closed or self._process != os.getpid():
                return
            self._closed = True
            self._commands.put(None)
        atexit.unregister(self.close)
        # The garbage collector may close a dropped model on one of its own threads, which that thread waits for.
        if not threading.current_thread().name.startswith(("canter-engine", "canter-worker")):
            self._thread.join()

    def _plan(self, logits: Tensor, quantize: str | None) -> Plan:
        """An engine that leads other ranks replaces this and the next three."""
        return Plan.of(logits, quantize)

    def _budgets(self, plan: Plan, cache_memory: int | None, quantize: str | None) -> tuple[int, int]:
        return budgets_of(plan, self._device, cache_memory, quantize)

    def _program(self, plan: Plan, cache: Cache) -> Program:
        return Program(plan, self._device, cache.memory, self.context)

    def _unload(self) -> None:
        """The last thing that the engine's thread does."""

    def _start(self, sequences: list[Sequence]) -> None:
        def enqueue() -> None:
            self._sequences.update((sequence.job, sequence) for sequence in sequences)
            self._scheduler.waiting.extend(sequences)
            sequences.clear()  # the loop keeps its last command, which must not keep finished sequences

        if self._process != os.getpid():
            raise CanterError("a model's threads do not survive a fork: load it in the process that uses it")
        with self._lock:
            if self._closed:
                raise CanterError("the model has been closed")
            self._commands.put(enqueue)

    def _serve(self) -> None:
        while True:
            if self._sequences and self._commands.empty():
                try:
                    self._stepper.step()
                except Exception as error:  # a fault of our own, after which no caller may be left waiting
                    self._end_all(error)
            elif command := self._commands.get():
                command()
            else:
                break
        self._end_all(CanterError("the model was closed"))
        self._device.close()
        del self._stepper, self._device
        self._cache.release()
        self._unload()

    def _end_all(self, error: Exception) -> None:
        for sequence in list(self._sequences.values()):
            self._end(sequence, error)

    def _end(self, sequence: Sequence, ending: Ending | Exception) -> None:
        self._scheduler.remove(sequence)
        del self._sequences[sequence.job]
        try:
            if isinstance(ending, Exception):
                sequence.job.listener.fail(ending)
            else:
                sequence.job.listener.finish(ending, sequence.usage())
        except Exception:
            logger.exception("a listener failed as its job ended")


def _open(device: str | Device, threads: int | None, target: Target | None, plan: Plan) -> Device:
    if not isinstance(device, str):
        return device
    if device == "cpu":
        return cpu.Device(threads, target)
    if device != "cuda":
        raise UnsupportedError(f"device {device!r} is not supported: Canter runs on 'cpu' and 'cuda'")
    from canter.devices import cuda
    from canter.engine.agreement import check_agreement  # which runs engines of its own

    with ExitStack() as cleanup:
        check_agreement(gpu := cleanup.enter_context(closing(cuda.Device(threads))), plan.formats.values())
        cleanup.pop_all()
    return gpu


def budgets_of(
    plan: Plan, device: Device, cache_memory: int | None, quantize: str | None, sharers: int = 1
) -> tuple[int, int]:
    """The cache's budget, and the part of it that prefixes may keep when nothing is using them."""
    free, weight_bytes = device.available_memory() // sharers, plan.footprint.weight_bytes
    if weight_bytes > free:
        hint = "a smaller model" if quantize == "q4_0" else "--quantize q4_0 for float weights, or a smaller GGUF"
        raise ResourceError(
            f"the weights need {weight_bytes / 1e9:.1f} GB, and {free / 1e9:.1f} GB is free: try {hint}"
        )
    pools = len(plan.state.windows) + (plan.state.slot_bytes > 0)
    spare = free - weight_bytes
    budget = device.affordable(spare * 2 // 3 if cache_memory is None else min(cache_memory, spare), pools)
    return budget, min(budget, max(weight_bytes, 256 << 20)) if cache_memory is None else budget


class Waiter(Future[None]):
    """A listener that only waits for its job to end."""

    def scored(self, tokens: list[Token]) -> None: ...

    def accept(self, token: Token) -> bool:
        return False

    def flush(self) -> None: ...

    def finish(self, ending: Ending, usage: Usage) -> None:
        self.set_result(None)

    def fail(self, error: Exception) -> None:
        self.set_exception(error)
