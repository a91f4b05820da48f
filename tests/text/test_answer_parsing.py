import json
import random
import re
from itertools import pairwise

import pytest

from canter.text.answer import AnswerFormat, AnswerParser, ToolUse
from canter.text.reasoning import Reasoning
from canter.text.scanner import Scanner
from canter.text.spellings import Spellings
from canter.text.tools.function import Function
from tests.api.toys import CALLS, FUNCTIONS, START, WRITTEN, joined_calls, tool, toy_tokenizer

THINK = Reasoning("<think>", "</think>")
BEGUN = Reasoning("<think>", "</think>", begun=True)
each_format = pytest.mark.parametrize(("format", "written"), WRITTEN.values(), ids=WRITTEN)


def read(pieces, shape, cut=False):
    answer = AnswerParser(Spellings(toy_tokenizer()), shape)
    for piece in pieces:
        answer.feed(piece)
    answer.end(cut=cut)
    text, reasoning, deltas = answer.take()
    return text, reasoning, joined_calls(deltas), answer.stop


def read_calls(text, format, functions=FUNCTIONS, cut=False):
    text, _, calls, _ = read([text], AnswerFormat(tools=ToolUse(format, functions)), cut)
    return text, [(name, json.loads(arguments)) for name, arguments in calls]


def split(text, rng):
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(len(text) + 1)))
    return [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]


def damage(text, rng):
    scraps = [*"{}[]()<>\"\\,:=\n 'é", "<think>", "</think>", "STOP", "NaN", text[: rng.randrange(30)]]
    for _ in range(rng.randrange(4)):
        at = rng.randrange(len(text) + 1)
        text = text[:at] + rng.choice(["", rng.choice(scraps)]) + text[at + rng.choice([0, 1, 5, 500]) :]
    return text


def text_of(tokens, shape, tokenizer):
    answer = AnswerParser(Spellings(tokenizer), shape)
    for token in tokens:
        answer.add(token)
    answer.end()
    return answer.take()[0]


@pytest.mark.parametrize("sentencepiece", [False, True])
def test_any_tokens_give_the_text_of_their_bytes(sentencepiece):
    tokenizer, rng = toy_tokenizer(sentencepiece), random.Random(1)
    plain = [token for token in range(len(tokenizer)) if not tokenizer.is_control(token)]
    for _ in range(300):
        tokens = rng.choices(plain, k=8) + tokenizer.encode("日本🙂")[: rng.randrange(12)]
        expected = b"".join(map(tokenizer.token_bytes, tokens)).decode(errors="replace")
        assert text_of(tokens, AnswerFormat(), tokenizer) == expected


def test_the_sentencepiece_space_is_dropped_only_where_a_turn_opens():
    tokenizer = toy_tokenizer(sentencepiece=True)
    tokens = tokenizer.encode("Hello world")
    assert text_of(tokens, AnswerFormat(opens_turn=True), tokenizer) == "Hello world"
    assert text_of(tokens, AnswerFormat(), tokenizer) == " Hello world"
    assert text_of(toy_tokenizer().encode(" Hello"), AnswerFormat(opens_turn=True), toy_tokenizer()) == " Hello"


def test_control_tokens_and_spare_logits_add_no_text():
    tokenizer = toy_tokenizer()
    assert text_of([*tokenizer.encode(f"a{START}b"), len(tokenizer) + 3], AnswerFormat(), tokenizer) == "ab"


def test_stops_agree_with_a_search_of_every_prefix():
    rng = random.Random(2)
    for _ in range(2000):
        text = "".join(rng.choices("ab.", k=12))
        stops = tuple("".join(rng.choices("ab.", k=rng.randint(1, 5))) for _ in range(3))
        met = [(end, -len(s), s) for end in range(len(text) + 1) for s in stops if text[:end].endswith(s)]
        end, _, stop = min(met, default=(len(text), 0, None))
        assert read(split(text, rng), AnswerFormat(stops)) == (text[:end].removesuffix(stop or ""), "", [], stop)


@pytest.mark.parametrize(
    ("tags", "written", "reasoning", "text"),
    [
        (THINK, "<think>\nOne.\n\nTwo.\n</think>\n\nYes", "One.\n\nTwo.", "Yes"),
        (THINK, "\n<think></think>\nYes", "", "Yes"),
        (THINK, " Write <think> and </think>.", "", " Write <think> and </think>."),
        (THINK, "<think>cut off </thi", "cut off </thi", ""),
        (THINK, "<thi", "", "<thi"),
        (BEGUN, "One.\n</think>\n\nYes </think>", "One.", "Yes </think>"),
        (BEGUN, "<think>\nAgain.</think>Yes", "Again.", "Yes"),
    ],
)
def test_reasoning_is_split_from_the_answer(tags, written, reasoning, text):
    assert read(written, AnswerFormat(reasoning=tags)) == (text, reasoning, [], None)


@each_format
def test_parallel_calls_are_read(format, written):
    assert read_calls(written + "\n", format) == ("", CALLS)


@each_format
def test_text_around_calls_is_kept(format, written):
    before = "Let me look."
    assert read_calls(f"{before}\n\n{written}\nDone.", format) == (f"{before}\nDone.", CALLS)


@each_format
def test_a_call_inside_reasoning_is_only_reasoning(format, written):
    shape = AnswerFormat(reasoning=BEGUN, tools=ToolUse(format, FUNCTIONS))
    assert read([written, "</think>No."], shape) == ("No.", written, [], None)


@each_format
def test_a_call_of_an_unknown_tool_is_text_and_the_next_is_still_read(format, written):
    text, calls = read_calls(written.replace("weather", "climate") + written, format)
    assert text.startswith(written[: written.index("weather")] + "climate") and "Zürich" in text
    assert calls[-2:] == CALLS


@each_format
def test_a_call_that_is_cut_off_is_text(format, written):
    for end in range(written.index("days") + 5):
        assert read_calls(written[:end], format, cut=True) == (written[:end], [])


@each_format
@pytest.mark.parametrize("enforced", [False, True])
def test_any_split_of_damaged_text_reads_the_same_and_loses_nothing(format, written, enforced):
    rng = random.Random(3)
    shape = AnswerFormat(("STOP",), THINK, ToolUse(format, FUNCTIONS, required=enforced))
    for _ in range(150):
        text = damage(rng.choice(["", "So ", "<think>Hm</think>\n"]) + written, rng)
        whole = answer, _, calls, stop = read([text], shape)
        assert read(split(text, rng), shape) == whole == read(text, shape)
        if not calls and not stop and "<think>" not in text:
            assert answer == text
        if not enforced:
            assert all(isinstance(json.loads(arguments), dict) for _, arguments in calls)


@each_format
def test_held_text_is_never_read_again(format, written, monkeypatch):
    """What the scanner carries from piece to piece stays short, so time is linear."""
    feed, carried = Scanner.feed, []
    monkeypatch.setattr(Scanner, "feed", lambda self, text: (feed(self, text), carried.append(len(self._text))))
    head = written[: written.index("Zürich")]
    for start, piece in [("", " "), ("", "a"), ("", head), (head, "a"), (head, '"['), ("<think>", "</thin")]:
        read([start, *[piece] * 500], AnswerFormat(("a" * 50 + "b",), THINK, ToolUse(format, FUNCTIONS)))
    assert max(carried) < len(head) + 20


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "5", "5"),
        ({"type": "string"}, '"a"\n  b\n', '"a"\n  b\n'),
        ({"type": "integer"}, "5", 5),
        ({"type": "integer"}, "five", "five"),
        ({"type": "integer"}, "5.5", "5.5"),
        ({"type": "integer"}, "true", "true"),
        ({"type": "boolean"}, "True", True),
        ({"anyOf": [{"type": "integer"}, {"type": "string"}]}, "5", 5),
        ({"anyOf": [{"type": "integer"}, {"type": "string"}]}, "[5]", "[5]"),
        ({"anyOf": [{"type": "array"}, {"type": "null"}]}, "[5]", [5]),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "5", "5"),
        ({"type": ["string", "null"]}, "None", None),
        ({"enum": ["1", "null"]}, "1", "1"),
        ({"$ref": "#/properties/other"}, "5", "5"),
        ({"$ref": "#/properties/x"}, "5", 5),
        ({}, '{"a": 1}', {"a": 1}),
        ({"type": "array"}, "['red', 'blue']", ["red", "blue"]),
        ({"type": "array"}, "('it\\'s', True, null,)", ["it's", True, None]),
        ({"type": "object"}, "{'a': None, \"b\": 'x\ny \\d'}", {"a": None, "b": "x\ny \\d"}),
        ({"type": "boolean"}, " FALSE ", False),
        ({"type": "integer"}, '"5"', 5),
        ({"type": "integer"}, "None", None),
        ({"type": "string", "minLength": 1}, '"Quoted"', '"Quoted"'),
        ({"type": ["string", "null"], "maxLength": 9}, '"5"', '"5"'),
        ({"type": ["string", "null"]}, "none", "none"),
        ({"enum": ["red"]}, '"red"', "red"),
        ({}, '"Quoted"', '"Quoted"'),
        ({"anyOf": [{"type": "integer", "minimum": 10}, {"type": "string"}]}, "5", "5"),
        ({"anyOf": [{"type": "array", "items": {"type": "string"}}, {"type": "string"}]}, "[5]", "[5]"),
        ({"type": "array"}, r'["\"</parameter></arg_value>"]', ['"</parameter></arg_value>']),
    ],
)
@pytest.mark.parametrize(
    ("family", "call"),
    [
        ("qwen-xml", "<tool_call>\n<function=f>\n<parameter=x>\n{}\n</parameter>\n</function>\n</tool_call>"),
        ("glm", "<tool_call>f\n<arg_key>x</arg_key>\n<arg_value>{}</arg_value>\n</tool_call>"),
    ],
)
def test_a_tagged_argument_is_typed_by_its_schema_or_else_kept_raw(family, call, schema, written, value):
    functions = Function.all_of([tool("f", {"x": schema, "other": {"type": "string"}})])
    _, [(_, arguments)] = read_calls(call.format(written), WRITTEN[family][0], functions)
    assert repr(arguments) == repr({"x": value})


@pytest.mark.parametrize(
    ("family", "written"),
    [
        ("hermes", '<tool_call>{"arguments":{"city":"Oslo"},\n"name":"weather"}'),
        ("hermes", "<tool_call>{'name': 'weather', 'arguments': {'city': 'Oslo',},}</tool_call>"),
        ("hermes", r'<tool_call>{"name": "weather", "arguments": "{\"city\": \"Oslo\"}"}</tool_call>'),
        ("hermes", '<tool_call>\n{{"name": "weather", "arguments": {"city": "Oslo"}}}\n</tool_call>'),
        ("hermes", '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}\n</tool_call>'),
        ("hermes", '{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'),
        ("hermes", '```json\n{"name": "weather", "arguments": {"city": "Oslo"}}\n```'),
        ("hermes", '<tools>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tools>'),
        ("qwen-xml", '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'),
        ("qwen-xml", "<function=weather><parameter=city>Oslo</parameter></function>"),
        ("qwen-xml", "<function=weather>\n<parameter=city>\nOslo</parameter>\n</function>"),
        ("glm", "<tool_call>weather</arg_value><arg_key> city </arg_key><arg_value>Oslo</arg_value></tool_call>"),
        ("mistral-list", '[{"name": "weather", "arguments": {"city": "Oslo"}}]'),
        ("mistral-args", '[TOOL_CALLS]weather{"city": "Oslo"}'),
        ("lfm", '[weather(city="Oslo")]'),
        ("llama", ' {"type": "function", "name": "weather", "parameters": {"city": "Oslo"}}'),
        ("mistral-list", '[TOOL_CALLS] [{"name": "weather", "arguments": {"city": "Oslo"}, "id": "a1b2c3d4e"}]'),
        ("lfm", "<|tool_call_start|>[weather(city = 'Oslo',)]<|tool_call_end|>"),
    ],
)
def test_other_spellings_are_read(family, written):
    assert read_calls(written, WRITTEN[family][0]) == ("", [("weather", {"city": "Oslo"})])


@pytest.mark.parametrize(
    "value", ["NaN", "[" * 5000 + "]" * 5000, "9" * 5000, "{1, 2}", "open('x')", r'"\ud83d"'], ids=range(6)
)
@pytest.mark.parametrize("family", ["hermes", "lfm"])
def test_a_value_that_json_cannot_hold_makes_the_call_text(family, value):
    format, written = WRITTEN[family]
    text, calls = read_calls(written.replace("3", value), format)
    assert value[:4] in text and "weather" not in dict(calls)


@pytest.mark.parametrize(
    ("family", "written"),
    [
        ("hermes", '{"name": "weather"}'),
        ("llama", '{"name": "weather"}'),
        ("hermes", '```json\n{"name": "weather", "arguments": {"city": "Oslo"}}\n```\nThat is what a call looks like.'),
        ("qwen-xml", "Write <function=weather> and then the arguments."),
        ("glm", "<tool_call>weather"),
        ("lfm", "[weather](https://example.com)"),
    ],
)
def test_what_only_resembles_a_call_is_text(family, written):
    assert read_calls(written, WRITTEN[family][0]) == (written, [])


@pytest.mark.parametrize(("family", "newline"), [("qwen-xml", "\n"), ("glm", "\n"), ("glm", "")])
def test_any_one_tag_may_be_missing(family, newline):
    format, written = WRITTEN[family]
    written = written.replace("\n", newline)
    tags = list(re.finditer(r"</[\w]+>|<arg_\w+>" + ("|<tool_call>" if family == "qwen-xml" else ""), written))
    assert len(tags) >= 10
    for tag in tags:
        lacking = written[: tag.start()] + written[tag.end() :]
        if tag[0] == "</parameter>":  # with its line
            lacking = written[: tag.start() - 1] + written[tag.end() :]
        assert read_calls(lacking, format) == ("", CALLS), lacking


@pytest.mark.parametrize("family", ["qwen-xml", "glm"])
@pytest.mark.parametrize(
    "value",
    [
        "<function>\n  <parameter>1</parameter>\n  <b/>\n</function>\nand more",
        "Use <parameter=days> here, or\n<parameter=weeks>\nthere",
        "It ends with\n</function>\n</tool_call>\nand then </think> stops</tool_call>",
        "a </arg_value> b <arg_key>weeks</arg_key> c\n",
    ],
)
def test_a_value_may_hold_tags(family, value):
    format, written = WRITTEN[family]
    expected = [("weather", {"city": value, "days": 3}), CALLS[1]]
    assert read_calls(written.replace(CALLS[0][1]["city"], value), format) == ("", expected)


@each_format
def test_a_call_in_reasoning_counts_if_nothing_follows_it(format, written):
    shape = AnswerFormat(reasoning=BEGUN, tools=ToolUse(format, FUNCTIONS))
    thought = f"I use {format.opener} for this."
    for ending in ("", "\n", "\n</think>\n"):
        text, reasoning, calls, _ = read(f"{thought}\n{written}{ending}", shape)
        assert (text, reasoning, [(name, json.loads(given)) for name, given in calls]) == ("", thought, CALLS)
    assert read(f"{written} Or not.", shape) == ("", f"{written} Or not.", [], None)
    assert read(written, shape, cut=True) == ("", written, [], None)


@each_format
def test_an_unfinished_draft_ends_with_the_reasoning(format, written):
    shape = AnswerFormat(reasoning=BEGUN, tools=ToolUse(format, FUNCTIONS))
    draft = written[: written.index("rich")]
    text, reasoning, calls, _ = read(f"{draft}</think>{written}", shape)
    assert (text, reasoning, [(name, json.loads(given)) for name, given in calls]) == ("", draft, CALLS)
