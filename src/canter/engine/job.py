"""What the engine is asked for, and what it reports. It deals in token ids and knows nothing of text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, TypeAlias

from canter.decoding.settings import Constraint, Sampling

Ending: TypeAlias = Literal["stop", "length", "cancelled"]


class Token(NamedTuple):
    id: int
    guessed: bool = False  # lookahead had guessed it
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()  # the likeliest ids with their logprobs, best first


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int  # prompt tokens that came from the prefix cache
    completion_tokens: int  # an end-of-text token counts, though no listener is given it
    steps: int  # the steps that produced those tokens
    guesses: int  # guesses that were checked
    queue_seconds: float
    prompt_seconds: float  # from leaving the queue to the first token
    completion_seconds: float  # from the first token to the last

    @property
    def tokens_per_step(self) -> float:
        return self.completion_tokens / max(self.steps, 1)


class Listener(Protocol):
    """Called on the engine's thread between steps, so every microsecond here delays all sequences.

    An exception from a listener fails its own job and no other. Exactly one of `finish` and `fail` comes last.
    """

    def scored(self, tokens: list[Token]) -> None:
        """The prompt's tokens with their logprobs, once, if the job asks. The first has none."""

    def accept(self, token: Token) -> bool:
        """Take the next token, and say whether the answer goes on."""

    def flush(self) -> None:
        """A step's tokens have all been given."""

    def finish(self, ending: Ending, usage: Usage) -> None: ...

    def fail(self, error: Exception) -> None: ...


@dataclass(frozen=True, eq=False)
class Job:
    prompt: Sequence[int]
    listener: Listener
    sampling: Sampling
    max_tokens: int | None = None  # None runs to the context's end; 0 only reads the prompt
    end_tokens: frozenset[int] = frozenset()
    constraint: Constraint | None = None
    score_prompt: bool = False  # needs `sampling.logprobs`
    salt: bytes = b""  # only jobs with the same salt share prefixes
    group: str | None = None  # the jobs of a group share one turn; by default, those that are submitted together


@dataclass(frozen=True)
class Load:
    """The engine at one moment."""

    running: int
    waiting: int
    bytes_held: int  # by running sequences
    bytes_cached: int  # by the prefix cache alone
    bytes_budget: int
    preemptions: int  # since the start
