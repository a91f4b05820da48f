"""Lookahead changes how many steps an answer takes, and nothing else."""

import copy
import random

import numpy as np
import pytest

import canter
from canter.decoding.job import Job
from canter.decoding.limits import Limits
from canter.decoding.sequence import Sequence
from canter.errors import RequestError
from canter.graph.batch import Tree
from canter.kernels.sampling import Choice
from canter.lookahead.auto import Auto
from canter.lookahead.jacobi import Jacobi, JacobiSettings
from canter.lookahead.pricing import Prices
from canter.lookahead.trees import paths_of, tree_of
from tests.engine.driving import BOTH_KINDS, EVERY_OP, Scripted, engine_of, job, random_tokens, run
from tests.marks import slow_but
from tests.tiny import MODELS, VOCABULARY


class Parity:
    """A grammar with a memory: each token has the parity of the sum of those before it, and there are 70 in all."""

    def __init__(self):
        self._tokens = []

    def mask(self):
        return bytes([0xAA if sum(self._tokens) // 2 % 2 else 0x55]) * (VOCABULARY // 8)

    def advance(self, token):
        assert token % 2 == sum(self._tokens) // 2 % 2
        self._tokens.append(token)

    def copy(self):
        return copy.deepcopy(self)

    def forced(self):
        return []

    def complete(self):
        return len(self._tokens) == 70


def varied_jobs():
    prompts = [
        random_tokens(np.random.default_rng(seed), length) for seed, length in enumerate((5, 100, 230, 17, 40, 3))
    ]
    return [
        job(prompts[0], 90),
        job(prompts[1], 90, temperature=0.8, top_p=0.9, seed=1),
        job(prompts[2], 90, presence_penalty=0.5, frequency_penalty=0.3, repetition_penalty=1.3),
        job(prompts[3][::-1], 90, frequency_penalty=2.0, repetition_penalty=3.0, repetition_window=3),
        job(prompts[3], 90, temperature=1.0, seed=2, constraint=Parity()),
        job(prompts[4], 90, temperature=1.0, seed=3, each=lambda heard: len(heard.tokens) < 37),
        job(prompts[5], 90, temperature=2.0, seed=4, end_tokens=range(6)),
    ]


def plain(name, **options):
    with engine_of(name, **options) as engine:
        jobs = varied_jobs()
        return [[*each.job.prompt, *heard.ids] for each, heard in zip(jobs, run(engine, *jobs), strict=True)], outputs(
            jobs
        )


def outputs(jobs):
    return [(each.listener.output, each.listener.usage.completion_tokens) for each in jobs]


@pytest.mark.parametrize("name", slow_but(MODELS, *EVERY_OP, "gemma2", "lfm2"))
def test_scripted_guesses_on_any_branch_leave_the_output_alone(name):
    texts, expected = plain(name)
    drafter = Scripted(texts, np.random.default_rng(0))
    with engine_of(name, lookahead=drafter) as engine:
        run(engine, *(together := varied_jobs()))
        for each in (apart := varied_jobs()):
            run(engine, each)
        assert engine.load().bytes_held == 0
    assert outputs(together) == outputs(apart) == expected
    assert drafter.off_first_branch > 20
    assert apart[0].listener.usage.tokens_per_step > 2


@pytest.mark.parametrize("name", BOTH_KINDS)
def test_a_later_turn_resumes_from_state_that_guesses_made(name):
    texts, _ = plain(name)
    with engine_of(name, lookahead=Scripted([*texts], np.random.default_rng(1))) as engine:
        run(engine, varied_jobs()[2])
        [warm] = run(engine, job(texts[2], 1))
    with engine_of(name) as engine:
        assert warm.output == run(engine, job(texts[2], 1))[0].output
    assert warm.usage.cached_tokens >= 256


@pytest.mark.parametrize("quantize", [None, "q4_0"])
@pytest.mark.parametrize("lookahead", ["auto", "jacobi"])
@pytest.mark.parametrize("name", BOTH_KINDS)
def test_the_real_drafters_leave_the_output_alone(name, lookahead, quantize):
    with engine_of(name, lookahead=lookahead, quantize=quantize) as engine:
        run(engine, *(together := varied_jobs()))
        for each in (apart := varied_jobs()):
            run(engine, each)
    assert outputs(together) == outputs(apart) == plain(name, quantize=quantize)[1]
    assert sum(each.listener.usage.guesses for each in together + apart) > 0


def sequence_of(prompt, tokens=99, constraint=None):
    return Sequence(Job(prompt, tokens), None, Limits(10**6, 10**6, 10**6), constraint)


def play(drafter, prompt, model, seconds, tokens=600):
    """Decode with `model`, a function of the text so far. Returns the tokens a step, and each step's rows."""
    answer, rows = sequence_of(prompt, tokens), []
    while len(answer.tokens) < answer.max_length:
        [tree] = drafter.propose([answer], 1, 255)
        paths, text, taken = paths_of(tree), answer.tokens.tolist(), ()
        choices = [Choice(token := model([*text, *path]), 0.0, token) for path in paths]
        while (taken := (*taken, choices[paths.index(taken)].token)) in paths:
            pass
        answer.tokens.extend(taken)
        drafter.observe(answer, tree, choices, [paths.index(taken[:depth]) - 1 for depth in range(1, len(taken))])
        drafter.timed(1, len(paths), seconds(len(paths)))
        rows.append(len(paths))
    assert len(answer.tokens) == answer.max_length
    drafter.release(answer)
    return tokens / len(rows), rows


def mostly_repeating(text):
    return int(np.random.default_rng(len(text)).integers(1000)) if len(text) % 15 == 0 else len(text) % 30


def test_auto_grows_its_trees_where_rows_are_cheap_and_backs_off_where_they_are_dear():
    cheap, cheap_rows = play(Auto(JacobiSettings()), [1, 2], mostly_repeating, lambda rows: 1 + rows / 1000, 6000)
    _, dear_rows = play(Auto(JacobiSettings()), [1, 2], mostly_repeating, lambda rows: rows**1.3, 3000)
    assert cheap > 3 and np.mean(cheap_rows[-100:]) > 5
    assert np.mean(dear_rows[-200:]) < 1.1


def test_auto_stops_guessing_a_text_that_never_repeats():
    _, rows = play(
        Auto(JacobiSettings()), [1], lambda text: random.Random(len(text)).randrange(50), lambda rows: 0.8 + rows / 5
    )
    assert np.mean(rows[-200:]) < 1.15


def test_auto_guesses_what_a_grammar_forces():
    sequence = sequence_of([1], constraint=Parity())
    sequence.cursor.forced = [7, 8, 9]
    [tree] = Auto(JacobiSettings()).propose([sequence], 1, 255)
    assert list(tree.tokens[:2]) == [7, 8]


def test_what_auto_learns_is_bounded_and_holds_no_text_for_others(monkeypatch):
    monkeypatch.setattr("canter.lookahead.sources.MOST_PREDICTIONS", 100)
    drafter, sizes = Auto(JacobiSettings()), []

    def model(text):
        sizes.extend(len(each.predictions) for each in drafter._sources.values())
        return len(text)

    play(drafter, [1], model, lambda rows: rows)
    assert 50 < max(sizes) < 140 and len(drafter._rates) < 50 and not drafter._sources
    other = sequence_of([597, 598])
    assert not next(drafter._guesses({other: drafter._sources_of(other)}), None)


def test_prices_are_learned_through_noise_and_drift():
    prices, rng = Prices(), np.random.default_rng(0)
    for step in range(4000):
        rows = int(rng.integers(1, 5))
        prices.learn(1, rows, [1, 1.3, 1.4, 2.0][rows - 1] * (2 + np.sin(step / 100)) * rng.lognormal(0, 0.05))
    assert [prices.growth(rows) for rows in (2, 3, 4)] == pytest.approx([1.3, 1.4 / 1.3, 2 / 1.4], rel=0.04)


def test_jacobi_has_the_papers_window_and_finds_ngrams():
    drafter = Jacobi(JacobiSettings(window=5, ngram=4, guesses=2))
    [tree] = drafter.propose([sequence_of(range(100))], 1, 255)
    assert sorted(map(len, paths_of(tree))) == sorted(column + level for column in range(5) for level in range(3))
    assert play(Jacobi(JacobiSettings()), [1, 5, 2], lambda text: (text[-1] + 1) % 7, lambda _: 1)[0] > 2


def test_trees_are_depth_first_with_the_earliest_paths_on_the_first_branch():
    assert tree_of([(1,), (2,), (1, 3), (2, 4), (1, 5), (1, 3, 6), (1,)]) == Tree(
        [1, 3, 6, 5, 2, 4], [-1, 0, 1, 0, -1, 4]
    )


@pytest.mark.parametrize("sizes", [(3, 1, 3), (100, 5, 3)])
def test_bad_settings_are_named(sizes):
    with pytest.raises(RequestError, match=r"(?i)jacobi"):
        canter.load("model", **dict(zip(("jacobi_window", "jacobi_ngram", "jacobi_guesses"), sizes, strict=True)))
