"""Schemas as pydantic and zod write them: each is accepted, no narrower than need be, and every answer validates."""

import datetime
import decimal
import enum
import ipaddress
import json
import logging
import pathlib
import random
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from canter.errors import RequestError
from canter.text.answer import ToolUse
from canter.text.schema import enforceable
from canter.text.tools.function import Function
from tests.api.toys import WRITTEN, joined_calls, tool
from tests.decoding.test_grammar import compiled, walker

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
INT64 = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"


def listing(**properties):
    return {"properties": properties}


def set_of(items, **rules):
    return {"type": "array", "items": items, "uniqueItems": True, **rules}


def answers(schema, count=8, sentencepiece=False):
    grammar, answer_format = compiled("json_schema", schema, sentencepiece)
    rng = random.Random(5)
    return [walker(sentencepiece).wander(grammar, answer_format, rng, ["@", ".", "a"])[0] for _ in range(count)]


# A schema, values that must be possible, and values that must not
CASES = {
    "listed keys": ({"type": "object", **listing(a=listing(b=WHOLE))}, [{"a": {"b": 1}}], [{"c": 1}, {"a": {"c": 1}}]),
    "no type": (listing(a=WHOLE), [{}, {"a": 1}], [7, "a", {"b": 1}]),
    "free form": ({"type": "object", "properties": {}}, [{"x": {"y": [1, 1]}}], [7]),
    "open by its own word": (listing(a=WHOLE) | {"additionalProperties": True}, [{"a": 1, "b": 2}], []),
    "required but not listed": (listing(a=WHOLE) | {"required": ["b"]}, [{"a": 1, "b": []}], [{"b": 1, "c": 1}]),
    "allOf": (
        {"allOf": [listing(a=listing(x=WHOLE)), listing(a=listing(y=WHOLE) | {"required": ["y"]}, b=WHOLE)]},
        [{"a": {"x": 1, "y": 2}, "b": 3}],
        [{"a": {"y": 1, "z": 1}}, {"c": 1}],
    ),
    "a cycle with siblings": (
        {"$defs": {"n": listing(next={"$ref": "#/$defs/n", **listing(b=WHOLE)})}, "$ref": "#/$defs/n"},
        [{"next": {"next": {"b": 1}, "b": 2}}],
        [{"b": 1}],
    ),
    "anyOf with siblings": (
        listing(a=WHOLE) | {"anyOf": [listing(b=WHOLE), listing(c=WHOLE)]},
        [{"a": 1, "b": 1}, {"a": 1, "c": 1}],
        [{"d": 1}],
    ),
    "a choice that siblings rule out": (
        {"type": "string", "anyOf": [{"$ref": "#/$defs/a"}, {"$ref": "#/$defs/b"}], "$defs": {"a": WHOLE, "b": TEXT}},
        ["a"],
        [1],
    ),
    "anchors and ids": (
        {
            "$id": "urn:pets",
            **listing(a={"$ref": "#n"}, b={"$ref": "urn:text"}, c={"$ref": "#/$defs/a~1b%20"}),
            "$defs": {"a/b ": {"$anchor": "n", **WHOLE}, "t": {"$id": "urn:text", **TEXT}},
        },
        [{"a": 1, "b": "x", "c": 2}],
        [{"a": "x"}, {"b": 1}],
    ),
    "a constant object": (listing(a=listing(x=WHOLE)) | {"const": {"a": {"y": 1}}}, [{"a": {"y": 1}}], [{}]),
    "more keys than are listed": (listing(a=WHOLE) | {"minProperties": 2}, [{"a": 1, "b": 1}], [{"a": 1}]),
    "some of the keys": (
        listing(a=WHOLE, b=WHOLE, c=WHOLE) | {"minProperties": 2, "maxProperties": 2},
        [{"a": 1, "c": 1}, {"b": 1, "c": 1}],
        [{"a": 1}, {"a": 1, "b": 1, "c": 1}],
    ),
    "patterns of keys": (listing(a=WHOLE) | {"patternProperties": {"^x": TEXT}}, [{"a": 1, "xy": ""}], [{"b": 1}]),
    "dependent keys": (
        listing(a=WHOLE, b=WHOLE) | {"dependentRequired": {"a": ["b"]}},
        [{"b": 1}, {"a": 1, "b": 1}],
        [{"a": 1}],
    ),
    "any name": ({"propertyNames": TEXT, "additionalProperties": WHOLE}, [{"a": 1, "b": 2}], [{"a": ""}]),
    "listed names": ({"propertyNames": {"enum": ["a", "b"]}}, [{"b": 1}, {"a": 1, "b": 2}], [{"c": 1}]),
    "short names": (listing(a=WHOLE, long=WHOLE) | {"propertyNames": {"maxLength": 2}}, [{"a": 1}], [{"long": 1}]),
    "idle keywords": (
        {"type": "array", "items": WHOLE, "uniqueItems": False, "deprecated": True, "if": TEXT, "minContains": 1},
        [[1, 1]],
        [],
    ),
    "never": ({"anyOf": [{"not": {}}, WHOLE]}, [1], ["a"]),
    "counts as floats": (TEXT | {"maxLength": 3.0}, ["abc"], ["abcd"]),
    "huge counts": (TEXT | {"maxLength": 2**53}, ["abcd"], []),
    "int64": (INT64, [0, -(2**62), 9 * 10**18], [2**63, -(2**63) - 1]),
    "uint64": (WHOLE | {"minimum": 2**61 + 1, "maximum": 2**64 - 1}, [2**62], [2**61, 2**64]),
    "doubles": ({"type": "number", "minimum": 5e-324, "maximum": 1.7e308}, [0.5, 10**18], [0]),
    "an old tuple": ({"items": [TEXT, WHOLE], "additionalItems": False}, [["a", 1]], [[1], ["a", 1, 1]]),
    "zod's email": ({"format": "email", "pattern": ZOD_EMAIL}, ["a.b@c.de"], [".a@c.de", "a..b@c.de"]),
    "zod's own format": ({"format": "cuid2", "pattern": "^[0-9a-z]+$"}, ["a1"], ["A"]),
    "look-ahead": ({"pattern": r"^(?=.*\d)(?!.*[a-c])\w{2,4}$"}, ["x1"], ["xx", "a1"]),
    "a decimal's pattern": ({"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, ["-1.5", ".5"], ["", "-."]),
    "a decimal's digits": ({"anyOf": [{"type": "number"}, TEXT | {"pattern": r"^0*(?=\d{1,3}$)\d*"}]}, [1.5], ["a"]),
    "one of two keys": (
        listing(a=WHOLE, b=WHOLE) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}, {"b": 1}],
        [{}, {"a": 1, "b": 1}],
    ),
    "one of, within one of": (
        {"oneOf": [{"required": ["c"]}, {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}]}
        | listing(a=WHOLE, b=WHOLE, c=WHOLE),
        [{"a": 1}, {"b": 1}, {"c": 1}],
        [{"a": 1, "b": 1}, {"a": 1, "c": 1}],
    ),
    "a constant that a rule does not concern": ({"const": [1], "items": {"maxLength": 2}}, [[1]], []),
    "a set of strings": (set_of(TEXT), [["b", "a", "ab", "", "]"]], [["a", "b", "a"], ["", ""]]),
    "a set of choices": (set_of({"enum": ["a", "ab", "yes"]}), [["yes", "ab", "a"]], [["ab", "ab"]]),
    "a set of digits": (set_of(WHOLE | {"minimum": -1, "maximum": 11}, minItems=13), [[*range(11, -2, -1)]], []),
    "a set of anything": (set_of({}), [[1, True, "1", [1], [1, 1]]], [[1, 1.0], [{"a": 1, "b": 2}, {"b": 2, "a": 1}]]),
    "a set of sets": (set_of(set_of({"type": "boolean"})), [[[], [True], [True, False]]], [[[True, True]], [[], []]]),
    "a set of objects": (set_of(listing(a={"type": "boolean"})), [[{"a": True}, {}]], [[{}, {}]]),
    "a set beside a list": (
        listing(a=set_of(WHOLE), b={"items": WHOLE}, c=TEXT),
        [{"a": [1, 2], "b": [1, 1], "c": "[1, 1]"}],
        [{"a": [1, 1]}],
    ),
}


@pytest.mark.parametrize(("schema", "good", "bad"), CASES.values(), ids=CASES)
def test_a_schema_is_narrowed_only_where_it_must_be(schema, good, bad):
    validator = jsonschema.Draft7Validator if "additionalItems" in schema else jsonschema.Draft202012Validator
    for each in (schema, enforceable(schema)):
        grammar, _ = compiled("json_schema", each)
        assert [value for value in good + bad if walker().accepts(grammar, json.dumps(value))] == good
    for value in good + [json.loads(text) for text in answers(schema)]:
        validator(schema).validate(value)


@pytest.mark.parametrize("sentencepiece", [False, True])
def test_a_set_never_runs_into_a_dead_end(sentencepiece):
    values = ["Hello", "Hello world", "H", 'a"', "é", 1, 10, 1.5, None]
    for text in answers(set_of({"enum": values}, minItems=len(values)), 20, sentencepiece):
        assert sorted(json.loads(text), key=str) == sorted(values, key=str)


@pytest.mark.parametrize(("written", "refused"), [("[0, 0", "e"), ("[1e999, 2e99", "9"), ("[1e999, 1e99", "9")])
def test_a_number_in_a_set_cannot_become_one_that_no_digit_changes(written, refused):
    walk, grammar = walker(), compiled("json_schema", set_of({"type": "number"}))[0].copy()
    for character in written:
        grammar.advance(walk.tokenizer.token_id(character))
    assert walk.allowed(grammar) and walk.tokenizer.token_id(refused) not in walk.allowed(grammar)


def test_a_bound_cannot_be_written_twice_in_two_ways():
    for text in answers(set_of({"type": "number", "minimum": 1, "maximum": 2}, minItems=6, maxItems=6), 20):
        assert len(set(json.loads(text))) == 6


def test_a_set_too_small_for_its_count_is_an_error():
    with pytest.raises(RequestError, match="uniqueItems"):
        answers(set_of({"type": "boolean"}, minItems=3))


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(pydantic.BaseModel):
    kind: Literal["dog", "wolf"] = "dog"
    pups: list[Annotated["Cat | Dog", pydantic.Field(discriminator="kind")]] = pydantic.Field([], max_length=2)


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


TYPES = [
    *(pathlib.Path, bytes, pydantic.SecretStr, pydantic.Base64Bytes, pydantic.Base64UrlBytes),
    *(uuid.UUID, pydantic.UUID4, pydantic.AnyUrl, pydantic.HttpUrl, pydantic.PostgresDsn),
    *(set[str], frozenset[int], set[Colour], tuple[int, str], tuple[int, ...], tuple[()]),
    *(dict[Literal["a", "b"], int], dict[Colour, Cat], dict[uuid.UUID, int], dict[int, bool]),
    dict[pydantic.constr(pattern="^a"), int],
    *(decimal.Decimal, pydantic.condecimal(gt=0), pydantic.condecimal(max_digits=5, decimal_places=2)),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, pydantic.NaiveDatetime),
    *(ipaddress.IPv4Address, ipaddress.IPv6Address, pydantic.IPvAnyInterface),
    Annotated[int, pydantic.Field(ge=-(2**63), lt=2**63)],
    Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
]


@pytest.mark.parametrize("annotation", TYPES, ids=lambda annotation: str(annotation)[:60])
def test_pydantic_accepts_every_answer(annotation):
    model = pydantic.create_model("Holder", value=annotation)
    for text in answers(model):
        model.model_validate_json(text)
        jsonschema.validate(json.loads(text), model.model_json_schema())
    compiled("json_schema", model.model_json_schema())


def test_dates_are_those_of_the_calendar():
    grammar, _ = compiled("json_schema", {"type": "string", "format": "date"})
    days = ["2024-02-29", "2000-02-29", "1999-12-31", "2023-02-29", "1900-02-29", "2024-04-31", "0000-01-01"]
    assert [day for day in days if walker().accepts(grammar, f'"{day}"')] == days[:3]


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"oneOf": [listing(a=WHOLE), listing(b=WHOLE)]}, "oneOf"),
        ({"pattern": r"^(a)\1$"}, "back-reference"),
        ({"pattern": "^(?=a)a|b"}, "look-around"),
        ({"const": 2**53 + 1}, "digits"),
        ({"minLength": 1.5}, "minLength"),
        ({"$ref": "https://example.com/schema"}, "not in the schema"),
        ({"allOf": [{"anyOf": [{"minimum": i}, {"maximum": i}]} for i in range(40)]}, "too large"),
    ],
)
def test_what_cannot_be_narrowed_is_refused_by_name(schema, named):
    with pytest.raises(RequestError, match=named):
        compiled("json_schema", schema)


def required_call(format, schema, **extra):
    functions = Function.all_of([tool("f", {"x": schema}, ["x"], **extra), tool("g", {"y": {"const": 1}}, ["y"])])
    return compiled(tools=ToolUse(format, functions, required=True, parallel=False))


def calls(grammar, answer_format):
    rng = random.Random(6)
    for _ in range(8):
        _, _, deltas = walker().wander(grammar, answer_format, rng, ["\n</parameter>", "</arg_value>"])
        yield from ((name, json.loads(arguments)) for name, arguments in joined_calls(deltas))


@pytest.mark.parametrize("format", WRITTEN)
def test_a_strict_tool_may_take_a_set(format):
    made = calls(*required_call(WRITTEN[format][0], set_of({"enum": [1, 2, 3]}, minItems=3), strict=True))
    assert {tuple(sorted(arguments["x"])) for name, arguments in made if name == "f"} == {(1, 2, 3)}


UNENFORCEABLE = {
    "look-around": TEXT | {"pattern": "a(?!b)"},
    "minimum": INT64,
    "repetition": TEXT | {"pattern": "a{"},
    "'dict'": {"type": "dict"},
    "not in the schema": {"$ref": "#/nowhere"},
    "Unsatisfiable": WHOLE | {"minimum": 2, "maximum": 1},
    "steps": TEXT | {"pattern": "a?" * 10_000},
    r"'a\n\x1b[2J'": TEXT | {"format": "a\n\x1b[2J"},
    r"\x9b": TEXT | {"pattern": "\x9b{"},
}


@pytest.mark.parametrize(("named", "schema"), UNENFORCEABLE.items(), ids=UNENFORCEABLE)
@pytest.mark.parametrize("format", ["hermes", "qwen-xml"])
def test_a_tool_that_is_not_strict_gets_one_warning_and_no_error(format, named, schema, caplog):
    with caplog.at_level(logging.WARNING):
        required_call(WRITTEN[format][0], schema)
        warnings = list(caplog.messages)
        made = list(calls(*required_call(WRITTEN[format][0], schema)))
    assert caplog.messages == warnings and all(warning.isprintable() for warning in warnings)
    assert named in warnings[0] and " f: " in warnings[0]
    assert {(name, *arguments) for name, arguments in made} == {("f", "x"), ("g", "y")}
    assert named == "steps" or all(arguments == {"y": 1} for name, arguments in made if name == "g")
