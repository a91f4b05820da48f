import json
import random

import jsonschema
import pytest

from canter.errors import RequestError
from canter.text.answer import AnswerParser, ToolUse
from canter.text.tools.function import Function
from tests.api.toys import FUNCTIONS, WRITTEN, joined_calls, tool
from tests.decoding.test_grammar import THINK, Pet, compiled, walker

each_format = pytest.mark.parametrize(("format", "written"), WRITTEN.values(), ids=WRITTEN)


@each_format
def test_tool_choice(format, written):
    def accepted(functions=FUNCTIONS, **use):
        grammar, _ = compiled(tools=ToolUse(format, functions, **use), reasoning=THINK)
        texts = {"text": "Hello", "calls": written, "thought": f"<think>{written}</think>\n\n{written}"}
        texts["wrong"] = written.replace("days", "weeks")
        return {name for name, text in texts.items() if walker().accepts(grammar, text)}

    assert accepted() == {"text", "calls", "thought"}
    assert accepted(required=True) == {"calls", "thought"}
    assert accepted(parallel=False) == {"text"}
    assert accepted({}) == {"text"}
    assert accepted({"weather": FUNCTIONS["weather"]}, required=True) == set()


@each_format
def test_tools_with_a_schema_give_a_call_or_the_schema(format, written):
    schema = {"type": "object", "properties": {"note": {"type": "string"}}, "required": ["note"]}
    grammar, shape = compiled("json_schema", schema, tools=ToolUse(format, FUNCTIONS))
    note = json.dumps({"note": written}, ensure_ascii=False)
    assert [text for text in (written, note, "Hello", "{}") if walker().accepts(grammar, text)] == [written, note]
    answer = AnswerParser(walker().spellings, shape)
    answer.feed(note)
    answer.end()
    assert answer.take() == (note, "", [])


AWKWARD = [
    tool("n", {}),
    tool(
        "n.such",
        {
            "a": {"type": "string", "enum": ["1", "10", "null", ""]},
            "a/b~é": {"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 10, "maximum": 99}]},
            "c": {"type": ["string", "null"]},
            "d": {"type": "string", "pattern": "^[0-9]{2}$"},
            "e": {"$ref": "#/properties/d"},
            "f": {"type": "boolean"},
            "g": {"type": "string"},
        },
        ["c", "e"],
        strict=True,
    ),
    {"type": "function", "function": {"name": "n_pet", "parameters": {"type": "object", "properties": {}}}},
]
AWKWARD[2]["function"]["parameters"] |= {"$defs": Pet.model_json_schema()["$defs"], "required": ["pet"]}
AWKWARD[2]["function"]["parameters"]["properties"]["pet"] = {"$ref": "#/$defs/Pet"}


@each_format
@pytest.mark.parametrize("parallel", [False, True])
def test_every_required_call_parses_and_fits_its_schema(format, written, parallel):
    functions = Function.all_of(AWKWARD)
    grammar, shape = compiled(tools=ToolUse(format, functions, required=True, parallel=parallel))
    rng, seen = random.Random(4), set()
    for _ in range(25):
        text, _, deltas = walker().wander(grammar, shape, rng, ["\n</parameter>", "</arg_value>", '<|"|>', ".", "_"])
        calls = joined_calls(deltas)
        assert text == "" and (len(calls) >= 1 if parallel else len(calls) == 1)
        for name, arguments in calls:
            jsonschema.validate(json.loads(arguments), functions[name].parameters)
            seen.add(name)
    assert seen == functions.keys()


@each_format
def test_a_rule_that_cannot_be_enforced_fails_a_strict_tool_and_is_logged_for_another(format, written, caplog):
    def use(strict):
        properties = {"tags": {"type": "array", "contains": {"type": "null"}}}
        return ToolUse(format, Function.all_of([tool("f", properties, strict=strict)]), required=True)

    with pytest.raises(RequestError, match="contains") as refusal:
        compiled(tools=use(strict=True))
    assert refusal.value.field == "tools"
    compiled(tools=use(strict=False))
    assert "contains" in caplog.text
