"""What decides a sequence's next token, besides the model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

MAX_LOGPROBS = 20


@dataclass(frozen=True)
class Sampling:
    """Checked by the caller. Each default leaves the logits as they are."""

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # any integer; its low 64 bits count
    logit_bias: Mapping[int, float] = field(default_factory=dict)  # finite, or minus infinity to ban a token
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    repetition_window: int | None = None  # the last tokens that the three penalties count; None counts all
    logprobs: int | None = None  # how many alternatives, up to MAX_LOGPROBS; None computes no logprob at all


class Constraint(Protocol):
    """Where one answer stands in its grammar. Each guess advances a copy."""

    def write_mask(self, address: int, size: int) -> None:
        """Fill `size` bytes with a bit for each of the model's logits, low bit first: set where a token may come."""

    def advance(self, token: int) -> None:
        """Take a token that the mask allows. A grammar that can go no further raises a `RequestError`."""

    def copy(self) -> "Constraint":
        """One that goes on from here by itself."""

    def forced(self) -> list[int]:
        """The tokens that spell the text which must come next, if any. They serve only as guesses."""

    def complete(self) -> bool:
        """Whether nothing but the end of text can follow."""
