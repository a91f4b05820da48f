"""OpenAI's chat completions, through the official client and against the specification."""

import random

import openai
import pytest

from canter.api.options import Options
from canter.api.protocol import Chunk
from canter.decoding.job import Token
from canter.server.guesses import Attribution
from tests.server.harness import CITY, HI, TWO_CALLS, WEATHER, Scripted, events, say, think, tokens

PATH = "/v1/chat/completions"
TOOLS = [{"type": "function", "function": WEATHER}]


@pytest.fixture
def chat(http):
    with openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="unused", max_retries=0) as client:
        yield client.chat.completions


def test_streamed_and_whole_replies_agree(chat, backend):
    backend.script = TWO_CALLS
    whole = chat.create(model="any", messages=HI)
    with chat.stream(model="any", messages=HI, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    for reply in (whole, streamed):
        (choice,) = reply.choices
        assert (choice.message.reasoning_content, choice.message.content) == ("Two cities.", "Looking.")
        calls = [(call.id, call.function.arguments) for call in choice.message.tool_calls]
        assert calls == [("call_a", '{"city": "Oslo"}'), ("call_b", '{"city": "Köln"}')]
        assert (choice.finish_reason, reply.model) == ("tool_calls", "scripted")
        assert reply.usage.completion_tokens == 19
        assert reply.usage.prompt_tokens_details.cached_tokens == 2


def test_replies_fit_the_specification(http, backend, conforms):
    backend.script = TWO_CALLS
    body = {"messages": HI, "n": 2, "logprobs": True, "top_logprobs": 2, "stream_options": {"include_usage": True}}
    conforms(http.post(PATH, json=body).json(), "CreateChatCompletionResponse")
    text = http.post(PATH, json=body | {"stream": True}).text
    assert text.endswith("data: [DONE]\n\n")
    for event in events(text):
        conforms(event, "CreateChatCompletionStreamResponse")
    conforms(http.post(PATH, json={}).json(), "ErrorResponse")
    conforms(http.get("/v1/models").json(), "ListModelsResponse")


def test_samples_share_one_prompt_in_the_usage(chat):
    one, three = (chat.create(model="m", messages=HI, n=n) for n in (1, 3))
    assert [choice.index for choice in three.choices] == [0, 1, 2]
    assert three.usage.prompt_tokens == one.usage.prompt_tokens
    assert three.usage.completion_tokens == 3 * one.usage.completion_tokens


def test_options_reach_the_backend(chat, backend):
    shared = {
        "temperature": 0.5,
        "top_p": 0.9,
        "seed": 7,
        "stop": ["x"],
        "presence_penalty": 1,
        "frequency_penalty": -1,
    }
    extensions = {"top_k": 5, "min_p": 0.1, "repetition_penalty": 1.2, "ignore_eos": True}
    chat.create(
        model="m",
        messages=HI,
        max_completion_tokens=9,
        logit_bias={"5": -100},
        logprobs=True,
        response_format={"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}},
        extra_body=extensions,
        **shared,
    )
    expected = Options(max_tokens=9, logit_bias={5: -100}, logprobs=0, json_schema=CITY, **shared, **extensions)
    assert backend.requests[0].options == expected


def test_a_tool_round_trip_reaches_the_backend(chat, backend):
    backend.script = TWO_CALLS
    message = chat.create(model="m", messages=HI, tools=TOOLS).choices[0].message
    result = {"role": "tool", "tool_call_id": "call_a", "content": [{"type": "text", "text": "Snow"}]}
    named = {"type": "function", "function": {"name": "get_weather"}}
    chat.create(model="m", messages=[*HI, message, result], tools=TOOLS, tool_choice=named, parallel_tool_calls=False)
    sent = backend.requests[1].input
    assert sent.messages[1] == message.model_dump(exclude_none=True)
    assert (sent.messages[2], sent.tools, sent.tool_choice, sent.parallel_tool_calls) == (result, TOOLS, named, False)


def test_allowed_tools_narrow_the_list(chat, backend):
    other = {"type": "function", "function": {"name": "other"}}
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [other]}}
    chat.create(model="m", messages=HI, tools=[*TOOLS, other], tool_choice=choice)
    assert (backend.requests[0].input.tools, backend.requests[0].input.tool_choice) == ([other], "required")


@pytest.mark.parametrize(("effort", "reasoning"), [(None, None), ("none", False), ("low", True)])
def test_reasoning_effort_switches_reasoning(http, backend, effort, reasoning):
    http.post(PATH, json={"messages": HI, "reasoning_effort": effort})
    assert backend.requests[0].input.reasoning is reasoning


@pytest.mark.parametrize(
    ("fields", "continues"),
    [({}, True), ({"continue_final_message": False}, False), ({"add_generation_prompt": True}, False)],
)
def test_a_final_assistant_message_is_continued(http, backend, fields, continues):
    http.post(PATH, json={"messages": [*HI, {"role": "assistant", "content": "Well,"}]} | fields)
    assert backend.requests[0].input.continue_final_message is continues


def test_an_impossible_token_has_a_finite_logprob(chat, backend):
    backend.script = [Chunk(text="a", tokens=[Token(97, False, 0.0, ((97, 0.0), (200, float("-inf"))))])]
    (entry,) = chat.create(model="m", messages=HI, logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert (entry.token, entry.logprob) == ("a", 0)
    assert (entry.top_logprobs[1].bytes, entry.top_logprobs[1].logprob) == ([200], -9999)


def test_the_page_gets_pieces_and_timings(http, backend):
    backend.script = [think("Hm"), say("One"), say(" two", guessed=True), say(" three")]
    body = {"messages": HI, "stream": True, "show_guesses": True, "stream_options": {"include_usage": True}}
    *chunks, last = events(http.post(PATH, json=body).text)
    pieces = [piece for chunk in chunks for piece in chunk["choices"][0]["pieces"]]
    assert pieces == [["One", False], [" two", True], [" three", False]]
    assert last["timings"] == pytest.approx(
        {"tokens_per_second": 140, "tokens_per_step": 15 / 8, "prompt_tokens_per_second": 3300}
    )


def test_held_text_keeps_its_attribution():
    attribution = Attribution(Scripted().token_bytes)
    first, *rest = tokens("é", guessed=True)
    assert attribution.pieces(Chunk(text="a", tokens=[*tokens("<tag>a"), first])) == [("a", False)]
    assert attribution.pieces(Chunk(text="éb", tokens=[*rest, *tokens("b")])) == [("é", True), ("b", False)]


def test_pieces_join_to_the_text_whatever_the_tokens():
    rng = random.Random(0)
    attribution = Attribution(Scripted().token_bytes)
    for _ in range(500):
        text, spelled = ("".join(rng.choices("aé𝄞", k=rng.randrange(4))) for _ in range(2))
        pieces = attribution.pieces(Chunk(text=text, tokens=tokens(spelled, rng.random() < 0.5)))
        assert "".join(piece for piece, _ in pieces) == text
