import math
import subprocess
import sys

import numpy as np
import pytest

import canter
from canter.api.options import Options
from canter.api.protocol import Completion, Request
from canter.checkpoint import GenerationConfig
from tests.api.scripted import HI, scripted
from tests.api.toys import TOOLS, tool


def job_for(defaults=None, **options):
    llm = scripted("1", defaults=defaults)
    llm.generate("Hi", **options)
    return llm.engine.jobs[0]


def test_importing_canter_imports_nothing_heavy():
    code = "import sys, canter; print([m for m in sys.modules if m.startswith(('canter.', 'numpy'))])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "['canter.errors']"


def test_unset_options_take_the_models_defaults():
    defaults = GenerationConfig(temperature=0.6, top_k=20, top_p=0.95, repetition_penalty=1.1, end_tokens=(7,))
    job = job_for(defaults, top_k=-1, min_p=np.float32(0.5))
    sampling = job.sampling
    assert (sampling.temperature, sampling.top_p, sampling.repetition_penalty) == (0.6, 0.95, 1.1)
    assert (sampling.top_k, sampling.min_p, job.max_tokens) == (0, 0.5, None) and 7 in job.end_tokens
    assert job_for(defaults, temperature=0).sampling.temperature == 0


def test_ignore_eos_gives_way_to_a_grammar():
    assert not job_for(ignore_eos=True).end_tokens
    assert job_for(ignore_eos=True, regex="1").end_tokens


def test_an_unset_seed_is_random():
    assert job_for().seed != job_for().seed


def test_samples_get_distinct_seeds_and_the_first_keeps_its_own():
    llm = scripted("a")
    llm.results([llm.prepare(Request(Completion("Hi"), Options(seed=seed), n=4)) for seed in (1, 2, 1)])
    seeds = [job.seed for job in llm.engine.jobs]
    assert len(set(seeds)) == 8 and seeds[:4] == seeds[8:] and (seeds[0], seeds[4]) == (1, 2)


@pytest.mark.parametrize(
    ("field", "values"),
    {
        "max_tokens": [-1, 1.5, "3", True],
        "temperature": [-0.1, math.nan, math.inf, "hot", 10**400],
        "top_k": [-2, 0.5],
        "top_p": [1.1],
        "min_p": [-1],
        "seed": ["1"],
        "stop": [5, [5], ["a"] * 65, "a" * 1025, "\ud800"],
        "logit_bias": [[1], {10**6: 1}, {-1: 1}, {"1": 1}, {1: math.inf}, {1: math.nan}],
        "presence_penalty": [3],
        "frequency_penalty": [-3],
        "repetition_penalty": [0],
        "logprobs": [21, -1, True],
        "max_new_tokens": [1],
        "tools": ["f", [{"name": "f"}], [tool("a b", {})], [tool("f", [])], [tool("f", {}, [1])], TOOLS * 2],
        "tool_choice": ["required", "any", {"type": "function", "function": {"name": "f"}}],
        "chat_template_kwargs": [[1], {"messages": []}, {1: 2}],
        "messages": ["Hi", [], [{"content": "Hi"}]],
    }.items(),
)
def test_a_bad_option_is_refused_by_name(field, values):
    llm = scripted("a")
    for value in values:
        with pytest.raises(canter.RequestError, match=field) as refusal:
            llm.chat(**{"messages": HI, field: value})
        assert refusal.value.field == field
    assert not llm.engine.jobs


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda llm: llm.generate(HI), "prompt"),
        (lambda llm: llm.generate(None), "prompt"),
        (lambda llm: llm.generate("a" * 3_000_000), "characters.* 4096 tokens"),
        (lambda llm: llm.generate([1, 10**6]), "1000000"),
        (lambda llm: llm.generate_many("Hi"), "prompts"),
        (lambda llm: llm.generate_many(["Hi", [-1]]), "-1"),
        (lambda llm: llm.generate("Hi", regex="a", json_schema={}), "json_schema and regex"),
        (lambda llm: llm.stream("Hi", tools=TOOLS), "messages"),
        (lambda llm: llm.chat(HI), "no chat template"),
        (lambda llm: llm.prepare(Request(Completion("a", suffix="b"))), "suffix"),
        (lambda llm: llm.prepare(Request(Completion("a"), n=0)), "n must"),
    ],
)
def test_a_bad_call_is_refused_before_any_job_starts(call, cause):
    llm = scripted("a", template=None)
    with pytest.raises(canter.RequestError, match=cause):
        call(llm)
    assert not llm.engine.jobs


@pytest.mark.parametrize(
    ("field", "value"),
    {
        "quantize": "q3",
        "context": 0,
        "threads": 0,
        "device": "tpu",
        "lookahead": True,
        "jacobi_ngram": 1,
        "cache_memory": "plenty",
        "chat_template": 5,
        "model": None,
    }.items(),
)
def test_a_bad_load_option_is_refused_before_the_model_is_opened(field, value):
    with pytest.raises(canter.RequestError, match=field):
        canter.load(**{"model": "no such model", field: value})


def test_jacobi_settings_must_fit_a_step_unless_lookahead_is_off():
    oversized = {"jacobi_window": 16, "jacobi_ngram": 16}
    with pytest.raises(canter.RequestError, match="285 rows"):
        canter.load("no such model", **oversized)
    with pytest.raises(canter.ModelError, match="no such model"):
        canter.load("no such model", lookahead="off", **oversized)
