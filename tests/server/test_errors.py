"""Bad requests get a 400 that names the cause, in the dialect's own shape."""

import json
import random

import pytest

from canter.errors import ModelError, RequestError
from tests.server.harness import BODIES, HI, say
from tests.server.malformed import requests_from

CHAT = "/v1/chat/completions"


def message_of(path, body):
    if path.startswith("/api/"):
        return body["error"]
    assert body.get("type") == ("error" if path == "/v1/messages" else None)
    return body["error"]["message"]


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize(("field", "value"), [("top_p", 1.5), ("temperature", "hot"), ("mirostat", 2), ("n", 0)])
def test_a_bad_field_is_named(http, path, field, value):
    reply = http.post(path, json=BODIES[path] | {field: value})
    assert reply.status_code == 400
    assert message_of(path, reply.json()).startswith(f"{field}: ")


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        (CHAT, {"messages": [*HI, {"role": "robot", "content": ""}]}, "messages[1].role"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "not supported"),
        (CHAT, {"modalities": ["text", "audio"]}, "not supported"),
        (CHAT, {"tools": [{"type": "functoin", "function": {"name": "a"}}]}, "tools[0]: a tool of type"),
        (CHAT, {"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
        (CHAT, {"top_logprobs": 3}, "top_logprobs"),
        (CHAT, {"messages": HI * 10_001}, "at most 10000"),
        (CHAT, {"n": 129}, "limit of 128"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format"),
        (CHAT, {"response_format": {"type": "json_object"}, "json_schema": {}}, "json_schema"),
        ("/v1/completions", {"prompt": ["a"] * 129}, "limit of 128"),
        ("/v1/completions", {"best_of": 2}, "best_of"),
        ("/v1/responses", {"previous_response_id": "resp_1"}, "previous_response_id"),
        ("/v1/responses", {"tools": [{"type": "local_shell"}]}, "tools[0]: a tool of type 'local_shell'"),
        ("/v1/responses", {"tools": [{"type": "custom", "name": "a"}] * 2}, "two tools named 'a'"),
        ("/v1/responses", {"tool_choice": {"type": "web_search"}}, "tool_choice"),
        ("/v1/responses", {"input": [*HI, {"type": "function_call", "call_id": "a"}]}, "input[1].name"),
        ("/v1/responses", {"input": [*HI, {"type": "compaction_trigger"}]}, "compaction_trigger"),
        ("/v1/responses", {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "not supported"),
        ("/v1/messages", {"max_tokens": None}, "max_tokens"),
        ("/v1/messages", {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "not supported"),
        ("/v1/messages", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0]: a tool of type"),
        ("/v1/messages", {"messages": [{"role": "user"}]}, "content is required"),
        ("/v1/messages", {"thread": {"type": "continue"}}, "thread"),
        ("/api/generate", {"system": "Be brief.", "raw": True}, "system"),
        ("/api/chat", {"messages": [{"role": "user", "images": ["AAAA"]}]}, "not supported"),
        ("/api/generate", {"options": {"top_p": 7}}, "options.top_p"),
        ("/api/generate", {"template": "{{ .Prompt }}"}, "template"),
        ("/v1/audio/speech", {"input": "Hi"}, "not supported"),
    ],
)
def test_what_cannot_be_done_is_refused(http, backend, path, fields, words):
    reply = http.post(path, json=BODIES.get(path, {}) | fields)
    assert reply.status_code == 400
    assert words in message_of(path, reply.json())
    assert not backend.requests


@pytest.mark.parametrize("path", BODIES)
def test_harmless_extras_are_ignored(http, path):
    extras = {"metadata": {"a": "b"}, "store": True, "user": "u", "keep_alive": 0, "novel": 1, "mirostat": 0}
    assert http.post(path, json=BODIES[path] | extras | {"stop": None, "tools": None}).status_code == 200


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("stream", [False, True])
def test_an_overlong_prompt_has_the_words_and_code_that_agents_know(http, path, stream):
    reply = http.post(path, content=json.dumps(BODIES[path] | {"stream": stream}).replace("Hi", "Hi" * 4096))
    assert reply.status_code == 400
    assert (reply.json() if path.startswith("/api/") else reply.json()["error"])["code"] == "context_length_exceeded"
    message = message_of(path, reply.json())
    assert message.startswith("prompt is too long: ") and message.count("prompt is too long") == 1


@pytest.mark.parametrize(
    "content",
    [b"", b"{", b"[]", b'{"prompt": "\xff"}', b'{"prompt": "a", "top_p": NaN}', b"[" * 10**5],
    ids=["empty", "cut off", "list", "not UTF-8", "NaN", "deep"],
)
def test_a_body_that_is_not_a_json_object_is_refused(http, content):
    reply = http.post("/v1/completions", content=content)
    assert reply.status_code == 400
    assert "JSON" in reply.json()["error"]["message"]


def test_a_saved_file_sent_by_curl_is_read(http, backend):
    content = '\ufeff{\r\n"prompt": "café"}\r\n'.encode()
    http.post("/v1/completions", content=content, headers={"content-type": "application/x-www-form-urlencoded"})
    assert backend.requests[0].input.prompt == "café"


def test_the_backends_field_gets_the_dialects_name(http, backend):
    backend.script = [RequestError("uniqueItems cannot be enforced", "json_schema")]
    error = http.post(CHAT, json=BODIES[CHAT]).json()["error"]
    assert (error["param"], error["message"]) == ("response_format", "response_format: uniqueItems cannot be enforced")
    assert http.post(CHAT, json=BODIES[CHAT] | {"json_schema": {}}).json()["error"]["param"] == "json_schema"


@pytest.mark.parametrize("path", BODIES)
def test_an_error_in_mid_stream_is_the_last_event(http, backend, path):
    backend.script = [say("Once"), ModelError("the weights gave NaN")]
    reply = http.post(path, json=BODIES[path] | {"stream": True})
    *before, last = reply.text.strip().split("\n")
    assert reply.status_code == 200 and "Once" in "".join(before)
    assert "the weights gave NaN" in last and "error" in json.loads(last.removeprefix("data: ")).get("response", last)


def test_a_bug_is_logged_and_not_shown(http, backend, caplog):
    backend.script = [KeyError("internal detail")]
    reply = http.post(CHAT, json=BODIES[CHAT])
    assert (reply.status_code, reply.json()["error"]["type"]) == (500, "server_error")
    assert "internal detail" not in reply.text and "internal detail" in caplog.text


def test_unknown_routes_and_methods_have_the_dialects_shape(http):
    assert http.post("/api/push").json() == {"error": "Not Found"}
    reply = http.get("/v1/messages")
    assert (reply.status_code, reply.json()["type"]) == (405, "error")


def test_malformed_requests_never_give_a_500(http, backend):
    backend.script = [say("Hello")]
    specification = http.get("/openapi.json").json()
    statuses = []
    for path, body in requests_from(specification, random.Random(0), 300):
        reply = http.post(path, content=body)
        assert reply.status_code in (200, 400), (path, body, reply.text)
        statuses.append(reply.status_code)
    assert 0.2 < statuses.count(200) / len(statuses) < 0.8
