import asyncio
import json
import time

import jsonschema
import numpy as np
import pytest

import canter
from canter.api.options import Options
from canter.api.protocol import Completion, Request
from tests.tiny import CONTEXT, GGUFS, MODELS, TOKENS, VOCABULARY, expected_logits, log_softmax, mean_kl

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def tiny():
    with canter.load(MODELS["llama"]) as llm:
        yield llm


def test_logits_are_those_of_transformers(tiny):
    logits = tiny.logits(np.array(TOKENS))
    assert logits.dtype == np.float32 and mean_kl(expected_logits("llama"), logits) < 1e-4
    with pytest.raises(canter.RequestError, match="ids"):
        tiny.logits([VOCABULARY])


def test_info_is_the_same_from_either_kind_of_file(tiny):
    with canter.load(GGUFS["llama"], context=64, quantize="q8_0", cache_memory="1.5 MiB") as llm:
        assert (llm.info.parameters, llm.info.vocabulary) == (tiny.info.parameters, VOCABULARY)
        assert (llm.info.context, tiny.info.context, llm.info.format) == (64, CONTEXT, "Q8_0")
        assert llm.load().bytes_budget <= 1.5 * 2**20
    assert canter.load_tokenizer(GGUFS["llama"]).encode("Hi there") == tiny.tokenize("Hi there")


def test_logprobs_are_the_models_own(tiny):
    options = {"temperature": 2, "logit_bias": {40: 5}, "frequency_penalty": 1, "ignore_eos": True, "seed": 1}
    result = tiny.generate(TOKENS, max_tokens=8, logprobs=3, **options)
    rows = log_softmax(tiny.logits(TOKENS + result.tokens))[len(TOKENS) - 1 : -1]
    np.testing.assert_allclose(result.logprobs, rows[range(8), result.tokens], atol=1e-5)
    assert [list(top) for top in result.top_logprobs] == np.argsort(-rows)[:, :3].tolist()
    assert tiny.generate(TOKENS, max_tokens=1).logprobs is None


def test_a_prompt_is_scored_without_generating(tiny):
    [chunk] = tiny.blocking_chunks(tiny.prepare(Request(Completion(TOKENS, score_prompt=True), Options(max_tokens=0))))
    expected = log_softmax(tiny.logits(TOKENS))[range(len(TOKENS) - 1), TOKENS[1:]]
    np.testing.assert_allclose([token.logprob for token in chunk.prompt_tokens[1:]], expected, atol=1e-5)
    assert (chunk.prompt_tokens[0].logprob, chunk.text, chunk.finish_reason) == (None, "", "length")


def test_a_prompt_longer_than_the_context_is_an_error_with_both_numbers(tiny):
    with pytest.raises(canter.ContextLengthError, match=f"{CONTEXT + 88}.*{CONTEXT}"):
        tiny.stream([5] * (CONTEXT + 88))
    with pytest.raises(canter.RequestError):
        tiny.generate([])


def test_an_answer_that_fills_the_context_ends_with_length(tiny):
    result = tiny.generate([5] * (CONTEXT - 10), ignore_eos=True)
    assert (result.finish_reason, len(result.tokens)) == ("length", 10)


def test_samples_differ_and_repeat(tiny):
    prepared = tiny.prepare(
        Request(Completion(TOKENS), Options(max_tokens=16, temperature=2, seed=1, ignore_eos=True), n=4)
    )
    first, again = ([tuple(result.tokens) for result in tiny.results([prepared])] for _ in range(2))
    assert first == again and len(set(first)) == 4


def test_an_abandoned_stream_frees_its_memory(llm):
    for _ in llm.stream("Once upon a time", ignore_eos=True):
        assert llm.load().running == 1
        break
    deadline = time.monotonic() + 3
    while llm.load().running and time.monotonic() < deadline:
        time.sleep(0.01)
    assert (llm.load().running, llm.load().bytes_held) == (0, 0)


def test_a_closed_model_says_so():
    with canter.load(MODELS["llama"]) as llm:
        llm.close()
    for call in (llm.generate, llm.logits):
        with pytest.raises(canter.CanterError, match="closed"):
            call([1])


def test_a_dropped_model_is_closed_once_its_last_stream_ends():
    llm = canter.load(MODELS["llama"])
    engine, stream = llm.engine, llm.stream([1], max_tokens=5, ignore_eos=True)
    del llm
    assert sum(len(chunk.tokens) for chunk in stream) == 5
    with pytest.raises(canter.CanterError, match="closed"):
        engine.logits([1])


def test_chat_stream_and_astream_agree(llm):
    async def collect():
        return [chunk async for chunk in llm.astream(QUESTION, temperature=0, max_tokens=40)]

    result = llm.chat(QUESTION, temperature=0, max_tokens=40)
    assert "Paris" in result.text and result.finish_reason == "stop"
    assert result.text == llm.detokenize(result.tokens) and result.usage.completion_tokens == len(result.tokens) + 1
    for chunks in (list(llm.stream(QUESTION, temperature=0, max_tokens=40)), asyncio.run(collect())):
        assert "".join(chunk.text for chunk in chunks) == result.text and chunks[-1].usage.cached_tokens > 0


def as_json_schema(value):
    """The data set spells some types as Python does."""
    if isinstance(value, list):
        return [as_json_schema(item) for item in value]
    if not isinstance(value, dict):
        return value
    schema = {key: as_json_schema(item) for key, item in value.items() if (key, item) != ("type", "any")}
    if isinstance(name := schema.get("type"), str):
        schema["type"] = {"dict": "object", "float": "number", "tuple": "array"}.get(name, name)
    return schema


def check_required_calls(llm, line, **options):
    case = json.loads(line)
    functions = {function["name"]: as_json_schema(function) for function in case["function"]}
    tools = [{"type": "function", "function": function} for function in functions.values()]
    result = llm.chat(case["question"][0], tools, tool_choice="required", max_tokens=200, **options)
    for call in result.tool_calls:
        jsonschema.validate(call.arguments, functions[call.name]["parameters"])
    assert result.finish_reason == "length" or (result.finish_reason, result.text) == ("tool_calls", "")
    return result


@pytest.mark.parametrize("name", ["simple_python", "parallel"])
def test_required_calls_fit_their_schemas(shared, llm, name):
    for line in (shared / "tool-calls" / f"{name}.jsonl").read_text(encoding="utf-8").splitlines()[:1]:
        assert check_required_calls(llm, line, temperature=0).tool_calls


def test_text_that_no_token_spells_is_an_error_and_not_a_short_answer(llm):
    with pytest.raises(canter.RequestError, match="cannot spell"):
        llm.generate("Hello", regex="ab\x04cd")
