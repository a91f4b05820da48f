"""The models in a process share one team of threads and one ledger of memory."""

import threading

import numpy as np
import pytest

import canter
from canter.errors import ResourceError
from canter.runtime import Plan
from tests.engine.driving import engine_of, graph_of, job, random_tokens, run, submit
from tests.tiny import MODELS

NAMES = "llama", "lfm2"


def weights_of(*names):
    return sum(Plan.of(graph_of(name)).footprint.weight_bytes for name in names)


def test_two_models_run_on_one_team_within_one_budget(own_host):
    rng, room, used = np.random.default_rng(0), 300_000, []
    prompts = [random_tokens(rng, length) for length in rng.integers(5, 250, 16)]
    expected = {}
    for name in NAMES:
        with engine_of(name, threads=2) as engine:
            expected[name] = [heard.output for heard in run(engine, *(job(prompt, 100) for prompt in prompts))]

    def note(_):
        used.append(sum(engine.load().bytes_held + engine.load().bytes_cached for engine in (first, second)))

    threads = set(threading.enumerate())
    settings = {"threads": 2, "memory": weights_of(*NAMES) + room * 3 // 2, "context_may_shrink": True}
    with engine_of(NAMES[0], **settings) as first, engine_of(NAMES[1], **settings) as second:
        jobs = {name: [job(prompt, 100, each=note) for prompt in prompts] for name in NAMES}
        own_host.call(lambda: (submit(first, *jobs[NAMES[0]]), submit(second, *jobs[NAMES[1]])))
        assert {name: [each.listener.wait().output for each in jobs[name]] for name in NAMES} == expected
        assert set(threading.enumerate()) <= threads
    assert 0.9 * room < max(used) <= room


def test_a_model_takes_the_memory_of_anothers_idle_prefixes(own_host):
    rng, settings = np.random.default_rng(0), {"memory": 2 * weights_of("llama") + 300_000, "context_may_shrink": True}
    with engine_of("llama", **settings) as first, engine_of("llama", **settings) as second:
        run(first, job(random_tokens(rng, 500), 1))
        before = first.load().bytes_cached
        run(second, job(random_tokens(rng, 500), 1))
        assert 0 < first.load().bytes_cached < before == second.load().bytes_cached


def test_a_later_model_cannot_take_a_context_that_was_asked_for(own_host):
    memory = 2 * weights_of("llama") + 100_000
    with engine_of("llama", memory=memory), pytest.raises(ResourceError, match="the weights need"):
        engine_of("llama", 32)


def test_a_sequence_that_a_later_model_has_left_no_room_for_fails_with_the_cause(own_host):
    settings = {"memory": 2 * weights_of("llama") + 100_000, "context_may_shrink": True}
    with engine_of("llama", **settings) as first:
        with engine_of("llama", 32):
            [long, short] = run(first, job([1], 500), job([1], 5))
        assert "other models" in str(long.ending) and short.ending == "length"
        assert run(first, job([1], 500))[0].ending == "length"


def test_loads_share_a_host_whatever_their_threads():
    with canter.load(MODELS["llama"], threads=1) as one, canter.load(MODELS["llama"], threads=3) as three:
        assert one.engine.host is three.engine.host
        assert (one.engine.threads, three.engine.threads) == (1, 3)
        for _ in range(3):
            assert np.array_equal(one.logits(range(99)), three.logits(range(99)))
