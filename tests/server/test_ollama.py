"""Ollama's API, through the official client."""

import ollama
import pytest

from canter.api.options import Options
from canter.api.protocol import Chunk, Completion, ToolCallDelta
from tests.server.harness import CITY, HI, TWO_CALLS


@pytest.fixture
def client(http):
    return ollama.Client(str(http.base_url))


def test_streamed_and_whole_replies_agree(client, backend):
    backend.script = TWO_CALLS
    for lines in ([client.chat("m", HI)], list(client.chat("m", HI, stream=True))):
        assert "".join(line.message.content for line in lines) == "Looking."
        assert "".join(line.message.thinking or "" for line in lines) == "Two cities."
        calls = [call.function.arguments for line in lines for call in line.message.tool_calls or ()]
        assert calls == [{"city": "Oslo"}, {"city": "Köln"}]
        *others, last = lines
        assert last.done and not any(line.done for line in others)
        assert (last.done_reason, last.eval_count, last.eval_duration) == ("stop", 19, 100_000_000)


def test_a_call_that_is_cut_off_is_text_streamed_or_not(client, backend):
    backend.script = [Chunk(tool_calls=[ToolCallDelta(0, "a", "delete", '{"path": "/h')], finish_reason="length")]
    for lines in ([client.chat("m", HI)], list(client.chat("m", HI, stream=True))):
        assert "".join(line.message.content for line in lines) == '{"name": "delete", "arguments": {"path": "/h'
        assert lines[-1].done_reason == "length" and not any(line.message.tool_calls for line in lines)


def test_results_answer_calls_in_order(client, backend):
    backend.script = TWO_CALLS
    message = client.chat("m", HI).message
    client.chat("m", [*HI, message, *({"role": "tool", "content": text} for text in ("Snow", "Rain"))], think=False)
    _, assistant, *results = backend.requests[1].input.messages
    ids = [call["id"] for call in assistant["tool_calls"]]
    assert [result["tool_call_id"] for result in results] == ids and len(set(ids)) == 2
    assert backend.requests[1].input.reasoning is False


def test_options_reach_the_backend(client, backend):
    options = {"num_predict": 5, "temperature": 0, "repeat_penalty": 1.1, "seed": 3, "num_ctx": 8192, "stop": ["x"]}
    reply = client.generate("m", "Hi", raw=True, options=options, format=CITY, keep_alive="5m", logprobs=True)
    assert (reply.response, reply.logprobs[0].token) == ("Hello there", "H")
    assert backend.requests[0].input == Completion("Hi")
    assert backend.requests[0].options == Options(
        max_tokens=5,
        seed=3,
        temperature=0,
        repetition_penalty=1.1,
        repetition_window=64,
        stop=["x"],
        json_schema=CITY,
        logprobs=0,
    )


def test_generate_uses_the_template_unless_raw(client, backend):
    client.generate("m", "Hi", system="Be brief.", options={"num_predict": -1})
    assert backend.requests[0].input.messages == [{"role": "system", "content": "Be brief."}, *HI]
    assert backend.requests[0].options.get("max_tokens") is None


def test_an_empty_request_only_loads(client, backend):
    assert client.generate("m").done_reason == client.chat("m").done_reason == "load"
    assert not backend.requests


def test_listings_describe_the_model(client, http):
    assert client.list().models[0].details.parameter_size == "135.00M"
    assert client.ps().models[0].context_length == 4096
    shown = client.show("anything")
    assert shown.modelinfo["llama.context_length"] == 4096
    assert shown.capabilities == ["completion", "tools", "insert", "thinking"]
    assert http.get("/api/version").json()["version"]
    assert http.head("/").status_code == 200
