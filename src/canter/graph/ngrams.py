"""Embeddings of the n-grams that end at each token, from a hashed table."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from canter.errors import ModelError
from canter.graph.ops import Lookup, convolve, embed, repeat
from canter.graph.tensor import Tensor, expect
from canter.quant import Weight

LONGEST = 16  # n-gram. So many floats are a cache line, which keeps the state of the layers after it aligned.
MOST_TOKENS = 1 << 24  # a float32 holds their ids exactly


@dataclass(frozen=True)
class Hashing:
    """An n-gram's hash is the xor of its tokens, latest first, each times its multiplier.

    The heads are dealt equally to bigrams, trigrams and so on. Head h reads the row `offsets[h] + hash % sizes[h]`.
    A token before the start, or before an earlier `end_token`, counts as `end_token`.
    """

    multipliers: tuple[int, ...]
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    end_token: int

    def length(self, head: Any) -> Any:
        """Of a head's n-grams. `head` may be traced."""
        return 2 + head * (len(self.multipliers) - 1) // len(self.sizes)


@dataclass(frozen=True)
class EmbedNgrams(Lookup):
    """Its input is the latest tokens, as `_latest_tokens` gives them."""

    hashing: Hashing


def embed_ngrams(table: Weight, hashing: Hashing, vocabulary: int) -> Tensor:
    """The row of `table` that each head reads, side by side."""
    expect(table, table.rows, table.columns)
    if vocabulary > MOST_TOKENS:
        raise ModelError(f"a model with n-grams may have {MOST_TOKENS:,} tokens, and this has {vocabulary:,}")
    largest = max(vocabulary - 1, hashing.end_token)
    if not all(multiplier >= 0 and multiplier * largest < 1 << 63 for multiplier in hashing.multipliers):
        raise ModelError(f"the multipliers for tensor {table.name} overflow its hash")
    heads = zip(hashing.offsets, hashing.sizes, strict=True)
    if not all(0 <= offset < offset + size <= table.rows for offset, size in heads):
        raise ModelError(f"the heads of tensor {table.name} do not lie within its {table.rows:,} rows")
    latest = _latest_tokens(len(hashing.multipliers), vocabulary)
    return Tensor(EmbedNgrams(table, hashing), (latest,), len(hashing.sizes) * table.columns)


def _latest_tokens(count: int, vocabulary: int) -> Tensor:
    """Column i is one more than the id of the token i places back, or 0 before the start.

    A convolution does the remembering, so each guess has the history of its own path.
    """
    assert count <= LONGEST
    numbers = embed(Weight.of("token numbers", np.arange(1, vocabulary + 1)[:, None]), vocabulary, 1)
    return convolve(repeat(numbers, LONGEST), Weight.of("delays", np.eye(LONGEST, count)[:, ::-1]))
