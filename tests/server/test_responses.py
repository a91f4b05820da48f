"""OpenAI's Responses."""

import openai
import pytest

from canter.api.protocol import Chunk
from canter.errors import ModelError
from tests.server.harness import CITY, HI, TEXT_AFTER_CALL, TWO_CALLS, WEATHER, events, say, think, tokens

TOOLS = [{"type": "function", **WEATHER}]


@pytest.fixture
def responses(http):
    with openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="unused", max_retries=0) as client:
        yield client.responses


def test_streamed_and_whole_replies_agree(responses, backend):
    backend.script = TWO_CALLS
    whole = responses.create(model="m", input="Hi")
    with responses.stream(model="m", input="Hi") as stream:
        seen = list(stream)
        streamed = stream.get_final_response()
    for reply in (whole, streamed):
        assert [item.type for item in reply.output] == ["reasoning", "message", "function_call", "function_call"]
        assert (reply.output[0].content[0].text, reply.output_text) == ("Two cities.", "Looking.")
        assert [item.arguments for item in reply.output[2:]] == ['{"city": "Oslo"}', '{"city": "Köln"}']
        assert (reply.status, reply.usage.output_tokens_details.reasoning_tokens) == ("completed", 11)
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    deltas = [event for event in seen if event.type == "response.function_call_arguments.delta"]
    assert "".join(event.delta for event in deltas if event.output_index == 3) == '{"city": "Köln"}'


def test_text_after_a_call_comes_before_it_streamed_or_not(responses, backend):
    backend.script = TEXT_AFTER_CALL
    with responses.stream(model="m", input="Hi") as stream:
        streamed = stream.get_final_response()
    for reply in (responses.create(model="m", input="Hi"), streamed):
        text, call = reply.output
        assert (text.content[0].text, call.arguments) == ("Looking. Wait.", '{"city": "Oslo"}')


def test_logprobs_cover_every_token_streamed_or_not(responses, backend):
    backend.script = [think("Hm"), 0.01, say("Yes"), 0.01, Chunk(tokens=tokens("!"))]  # as when a stop string ends it
    request = {"model": "m", "input": "Hi", "top_logprobs": 1}
    with responses.stream(**request) as stream:
        streamed = stream.get_final_response()
    for reply in (responses.create(**request), streamed):
        assert "".join(entry.token for entry in reply.output[1].content[0].logprobs) == "HmYes!"


def test_output_items_come_back_as_one_assistant_message(responses, backend):
    backend.script = TWO_CALLS
    output = responses.create(model="m", input=HI, tools=TOOLS).output
    result = {"type": "function_call_output", "call_id": "call_a", "output": "Snow"}
    responses.create(model="m", instructions="Be brief.", input=[*HI, *output, result], tools=TOOLS)
    system, user, assistant, tool = backend.requests[1].input.messages
    assert (system, user) == ({"role": "system", "content": "Be brief."}, HI[0])
    assert (assistant["reasoning_content"], assistant["content"][0]["text"]) == ("Two cities.", "Looking.")
    assert [call["id"] for call in assistant["tool_calls"]] == ["call_a", "call_b"]
    assert tool == {"role": "tool", "tool_call_id": "call_a", "content": "Snow"}
    assert backend.requests[1].input.tools == [{"type": "function", "function": WEATHER}]


def test_an_answer_that_is_cut_off_is_incomplete(responses, backend):
    backend.script = [say("Once"), Chunk(finish_reason="length")]
    reply = responses.create(model="m", input="Hi", max_output_tokens=4)
    assert (reply.status, reply.output[0].status) == ("incomplete", "incomplete")
    assert (reply.incomplete_details.reason, backend.requests[0].options.get("max_tokens")) == ("max_output_tokens", 4)


@pytest.mark.parametrize(
    "script", [TWO_CALLS, [say("Once"), Chunk(finish_reason="length")], [say("Once"), 0.01, ModelError("NaN")]]
)
def test_events_fit_the_specification(http, backend, conforms, script):
    backend.script = script
    body = {
        "input": "Hi",
        "tools": TOOLS,
        "tool_choice": {"type": "function", "name": "get_weather"},
        "text": {"format": {"type": "json_schema", "name": "city", "schema": CITY}},
        "top_logprobs": 2,
    }
    for event in events(http.post("/v1/responses", json=body | {"stream": True}).text):
        conforms(event, "ResponseStreamEvent")
    assert backend.requests[0].options.get("json_schema") == CITY


def test_a_plain_reply_fits_the_specification(http, conforms):
    conforms(http.post("/v1/responses", json={"input": "Hi"}).json(), "Response")
