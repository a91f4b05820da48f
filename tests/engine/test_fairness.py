"""No request can stop the others. Waits are counted in steps."""

import threading

import numpy as np
import pytest

from canter.engine.scheduler import MOST_OVERTAKINGS
from canter.runtime import Plan
from tests.engine.driving import engine_of, graph_of, job, random_tokens, run, submit
from tests.server.harness import wait_until

TOKEN_BYTES = 256  # of the tiny Llama's keys and values


@pytest.fixture
def rng():
    assert Plan.of(graph_of("llama")).footprint.token_bytes == TOKEN_BYTES
    return np.random.default_rng(5)


def steps_for(engine, short, *crowd):
    """Each of `crowd` is a list of jobs to submit together. Then `short` comes: the steps until it has its answer."""
    runner, steps, ended = engine._stepper.runner, [], []
    write, finish = runner.write, short.listener.finish

    def count(segments):
        steps.append(None)
        if len(steps) == 20:
            submit(engine, short)
        write(segments)

    runner.write = count
    short.listener.finish = lambda *ending: (ended.append(len(steps) - 20), finish(*ending))
    engine.host.call(lambda: [submit(engine, *jobs) for jobs in crowd])
    assert short.listener.wait().ending == "length"
    return ended[0]


def long_answers(count, length=400, **options):
    return [job([1, 2, 3], length, logprobs=None, temperature=1.0, seed=seed, **options) for seed in range(count)]


CROWDS = {
    "many samples": lambda rng: [long_answers(128)],
    "one group submitted piecemeal": lambda rng: [[each] for each in long_answers(300, group="batch")],
    "many requests": lambda rng: [[each] for each in long_answers(200)],
    "many prompts": lambda rng: [[job(random_tokens(rng, 90), 1) for _ in range(400)]],
}


@pytest.mark.parametrize("memory", [None, 2000 * TOKEN_BYTES], ids=["ample", "full"])
@pytest.mark.parametrize("crowd", CROWDS)
def test_a_short_request_beside_a_crowd_takes_a_few_steps(crowd, memory, rng):
    if memory and crowd == "many requests":
        memory *= 16  # or its equal share would not hold it
    with engine_of("llama", cache_memory=memory) as engine:
        short, prompt = job(prompt := random_tokens(rng, 100), 5), prompt
        assert steps_for(engine, short, *CROWDS[crowd](rng)) <= 15
    with engine_of("llama") as engine:
        assert short.listener.output == run(engine, job(prompt, 5))[0].output


def test_a_short_request_overtakes_a_long_prompt_that_waits_for_memory(rng):
    with engine_of("llama", cache_memory=600 * TOKEN_BYTES) as engine:
        running, long = job(random_tokens(rng, 200), 300), job(random_tokens(rng, 500), 5)
        assert steps_for(engine, job([7], 5), [running], [long]) <= 6
        assert long.listener.wait().ending == running.listener.wait().ending == "length"


def test_an_endless_line_of_short_requests_does_not_starve_a_long_one(rng):
    with engine_of("llama", cache_memory=512 * TOKEN_BYTES) as engine:
        long, shorts = job(random_tokens(rng, 500), 5), []

        def another(heard=None):
            if (heard is None or len(heard.tokens) == 2) and not long.listener.ending:
                shorts.append(job([7], 4, each=another))
                submit(engine, shorts[-1])

        engine.host.call(lambda: (another(), submit(engine, long)))
        assert long.listener.wait().ending == "length"
        assert MOST_OVERTAKINGS <= len(shorts) <= MOST_OVERTAKINGS + 5


class Stalling:
    """A grammar that allows everything. Its masks are quick at first, and then wait to be let go."""

    def __init__(self, quick, released):
        self._quick, self._released = quick, released

    def mask(self):
        assert self._quick > 0 or self._released.wait(60)

    def advance(self, token):
        self._quick -= 1

    def copy(self):
        return Stalling(self._quick, self._released)

    def forced(self):
        return []

    def complete(self):
        return False


@pytest.mark.parametrize("lookahead", ["off", "jacobi"])
@pytest.mark.parametrize("quick", [0, 5])
def test_a_slow_grammar_holds_up_neither_plain_answers_nor_other_grammars(quick, lookahead):
    released = threading.Event()
    with engine_of("llama", lookahead=lookahead) as engine:
        [expected] = run(engine, job([1, 2], 60))
        plain, other = job([1, 2], 60), job([1, 2], 60, constraint=Stalling(99, released))
        slow = job([1, 2], 60, constraint=Stalling(quick, released))
        try:
            engine.host.call(lambda: [submit(engine, each) for each in (plain, slow, other)])
            assert plain.listener.wait().output == other.listener.wait().output == expected.output
            assert len(slow.listener.tokens) <= quick
        finally:
            released.set()
        assert slow.listener.wait().output == expected.output


def test_a_sequence_can_be_cancelled_while_its_mask_is_being_made():
    released = threading.Event()
    with engine_of("llama") as engine:
        plain, slow = job([1], 400), job([1], constraint=Stalling(0, released))
        engine.host.call(lambda: [submit(engine, each) for each in (plain, slow)])
        wait_until(lambda: plain.listener.tokens)
        engine.cancel(slow.sequence)
        assert slow.listener.wait().ending == "cancelled"
        released.set()
        assert plain.listener.wait().ending == "length"
