"""OpenAI's completions."""

import openai
import pytest

from canter.api.protocol import Chunk, Completion
from canter.decoding.job import Token
from tests.server.harness import events, say, tokens

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client's view of this route


@pytest.fixture
def complete(http):
    with openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="unused", max_retries=0) as client:
        yield lambda **fields: client.completions.create(model="m", **fields)


def test_a_batch_numbers_its_choices_by_prompt_then_sample(complete, backend):
    backend.script = lambda request: [0.02 / len(request.input.prompt), say("!" * len(request.input.prompt))]
    reply = complete(prompt=[[97], [98, 99]], n=2, echo=True)
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(["a!", "a!", "bc!!", "bc!!"]))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 6)

    texts = [""] * 4
    for chunk in complete(prompt=["a", "bc"], n=2, echo=True, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in reply.choices]


def test_echo_scores_the_prompt(complete, backend):
    backend.script = [Chunk(text="z", prompt_tokens=[Token(1), *tokens("aé")], tokens=tokens("z"))]
    (choice,) = complete(prompt="aé", echo=True, logprobs=2).choices
    assert backend.requests[0].input.score_prompt
    assert choice.text == "aéz"
    assert choice.logprobs.tokens == ["\x01", "a", "bytes:\\xc3", "bytes:\\xa9", "z"]
    assert choice.logprobs.text_offset == [0, 0, 1, 1, 2]
    assert choice.logprobs.token_logprobs == [None, -0.5, -0.5, -0.5, -0.5]
    assert choice.logprobs.top_logprobs[:2] == [None, {"a": -0.5, "!": -2.0}]


def test_streamed_offsets_run_on_from_the_prompt(complete):
    chunks = complete(prompt="abc", logprobs=0, stream=True)
    assert [offset for chunk in chunks for offset in chunk.choices[0].logprobs.text_offset] == list(range(3, 14))


def test_suffix_and_the_default_length_reach_the_backend(complete, backend):
    complete(prompt="def f(", suffix="):")
    assert backend.requests[0].input == Completion("def f(", "):")
    assert backend.requests[0].options.get("max_tokens") == 16


def test_replies_fit_the_specification(http, conforms):
    body = {"prompt": ["a", "b"], "logprobs": 1, "stream_options": {"include_usage": True}}
    conforms(http.post("/v1/completions", json=body).json(), "CreateCompletionResponse")
    for event in events(http.post("/v1/completions", json=body | {"stream": True}).text):
        for choice in event["choices"]:  # the specification has one schema for both, with no unfinished choice
            choice["finish_reason"] = choice["finish_reason"] or "stop"
        conforms(event, "CreateCompletionResponse")
