"""Calls as models really write them, through both the grammar and the parser."""

import json
import re
from itertools import permutations

import pytest

from canter.errors import RequestError
from canter.text.answer import AnswerFormat, AnswerParser, ToolUse
from canter.text.spellings import Spellings
from canter.text.tools.function import Function
from tests.api.scripted import HI, scripted
from tests.api.toys import CALLS, FUNCTIONS, TOOLS, WRITTEN, joined_calls, spell_call, tool, toy_tokenizer
from tests.decoding.test_grammar import BEGUN, THINK, compiled, walker

each_family = pytest.mark.parametrize("family", WRITTEN)
tagged = pytest.mark.parametrize("family", ["qwen-xml", "glm"])
STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def parsed(pieces, answer_format, cut=False):
    parser = AnswerParser(Spellings(toy_tokenizer()), answer_format)
    for piece in pieces:
        parser.feed(piece)
    parser.end(cut=cut)
    text, reasoning, deltas = parser.take()
    return text, reasoning, joined_calls(deltas)


def enforcing(family, functions=FUNCTIONS, reasoning=None, **use):
    """A function from what a model writes to its text, reasoning and calls, or to None if the grammar forbids it."""
    grammar, answer_format = compiled(tools=ToolUse(WRITTEN[family][0], functions, **use), reasoning=reasoning)
    assert answer_format.needs_grammar

    def outcome(written):
        if not walker().accepts(grammar, written):
            return None
        text, reasoning, calls = parsed([written], answer_format)
        assert parsed(written, answer_format) == (text, reasoning, calls)
        return text, reasoning, [(name, json.loads(arguments)) for name, arguments in calls]

    return outcome


def carrying(family, properties, required=(), **keywords):
    """A function that says whether a strict tool can be given these pairs, and checks that they then arrive."""
    given = tool("f", properties, required, strict=True)
    given["function"]["parameters"] |= keywords
    outcome = enforcing(family, Function.all_of([given]), required=True)

    def carries(*pairs):
        result = outcome(spell_call(family, "f", pairs))
        assert result is None or repr(result) == repr(("", "", [("f", dict(pairs))]))
        return result is not None

    return carries


STRICT = Function.all_of([{**each, "function": {**each["function"], "strict": True}} for each in TOOLS])


@each_family
def test_arguments_come_in_any_order_each_once_with_all_that_are_required(family):
    carries = carrying(family, {"file": STRING, "first": INTEGER, "count": INTEGER}, ["file"])
    pairs = [("file", "a.txt"), ("first", 10), ("count", 5)]
    for length in range(4):
        for order in permutations(pairs, length):
            assert carries(*order) == (pairs[0] in order)
    assert not carries(*pairs, ("first", 11)) and not carries(pairs[1], *pairs) and not carries(*pairs, ("last", 1))


@each_family
def test_keys_come_in_any_order_at_any_depth(family):
    node = {"type": "object", "properties": {"a": INTEGER, "b": STRING, "next": {"$ref": "#/$defs/node"}}}
    either = {"anyOf": [{"allOf": [{"$ref": "#/$defs/node"}, {"required": ["b"]}]}, {"type": "null"}]}
    properties = {"list": {"type": "array", "items": either, "maxItems": 2}, "map": {"additionalProperties": node}}
    carries = carrying(family, properties, **{"$defs": {"node": node}})
    backwards = {"next": {"b": "y", "a": 2}, "b": "x", "a": 1}
    assert carries(("map", {"any": backwards, "other": {}}), ("list", [backwards, None]))
    assert not carries(("list", [{"a": 1}])) and not carries(("list", [None] * 3))
    assert not carries(("map", {"any": {"next": {"a": "1"}}}))


@each_family
def test_unlisted_arguments_may_come_between_listed_ones_if_the_schema_says_so(family):
    carries = carrying(family, {"a": STRING, "b": STRING}, ["a"], additionalProperties=INTEGER)
    assert carries(("x", 1), ("b", "B"), ("ab", 2), ("a", "A"), ("y", 3))
    assert not carries(("x", 1)) and not carries(("a", "A"), ("x", "X"))


@each_family
def test_keys_that_match_a_pattern_come_in_any_order_too(family):
    inner = {"properties": {"a": STRING, "b": STRING}, "patternProperties": {"^n_": INTEGER}}
    carries = carrying(family, {"x": inner | {"additionalProperties": {"type": "null"}}})
    assert carries(("x", {"n_1": 1, "b": "B", "other": None, "a": "A", "n_2": 2}))
    assert not carries(("x", {"n_1": None})) and not carries(("x", {"other": 1}))


@each_family
def test_rules_between_arguments_hold_in_any_order(family):
    properties = dict.fromkeys("abc", INTEGER)
    counted = carrying(family, properties, ["c"], minProperties=2, maxProperties=2)
    chosen = carrying(family, properties, anyOf=[{"required": ["a"]}, {"required": ["b", "c"]}])
    for keys in (order for length in range(4) for order in permutations("abc", length)):
        assert counted(*((key, 1) for key in keys)) == (len(keys) == 2 and "c" in keys)
        assert chosen(*((key, 1) for key in keys)) == ("a" in keys or len(keys) == 2)


@pytest.mark.parametrize("family", ["hermes", "qwen-xml"])
@pytest.mark.parametrize(("count", "needed"), [(64, 64), (64, 3), (150, 3), (150, 140)])
def test_more_arguments_than_bits(family, count, needed):
    pairs = [(f"k{index}", index) for index in range(count)]
    carries = carrying(family, {key: INTEGER for key, _ in pairs}, [key for key, _ in pairs[:needed]])
    assert carries(*pairs) and carries(*pairs[needed:][::-1], *pairs[:needed])
    assert carries(*pairs[::-1]) == (needed <= 64)
    assert not carries(*pairs[: needed - 1], *pairs[needed:]) and not carries(*pairs, pairs[0])


@tagged
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"minLength": 3}, ['"Quoted"', "one\ntwo\n", "123", "\\n\t"], ["ab", "é\n"]),
        ({"maxLength": 3}, ['"a"', "", "é\né"], ["abcd"]),
        ({"pattern": r"b\d"}, ['"b1"', "a\nb2\nc"], ["b", "1b"]),
        ({"pattern": r"^a|[$^]$"}, ["a\nb", "b$"], ["ba", "$b"]),
        ({"pattern": r"^(?=.*\d)[a-z\d/]+$", "minLength": 2}, ["a/1"], ["1", "ab", "a1 "]),
        ({"format": "date"}, ["2024-02-29"], ['"2024-02-29"', "2024-13-01"]),
        ({"format": "email"}, ["a.b@example.com"], ["a.b"]),
        ({"enum": ['"a"', "1", "10", "x\ny", ""]}, ['"a"', "1", "10", "x\ny", ""], ["a", "100"]),
        ({"type": ["string", "null"], "minLength": 6}, [None, '"null"', "one\ntwo"], ["a"]),
        ({"type": ["string", "integer"], "minLength": 3}, [7, "abc"], ["ab"]),
        ({"$ref": "#/$defs/short"}, ['"a"', "a\nb"], ["abcd"]),
        ({}, ["<a>\n  <parameter>1</parameter>\n</a>\n</function>", "say </tool_call>"], []),
    ],
)
def test_a_tagged_string_is_bare_text_held_to_its_rule(family, schema, good, bad):
    carries = carrying(family, {"x": STRING | schema, "y": INTEGER}, **{"$defs": {"short": {"maxLength": 3}}})
    for after in ([], [("y", 1)]):
        assert [value for value in good + bad if carries(("x", value), *after)] == good


@tagged
@pytest.mark.parametrize("rule", [{}, {"pattern": r"\S"}, {"format": "uri"}])
def test_a_long_maximum_length_is_within_what_llguidance_can_do(family, rule):
    given = tool("f", {"x": STRING | rule | {"maxLength": 100_000}}, strict=True)
    grammar = compiled(tools=ToolUse(WRITTEN[family][0], Function.all_of([given]), required=True))[0].copy()
    for token in toy_tokenizer().encode(spell_call(family, "f", [("x", "https://example.com/a")])):
        assert token in walker().allowed(grammar)
        grammar.advance(token)


@tagged
@pytest.mark.parametrize("rule", [{}, {"minLength": 2}])
def test_a_value_may_lack_its_end_tag_under_a_grammar(family, rule):
    functions = Function.all_of([tool("f", {"a": STRING | rule, "n": INTEGER, "z": STRING | rule}, strict=True)])
    outcome, pairs = enforcing(family, functions), [("a", "one"), ("n", 2), ("z", "three")]
    written = "\n".join([spell_call(family, "f", pairs)] * 2)
    ends = list(re.finditer("\n</parameter>|</arg_value>", written))
    assert len(ends) == 6
    for end in ends:
        assert outcome(written[: end.start()] + written[end.end() :]) == ("", "", [("f", dict(pairs))] * 2)
    if rule:  # the tag does not count towards the length
        assert outcome(written.replace("one\n</parameter>", "o</parameter>").replace("one</arg_value>", "o")) is None


@pytest.mark.parametrize("family", ["qwen-xml", "glm", "lfm"])
def test_python_literals_pass_the_grammar(family):
    inner = {"type": "object", "properties": {"on": {"type": "boolean"}, "note": {"type": ["string", "null"]}}}
    properties = {"tags": {"type": "array", "items": STRING}, "inner": inner, "on": {"type": "boolean"}}
    arguments = {"tags": ["red", 'it\'s "blue"'], "inner": {"note": None, "on": True}, "on": False}
    outcome = enforcing(family, Function.all_of([tool("f", properties, strict=True)]))
    assert outcome(spell_call(family, "f", arguments.items(), spell=repr)) == ("", "", [("f", arguments)])


def test_a_function_tag_alone_starts_a_call_that_the_grammar_holds():
    bare = "Let me look.\n\n" + WRITTEN["qwen-xml"][1].replace("<tool_call>\n", "")
    free = AnswerFormat(tools=ToolUse(WRITTEN["qwen-xml"][0], FUNCTIONS))
    text, _, calls = parsed(bare, free)
    assert (text, [(name, json.loads(arguments)) for name, arguments in calls]) == ("Let me look.", CALLS)
    assert enforcing("qwen-xml", STRICT)(bare) == ("Let me look.", "", CALLS)
    assert enforcing("qwen-xml", STRICT)(bare.replace("\n3\n", "\nthree\n")) is None
    assert enforcing("qwen-xml", {})(bare) is None
    assert enforcing("qwen-xml", parallel=False)(bare) is None


@each_family
@pytest.mark.parametrize("required", [False, True])
@pytest.mark.parametrize(("tags", "start"), [(BEGUN, ""), (THINK, "<think>\n")])
def test_reasoning_may_end_in_a_call_under_a_grammar(family, required, tags, start):
    format, written = WRITTEN[family]
    outcome = enforcing(family, STRICT, tags, required=required)
    thought = f"Use {format.opener} or {format.heads[0]}weather_name here."
    assert outcome(f"{start}{thought}\n{written}") == ("", thought, CALLS)
    assert outcome(f"{start}{thought}\n{written.replace('days', 'weeks')}") is None
    assert outcome(f"{start}{thought}") is None
    draft = f"{written} Or not."
    assert outcome(f"{start}{draft}</think>\n\n{written}") == ("", draft, CALLS)
    assert outcome(f"{start}{draft}</think>No.") == (None if required else ("No.", draft, []))


@each_family
def test_reasoning_is_no_way_around_the_grammar(family):
    format, written = WRITTEN[family]
    assert enforcing(family, STRICT, BEGUN, parallel=False)(written) is None
    assert enforcing(family, {}, BEGUN)(written) is None
    unheld = spell_call(family, "weather", [("days", "many")]).replace(format.opener, format.opener + "  ")
    result = enforcing(family, STRICT, BEGUN)(f"{unheld}</think>")
    assert result is None or not result[2]


@each_family
@pytest.mark.parametrize("before", ["", "So.\n"])
def test_a_strict_call_that_is_cut_off_anywhere_leaks_no_tag(family, before):
    format, written = WRITTEN[family]
    answer_format = AnswerFormat(tools=ToolUse(format, STRICT))
    whole = parsed([before + written], answer_format)[2]
    for end in range(len(written) + 1):
        text, _, calls = result = parsed([before + written[:end]], answer_format, cut=True)
        assert parsed(before + written[:end], answer_format, cut=True) == result
        assert text.strip() == before.strip(), written[:end]
        assert calls[:-1] == whole[: len(calls[:-1])]
        for (name, arguments), (whole_name, whole_arguments) in zip(calls, whole, strict=False):
            assert name == whole_name and whole_arguments.startswith(arguments), written[:end]
    if written.endswith(">"):
        assert parsed([written[:-5]], answer_format, cut=True)[2] == whole


def test_a_result_has_the_calls_that_were_finished_and_a_stream_the_start_of_the_next():
    written = WRITTEN["hermes"][1]
    for cut, finished in [(written[: written.index("exact")], 1), (written.removesuffix("call>"), 2)]:
        options = {"tools": TOOLS, "tool_choice": "required", "max_tokens": len(toy_tokenizer().encode(cut))}
        result = scripted(cut).chat(HI, **options)
        assert (result.text, result.finish_reason) == ("", "length")
        assert [(call.name, call.arguments) for call in result.tool_calls] == CALLS[:finished]
        chunks = list(scripted(cut).stream(HI, **options))
        assert [delta.name for chunk in chunks for delta in chunk.tool_calls if delta.name] == ["weather", "math.sum"]
        assert not any(chunk.text for chunk in chunks)


@tagged
def test_an_argument_that_is_text_in_one_form_and_a_number_in_another_is_refused(family):
    with pytest.raises(RequestError, match="depends on the others"):
        carrying(family, {}, anyOf=[{"properties": {"x": STRING}}, {"properties": {"x": INTEGER}}])
