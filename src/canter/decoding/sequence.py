"""A job in progress."""

import time
from array import array
from itertools import count

import numpy as np
from numpy.typing import NDArray

from canter.cache import Lease
from canter.decoding.constraints import Constraint, Cursor
from canter.decoding.job import Ending, Job, Listener, Token, Usage
from canter.decoding.limits import Limits

_arrivals = count()


class Sequence:
    """A prompt with its answer so far. Once it is submitted, only the engine changes it."""

    def __init__(
        self,
        job: Job,
        listener: Listener,
        limits: Limits,
        constraint: Constraint | None = None,
        logits: NDArray[np.float32] | None = None,
    ) -> None:
        """`constraint` is only ever copied. `logits`, if given, gets those of every position of the prompt."""
        limits.check(job)
        self.job, self.listener, self.logits = job, listener, logits
        self.tokens = array("i", job.prompt)
        self.prompt_length = len(self.tokens)
        self.max_length = limits.context
        if job.max_tokens is not None:
            self.max_length = min(limits.context, self.prompt_length + job.max_tokens)
        self.short_length = limits.short_length or limits.context
        self.adapter = 0 if job.adapter is None else limits.adapters.index(job.adapter) + 1
        self.cursor = Cursor(constraint) if constraint else None
        self.scores = [Token(job.prompt[0])] if job.score_prompt or logits is not None else None  # until reported

        self.lease: Lease | None = None  # while it is running
        self.arrival = next(_arrivals)
        self.cached_tokens: int | None = None
        self.steps = self.guesses = 0
        self.arrived = self.started = self.first_token = time.perf_counter()

    @property
    def pending(self) -> int:
        """Tokens that the model has yet to read."""
        return len(self.tokens) - (self.lease.length if self.lease else 0)

    @property
    def skippable(self) -> int:
        """How many tokens may come from the cache: those before the first whose logits are needed."""
        return len(self.scores or self.tokens) - 1

    @property
    def salt(self) -> bytes:
        """What its state depends on, besides its tokens."""
        return bytes([len(self.tokens) > self.short_length]) + self.adapter.to_bytes(4) + self.job.salt

    def guess_depth(self) -> int:
        """A guess is of use only if another token may follow it, and if it leaves the sequence's state valid."""
        length, longest = len(self.tokens), self.max_length - 1
        return (longest if length > self.short_length else min(longest, self.short_length)) - length

    def accept(self, token: Token) -> Ending | None:
        """Add a token to the answer, and say why it ends, if it does."""
        if len(self.tokens) == self.prompt_length:
            self.first_token = time.perf_counter()
        self.tokens.append(token.id)
        if token.id in self.job.end_tokens or not self.listener.accept(token):
            return "stop"
        return "length" if len(self.tokens) >= self.max_length else None

    def usage(self) -> Usage:
        now, completion_tokens = time.perf_counter(), len(self.tokens) - self.prompt_length
        started = now if self.cached_tokens is None else self.started
        first_token = self.first_token if completion_tokens else now
        return Usage(
            prompt_tokens=self.prompt_length,
            cached_tokens=self.cached_tokens or 0,
            completion_tokens=completion_tokens,
            steps=self.steps,
            guesses=self.guesses,
            queue_seconds=started - self.arrived,
            prompt_seconds=first_token - started,
            completion_seconds=now - first_token,
        )
