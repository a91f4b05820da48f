"""Load, caching and memory change when an answer comes, and never what it is."""

import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from canter.cache.cache import SNAPSHOT_INTERVAL
from canter.errors import CanterError, ContextLengthError, ModelError, RequestError, ResourceError
from canter.graph import ops, reference
from canter.graph.batch import PAGE
from canter.models import open_model, trace
from canter.quant import Weight
from canter.runtime import Plan
from tests.engine.driving import BOTH_KINDS, engine_of, graph_of, job, random_tokens, run, submit
from tests.marks import slow_but
from tests.server.harness import wait_until
from tests.tiny import CONTEXT, MODELS, VOCABULARY, log_softmax

both_kinds = pytest.mark.parametrize("name", BOTH_KINDS)


@pytest.fixture
def rng():
    return np.random.default_rng(3)


def crowd(rng, count=12):
    """A function that makes the same jobs anew. Some share a start."""
    stem = random_tokens(rng, 300)
    prompts = [stem[: rng.choice([0, 70, 290])] + random_tokens(rng, rng.integers(1, 90)) for _ in range(count)]
    return lambda: [
        job(prompt, 100, temperature=0.9, seed=index, frequency_penalty=0.1, score_prompt=index % 4 == 0)
        for index, prompt in enumerate(prompts)
    ]


def alone(name, jobs, **options):
    with engine_of(name, prefix_cache=False, **options) as engine:
        return [run(engine, each)[0].output for each in jobs]


def one_sequence(name):
    """The least memory in which a sequence reaches the end of the context."""
    with engine_of(name) as engine:
        return engine._cache.bytes_for(CONTEXT)


@pytest.mark.parametrize("quantize", slow_but([None, "q8_0"], None))
@pytest.mark.parametrize("name", [*BOTH_KINDS, "gemma3", "lfm2"])
def test_a_crowd_gets_what_each_would_alone_in_any_memory(name, quantize, rng):
    jobs = crowd(rng)
    expected = alone(name, jobs(), quantize=quantize)
    for memory in (None, one_sequence(name), 2 * one_sequence(name)):
        with engine_of(name, cache_memory=memory, quantize=quantize) as engine:
            for _ in ("cold", "warm"):
                assert [heard.output for heard in run(engine, *jobs())] == expected
            load = engine.load()
            assert (load.running, load.waiting, load.bytes_held) == (0, 0, 0)
            assert load.bytes_cached <= load.bytes_budget


@pytest.mark.parametrize("name", ["llama", "lfm2"])  # a hybrid whose keys grow, as RecurrentGemma's do not
@pytest.mark.parametrize("prefix_cache", [True, False])
def test_preempted_answers_resume_unchanged(name, prefix_cache, rng):
    prompts = [random_tokens(rng, 5) for _ in range(24)]

    def jobs():
        return [job(prompt, 200, temperature=1.0, seed=5) for prompt in prompts]

    with engine_of(name, cache_memory=2 * one_sequence(name), prefix_cache=prefix_cache) as engine:
        assert [heard.output for heard in run(engine, *jobs())] == alone(name, jobs())
        assert engine.load().preemptions > 0


@both_kinds
def test_calls_from_many_threads(name, rng):
    jobs = crowd(rng)
    with engine_of(name) as engine, ThreadPoolExecutor(12) as pool:
        found = pool.map(lambda each: run(engine, each)[0].output, jobs())
        tokens = random_tokens(rng, 300)
        beside = engine.logits(tokens)
        assert list(found) == alone(name, jobs())
        assert np.array_equal(beside, engine.logits(tokens))


@both_kinds
@pytest.mark.parametrize("answer_kept", [True, False])
def test_a_second_turn_computes_only_what_is_new(name, answer_kept, rng):
    prompt = random_tokens(rng, 210)
    with engine_of(name) as engine:
        [first] = run(engine, job(prompt, 150, temperature=1.0))
        common = prompt + first.ids if answer_kept else prompt
        turn = common + random_tokens(rng, 20)
        [second] = run(engine, job(turn))
    slack = SNAPSHOT_INTERVAL if name == "recurrentgemma" and answer_kept else PAGE
    assert first.usage.cached_tokens == 0
    assert max(len(common) - slack, len(prompt) - PAGE) <= second.usage.cached_tokens <= len(common)
    assert [second.output] == alone(name, [job(turn)])


@both_kinds
def test_samples_of_one_prompt_share_its_prefill(name, rng):
    prompt = random_tokens(rng, 400)
    with engine_of(name) as engine:
        samples = run(engine, *(job(prompt, temperature=1.0, seed=seed) for seed in range(4)))
    assert [heard.usage.cached_tokens for heard in samples] == [0, 384, 384, 384]
    assert len({tuple(heard.ids) for heard in samples}) == 4


@both_kinds
def test_the_least_recently_used_prefix_goes_first(name, rng):
    prompts = [random_tokens(rng, 100) for _ in range(40)]
    with engine_of(name, cache_memory=3 * one_sequence(name)) as engine:
        for prompt in prompts[1:]:
            run(engine, job(prompt, 1))
            run(engine, job(prompts[0], 1))
        cached = [run(engine, job(prompts[index], 1))[0].usage.cached_tokens for index in (0, -1, 1)]
    assert cached == [96, 96, 0]


@pytest.mark.parametrize("name", ["recurrentgemma", "mistral"])
def test_memory_stops_growing_past_the_window(name):
    held, total = [], []

    def note(_):
        load = engine.load()
        held.append(load.bytes_held)
        total.append(load.bytes_held + load.bytes_cached)

    with engine_of(name, context=8192) as engine:
        run(engine, job([1], 7000, each=note, logprobs=None))
    assert max(held[1000:]) <= max(held[:1000])
    assert max(total[5500:]) <= max(total[:5500])


@both_kinds
def test_cancelling_frees_everything(name, rng):
    with engine_of(name, prefix_cache=False, cache_memory=one_sequence(name)) as engine:
        jobs = [job(random_tokens(rng, 300), None) for _ in range(20)]
        first = job(
            [1],
            None,
            each=lambda heard: len(heard.tokens) < 2 or [engine.cancel(each.sequence) for each in (first, *jobs)],
        )
        assert {heard.ending for heard in run(engine, first, *jobs)} == {"cancelled"}
        assert len(first.listener.tokens) == 2
        load = engine.load()
        assert (load.running, load.waiting, load.bytes_held, load.bytes_cached) == (0, 0, 0, 0)


def test_answers_keep_flowing_and_short_prompts_pass_while_a_long_one_is_read(rng):
    with engine_of("llama", context=8192) as engine:
        order = []
        long = job(random_tokens(rng, 4000), 1, each=lambda _: order.append("long"))
        short = job(random_tokens(rng, 40), 1, each=lambda _: order.append("short"))

        def flowing(heard):
            order.append("flowing")
            if len(heard.tokens) == 1:
                submit(engine, long, short)

        run(engine, job([1], 200, each=flowing))
        long.listener.wait()
    assert order.index("short") < 5 and order.index("long") > 50


def test_finished_jobs_are_not_kept():
    with engine_of("llama", lookahead="auto") as engine:
        jobs = [job([index], 3) for index in range(20)]
        run(engine, *jobs)
        alive, jobs = weakref.WeakSet(each.sequence for each in jobs), None
        wait_until(lambda: not alive)


def test_one_jobs_error_touches_no_other(rng):
    def jobs():
        return [
            job([1, 2, 3], each=lambda _: 1 / 0),
            job([4], logit_bias=dict.fromkeys(range(VOCABULARY), -np.inf)),
            job([5]),
        ]

    with engine_of("llama") as engine:
        broken, banned, sound = run(engine, *jobs())
        assert engine.load().bytes_held == 0
    assert isinstance(broken.ending, ZeroDivisionError) and isinstance(banned.ending, RequestError)
    assert [sound.output] == alone("llama", jobs()[2:])


def test_the_context_bounds_prompts_and_answers():
    with engine_of("llama") as engine:
        [full] = run(engine, job([1] * (CONTEXT - 3), None))
        assert (full.ending, len(full.tokens)) == ("length", 3)
        assert engine.logits([1] * CONTEXT).shape == (CONTEXT, VOCABULARY)
        with pytest.raises(ContextLengthError, match=f"600 tokens.*{CONTEXT}"):
            submit(engine, job([1] * 600))
        for bad in ([], [VOCABULARY], [-1]):
            with pytest.raises(RequestError):
                submit(engine, job(bad))


def test_too_little_memory_is_named(own_host, monkeypatch, caplog):
    token_bytes = Plan.of(graph_of("llama")).footprint.token_bytes
    with engine_of("llama", cache_memory=64 * token_bytes, context_may_shrink=True) as engine:
        assert "The context is 64 tokens" in caplog.text
        with pytest.raises(ContextLengthError, match="memory"):
            submit(engine, job([1] * 100))
    with pytest.raises(ResourceError, match=f"512 tokens needs {512 * token_bytes:,} bytes.* at most 64"):
        engine_of("llama", cache_memory=64 * token_bytes)
    with pytest.raises(ResourceError, match="at least"):
        engine_of("llama", cache_memory=100)
    monkeypatch.setattr("canter.devices.machine.available_memory", lambda: 1000)
    with pytest.raises(ResourceError, match="--quantize"):
        engine_of("llama")
    with engine_of("llama", memory=10**9) as engine:
        assert len(run(engine, job([1], 3))[0].ids) == 3


@pytest.mark.parametrize("quantize", [None, "q8_0", "q4_0"])
@pytest.mark.parametrize("damage", [np.nan, np.inf])
def test_weights_that_are_not_numbers_give_an_error(quantize, damage, rng):
    table, hidden = rng.normal(size=(2, 32, 32))
    hidden[3, 3] = damage
    x = ops.linear(ops.embed(Weight.of("table", table), 32, 32), Weight.of("hidden", hidden))
    with engine_of(ops.wanted(ops.linear(ops.silu(x), Weight.of("output", table))), 64, quantize=quantize) as engine:
        [heard] = run(engine, job([1, 2], temperature=1.0))
    assert isinstance(heard.ending, ModelError)


def test_closing_fails_what_is_left_and_an_idle_engine_uses_no_cpu():
    with engine_of("llama", context=8192) as engine:
        run(engine, job([1]))
        time.sleep(0.2)
        before = time.process_time()
        time.sleep(0.3)
        assert time.process_time() - before < 0.03
        submit(engine, endless := job([1], None))
    assert isinstance(endless.listener.wait().ending, CanterError)
    with pytest.raises(CanterError, match="closed"):
        submit(engine, job([1]))
    with pytest.raises(CanterError, match="closed"), engine.recording():
        pass


def test_a_command_that_raises_fails_its_caller_and_the_engine_goes_on(monkeypatch):
    with engine_of("llama") as engine:
        with monkeypatch.context() as patch:
            patch.setattr("canter.engine.engine.Recorder", None)
            with pytest.raises(TypeError), engine.recording():
                pass
            patch.setattr("canter.engine.scheduler.SequenceGroup", None)
            assert isinstance(run(engine, job([1]))[0].ending, TypeError)
        assert run(engine, job([1]))[0].ending == "length"


@both_kinds
def test_prefixes_are_shared_only_within_a_salt(name, rng):
    prompt, salts = random_tokens(rng, 100), [b"", b"one", b"two", b"one", b""]
    with engine_of(name) as engine:
        in_turn = [run(engine, job(prompt, salt=salt))[0] for salt in salts]
        at_once = run(engine, *(job(prompt[::-1], salt=salt) for salt in salts))
    for found in in_turn, at_once:
        assert [heard.usage.cached_tokens for heard in found] == [0, 0, 0, 96, 96]
        assert all(heard.output == found[0].output for heard in found)


@pytest.mark.parametrize("lookahead", ["off", "jacobi"])
def test_each_token_of_an_answer_that_outgrows_longropes_short_factors_comes_from_the_text_so_far(lookahead, rng):
    opened, prompt = open_model(MODELS["phi3"]), random_tokens(rng, 34)
    layers = [replace(layer, rotary=replace(layer.rotary, short_length=50)) for layer in opened.config.layers]
    graph = trace(replace(opened, config=replace(opened.config, layers=layers)), CONTEXT)
    with engine_of(graph, lookahead=lookahead) as engine:
        for _ in ("cold", "warm"):
            [heard] = run(engine, job(prompt, 30, temperature=1.0))
            for index, token in enumerate(heard.tokens):
                expected = log_softmax(reference.logits(graph, prompt + heard.ids[:index])[-1])
                assert token.logprob == pytest.approx(expected[token.id], abs=0.02)
