"""A row's logits have the same bits however they were computed. Every architecture, float and quantized."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from canter.compiler import host_target
from canter.graph.batch import Tree
from canter.lookahead.trees import paths_of, tree_of
from tests.engine.driving import BOTH_KINDS, EVERY_OP, Stepping, random_tokens
from tests.marks import slow_but
from tests.tiny import MODELS

CASES = [
    pytest.param((name, quantize), marks=() if name in EVERY_OP else pytest.mark.slow)
    for name in MODELS
    for quantize in (None, "q4_0")
]


@pytest.fixture(scope="module", params=CASES, ids=str)
def case(request):
    return request.param


@pytest.fixture(scope="module")
def model(case):
    with closing(Stepping(*case)) as stepping:
        yield stepping


@pytest.fixture
def rng():
    return np.random.default_rng(7)


def test_chunked_and_whole(model, rng):
    tokens = random_tokens(rng, 300)
    whole = model.cold(tokens)
    assert np.isfinite(whole).all() and whole.std() > 0.1
    for chunk in (1, 2, 3, 5, 37, 129):
        assert np.array_equal(model.cold(tokens, chunk), whole), chunk


def test_batched_and_alone(model, rng):
    texts = [random_tokens(rng, length) for length in (290, 3, 140, 64, 33, 200)]
    leases, found = [model.open(text) for text in texts], [[] for _ in texts]
    while left := [index for index, lease in enumerate(leases) if lease.length < len(texts[index])]:
        chosen = rng.permutation(left)[: rng.integers(1, 7)]
        trunks = [min(int(rng.choice([1, 1, 2, 9, 40])), len(texts[index]) - leases[index].length) for index in chosen]
        parts = [(leases[index], texts[index], trunk, Tree(), ()) for index, trunk in zip(chosen, trunks, strict=True)]
        for index, logits in zip(chosen, model.step(*parts), strict=True):
            found[index].append(logits)
    for text, lease, logits in zip(texts, leases, found, strict=True):
        model.cache.close(lease)
        assert np.array_equal(np.concatenate(logits), model.cold(text))
    assert model.cache.held_bytes == 0


@pytest.mark.parametrize("shared", [256, 270, 299])
def test_cached_and_cold_with_an_edited_tail(model, rng, shared):
    first = random_tokens(rng, 300)
    second = first[:shared] + random_tokens(rng, 50)
    model.cold(first)
    lease = model.open(second, cached=True)
    start = lease.length
    assert start >= 256
    logits = model.read(lease, second)
    model.cache.close(lease)
    assert np.array_equal(logits, model.cold(second)[start:])


def test_preempted_and_not(model):
    tokens = random_tokens(np.random.default_rng(8), 330)  # of which no other test has cached a prefix
    lease, stretches = model.open(tokens), []
    for stop in (20, 150, 281, 330):
        start = lease.length
        stretches.append((start, stop, model.read(lease, tokens[:stop], chunk=11)))
        model.cache.close(lease)
        lease = model.open(tokens[:stop], cached=True)
    model.cache.close(lease)
    expected = model.cold(tokens)  # only now, or the stretches would resume from the state that this leaves
    for start, stop, logits in stretches:
        assert np.array_equal(logits, expected[start:stop])
    assert start >= 256  # the last went on from what the one before it had left, whatever the kind of state


@pytest.mark.parametrize("start", [1, 30, 125, 127, 254])  # before the edges of pages, chunks and snapshots
def test_a_tree_and_each_of_its_paths(model, rng, start):
    tokens = random_tokens(rng, start)
    lease = model.open(tokens)
    model.read(lease, tokens[:-1])
    for _ in range(3):
        paths = [()]
        for token in rng.permutation(100)[: rng.integers(2, 16)].tolist():
            paths.append((*paths[rng.integers(max(len(paths) - 4, 0), len(paths))], token))
        tree = tree_of(paths[1:])
        paths = paths_of(tree)
        accepted = paths[rng.integers(len(paths))]
        nodes = [paths.index(accepted[: depth + 1]) - 1 for depth in range(len(accepted))]
        [logits] = model.step((lease, [*tokens, *accepted], 1, tree, nodes))
        for path, row in zip(paths, logits, strict=True):
            assert np.array_equal(row, model.cold([*tokens, *path])[-1]), path
        tokens += [*accepted, *random_tokens(rng, 1)]
    assert np.array_equal(model.read(lease, tokens), model.cold(tokens)[-1:])  # a step with no guess, after some
    model.cache.close(lease)


@pytest.mark.parametrize("threads", [1, 3])
def test_any_number_of_threads(case, model, rng, threads):
    tokens = random_tokens(rng, 260)
    with closing(Stepping(*case, threads=threads)) as other:
        assert np.array_equal(other.cold(tokens), model.cold(tokens))


@pytest.mark.parametrize("quantize", slow_but([None, "q8_0", "q4_0"], None, "q4_0"))
@pytest.mark.parametrize("name", BOTH_KINDS)
def test_the_portable_lowering_and_the_hosts_own(name, quantize, rng):
    tokens, portable = random_tokens(rng, 140), replace(host_target(), dot="portable", lanes=4)
    with closing(Stepping(name, quantize)) as host, closing(Stepping(name, quantize, target=portable)) as other:
        for chunk in (1, 70):
            assert np.array_equal(other.cold(tokens, chunk), host.cold(tokens))
