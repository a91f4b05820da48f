"""A job in progress."""

import time

import numpy as np
from numpy.typing import NDArray

from canter.decoding.answer import Answer
from canter.engine.cache import Lease
from canter.engine.job import Ending, Job, Token, Usage


class Sequence:
    def __init__(
        self, job: Job, context: int, short_length: int | None, logits: NDArray[np.float32] | None = None
    ) -> None:
        """`logits`, if given, is filled with those of every position of the prompt."""
        self.job, self.logits = job, logits
        limit = context if job.max_tokens is None else min(context, len(job.prompt) + job.max_tokens)
        self.answer = Answer(job.prompt, limit, job.sampling, job.constraint, job.end_tokens, short_length)
        self.tokens = self.answer.tokens
        self.lease: Lease | None = None  # while it is running
        self.scores = [Token(job.prompt[0])] if job.score_prompt or logits is not None else None  # until reported
        self.cached_tokens: int | None = None
        self.completion_tokens = self.steps = self.guesses = 0
        self.arrived = self.started = self.first_token = time.perf_counter()

    @property
    def pending(self) -> int:
        """Tokens that the model has yet to read."""
        return len(self.tokens) - (self.lease.length if self.lease else 0)

    @property
    def salt(self) -> bytes:
        """What its state depends on, besides its tokens."""
        return bytes([self.answer.long]) + self.job.salt

    @property
    def skippable(self) -> int:
        """How many tokens may come from the cache: those before the first whose logits are needed."""
        return len(self.scores or self.tokens) - 1

    def accept(self, token: Token) -> Ending | None:
        """Add a token to the answer, and say why it ends, if it does."""
        if not self.completion_tokens:
            self.first_token = time.perf_counter()
        self.completion_tokens += 1
        self.tokens.append(token.id)
        if constraint := self.job.constraint:
            constraint.advance(token.id)  # an end token too, which it refuses if the answer is unfinished
        if (
            token.id in self.job.end_tokens
            or not self.job.listener.accept(token)
            or (constraint and constraint.complete())
        ):
            return "stop"
        return "length" if len(self.tokens) >= self.answer.limit else None

    def usage(self) -> Usage:
        now = time.perf_counter()
        started = now if self.cached_tokens is None else self.started
        first_token = self.first_token if self.completion_tokens else now
        return Usage(
            prompt_tokens=self.answer.prompt_length,
            cached_tokens=self.cached_tokens or 0,
            completion_tokens=self.completion_tokens,
            steps=self.steps,
            guesses=self.guesses,
            queue_seconds=started - self.arrived,
            prompt_seconds=first_token - started,
            completion_seconds=now - first_token,
        )
