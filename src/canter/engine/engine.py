"""A model that generates, as other threads see it."""

from collections import abc
from contextlib import ExitStack, contextmanager

import numpy as np
from numpy.typing import NDArray

from canter.cache import Cache
from canter.decoding.job import Collector, Job, Load
from canter.decoding.limits import Limits
from canter.decoding.sampler import Sampler
from canter.decoding.sequence import Sequence
from canter.devices.host import Host
from canter.engine.hosted import HostedModel
from canter.engine.stepper import Stepper
from canter.errors import CanterError
from canter.lookahead.drafter import Drafter
from canter.runtime import Runner
from canter.runtime.costs import Size, cost_of
from canter.runtime.recorder import Recorder


class Engine(HostedModel):
    def __init__(
        self,
        *,
        host: Host,
        runner: Runner,
        sampler: Sampler,
        cache: Cache,
        drafter: Drafter | None,
        limits: Limits,
        resources: ExitStack,
    ) -> None:
        self.limits = limits
        self.threads, self.target = runner.device.threads, runner.device.target.name
        self.weight_bytes = cache.account.weight_bytes
        self._stepper = Stepper(runner, sampler, cache, drafter, wake=lambda: host.post(lambda: None))
        self._scheduler, self._cache = self._stepper.scheduler, cache
        super().__init__(host, resources)

    def submit(self, sequences: abc.Iterable[Sequence]) -> None:
        """Those whose jobs name no group form one."""
        added = list(sequences)
        self._post(lambda: self._stepper.add(added))

    def cancel(self, sequence: Sequence) -> None:
        """It takes effect before the next step. A sequence that has ended is left alone."""
        self.host.post(lambda: self._stepper.end(sequence, "cancelled") if self._scheduler.groups else None)

    def logits(self, tokens: abc.Sequence[int], adapter: str | None = None) -> NDArray[np.float32]:
        """Of every position."""
        self.limits.check(job := Job(tokens, max_tokens=0, adapter=adapter))
        logits = np.empty((len(tokens), self.limits.vocabulary), np.float32)
        sequence = Sequence(job, collector := Collector(), self.limits, logits=logits)
        try:
            self.submit([sequence])
            collector.result()
        finally:
            self.cancel(sequence)
        return logits

    @contextmanager
    def recording(self) -> abc.Iterator[Recorder]:
        """Time each stage of every step that runs meanwhile."""

        def begin() -> tuple[Runner, Recorder]:
            runner = self._stepper.runner
            runner.recorder = Recorder(runner.device, runner.launches)
            return runner, runner.recorder

        runner, recorder = self._post(begin).result()
        try:
            yield recorder
        finally:
            runner.recorder = None

    def step_weight_bytes(self) -> int:
        """What a step of one token reads of the matrices in memory. Of a mixture's experts, that is the chosen ones."""
        one_token = Size(spans=(), rows=1, wanted=1)
        return int(sum(cost_of(launch, one_token)[0] for launch in self._stepper.runner.launches))

    def load(self) -> Load:
        cache, held = self._cache, self._cache.held_bytes
        return Load(
            running=len(self._scheduler.running),
            waiting=self._scheduler.waiting,
            bytes_held=held,
            bytes_cached=max(cache.used_bytes - held, 0),
            bytes_budget=cache.account.ceiling(),
            preemptions=self._scheduler.preemptions,
        )

    def _begin(self) -> None:
        self._cache.account.holder = self._cache
        self.host.steppers.append(self._stepper.step)

    def _stop(self) -> None:
        self.host.steppers.remove(self._stepper.step)
        self._stepper.end_all(CanterError("the model was closed"))
        self._stepper.close()
        self._cache.clear()
        del self._stepper  # and with it the addresses, which Windows charges for: a closed model may be kept
