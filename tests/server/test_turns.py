"""One client's requests beside another's: their turns, their prefixes, and their text in the log."""

import asyncio
import logging
import threading
from contextlib import ExitStack

import httpx
import pytest

import canter
from canter.api.options import Options
from canter.api.threads import ThreadPool
from canter.server import Settings
from tests.server.harness import BODIES, CITY, WEATHER, Scripted, running, say, unread, wait_until
from tests.tiny import MODELS

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
TOOL = {"type": "function", "function": WEATHER | {"description": "Long. " * 1000}}
DEAR = {
    "schemas": {"json_schema": {"enum": list(range(1000))}},
    "references": {"json_schema": {"allOf": [{"$ref": "#"}] * 20}},
    "required tools": {"tools": [TOOL], "tool_choice": "required"},
    "long prompts": {"user": "a" * 70_000},
}


@pytest.mark.parametrize("fields", DEAR.values(), ids=DEAR)
def test_dear_preparation_holds_up_nothing_cheap_and_is_dropped_when_its_client_leaves(http, backend, fields, caplog):
    caplog.set_level("INFO", "canter.server")
    release = threading.Event()
    backend.script = lambda request: [release.wait(30) and 0] if request.options.get("seed") else [say("Quick")]
    try:
        with ExitStack() as clients:
            for _ in range(40):
                clients.enter_context(unread(http, CHAT, BODIES[CHAT] | fields | {"seed": 1}))
            wait_until(lambda: len(backend.requests) == 2)
            for cheap in ({}, {"tools": [TOOL]}, {"regex": "[a-z]+"}, {"json_schema": CITY}):
                assert "Quick" in http.post(CHAT, json=BODIES[CHAT] | cheap).text
        wait_until(lambda: caplog.text.count(" 499 ") == 40)
    finally:
        release.set()
    assert "Quick" in http.post(CHAT, json=BODIES[CHAT] | fields).text
    assert sum(request.options.get("seed") == 1 for request in backend.requests) == 2


def test_a_lane_serves_the_oldest_and_the_newest_by_turns():
    async def order_of_turns():
        pool, begun, release, done = ThreadPool(1), threading.Event(), threading.Event(), []
        first = asyncio.create_task(pool.run(lambda: begun.set() or release.wait(10)))
        await asyncio.to_thread(begun.wait, 10)
        rest = [asyncio.create_task(pool.run(done.append, number)) for number in range(5)]
        await asyncio.sleep(0)
        release.set()
        await asyncio.gather(first, *rest)
        return done

    assert asyncio.run(order_of_turns()) == [4, 0, 3, 1, 2]


def test_the_prompts_of_one_body_are_one_group(http, backend):
    for _ in range(2):
        http.post(COMPLETE, json={"prompt": ["a", "b"]})
    first, second, third, fourth = (request.group for request in backend.requests)
    assert first == second != third == fourth


def test_each_key_has_its_own_salt_in_every_dialect_and_either_header():
    backend, salts = Scripted(), []
    with running(backend, api_key=["one", "two"]) as address, httpx.Client(base_url=address) as http:
        for key in ("one", "two"):
            for path, body in BODIES.items():
                for headers in ({"x-api-key": key}, {"authorization": f"Bearer {key}", "x-api-key": "wrong"}):
                    assert http.post(path, json=body, headers=headers).status_code == 200
            salts.append({request.options.get("cache_salt") for request in backend.requests})
            backend.requests.clear()
        assert http.post(COMPLETE, json=BODIES[COMPLETE], headers={"x-api-key": "onetwo"}).status_code == 401
    assert [len(each) for each in salts] == [1, 1] and salts[0] != salts[1]


def test_cached_tokens_confirm_no_guess_at_another_keys_prompt():
    with canter.load(MODELS["llama"], threads=1) as llm, running(llm, api_key=["one", "two"]) as address:

        def cached(key):
            body = {"prompt": list(range(3, 203)), "max_tokens": 1}
            reply = httpx.post(address + COMPLETE, json=body, headers={"x-api-key": key}, timeout=60)
            return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

        assert [cached(key) > 0 for key in ("one", "two", "one", "two")] == [False, False, True, True]


@pytest.mark.parametrize("default", [None, "site"])
def test_no_salt_of_a_clients_reaches_another_keys_prefixes(default):
    def salt(key, own):
        return (
            Settings(defaults=Options(cache_salt=default)).with_defaults(Options(cache_salt=own), key).get("cache_salt")
        )

    owns = [None, "", "null", "b", "site", salt("a", None), salt("ab", None)]
    salts = [salt(key, own) for key in ("a", "ab") for own in owns]
    assert len(set(salts)) == len(salts)
    assert Settings().with_defaults(Options(cache_salt="mine")).get("cache_salt") == "mine"


def test_an_errors_text_cannot_forge_a_record_or_reach_the_terminal(http, backend, caplog):
    backend.script = [OSError("a\n2027-01-01 forged\x1b[2J\u2028é")]
    assert http.post(CHAT, json=BODIES[CHAT]).status_code == 500
    first, *rest = logging.Formatter().format(next(each for each in caplog.records if each.exc_info)).splitlines()
    assert first == "a request failed unexpectedly" and all(line.startswith("  | ") for line in rest)
    assert rest[-1] == r"  | 2027-01-01 forged\x1b[2J\u2028é"
