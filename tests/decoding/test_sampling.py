"""The compiled logit processors and sampler, against NumPy with a full sort."""

import numpy as np
import pytest

from canter.graph import ops
from canter.quant import Weight
from tests.engine.driving import engine_of, job, run
from tests.marks import slow_but
from tests.tiny import log_softmax

SIZE = 1003  # not whole words


def table_model(logits):
    """A model whose logits after token t are row t."""
    return engine_of(ops.wanted(ops.embed(Weight.of("table", logits), *logits.shape)), 4096)


def processed(logits, job, answer):
    logits, prompt, settings = logits.astype(np.float64), job.prompt, job.sampling
    for token, bias in job.logit_bias.items():
        logits[token] += bias
    if (window := settings.repetition_window) >= 0:
        oldest = max(len(prompt) + len(answer) - window, 0)
        prompt, answer = prompt[oldest:], answer[max(oldest - len(prompt), 0) :]
    for token in set(answer):
        logits[token] -= settings.presence_penalty + answer.count(token) * settings.frequency_penalty
    for token in {*prompt, *answer}:
        logits[token] *= settings.repetition_penalty ** (-1 if logits[token] > 0 else 1)
    return logits


def distribution(logits, settings):
    """The tokens that may be drawn, likeliest first, and their probabilities."""
    order = np.argsort(-logits, kind="stable")[: settings.top_k or None]
    weights = np.exp(log_softmax(logits[order] / settings.temperature))
    kept = (np.cumsum(weights) - weights < settings.top_p) & (weights >= settings.min_p * weights[0]) & (weights > 0)
    return order[kept], weights[kept] / weights[kept].sum()


def waits(seed, position, tokens):
    """Each token's exponential random number, in plain integers and float64."""

    def mix(bits, width, factors, shifts):
        for shift, factor in zip(shifts, (*factors, 1), strict=True):
            bits = (bits ^ bits >> shift) * factor % 2**width
        return bits

    def mix64(bits):
        return mix(bits % 2**64, 64, (0xBF58476D1CE4E5B9, 0x94D049BB133111EB), (30, 27, 31))

    def mix32(bits):
        return mix(bits % 2**32, 32, (0x85EBCA6B, 0xC2B2AE35), (16, 13, 16))

    high, low = divmod(mix64(mix64(seed) + position * 0x9E3779B97F4A7C15), 2**32)
    return -np.log1p(-(mix32(mix32(np.asarray(tokens, np.uint64) ^ low) + high) + 0.5) / 2**32)


def assert_wins_its_race(token, logits, job, position):
    order, probabilities = distribution(logits, job.sampling)
    speeds = probabilities / waits(job.seed, position, order)
    assert speeds[order.tolist().index(token)] >= speeds.max() * (1 - 1e-4)


class Allowing:
    """A constraint that allows the same tokens for ever."""

    def __init__(self, allowed):
        self._bits = np.packbits(np.pad(allowed, (0, -len(allowed) % 32)), bitorder="little")

    def mask(self):
        return self._bits.tobytes()

    def copy(self):
        return self

    def forced(self):
        return []

    def advance(self, token):
        pass

    def complete(self):
        return False


@pytest.mark.parametrize("seed", slow_but(range(12), *range(6)))
def test_each_token_is_the_one_that_a_full_sort_gives(seed):
    rng = np.random.default_rng(seed)
    logits = rng.normal(size=(SIZE, SIZE)).astype(np.float32) * rng.choice([0.3, 2, 6])
    logits = logits.round() if seed % 3 == 0 else logits  # with many ties
    jobs, masks = [], []
    for index in range(8):
        choices = {
            "temperature": [0.0, 0.3, 1.0, 1.7], "top_k": [0, 0, 1, 7, 400, 10**12], "top_p": [1.0, 1.0, 0.93, 0.31],
            "min_p": [0.0, 0.0, 0.11, 1e-4], "presence_penalty": [0.0, 0.75], "frequency_penalty": [0.0, -0.25, 0.5],
            "repetition_penalty": [1.0, 2.0, 0.5], "logit_bias": [{}, {5: 4.0, 1002: 3.5, 7: -np.inf}],
            "repetition_window": [-1, 0, 1, 9, 45, 10**12],
        }  # fmt: skip
        settings = {name: values[rng.integers(len(values))] for name, values in choices.items()}
        masks.append(rng.random(SIZE) < (0.02 if index % 3 == 0 else 1))
        constraint = Allowing(masks[-1]) if index % 3 == 0 else None
        jobs.append(job(rng.integers(0, SIZE, 30).tolist(), 40, seed=index, constraint=constraint, **settings))
    with table_model(logits) as engine:
        run(engine, *jobs)

    for each, mask in zip(jobs, masks, strict=True):
        prompt, settings, ids = each.job.prompt, each.job.sampling, each.listener.ids
        assert len(ids) == 40
        for index, token in enumerate(each.listener.tokens):
            raw = logits[[*prompt, *ids][len(prompt) + index - 1]]
            own = log_softmax(raw)
            assert token.logprob == pytest.approx(own[token.id], abs=1e-5)
            assert [best for best, _ in token.alternatives] == np.argsort(-raw, kind="stable")[:5].tolist()
            assert [logprob for _, logprob in token.alternatives] == pytest.approx(np.sort(own)[:-6:-1], abs=1e-5)
            changed = np.where(mask, processed(raw, each.job, ids[:index]), -np.inf)
            if settings.temperature == 0:
                assert token.id == changed.argmax()
                continue
            assert_wins_its_race(token.id, changed, each.job, len(prompt) + index)


@pytest.mark.parametrize(
    "settings", [{"temperature": 1.0}, {"temperature": 0.8, "top_k": 30, "top_p": 0.9, "min_p": 0.02}]
)
def test_samples_follow_the_processed_distribution(settings):
    logits = np.tile(np.random.default_rng(0).normal(size=60).astype(np.float32), (60, 1))
    jobs = [job([0], 500, seed=seed, logprobs=None, logit_bias={3: 1.0}, **settings) for seed in range(40)]
    with table_model(logits) as engine:
        counts = np.bincount([token for heard in run(engine, *jobs) for token in heard.ids], minlength=60)
    order, probabilities = distribution(processed(logits[0], jobs[0].job, []), jobs[0].job.sampling)
    assert counts[order].sum() == 20_000
    chi_squared, freedom = (
        (np.square(counts[order] - 20_000 * probabilities) / (20_000 * probabilities)).sum(),
        len(order) - 1,
    )
    assert abs(chi_squared - freedom) < 4 * (2 * freedom) ** 0.5


def test_the_long_tail_gets_its_share_and_neighbouring_draws_are_independent():
    logits = np.zeros((1, 30_000), np.float32)
    logits[0, :4] = np.log(30_000 - 4)  # so four tokens have a fifth each, and all the others the last fifth
    table = Weight.of("table", np.ones((30_000, 1)))
    graph = ops.wanted(ops.linear(ops.embed(table, 30_000, 1), Weight.of("logits", logits.T)))
    with engine_of(graph, 256) as engine:
        heard = run(engine, *(job([0], 200, seed=seed, temperature=1.0, logprobs=None) for seed in range(50)))
    ids = np.array([each.ids for each in heard])
    kinds = np.minimum(ids, 4)
    for first, second in (kinds[:, :-1:2], kinds[:, 1::2]), (kinds[:-1:2], kinds[1::2]):  # by position, and by seed
        counts = np.bincount((5 * first + second).ravel(), minlength=25)
        assert (np.square(counts - 200) / 200).sum() < 24 + 4 * 48**0.5
    tail = np.bincount(ids[ids >= 4] // 3000)
    assert (np.square(tail - tail.mean()) / tail.mean()).sum() < 9 + 4 * 18**0.5


@pytest.mark.parametrize(
    "settings", [{"temperature": 1e-300}, {"temperature": 1.0, "top_p": 0.0}, {"temperature": 1.0, "min_p": 1.0}]
)
def test_extreme_settings_are_greedy(settings):
    logits = np.random.default_rng(0).normal(size=(SIZE, SIZE)).astype(np.float32)
    with table_model(logits) as engine:
        extreme, greedy = run(engine, job([0], **settings), job([0]))
    assert extreme.ids == greedy.ids


def test_a_prompt_is_scored_across_steps_with_or_without_an_answer():
    rng = np.random.default_rng(0)
    logits, prompt = rng.normal(size=(SIZE, SIZE)).astype(np.float32), rng.integers(0, SIZE, 513).tolist()
    with table_model(logits) as engine:
        for max_tokens in (0, 2):
            [heard] = run(engine, job(prompt, max_tokens, score_prompt=True, logit_bias={prompt[1]: 5.0}))
            assert [token.id for token in heard.scores] == prompt and len(heard.tokens) == max_tokens
            expected = log_softmax(logits)[prompt[:-1], prompt[1:]]
            assert [token.logprob for token in heard.scores[1:]] == pytest.approx(expected, abs=1e-5)
