"""Attention far into a context, against an oracle in float64 that shares no code with Canter."""

from contextlib import contextmanager

import numpy as np
import pytest

from canter.graph import ops
from canter.graph.batch import MAX_ROWS, PAGE, Pages, Segment, Tree, oldest_page
from canter.kernels.attention import CHUNK, MAX_PARTIALS
from canter.models import rotary
from tests.kernels.running import EPSILON, assert_same_bits, assert_within, given, running_on

LENGTH = 40 * MAX_ROWS  # token i is at position i, and the tokens after these are guesses
GUESSES = 150
HEADS, SIZE = 2, 16  # the query heads share one KV head
SCALE = 2.0  # scores spread widely, so that one wrong key among thousands shows in some row
BASE, FACTOR, ORIGINAL_CONTEXT = 10_000.0, 8.0, 2048
# A step is split by chunks only while it has fewer than 8 tiles a thread, and only while the partial results fit.
THREADS, SINGLE_ROWS = 8, 63

PLAIN = BASE ** (-np.arange(0, SIZE, 2) / SIZE)


def yarn():
    """Canter's rope, and the oracle's frequencies and magnitude."""
    rope = rotary.yarn(rotary.plain(BASE, SIZE), BASE, FACTOR, ORIGINAL_CONTEXT, 1, 32, True)
    # Pair 2.02 would turn 32 times in the original context, and pair 5.03 once.
    slowed = np.interp(np.arange(SIZE // 2), [2, 6], [0, 1])
    frequencies = PLAIN * (1 - slowed) + PLAIN / FACTOR * slowed
    return ops.Rope(rope.frequencies, rotary.yarn_magnitude(FACTOR)), frequencies, 1 + np.log(FACTOR) / 10


def llama3():
    rope = rotary.llama3(rotary.plain(BASE, SIZE), FACTOR, ORIGINAL_CONTEXT, 1, 4)
    kept = np.interp(ORIGINAL_CONTEXT * PLAIN / (2 * np.pi), [1, 4], [0, 1])
    return rope, PLAIN * kept + PLAIN / FACTOR * (1 - kept), 1.0


class Oracle:
    """It rounds only what the op says is rounded: frequencies to float32, and keys and values to float16."""

    def __init__(self, table, frequencies, magnitude, window):
        self._frequencies, self._magnitude, self._window = frequencies.astype(np.float32), magnitude, window
        self._queries, self._keys, values = np.split(table.astype(np.float64), [HEADS * SIZE, (HEADS + 1) * SIZE], 1)
        self._values = to_half(values)
        self._trunk_keys = self._cached(np.arange(LENGTH), np.arange(LENGTH))

    def _turned(self, vectors, positions):
        """Also a bound on each element's terms, of which its rounding errors are a share."""
        pairs = vectors[:, : SIZE // 2] + 1j * vectors[:, SIZE // 2 :]
        pairs = pairs * self._magnitude * np.exp(1j * np.outer(positions, self._frequencies.astype(np.float64)))
        return np.hstack([pairs.real, pairs.imag]), np.hstack([abs(pairs), abs(pairs)])

    def _cached(self, tokens, positions):
        """For each key: its elements, and how far each may be from the kernel's, which rounds a float32."""
        keys, bound = self._turned(self._keys[tokens], positions)
        doubt = to_half(keys + 4 * EPSILON * bound) - to_half(keys - 4 * EPSILON * bound)  # 0, except beside a tie
        return to_half(keys), doubt

    def row(self, length, path=()):
        """The result after `length` tokens of the trunk and then the guesses in `path`, and its tolerance."""
        path = np.array(path, int)
        seen = slice(-self._window if self._window else 0, None)
        guessed = self._cached(path, length + np.arange(len(path)))
        keys, doubt = (np.vstack([old[:length], new])[seen] for old, new in zip(self._trunk_keys, guessed, strict=True))
        tokens = np.append(np.arange(length), path)
        queries = SCALE * self._queries[tokens[-1]].reshape(HEADS, SIZE)
        queries, bound = self._turned(queries, [len(tokens) - 1] * HEADS)
        scores = queries @ keys.T
        below = scores.max(axis=1, keepdims=True) - scores
        weights = np.exp(-below) / np.exp(-below).sum(axis=1, keepdims=True)
        # A score takes 6 roundings in its query and one a term. Its weight takes the subtraction's, and 8 in two exps.
        weight_errors = bound @ (doubt + (6 + SIZE) * EPSILON * abs(keys)).T + (below + 8) * EPSILON
        # Values are in ±1, so an error in a weight counts at most twice. The sum of values and that of weights each
        # round once for a key of a chunk, and then 6 times, an exp included, to fold each chunk in.
        summing = 2 * (CHUNK + 6 * (len(keys) // CHUNK + 2)) * EPSILON
        tolerance = 2 * (weights * weight_errors).sum(axis=1) + summing
        return (weights @ self._values[tokens[seen]]).ravel(), tolerance.repeat(SIZE)


def to_half(numbers):
    return numbers.astype(np.float16).astype(np.float64)


@contextmanager
def stepping(output, window):
    """A function that runs one step of (start, trunk's length, tree) parts, which all use the same pages."""
    count = (LENGTH + MAX_ROWS) // PAGE
    with running_on(output, count, LENGTH + MAX_ROWS, threads=THREADS) as (runner, _):
        page_ids = tuple(reversed(range(count)))

        def segment(start, size, tree):
            first, last = oldest_page(start, window), (start + size + len(tree.tokens) - 1) // PAGE
            return Segment(
                start, range(start, start + size), tree, size, (Pages(first, page_ids[first : last + 1]),), []
            )

        def step(*parts):
            runner.run([segment(*part) for part in parts])
            return runner.outputs["logits"][: sum(size + len(tree.tokens) for _, size, tree in parts)].copy()

        yield step


def random_tree(rng, size):
    """Also the tokens on the way to each guess."""
    parents, paths, branch = [], [], []
    for node in range(size):
        if rng.random() < 0.3:
            del branch[rng.integers(len(branch) + 1) :]
        parents.append(branch[-1] if branch else -1)
        branch.append(node)
        paths.append([LENGTH + each for each in branch])
    return Tree(range(LENGTH, LENGTH + size), parents), paths


def assert_meets(actual, rows):
    expected, tolerance = map(np.array, zip(*rows, strict=True))
    assert np.median(tolerance) < expected.std() / 200  # or meeting it would say little
    assert_within(actual, expected, tolerance)


@pytest.mark.parametrize(("scaling", "window"), [(yarn, None), (llama3, None), (yarn, 1001), (llama3, 8200)])
def test_prefill_single_rows_and_trees_meet_the_oracle(scaling, window):
    assert min(SINGLE_ROWS, GUESSES) * (8200 // CHUNK + 1) > MAX_PARTIALS - MAX_ROWS  # or no step would run out of them
    rng = np.random.default_rng(0)
    rope, frequencies, magnitude = scaling()
    table = rng.uniform(-1, 1, (LENGTH + GUESSES, (HEADS + 2) * SIZE)).astype(np.float32)
    oracle, whole = Oracle(table, frequencies, magnitude, window), given(table)
    queries = whole.columns(0, HEADS * SIZE)
    keys, values = (whole.columns(head * SIZE, (head + 1) * SIZE) for head in (HEADS, HEADS + 1))
    output = ops.attention(queries, keys, values, head_size=SIZE, scale=SCALE, rope=rope, window=window)

    with stepping(output, window) as step:
        prefill = np.vstack([step((start, MAX_ROWS, Tree())) for start in range(0, LENGTH, MAX_ROWS)])
        checked = [*range(0, LENGTH, 97), *range(LENGTH - MAX_ROWS, LENGTH)]
        assert_meets(prefill[checked], [oracle.row(position + 1) for position in checked])

        # Single rows write the keys that are there already: one at a time, and then as many sequences in one step.
        positions = checked[-SINGLE_ROWS:]
        assert_same_bits(np.vstack([step((position, 1, Tree())) for position in positions[-3:]]), prefill[-3:])
        assert_same_bits(step(*((position, 1, Tree()) for position in positions)), prefill[positions])

        # Guesses overwrite the keys after their trunk, so the latest tree goes first. Each crosses a chunk's edge.
        for length, size in (LENGTH - 2, GUESSES), (LENGTH - CHUNK - 1, 12), (65 * CHUNK, 40):
            tree, paths = random_tree(rng, size)
            assert_meets(step((length - 1, 1, tree)), [oracle.row(length, path) for path in [[], *paths]])
