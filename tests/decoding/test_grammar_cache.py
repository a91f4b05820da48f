"""One schema is compiled once, however many prompts, turns or threads ask for it."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pydantic
import pytest

from canter.decoding.grammar import cache, compiler
from canter.errors import RequestError
from tests.api.scripted import HI, scripted
from tests.api.toys import TOOLS

SCHEMA = {"properties": {"a": {"const": 1}, "b": {"const": 2}}}


@pytest.fixture
def compilations(monkeypatch):
    sources, original = [], compiler.new_matcher
    monkeypatch.setattr(compiler, "new_matcher", lambda *given: sources.append(given[1]) or original(*given))
    return sources


def test_many_prompts_share_one_compiled_schema(compilations):
    llm = scripted('{"a": 1}')
    assert {result.text for result in llm.generate_many(["Hi"] * 128, json_schema=SCHEMA)} == {'{"a": 1}'}
    llm.generate("Hi", json_schema=copy.deepcopy(SCHEMA), stop="x")
    assert len(compilations) == 1


def test_a_model_writes_its_schema_once():
    written = []

    class Empty(pydantic.BaseModel, json_schema_extra=lambda schema: written.append(schema)):
        pass

    scripted("{}").generate_many(["Hi"] * 3, json_schema=Empty)
    assert len(written) == 1


def test_each_turn_of_an_agent_finds_its_tools(compilations):
    llm = scripted([])
    for turns in (1, 3):
        llm.chat(HI * turns, copy.deepcopy(TOOLS), tool_choice="required")
    assert len(compilations) == 1


def test_a_changed_schema_is_another(compilations):
    llm, schema = scripted([]), copy.deepcopy(SCHEMA)
    llm.generate("Hi", json_schema=schema)
    schema["properties"]["a"]["const"] = True  # which Python calls equal to 1
    llm.generate("Hi", json_schema=schema)
    schema["properties"]["a"] = schema["properties"].pop("a")
    llm.generate("Hi", json_schema=schema)
    assert len(set(compilations)) == 3


@pytest.mark.parametrize("fails", [False, True])
def test_threads_share_one_compilation_and_hold_up_no_other(fails):
    grammars, begun, finish = cache.GrammarCache(), threading.Semaphore(0), threading.Event()

    def slowly():
        begun.release()
        finish.wait(30)
        if fails:
            raise RequestError("no")
        return cache.Compiled("slow", 1)

    with ThreadPoolExecutor(4) as threads:
        asked = [threads.submit(grammars.get, "slow", slowly) for _ in range(4)]
        assert begun.acquire(timeout=30) and not begun.acquire(timeout=0.1)
        assert grammars.get("quick", lambda: cache.Compiled("quick", 1)) == "quick"
        finish.set()
    assert {str(each.exception() or each.result()) for each in asked} == {"no" if fails else "slow"}
    assert grammars.get("slow", lambda: cache.Compiled("again", 1)) == ("again" if fails else "slow")


@pytest.mark.parametrize(("others", "size"), [(cache._MAX_GRAMMARS, 1), (2, cache.MAX_SOURCE)])
def test_the_cache_is_bounded_in_count_and_in_size(others, size):
    grammars = cache.GrammarCache()
    for key in range(others + 1):
        grammars.get(key, lambda: cache.Compiled("old", size))
    assert [grammars.get(key, lambda: cache.Compiled("new", size)) for key in (1, 0)] == ["old", "new"]
