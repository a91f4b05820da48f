"""What the engine is asked for, and what it reports. It deals in token ids and knows nothing of text."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np

from canter.kernels.logits import Sampling as Sampling

Ending: TypeAlias = Literal["stop", "length", "cancelled"]


@dataclass(frozen=True)
class Job:
    """One answer to generate. It is plain data, and any process gives it the same tokens."""

    prompt: Sequence[int]
    max_tokens: int | None = None  # None runs to the context's end; 0 only reads the prompt
    end_tokens: frozenset[int] = frozenset()
    sampling: Sampling = Sampling()  # noqa: RUF009 (a tuple)
    seed: int = 0  # any integer; its low 64 bits count
    logit_bias: Mapping[int, float] = field(default_factory=dict)  # finite, or minus infinity to ban a token
    logprobs: int | None = None  # how many alternatives; None computes no logprob at all
    score_prompt: bool = False  # needs `logprobs`
    salt: bytes = b""  # only jobs with the same salt share prefixes
    adapter: str | None = None  # one of those that `Limits` names
    group: str | None = None  # the jobs of a group have one share of the engine between them

    @property
    def signed_seed(self) -> int:
        """Its low 64 bits, as kernels take them."""
        return (self.seed + 2**63) % 2**64 - 2**63


class Alternatives(Sequence[tuple[int, float]]):
    """Token ids with their logprobs, best first. They stay packed: as objects, each would take 100 bytes."""

    __slots__ = ("_packed",)
    DTYPE = np.dtype([("token", np.int32), ("logprob", np.float32)])

    def __init__(self, packed: bytes) -> None:
        self._packed = packed

    def __len__(self) -> int:
        return len(self._packed) // self.DTYPE.itemsize

    def __getitem__(self, index: Any) -> Any:
        return tuple(self)[index]

    def __iter__(self) -> Iterator[tuple[int, float]]:
        return struct.iter_unpack("if", self._packed)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and tuple(self) == tuple(other)

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __repr__(self) -> str:
        return repr(tuple(self))


class Token(NamedTuple):
    id: int
    guessed: bool = False  # lookahead had guessed it
    logprob: float | None = None
    alternatives: Sequence[tuple[int, float]] = ()  # the likeliest ids with their logprobs, best first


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


@dataclass(frozen=True)
class Load:
    """An engine at one moment."""

    running: int
    waiting: int
    bytes_held: int  # by running sequences
    bytes_cached: int  # by the prefix cache alone
    bytes_budget: int
    preemptions: int  # since the start


class Listener(Protocol):
    """Called on the host's thread between steps, so every microsecond here delays all sequences.

    An exception from a listener fails its own sequence and no other. Exactly one of `finish` and `fail` comes last.
    """

    def scored(self, tokens: list[Token]) -> None:
        """The prompt's tokens with their logprobs, once, if the job asks. The first has none."""

    def accept(self, token: Token) -> bool:
        """Take the next token, and say whether the answer goes on."""

    def flush(self) -> None:
        """A step's tokens have all been given."""

    def finish(self, ending: Ending, usage: Usage) -> None: ...

    def fail(self, error: Exception) -> None: ...


class Collector(Future[list[int]]):
    """A listener whose result is the answer's ids."""

    def __init__(self) -> None:
        super().__init__()
        self._ids: list[int] = []

    def scored(self, tokens: list[Token]) -> None: ...

    def accept(self, token: Token) -> bool:
        self._ids.append(token.id)
        return True

    def flush(self) -> None: ...

    def finish(self, ending: Ending, usage: Usage) -> None:
        self.set_result(self._ids)

    def fail(self, error: Exception) -> None:
        self.set_exception(error)
