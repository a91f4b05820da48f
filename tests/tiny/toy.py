"""A toy language, and a tiny Qwen3.5 with a draft head that make_toy.py trained on it.

A word is one printable character, and follows from the two before it. No pair of words comes twice in an answer, and a
word alone says nothing of the next, so neither a matched suffix nor an earlier prediction can guess it.
"""

import random

from tests.tiny import HERE

TOY = HERE.parent / "tiny-trained" / "toy-head"
WORDS = "ABCDEFGHIJKLMNOPQRSTUVW"  # a prime number of them
FIRST_TOKEN = 35  # the id of the first word; the others follow
TRAINED_LENGTH = 96


def continued(text, count):
    """The `count` words that follow. The rule goes through every pair but "AA" before it repeats one."""
    numbers = [WORDS.index(word) for word in text[-2:]]
    for _ in range(count):
        numbers.append((numbers[-1] + 16 * numbers[-2]) % len(WORDS))
    return "".join(WORDS[number] for number in numbers[2:])


def prompts(count, length=8, seed=0):
    """Each starts from a pair of its own. They are raw text, to be used without the chat template."""
    pairs = [first + second for first in WORDS for second in WORDS][1:]
    return [pair + continued(pair, length - 2) for pair in random.Random(seed).sample(pairs, count)]


def token_ids(text):
    return [FIRST_TOKEN + WORDS.index(word) for word in text]
