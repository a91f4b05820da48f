"""What `canter bench` and `canter profile` run: prompts of random tokens, in sizes that the same flags give."""

import random
from typing import Annotated

from typer import Option

PromptTokens = Annotated[int, Option("--prompt-tokens", "-p", min=0, help="Tokens to prefill; 0 skips it.")]
MaxTokens = Annotated[int, Option("--max-tokens", "-n", min=0, help="Tokens to decode; 0 skips it.")]
Depth = Annotated[int, Option(min=0, help="Tokens that each stream holds before it decodes.")]


class RandomPrompts:
    """New ones each time, so that the prefix cache never helps, and the same ones in every run."""

    def __init__(self, vocabulary: int) -> None:
        self._tokens = range(vocabulary)
        self._random = random.Random(0)

    def take(self, count: int, length: int) -> list[list[int]]:
        return [self._random.choices(self._tokens, k=length) for _ in range(count)]
