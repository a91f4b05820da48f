"""The memory that requests hold."""

import json
import re
import tracemalloc
from contextlib import ExitStack, contextmanager

import httpx
import pytest

from canter.api.protocol import Chunk
from canter.decoding.job import Token
from canter.server.encoding import Deferred, pieces
from tests.server.harness import BODIES, Scripted, events, posted, running, say, sent, unread, wait_until

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
SCORED = Token(97, False, -0.123456789, tuple((id, -1.23456789 * id) for id in range(100, 120)))


@contextmanager
def served(backend, **settings):
    with running(backend, **settings) as address, httpx.Client(base_url=address, timeout=60) as http:
        yield http


def held(http):
    return float(re.search(r"^canter_request_held_bytes (.*)", http.get("/metrics").text, re.MULTILINE)[1])


def test_json_in_pieces_is_the_same_json():
    value = {"a\n": [1, {}, [], (None, 'é"')], "b": {"c": -0.5}}
    lazy = value | {"d": map(str, [1, 2]), "e": [Deferred(list, "xy")], "f": iter(())}
    assert json.loads(b"".join(pieces(lazy))) == json.loads(json.dumps(value)) | {
        "d": ["1", "2"],
        "e": [["x", "y"]],
        "f": [],
    }


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, COMPLETE, "/api/chat"])
def test_logprobs_take_less_memory_than_their_reply(http, backend, path, stream):
    backend.script = [Chunk(text="a", tokens=[SCORED])] * 2500
    body = BODIES[path] | {"logprobs": 20, "stream": stream}
    http.post(path, json=BODIES[path])
    tracemalloc.start()
    try:
        with http.stream("POST", path, json=body, timeout=60) as reply:
            size = sum(map(len, reply.iter_raw()))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert size > 2500 * 20 * 15 and peak < 2500 * 1300  # as objects, each token's took 13 kB


@pytest.mark.parametrize("path", [CHAT, "/v1/responses", "/api/chat"])
def test_a_reply_of_many_batches_is_whole(http, backend, path):
    backend.script = [Chunk(text="a" * 300, tokens=[SCORED] * 300)]
    reply = http.post(path, json=BODIES[path] | {"logprobs": 20})
    assert json.dumps(reply.json()).count('"token": "w"') == 300


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "fields",
    [
        {"n": 8, "max_tokens": 1000, "logprobs": 20},
        {"n": 8, "max_tokens": 10**9, "ignore_eos": True},
        {"prompt": ["a" * 4000] * 2, "max_tokens": 0, "echo": True, "logprobs": 1},
        {"prompt": ["a" * 4000] * 20},
    ],
)
def test_a_request_that_could_never_fit_is_refused_with_the_figures(fields, stream):
    with served(Scripted([60]), max_held_bytes=3_000_000) as http:
        reply = http.post(COMPLETE, json={"prompt": "Hi", "stream": stream} | fields)
        assert re.search(r"would hold [\d,]{9} bytes .* limit of 3,000,000", reply.text) and reply.status_code == 400


@pytest.fixture(scope="module")
def small():
    backend = Scripted()
    with served(backend, max_held_bytes=1_000_000) as http:
        yield backend, http


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_an_answer_is_counted_as_it_grows(small, path, stream):
    backend, http = small
    body = BODIES[path] | {"stream": stream}
    backend.script = [say("Short")]
    assert "Short" in http.post(path, json=body | {"logprobs": 20}).text
    backend.script = [say("a" * 1000), 0.001] * 10
    assert "limit of 1,000,000 bytes" in http.post(path, json=body).text
    wait_until(lambda: held(http) == 0)


def test_the_largest_answer_makes_room_for_the_others():
    backend = Scripted(lambda request: [say("a" * int(request.input.prompt)), 60 if request.options.get("seed") else 0])
    with served(backend, max_held_bytes=1_000_000) as http:
        with http.stream("POST", COMPLETE, json={"prompt": "5000", "seed": 1, "stream": True}) as large:
            wait_until(lambda: held(http) > 750_000)
            assert http.post(COMPLETE, json={"prompt": "2000"}).status_code == 200
            assert events(large.read().decode())[-1]["error"]["code"] == "rate_limit_exceeded"
        assert backend.active == 0


def test_stalled_bodies_make_room_and_never_end_an_answer():
    backend = Scripted(lambda request: [say("a" * 20_000), 60] if request.options.get("seed") else [say("Quick")])
    with served(backend, max_held_bytes=10_000_000) as http, ExitStack() as clients:
        clients.enter_context(unread(http, COMPLETE, {"prompt": "Hi", "seed": 1, "stream": True}))
        wait_until(lambda: backend.active)
        halves = [clients.enter_context(sent(http, posted(COMPLETE, 10**6) + b" " * 500_000)) for _ in range(20)]
        assert halves[0].recv(100).startswith(b"HTTP/1.1 429")
        assert http.post(COMPLETE, json={"prompt": "Hi", "user": "a" * 900_000}).status_code == 200
        assert held(http) <= 10_000_000 and backend.active == 1


def test_a_reply_counts_until_it_has_been_read(http):
    with unread(http, "/detokenize", {"tokens": [0] * 300_000}):
        wait_until(lambda: held(http) > 300_000 * (3 * 4 + 48 + len(r"\u0000")))
    wait_until(lambda: held(http) == 0)
