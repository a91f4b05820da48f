"""Which jobs an engine takes. Another process can hold a copy, and refuse the rest without asking."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from canter.errors import ContextLengthError, RequestError

if TYPE_CHECKING:
    from canter.decoding.job import Job

MAX_LOGPROBS = 20


@dataclass(frozen=True)
class Limits:
    context: int
    vocabulary: int
    readable: int  # the ids that have an embedding as well as a logit
    short_of_memory: bool = False  # the context is less than the model's own
    short_length: int | None = None  # see `StateLayout`
    adapters: tuple[str, ...] = ()  # their names, in the order of their numbers

    def check(self, job: "Job") -> None:
        if not job.prompt:
            raise RequestError("the prompt is empty", "prompt")
        most = self.context - (job.max_tokens != 0)  # an answer needs room for a token
        if len(job.prompt) > most:
            why = ", which is all that the cache's memory holds" if self.short_of_memory else ""
            message = f"prompt is too long: {len(job.prompt)} tokens > {most} maximum, in a context of {self.context}"
            raise ContextLengthError(message + why, "prompt")
        for field, tokens in ("prompt", job.prompt), ("logit_bias", job.logit_bias):
            for token in (min(tokens), max(tokens)) if tokens else ():
                if not 0 <= token < self.readable:
                    raise RequestError(f"{field} has token {token}, but ids run from 0 to {self.readable - 1}", field)
        if job.adapter is not None and job.adapter not in self.adapters:
            loaded = f"the model has {', '.join(self.adapters)}" if self.adapters else "the model was loaded with none"
            raise RequestError(f"there is no adapter {job.adapter!r:.100}; {loaded}", "adapter")
        if not 0 <= (job.logprobs or 0) <= MAX_LOGPROBS:
            raise RequestError(f"logprobs must be from 0 to {MAX_LOGPROBS}", "logprobs")
