"""Tiny random models with draft heads, and the logits that llama.cpp gives those heads. make_heads.py wrote them.

A head's rows take HEAD_TOKENS from the second on. The first FIRST_GUESSES read the target's features, and each of the
LATER_GUESSES after them reads what the head gave for the row before.
"""

import numpy as np

from tests.tiny import HERE, TOKENS

HEADS = HERE.parent / "tiny-heads"
FIRST_GUESSES, LATER_GUESSES = 20, 4
HEAD_TOKENS = TOKENS[: 1 + FIRST_GUESSES + LATER_GUESSES]


def expected_guesses(name):
    return np.load(HEADS / name / "guesses.npy").astype(np.float32)
