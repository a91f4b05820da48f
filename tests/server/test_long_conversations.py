"""What clients really send, turn after turn, and the routes beside generation."""

import json
import random
import threading

import httpx
import ollama
import pytest

from canter.api import threads
from canter.api.options import Options
from canter.api.protocol import Completion, Request
from canter.server import reading
from tests.api.scripted import scripted
from tests.server.harness import BODIES, Scripted, running, wait_until

CHATS = {path: "input" if "input" in body else "messages" for path, body in BODIES.items() if "prompt" not in body}


def conversation(path, first):
    turns = [("user", first), ("assistant", "Yes"), ("user", "And?")]
    return BODIES[path] | {CHATS[path]: [{"role": role, "content": content} for role, content in turns]}


@pytest.mark.parametrize("path", CHATS)
def test_half_an_emoji_does_not_end_a_conversation(http, backend, path):
    reply = http.post(path, content=json.dumps(conversation(path, "\ude00 😀 \\ud83d \ud83d")))
    assert reply.status_code == 200
    assert backend.requests[0].input.messages[0]["content"] == "\ufffd 😀 \\ud83d \ufffd"


def test_only_lone_surrogates_are_replaced():
    rng = random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices(["\ud83d", "\ude00", "\\", "ud83d", "ude00", '"', "é", "\ud7ff"], k=6))
        expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        assert json.loads(reading._without_lone_surrogates(json.dumps(text).encode())) == expected


def test_a_conversation_of_many_screenshots_fits_the_default_limits(http):
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 1_000_000}}
    path = "/v1/chat/completions"
    assert http.post(path, json=conversation(path, [picture] * 40), timeout=60).status_code == 200


def test_a_body_of_too_many_values_is_refused_unparsed(http):
    reply = http.post("/detokenize", content=b'{"tokens": [' + b"0," * 4_000_001 + b"0]}", timeout=60)
    assert reply.status_code == 413 and "4,000,000" in reply.text


@pytest.mark.parametrize("stream", [False, True])
def test_pulling_a_name_that_is_answered_already_succeeds(http, stream):
    reply = ollama.Client(str(http.base_url), trust_env=False).pull("any:20b", stream=stream)
    assert [each.status for each in (reply if stream else [reply])] == ["success"]


def test_detokenizing_has_the_limit_of_tokenizing():
    llm = scripted("a")
    llm.info = Scripted.info
    with running(llm) as address, httpx.Client(base_url=address, trust_env=False, timeout=60) as http:
        reply = http.post("/detokenize", json={"tokens": [1] * (2**18 + 1)})
    assert reply.status_code == 400 and "over the limit of 262,144" in reply.text


def test_tokens_count_against_the_budget_before_they_are_encoded():
    backend = Scripted()
    with running(backend, max_held_bytes=100_000) as address, httpx.Client(base_url=address, trust_env=False) as http:
        assert len(http.post("/tokenize", json={"content": "a" * 1000}).json()["tokens"]) == 1000
        assert http.post("/tokenize", json={"content": "a" * 5000}).status_code == 400


def test_a_wait_to_be_tokenized_has_a_deadline(monkeypatch):
    backend, begun, release = Scripted(), [], threading.Event()
    backend.tokenize = lambda text, add_special=False: (begun.append(text), release.wait(30), [1])[-1]
    with running(backend) as address, httpx.Client(base_url=address, trust_env=False, timeout=30) as http:
        slow = [threading.Thread(target=lambda: http.post("/tokenize", json={"content": "a"})) for _ in range(2)]
        for thread in slow:
            thread.start()
        wait_until(lambda: len(begun) == 2)
        monkeypatch.setattr(threads, "_WAIT_SECONDS", 0.05)
        status = http.post("/v1/messages/count_tokens", json=BODIES["/v1/messages"]).status_code
        release.set()
        for thread in slow:
            thread.join()
    assert status == 503 and len(begun) == 2


def test_only_requests_with_one_salt_share_a_compiled_grammar():
    llm = scripted("1")
    requests = [Request(Completion("Hi"), Options(regex="1+", cache_salt=salt)) for salt in "aab"]
    first, same, other = (llm.prepare(request).constraint for request in requests)
    assert first is same and first is not other
