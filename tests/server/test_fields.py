"""Each dialect carries the options by Canter's names, and by those of llama.cpp, Ollama and vLLM."""

import pytest

from tests.server.harness import BODIES


def options_for(http, backend, path, fields):
    reply = http.post(path, json=BODIES[path] | fields)
    assert reply.status_code == 200, reply.text
    return backend.requests[-1].options


PENALTIES = [
    ({"repetition_penalty": 2}, None),
    ({"repetition_penalty": 2, "repetition_window": 7}, 7),
    ({"repeat_penalty": 2}, 64),
    *(({"repeat_penalty": 2, "repeat_last_n": window}, window) for window in (-1, 0, 256)),
]


@pytest.mark.parametrize("path", BODIES)
def test_a_penalty_has_its_window(http, backend, path):
    for fields, window in PENALTIES:
        places = [fields, {"extra_params": fields}] + [{"options": fields}] * path.startswith("/api/")
        for given in places:
            options = options_for(http, backend, path, given)
            assert (options.get("repetition_penalty"), options.get("repetition_window")) == (2, window)


def test_only_ollamas_window_covers_the_other_penalties_unasked(http, backend):
    assert options_for(http, backend, "/api/chat", {"options": {"presence_penalty": 1}}).get("repetition_window") == 64
    assert options_for(http, backend, "/v1/chat/completions", {"presence_penalty": 1}).get("repetition_window") is None


@pytest.mark.parametrize("path", BODIES)
def test_values_that_mean_unset(http, backend, path):
    plain = options_for(http, backend, path, {"max_tokens": -1})
    assert plain.get("max_tokens") == (16 if path == "/v1/completions" else None)
    numbers = ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict", "thinking_token_budget")
    unset = dict.fromkeys(numbers, -1) | dict.fromkeys(("grammar", "regex", "json_schema", "cache_salt"), "")
    assert options_for(http, backend, path, unset | {"logit_bias": [], "response_format": {}}) == plain


@pytest.mark.parametrize("path", BODIES)
def test_a_seed_of_minus_one_is_random(http, backend, path):
    for place in [dict] + [lambda **fields: {"options": fields}] * path.startswith("/api/"):
        seeds = [options_for(http, backend, path, place(seed=seed)).get("seed") for seed in (0, -1, -1)]
        assert seeds[0] == 0 and len(set(seeds)) == 3


@pytest.mark.parametrize("path", BODIES)
def test_a_reasoning_budget_goes_by_many_names(http, backend, path):
    names = ("reasoning_budget", "reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget")
    for budget, name in enumerate(names):
        assert options_for(http, backend, path, {name: budget}).get("reasoning_budget") == budget


def test_anthropics_budget_is_a_reasoning_budget(http, backend):
    thinking = {"type": "enabled", "budget_tokens": 1024}
    assert options_for(http, backend, "/v1/messages", {"thinking": thinking}).get("reasoning_budget") == 1024


@pytest.mark.parametrize("path", BODIES)
def test_a_prompt_that_is_not_to_be_cached_gets_a_salt_of_its_own(http, backend, path):
    salts = [
        options_for(http, backend, path, {"cache_salt": "ours", "cache_prompt": cached}).get("cache_salt")
        for cached in (True, False, False)
    ]
    assert salts[0] == "ours" and len(set(salts)) == 3


@pytest.mark.parametrize("path", BODIES)
def test_other_servers_fields_that_would_change_the_answer_are_refused(http, path):
    fields = {"samplers": ["top_k"], "grammar_lazy": True, "skip_special_tokens": False, "documents": [{}], "n_cmpl": 2}
    for name, value in fields.items():
        reply = http.post(path, json=BODIES[path] | {name: value})
        assert reply.status_code == 400 and f"{name}: " in reply.text
