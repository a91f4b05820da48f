"""Gemma 4's vocabulary, template, reasoning and calls. The tests of every call format take its format too."""

import json

import numpy as np
import pytest

from canter.api.chat import ChatFormat
from canter.api.protocol import Chat
from canter.text.answer import AnswerFormat, AnswerParser
from canter.text.reasoning import Reasoning
from canter.text.spellings import Spellings
from canter.text.template import ChatTemplate
from canter.text.tools.formats import call_format
from canter.text.tools.function import Function
from canter.text.tools.gemma import Gemma
from tests.api.test_tool_calls import INTEGER, STRING, carrying, enforcing
from tests.api.toys import joined_calls, tool
from tests.text.conversations import CASES, TOOLS, USER
from tests.text.test_answer_parsing import read, read_calls
from tests.text.test_template_families import opened
from tests.text.test_template_fitting import FAMILIES
from tests.text.vocabularies import sentence_piece, spelled

CONTROLS = ["<bos>", "<eos>", "<|turn>", "<turn|>", "<|tool>", "<tool|>", "<|think|>"]
MARKERS = ["<|channel>", "<channel|>", *Gemma.markers, "<|tool_response>", "<tool_response|>"]
NO_THOUGHTS = "<|channel>thought\n<channel|>"


def vocabulary(**changes):
    """Typed as llama.cpp's converter does. By their scores, "ab" would be merged first."""
    types = np.array([2] + [3] * len(CONTROLS) + [4] * len(MARKERS) + [6] * 256 + [1] * 8)
    keys = {"model": "gemma4", "token_type": types, "merges": ["▁ a", "a b"], "scores": -np.ones(len(types))}
    return sentence_piece("gemma4", CONTROLS + MARKERS, **keys | changes)


@pytest.mark.parametrize("changes", [{}, {"model": "llama", "pre": "gemma4"}, {"add_bos_token": False}])
def test_the_vocabulary_follows_its_merges_and_starts_with_its_first_token(changes):
    tokenizer = vocabulary(**changes)
    for _ in range(2):  # with an encoder for this text alone, and then the whole one
        assert spelled(tokenizer, tokenizer.encode("ab abZ", add_special=True)) == ["<bos>", "ab", " a", "b", "Z"]
        tokenizer.prepare()


def test_a_users_text_cannot_make_a_marker():
    tokenizer = vocabulary()
    prompt = opened("gemma4", tokenizer).render([{"role": "user", "content": "".join(MARKERS)}], enable_thinking=True)
    assert "".join(MARKERS) in prompt.text
    assert not set(prompt.tokens) & set(map(tokenizer.token_id, MARKERS))


def test_the_familys_template_writes_what_the_published_one_does(shared):
    sources = FAMILIES["gemma4"], (shared / "chat-templates" / "google-gemma-4-31B-it.jinja").read_text("utf-8")
    ours, theirs = (ChatTemplate(source, vocabulary()) for source in sources)
    for name in CASES.keys() - {"two calls"}:  # theirs moves the text that came before the calls to after the results
        assert ours.render(**CASES[name]).text == theirs.render(**CASES[name]).text, name
    assert call_format(sources[0]) is call_format(sources[1])
    assert Reasoning.of(sources[0]) == Reasoning.of(sources[1])

    tokens, _ = ChatFormat(theirs, vocabulary()).render(Chat(**CASES["two calls"]), 10_000)
    assert "".join(spelled(vocabulary(), tokens)).endswith("<tool_response|>Looking.<turn|>\n<|turn>model\n")


def test_only_the_larger_models_are_given_empty_thoughts():
    small = opened("gemma4", vocabulary(), **{"gemma4.embedding_length_per_layer_input": 256})
    assert small.render([USER]).text + NO_THOUGHTS == opened("gemma4", vocabulary()).render([USER]).text


def test_an_answer_is_read_from_its_tokens_and_goes_back_into_the_prompt_as_it_was_written():
    tokenizer = vocabulary()
    chat_format = ChatFormat(opened("gemma4", tokenizer), tokenizer)
    prompt, answer_format = chat_format.render(Chat([USER], TOOLS, reasoning=True), 10_000)
    call = '<|tool_call>call:weather{city:<|"|>"A"\n\\<|"|>,days:[1,2]}<tool_call|>'
    tokens = tokenizer.encode(f"<|channel>thought\nHm.\n<channel|>Looking.{call}")
    parser = AnswerParser(Spellings(tokenizer, chat_format.markers), answer_format)
    for token in tokens:
        parser.add(token)
    parser.end()
    text, reasoning, deltas = parser.take()
    [(name, arguments)] = joined_calls(deltas)
    assert (text, reasoning, json.loads(arguments)) == ("Looking.", "Hm.", {"city": '"A"\n\\', "days": [1, 2]})

    calls = [{"function": {"name": name, "arguments": arguments}}]
    said = {"role": "assistant", "content": text, "reasoning": reasoning, "tool_calls": calls}
    again, _ = chat_format.render(Chat([USER, said, {"role": "tool", "content": "21"}], TOOLS, reasoning=True), 10_000)
    result = '<|tool_response>response:weather{value:<|"|>21<|"|>}<tool_response|>'
    assert again == prompt + tokens + tokenizer.encode(result)


@pytest.mark.parametrize(
    ("prompt", "written", "reasoning"),
    [
        ("<|turn>model\n", "<|channel>thought\nthoughtful<channel|>Yes", "thoughtful"),
        ("<|turn>model\n", "<|channel><channel|>Yes", ""),
        ("<|turn>model\n", "Yes", ""),
        ("<|channel>thought\n", "thoughtful<channel|>Yes", "thoughtful"),
        (NO_THOUGHTS, "Yes", ""),
    ],
)
def test_the_channels_name_is_no_part_of_the_reasoning(prompt, written, reasoning):
    tags = Reasoning.of(FAMILIES["gemma4"]).after(prompt)
    assert read(written, AnswerFormat(reasoning=tags)) == ("Yes", reasoning, [], None)


@pytest.mark.parametrize(
    "written",
    [
        '<|tool_call>call:weather{ days: 3, city: <|"|>San José<|"|>, }<tool_call|>',
        '<|tool_call>call:weather{"days": 3, "city": "San Jos\\u00e9"}<tool_call|>',
        "<|tool_call>call:weather{days:3,<|\"|>city<|\"|>:'San José'}}<tool_call|>",
        "<|tool_call>weather{days:3,city:San José}",
        '<|tool_call>call:weather{days:3,city:<|"|>San José<|"|><tool_call|>',
        '<|tool_call>call:weather{days:3,city:<|"|>San José}<tool_call|>',
        'call:weather{days:3,city:<|"|>San José<|"|>}',
    ],
)
def test_slips_still_make_a_call(written):
    assert read_calls(written, Gemma()) == ("", [("weather", {"days": 3, "city": "San José"})])


def test_a_call_that_nests_without_end_is_text():
    written = "<|tool_call>call:weather{days:" + "[" * 5000
    assert read_calls(written, Gemma()) == (written, [])


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (STRING, ['"a",\n\\', "", "}<tool_call|>", '<|"|'], [1, None]),
        (STRING | {"maxLength": 3}, ['"é"'], ["abcd"]),
        (STRING | {"pattern": r"^a\d"}, ["a1\n"], ["ba1"]),
        ({"enum": ["a", "a b", 1, None]}, ["a", "a b", 1, None], ["b", "1", 2]),
        ({"type": "array", "items": STRING, "maxItems": 2}, [[], ["a", "b"]], [["a", "b", "c"], [1]]),
        ({"type": "object"}, [{}, {"a b": {"c": [1, "d"]}}], ["a", []]),
        ({}, ["1", 1, -2.5, True, None, [["a"], {"b": False}]], []),
    ],
)
def test_a_grammar_holds_values_in_the_models_own_spelling(schema, good, bad):
    carries = carrying("gemma", {"x": schema, "y": INTEGER})
    for after in ([], [("y", 1)]):
        assert [value for value in good + bad if carries(("x", value), *after)] == good


def test_a_key_that_cannot_be_bare_is_quoted_and_a_set_is_in_json():
    tags = {"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": True}
    outcome = enforcing("gemma", Function.all_of([tool("f", {"dc:tags": tags}, strict=True)]))
    written = '<|tool_call>call:f{<|"|>dc:tags<|"|>:["b", "a"]}<tool_call|>'
    assert outcome(written) == ("", "", [("f", {"dc:tags": ["b", "a"]})])
    assert outcome(written.replace('"a"', '"b"')) is None
