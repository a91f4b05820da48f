"""The official clients, and a crowd of others, against a server that runs a real model."""

import asyncio
import gc
import json
import random
from dataclasses import replace

import anthropic
import httpx
import jsonschema
import numpy as np
import ollama
import openai
import psutil
import pydantic
import pytest

import canter
from tests.server.harness import CITY, HI, WEATHER, events, running, wait_until
from tests.server.malformed import requests_from

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
OSLO = [{"role": "user", "content": "What is the weather in Oslo?"}]
SNOW = "It is snowing."


class City(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=12)


@pytest.fixture(scope="module")
def llm(real_model):
    with canter.load(real_model, quantize="q8_0", context=2048) as llm:
        yield llm


@pytest.fixture(scope="module")
def address(llm):
    with running(llm) as address:
        yield address


@pytest.fixture(scope="module")
def http(address):
    with httpx.Client(base_url=address, timeout=60) as client:
        yield client


@pytest.fixture(scope="module")
def gpt(address):
    with openai.OpenAI(base_url=f"{address}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def claude(address):
    with anthropic.Anthropic(base_url=address, api_key="unused", max_retries=0) as client:
        yield client


def test_every_dialect_gives_the_python_apis_answer(llm, address, gpt, claude):
    expected = llm.chat(FRANCE, temperature=0, max_tokens=12)
    assert "Paris" in expected.text
    ask = {"model": "m", "messages": FRANCE, "max_tokens": 12, "extra_body": {"temperature": 0}}
    whole = gpt.chat.completions.create(**ask)
    with claude.messages.stream(**ask) as stream:
        streamed = "".join(stream.text_stream)
    lines = ollama.Client(address).chat("m", FRANCE, options={"temperature": 0, "num_predict": 12}, stream=True)
    texts = {
        whole.choices[0].message.content,
        "".join(chunk.choices[0].delta.content or "" for chunk in gpt.chat.completions.create(**ask, stream=True)),
        gpt.responses.create(model="m", input=FRANCE, temperature=0, max_output_tokens=12).output_text,
        streamed,
        "".join(line.message.content for line in lines),
    }
    assert texts == {expected.text}
    assert whole.usage.prompt_tokens_details.cached_tokens > 0
    assert claude.messages.count_tokens(model="m", messages=FRANCE).input_tokens == expected.usage.prompt_tokens


def test_structured_output_in_every_dialect(address, gpt, claude):
    ask = {"model": "m", "messages": FRANCE, "max_tokens": 40}
    cities = [
        gpt.chat.completions.parse(**ask, seed=1, response_format=City).choices[0].message.parsed,
        gpt.responses.parse(model="m", input=FRANCE, temperature=0, text_format=City).output_parsed,
        City.model_validate_json(
            claude.messages.create(**ask, output_config={"format": {"type": "json_schema", "schema": CITY}})
            .content[0]
            .text
        ),
        City.model_validate_json(ollama.Client(address).chat("m", FRANCE, format=CITY).message.content),
    ]
    assert all(isinstance(city, City) for city in cities)


def test_a_tool_round_trip_in_chat_completions(gpt):
    ask = {"model": "m", "tools": [{"type": "function", "function": WEATHER | {"strict": True}}], "temperature": 0}
    with gpt.chat.completions.stream(**ask, messages=OSLO, tool_choice="required", parallel_tool_calls=False) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    jsonschema.validate(json.loads(call.function.arguments), CITY)
    history = [*OSLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": SNOW}]
    reply = gpt.chat.completions.create(**ask, messages=history, tool_choice="none", max_tokens=8)
    assert reply.choices[0].message.content and not reply.choices[0].message.tool_calls


def test_a_tool_round_trip_in_responses(gpt):
    ask = {"model": "m", "tools": [{"type": "function", **WEATHER}], "temperature": 0}
    (call,) = gpt.responses.create(**ask, input=OSLO, tool_choice={"type": "function", "name": "get_weather"}).output
    jsonschema.validate(json.loads(call.arguments), CITY)
    history = [*OSLO, call, {"type": "function_call_output", "call_id": call.call_id, "output": SNOW}]
    assert gpt.responses.create(**ask, input=history, tool_choice="none", max_output_tokens=8).output_text


def test_a_tool_round_trip_in_messages(claude):
    ask = {"model": "m", "tools": [{"name": "get_weather", "input_schema": CITY}], "extra_body": {"temperature": 0}}
    named = {"type": "tool", "name": "get_weather"}
    with claude.messages.stream(**ask, messages=OSLO, max_tokens=64, tool_choice=named) as stream:
        reply = stream.get_final_message()
    (call,) = reply.content
    assert reply.stop_reason == "tool_use"
    jsonschema.validate(call.input, CITY)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": SNOW}
    history = [*OSLO, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    assert claude.messages.create(**ask, messages=history, max_tokens=8, tool_choice={"type": "none"}).content[0].text


def test_a_tool_round_trip_in_ollama(address):
    client = ollama.Client(address)
    ask = {"tools": [{"type": "function", "function": WEATHER}], "options": {"temperature": 0, "num_predict": 32}}

    def exchange(city):
        call = {"function": {"name": "get_weather", "arguments": {"city": city}}}
        return [
            {"role": "user", "content": f"What is the weather in {city}?"},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_name": "get_weather", "content": SNOW},
            {"role": "assistant", "content": SNOW},
        ]

    history = [*exchange("Oslo"), *exchange("Paris"), exchange("Rome")[0]]  # Ollama has no way to force a call
    reply = client.chat("m", history, **ask)
    (made,) = reply.message.tool_calls
    assert (made.function.name, made.function.arguments) == ("get_weather", {"city": "Rome"})
    history += [reply.message, {"role": "tool", "tool_name": "get_weather", "content": "It is raining."}]
    assert "rain" in client.chat("m", history, **ask).message.content


def test_required_calls_fit_their_schemas(http, shared):
    def respell(node):
        kinds = {"dict": "object", "float": "number", "tuple": "array"}
        if isinstance(kind := node.get("type"), str):
            node["type"] = kinds.get(kind, kind)
            if kind == "any":
                del node["type"]
        return node

    lines = (shared / "tool-calls" / "parallel.jsonl").read_text(encoding="utf-8").splitlines()
    checked = 0
    for case in (json.loads(line, object_hook=respell) for line in lines[:3]):
        tools = [{"type": "function", "function": function} for function in case["function"]]
        body = {"messages": case["question"][0], "tools": tools, "tool_choice": "required", "max_tokens": 96, "seed": 0}
        (choice,) = http.post("/v1/chat/completions", json=body).json()["choices"]
        if choice["finish_reason"] == "tool_calls":
            schemas = {function["name"]: function["parameters"] for function in case["function"]}
            for call in (call["function"] for call in choice["message"]["tool_calls"]):
                jsonschema.validate(json.loads(call["arguments"]), schemas[call["name"]])
                checked += 1
    assert checked


def test_echoed_logprobs_are_the_models_cached_or_not(llm, http):
    prompt = http.post("/tokenize", json={"content": "The quick brown fox jumps over the lazy dog. " * 5}).json()
    ids = prompt["tokens"]
    logits = llm.logits(ids).astype(np.float64)
    expected = (logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))[np.arange(len(ids) - 1), ids[1:]]
    body = {"prompt": [ids, ids[:5]], "echo": True, "logprobs": 1, "max_tokens": 0}
    cold, warm = (http.post("/v1/completions", json=body).json()["choices"] for _ in range(2))
    assert cold == warm
    assert cold[0]["text"] == http.post("/detokenize", json=prompt).json()["content"]
    first, *rest = cold[0]["logprobs"]["token_logprobs"]
    assert first is None and rest == pytest.approx(expected, abs=1e-4)
    assert cold[1]["logprobs"]["token_logprobs"][1:] == rest[:4]


def test_a_final_assistant_message_is_continued(claude):
    messages = [*FRANCE, {"role": "assistant", "content": "The capital of France is"}]
    reply = claude.messages.create(model="m", messages=messages, max_tokens=1, extra_body={"temperature": 0})
    assert (reply.content[0].text, reply.stop_reason) == (" Paris", "max_tokens")


def test_replies_fit_the_specification(http, conforms):
    body = {"messages": HI, "input": "Hi", "max_tokens": 4, "logprobs": True, "top_logprobs": 2}
    conforms(http.post("/v1/chat/completions", json=body).json(), "CreateChatCompletionResponse")
    conforms(http.post("/v1/responses", json=body).json(), "Response")


def test_an_overlong_prompt_is_refused_with_both_numbers(gpt):
    with pytest.raises(openai.BadRequestError, match=r"(?s)(?=.*2,?048)(?=.*3,?0\d\d)") as caught:
        gpt.chat.completions.create(model="m", messages=[{"role": "user", "content": " a" * 3000}])
    assert caught.value.code == "context_length_exceeded"


def test_a_short_request_does_not_wait_behind_long_ones(llm, http):
    long = {"prompt": "Once", "n": 4, "max_tokens": 2000, "ignore_eos": True, "stream": True}
    with http.stream("POST", "/v1/completions", json=long):
        wait_until(lambda: llm.load().running == 4)
        assert http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 2}).status_code == 200
        assert llm.load().running >= 4
    wait_until(lambda: llm.load().running == llm.load().bytes_held == 0, seconds=2)


class Brief:
    """A model that stops after two tokens, so that many requests can be tried."""

    def __init__(self, llm):
        self._llm = llm

    def __getattr__(self, name):
        return getattr(self._llm, name)

    def prepare(self, request):
        limit = request.options.get("max_tokens")
        options = dict(request.options, max_tokens=2 if limit is None else min(limit, 2))
        return self._llm.prepare(replace(request, options=options))


def test_malformed_requests_never_give_a_500(llm):
    with running(Brief(llm)) as address, httpx.Client(base_url=address, timeout=60) as client:
        for path, body in requests_from(client.get("/openapi.json").json(), random.Random(1), 120):
            reply = client.post(path, content=body)
            assert reply.status_code in (200, 400) and "unexpectedly" not in reply.text, (path, body, reply.text)


async def crowd(address, bodies, leavers):
    """Each client's text. A leaver asks for a long answer, and hangs up after its own number of seconds."""

    async def ask(client, body):
        reply = await client.post("/v1/completions", json=body)
        replies = events(reply.text) if body["stream"] else [reply.json()]
        return "".join(each["choices"][0]["text"] for each in replies)

    async def leave(client, body, seconds):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(ask(client, body | {"max_tokens": 2000}), seconds)

    async with httpx.AsyncClient(base_url=address, timeout=60) as client:
        return await asyncio.gather(
            *(leave(client, body, leavers[i]) if i in leavers else ask(client, body) for i, body in enumerate(bodies))
        )


def test_a_crowd_gets_the_text_that_each_would_alone_and_leaves_nothing_behind(llm, address):
    rng = random.Random(0)
    options = [{"max_tokens": 2 + i % 5, "seed": i, "temperature": 0.9, "ignore_eos": True} for i in range(64)]
    bodies = [{"prompt": f"Story {i % 16}:", "stream": i % 2 == 0} | each for i, each in enumerate(options)]
    alone = [llm.generate(body["prompt"], **each).text for body, each in zip(bodies, options, strict=True)]
    memory = []
    for _ in range(2):
        leavers = {i: rng.uniform(0.05, 0.6) for i in rng.sample(range(64), 16)}
        texts = asyncio.run(crowd(address, bodies, leavers))
        assert texts == [None if i in leavers else text for i, text in enumerate(alone)]
        wait_until(lambda: llm.load().running == llm.load().waiting == llm.load().bytes_held == 0)
        gc.collect()
        memory.append(psutil.Process().memory_info().rss - llm.load().bytes_cached)
    assert memory[-1] - memory[0] < 32 << 20
