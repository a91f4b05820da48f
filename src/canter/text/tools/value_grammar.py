"""A grammar for one tool's arguments.

llguidance holds an object's keys to the schema's order, so objects, and the arrays that may hold them, are written out
here. All else is left to it. The lexemes are its own, such as `{` and `": "`, since its lexer never backs up.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from canter.errors import RequestError
from canter.text.rules import NOTHING, Rules, either, literal, one_of
from canter.text.schema import enforceable, json_value
from canter.text.tools.any_order import BITS, Member, any_order
from canter.text.tools.bare_strings import containing
from canter.text.tools.function import Function
from canter.text.tools.schemas import Branch, Schemas, value_schema

_COUNTS = {"minProperties", "maxProperties", "allOf"}  # an object's `allOf` only spells out its counts
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties", "patternProperties", *_COUNTS}
_ARRAY_KEYWORDS = {"type", "items", "prefixItems", "minItems", "maxItems"}
_MAX_REPEATS = 2**30  # Lark takes only 32-bit counts
_KEY = r'/"([^"\\\x00-\x1f]|\\["\\bfnrt])*"/'  # with no \u escape, which could spell a listed key
_UNESCAPED = r'/[^"\\\x00-\x1f]*/'
_QUOTE = literal('"')
_PYTHON_STRING = r"""/'([^'\\\x00-\x1f]|\\['"\\nrt])*'/"""


class ValueGrammar:
    """Values in JSON. With `python`, also with Python's words and quotes, for the models that learnt those."""

    colon, comma = ": ", ", "

    def __init__(self, rules: Rules, function: Function, *, python: bool = False) -> None:
        self.schemas = Schemas(enforceable(function.schema(), lenient=not function.strict))
        self._rules = rules
        self._function = function
        self._python = python
        self._names: dict[str, str] = {}  # by schema
        self._pending: list[tuple[str, Any]] = []  # a list and not recursion, since `$ref`s can form long chains

    def arguments(self) -> str:
        """All of them, as one object."""
        return self.value(self.schemas.root)

    def value(self, schema: Any) -> str:
        name = self._refer(schema)
        while self._pending:
            declared, schema = self._pending.pop()
            self._rules.define(declared, " | ".join(self._choices(schema)))
        return name

    def one_by_one(self, spelling: re.Pattern[str], member: Callable[[str, Any], Member], first: str, none: str) -> str:
        """The arguments, for a format that has its own way to write each.

        `spelling` is `[class]*` for a key. `member` takes a key's grammar and the value's schema. `first` comes before
        the first member, and `none` stands for no members.
        """
        forms = self.schemas.forms()
        for form in forms:
            if unknown := _unknown_keywords(form) | (form.keys() & {"patternProperties"}):
                raise self.refusal(f"the keyword {min(unknown)} at the top of its parameters")
            for key in _keys(form):
                if not key or not spelling.fullmatch(key):
                    raise self.refusal(f"an argument named {key!r}")
        if not forms:
            raise self.refusal("parameters that nothing can match")
        any_key = f"(/{spelling.pattern}/ & /\\S(.*\\S)?/)"
        choices = [
            self._members(form, lambda key: [key], [(any_key, _others(form))], member, first, none) for form in forms
        ]
        return either(choices)

    def refusal(self, what: str) -> RequestError:
        name = self._function.name
        return RequestError(f"tools: {name} has {what}, which this model's call format cannot enforce", "tools")

    def _refer(self, schema: Any) -> str:
        key = json.dumps(schema)
        if key not in self._names:
            self._names[key] = self._rules.declare()
            self._pending.append((self._names[key], schema))
        return self._names[key]

    def _choices(self, schema: Any) -> list[str]:
        branches = self.schemas.branches(schema)
        choices: list[str] = []
        left: list[Branch] = []
        for branch in branches:
            if self._writes_object(branch):
                choices.append(self._object(branch))
            elif branch.get("type") == "array" and branch.keys() <= _ARRAY_KEYWORDS and _has_length(branch):
                choices.append(self._array(branch))
            else:
                left.append(branch)
                choices += _python_spellings(branch) if self._python else ()
        if left or not branches:
            choices.append(self._json(left[0] if len(left) == 1 else {"anyOf": left} if left else schema))
        return choices

    def _json(self, schema: Any) -> str:
        definitions = {"$defs": self.schemas.root.get("$defs", {})} if "$ref" in json.dumps(schema) else {}
        return self._rules.rule(json_value({"allOf": [schema], **definitions}, lenient=not self._function.strict))

    def _writes_object(self, branch: Branch) -> bool:
        return branch.get("type") == "object" and len(branch) > 1 and not _unknown_keywords(branch)

    def _spellings(self, key: str) -> list[str]:
        return [json.dumps(key, ensure_ascii=False), *([repr(key)] if self._python else [])]

    def _unlisted(self, branch: Branch) -> list[tuple[str, Any]]:
        """Keys that are held to patterns have no escapes, to match as written."""
        if "patternProperties" not in branch:
            return [(_KEY, _others(branch))]
        return [
            (f"({_QUOTE} ({' & '.join([_UNESCAPED, *conditions])}) {_QUOTE})", schema)
            for conditions, schema in key_kinds(branch)
        ]

    def _object(self, branch: Branch) -> str:
        colon, comma = literal(self.colon), literal(self.comma)

        def member(key: str, schema: Any) -> Member:
            value = self._refer(schema)
            return Member(start=f"{key} {colon}", more=f"{value} {comma}", last=f'{value} "}}"')

        return '"{" ' + self._members(branch, self._spellings, self._unlisted(branch), member, first="", none='"}"')

    def _members(
        self,
        branch: Branch,
        spellings: Callable[[str], list[str]],
        unlisted: list[tuple[str, Any]],
        member: Callable[[str, Any], Member],
        first: str,
        none: str,
    ) -> str:
        """`unlisted` has a terminal for each other kind of key, with its values' schema."""
        required: list[Member] = []
        optional: list[Member] = []
        keys, needed = _keys(branch), set(branch.get("required", ()))
        for key in keys:
            schema = value_schema(branch, key)
            if key in needed or self.schemas.branches(schema):
                (required if key in needed else optional).append(member(one_of(spellings(key)), schema))
        not_listed = f" & ~{one_of(spelled for key in keys for spelled in spellings(key))}" if keys else ""
        others = [
            member(self._rules.terminal(key + not_listed), schema)
            for key, schema in unlisted
            if self.schemas.branches(schema)
        ]
        least, most = branch.get("minProperties", 0), branch.get("maxProperties", BITS)
        choices = [] if required or least else [none]
        if most and (required or optional or others):
            members = any_order(self._rules, required, optional, others, least=least, most=min(most, BITS))
            choices.append(f"{first} {members}")
        return either(choices or [NOTHING])

    def _array(self, branch: Branch) -> str:
        least, most = branch.get("minItems", 0), min(branch.get("maxItems", _MAX_REPEATS), _MAX_REPEATS)
        rest = branch.get("items", True)
        has_rest = bool(self.schemas.branches(rest))
        first = (branch.get("prefixItems") or ([rest] if has_rest else []))[:most]
        tail = ""
        if has_rest and most > len(first):
            more = "" if most == _MAX_REPEATS else most - len(first)
            tail = f"({literal(self.comma)} {self._refer(rest)}){{{max(least - len(first), 0)},{more}}}"
        for index, schema in reversed(list(enumerate(first))):
            items = f"{literal(self.comma if index else '')} {self._refer(schema)} {tail}"
            tail = self._rules.rule(items if index < least else f"({items})?")
        return f'"[" {tail} "]"'


def _keys(branch: Branch) -> list[str]:
    return list(dict.fromkeys([*branch.get("properties", ()), *branch.get("required", ())]))


def _others(branch: Branch) -> Any:
    return branch.get("additionalProperties", True)


def key_kinds(branch: Branch) -> list[tuple[list[str], Any]]:
    """The conditions on the keys that match just one pattern, and on those that match none, with their schemas."""
    patterns = {containing(pattern): schema for pattern, schema in branch.get("patternProperties", {}).items()}
    return [
        ([each if each == own else f"~{each}" for each in patterns], schema)
        for own, schema in [*patterns.items(), (None, _others(branch))]
    ]


def _unknown_keywords(branch: Branch) -> set[str]:
    """An object's keywords that `any_order` cannot enforce."""
    keys, most = len(_keys(branch)), branch.get("maxProperties", BITS)
    least = max(len(branch.get("required", ())), branch.get("minProperties", 0))
    closed = _others(branch) is False and "patternProperties" not in branch
    countable = closed and least <= min(keys, most) and keys < BITS
    return branch.keys() - (_OBJECT_KEYWORDS if countable else _OBJECT_KEYWORDS - _COUNTS)


def _has_length(branch: Branch) -> bool:
    """Whether an array's limits leave it any length to have."""
    room = len(branch.get("prefixItems", ())) if branch.get("items") is False else _MAX_REPEATS
    return bool(0 <= branch.get("minItems", 0) <= min(branch.get("maxItems", room), room))


def _python_spellings(branch: Branch) -> list[str]:
    match branch:
        case {"type": "string", **others} if not others:
            return [_PYTHON_STRING]
        case {"type": "string" | "boolean", "enum": values, **others} if not others:
            return [one_of(map(repr, values))]
        case {"type": "boolean", **others} if not others:
            return ['"True"', '"False"']
        case {"type": "null", **others} if others.keys() <= {"enum"}:
            return ['"None"']
    return [] if branch else [_PYTHON_STRING, '"True"', '"False"', '"None"']
