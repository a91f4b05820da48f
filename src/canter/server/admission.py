"""How many samples may be in the works at once."""

import asyncio

from canter.server.failures import Failure
from canter.server.settings import Settings

_IDLE_SECONDS = 0.25


class Queue:
    """Counts samples that are being prepared, waiting or running. One that is only being sent is not work."""

    def __init__(self, settings: Settings) -> None:
        self.samples = 0
        self._settings = settings
        self._admissions = 0

    def admit(self, samples: int) -> None:
        limit = self._settings.max_queue
        if samples > (most := min(self._settings.max_samples, limit)):
            raise Failure(400, f"n times the number of prompts is {samples}, over the limit of {most}", "n")
        if self.samples + samples > limit:
            raise Failure(429, f"the queue is at its limit of {limit}; try again shortly", code="rate_limit_exceeded")
        self.samples += samples
        self._admissions += 1

    def finish(self, samples: int) -> None:
        self.samples -= samples

    async def idle(self) -> None:
        """Wait until there has been no work for a while."""
        before = None
        while before != self._admissions:
            before = None if self.samples else self._admissions
            await asyncio.sleep(_IDLE_SECONDS)
