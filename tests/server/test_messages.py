"""Anthropic's Messages, through the official client."""

import anthropic
import pytest

from canter.api.protocol import Chunk, ToolCallDelta
from canter.errors import ModelError
from tests.server.harness import CITY, HI, TEXT_AFTER_CALL, TWO_CALLS, WEATHER, say

ASK = {"model": "m", "max_tokens": 4, "messages": HI}
TOOLS = [{"name": WEATHER["name"], "description": WEATHER["description"], "input_schema": CITY}]


@pytest.fixture
def client(http):
    with anthropic.Anthropic(base_url=str(http.base_url), api_key="unused", max_retries=0) as client:
        yield client


def test_streamed_and_whole_replies_agree(client, backend):
    backend.script = TWO_CALLS
    whole = client.messages.create(**ASK)
    with client.messages.stream(**ASK) as stream:
        streamed = stream.get_final_message()
    prompt = client.messages.count_tokens(model="m", messages=HI).input_tokens
    for reply in (whole, streamed):
        thinking, text, *calls = reply.content
        assert (thinking.thinking, text.text, reply.stop_reason) == ("Two cities.", "Looking.", "tool_use")
        assert [(call.id, call.input) for call in calls] == [("call_a", {"city": "Oslo"}), ("call_b", {"city": "Köln"})]
        usage = reply.usage
        assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (prompt - 2, 2, 19)
    anthropic.types.Message.model_validate(whole.to_dict())


def test_text_after_a_call_comes_before_it_streamed_or_not(client, backend):
    backend.script = TEXT_AFTER_CALL
    with client.messages.stream(**ASK) as stream:
        streamed = stream.get_final_message()
    for reply in (client.messages.create(**ASK), streamed):
        text, call = reply.content
        assert (text.text, call.input) == ("Looking. Wait.", {"city": "Oslo"})


def test_a_call_that_is_cut_off_keeps_its_finished_arguments_streamed_or_not(client, backend):
    backend.script = [
        Chunk(tool_calls=[ToolCallDelta(0, "a", "move", '{"from": "a", "to": "/h')], finish_reason="length")
    ]
    with client.messages.stream(**ASK) as stream:
        streamed = stream.get_final_message()
    assert streamed.content[0].input == client.messages.create(**ASK).content[0].input == {"from": "a"}


def test_the_model_is_told_that_a_tool_failed(client, backend):
    failure = {"type": "tool_result", "tool_use_id": "call_a", "is_error": True}
    results = [failure | {"content": content} for content in ("No city", [{"type": "text", "text": "No city"}])]
    client.messages.create(**ASK | {"messages": [{"role": "user", "content": results}]})
    contents = [message["content"] for message in backend.requests[0].input.messages]
    assert contents == ["Error: No city", [{"type": "text", "text": "Error: No city"}]]


def test_blocks_become_messages(client, backend):
    backend.script = TWO_CALLS
    answer = {"role": "assistant", "content": client.messages.create(**ASK).content}
    result = {"type": "tool_result", "tool_use_id": "call_a", "content": "Snow"}
    client.messages.create(
        **ASK | {"messages": [*HI, answer, {"role": "user", "content": [result, {"type": "text", "text": "And?"}]}]},
        system=[{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        tools=TOOLS,
        tool_choice={"type": "any", "disable_parallel_tool_use": True},
        thinking={"type": "adaptive"},
    )
    before, chat = (request.input for request in backend.requests)
    assert [message["role"] for message in chat.messages] == ["system", "user", "assistant", "tool", "user"]
    assert chat.messages[2]["reasoning_content"] == "Two cities."
    assert chat.messages[2]["tool_calls"][1]["function"] == {"name": "get_weather", "arguments": {"city": "Köln"}}
    assert chat.messages[3] == {"role": "tool", "tool_call_id": "call_a", "content": "Snow"}
    assert chat.tools == [{"type": "function", "function": WEATHER}]
    assert (chat.tool_choice, chat.parallel_tool_calls) == ("required", False)
    assert (before.reasoning, chat.reasoning) == (False, True)


@pytest.mark.parametrize(
    ("script", "ending"),
    [
        ([say("ab")], ("end_turn", None)),
        ([say("ab"), Chunk(finish_reason="stop", stop="END")], ("stop_sequence", "END")),
        ([say("abcd"), Chunk(finish_reason="length")], ("max_tokens", None)),
        ([say("ab"), Chunk(finish_reason="length")], ("model_context_window_exceeded", None)),
    ],
)
def test_stop_reasons(client, backend, script, ending):
    backend.script = script
    reply = client.messages.create(**ASK, stop_sequences=["END"])
    assert (reply.stop_reason, reply.stop_sequence) == ending
    assert backend.requests[0].options.get("stop") == ["END"]


def test_an_error_in_mid_stream_is_raised_by_the_client(client, backend):
    backend.script = [say("Once"), 0.01, ModelError("the weights gave NaN")]
    with pytest.raises(anthropic.APIStatusError, match="NaN"):
        list(client.messages.create(**ASK, stream=True))


def test_models_are_listed_in_anthropics_shape(client):
    (model,) = client.models.list()
    assert (model.type, model.id, model.max_input_tokens) == ("model", "scripted", 4096)


def test_a_prompt_beyond_the_context_is_counted(client, backend):
    messages = [{"role": "user", "content": "a" * 5000}]
    assert client.messages.count_tokens(model="m", messages=messages).input_tokens > backend.info.context
