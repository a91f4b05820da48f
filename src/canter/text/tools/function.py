"""A tool that a model may call, and the schemas of its arguments."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from reprlib import repr as brief
from typing import Any

from canter.errors import RequestError
from canter.text.schema import json_value

NAME = re.compile(r"[\w.:/-]*")
MAX_TOOLS = 512

_MAX_BRANCHES = 64  # `$ref`s can form a cycle
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema", "$id"}
_KEY_BY_KEY = _ANNOTATIONS | {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}


@dataclass(frozen=True)
class Function:
    name: str
    description: str
    parameters: Mapping[str, Any]
    strict: bool = False

    @staticmethod
    def all_of(tools: Any) -> dict[str, "Function"]:
        """Tools in OpenAI's shape, by name."""
        if isinstance(tools, str) or not isinstance(tools, Sequence) or len(tools) > MAX_TOOLS:
            raise RequestError(f"tools must be a list of up to {MAX_TOOLS} tools", "tools")
        functions: dict[str, Function] = {}
        for function in map(_function, tools):
            if functions.setdefault(function.name, function) is not function:
                raise RequestError(f"tools has two tools named {function.name}", "tools")
        return functions

    @property
    def properties(self) -> Mapping[str, Any]:
        return self.parameters.get("properties", {})  # type: ignore[no-any-return]

    @property
    def required(self) -> Sequence[str]:
        return self.parameters.get("required", [])  # type: ignore[no-any-return]

    def schema(self, at: str = "") -> dict[str, Any]:
        """The arguments' schema, to sit at the JSON pointer `at` in another.

        A function takes only the arguments that it lists, unless it says otherwise.
        """
        listed = "properties" in self.parameters and self.properties.keys() >= set(self.required)
        closed = {"additionalProperties": False} if listed and self.parameters.keys() <= _KEY_BY_KEY else {}
        own = {keyword: value for keyword, value in self.parameters.items() if keyword not in ("$id", "$schema")}
        return {"type": "object", **closed, **_moved(own, at)}

    def grammar(self, schema: Mapping[str, Any]) -> str:
        return json_value(schema, lenient=not self.strict)

    def keys(self, spelling: re.Pattern[str]) -> list[str]:
        """The arguments, for a format that writes them one by one and so can enforce no rule between them."""
        keys = list(dict.fromkeys([*self.properties, *self.required]))
        if unknown := sorted(self.parameters.keys() - _KEY_BY_KEY):
            raise self._unenforceable(f"the keyword {unknown[0]} at the top of its parameters")
        for key in keys:
            if not key or not spelling.fullmatch(key):
                raise self._unenforceable(f"an argument named {key!r}")
        return keys

    def value_grammar(self, key: str) -> str:
        """One argument as JSON."""
        schema = self.properties.get(key, self.parameters.get("additionalProperties", True))
        moved = _moved(schema, "/$defs/arguments")
        referred = {} if moved == schema else {"$defs": {"arguments": self.schema("/$defs/arguments")}}
        return self.grammar({"allOf": [moved], **referred})

    def branches(self, key: str) -> list[dict[str, Any]]:
        """The forms that one argument may take, each with one `type` at most, and no annotations."""
        pending = [self.properties.get(key)]
        branches: list[dict[str, Any]] = []
        for _ in range(_MAX_BRANCHES):
            if not pending:
                return branches
            schema = pending.pop()
            rules = {k: v for k, v in schema.items() if k not in _ANNOTATIONS} if isinstance(schema, Mapping) else {}
            match rules:
                case {"$ref": str(reference), **rest} if not rest:
                    pending.append(self._resolve(reference))
                case {"anyOf": [*choices], **rest} | {"oneOf": [*choices], **rest} if not rest:
                    pending += choices
                case {"type": [*types]}:
                    pending += [{**rules, "type": name} for name in types]
                case _:
                    branches.append(rules)
        return [{}]

    def _resolve(self, reference: str) -> Any:
        schema: Any = self.parameters
        for step in reference.split("/")[1:]:
            schema = schema.get(step) if isinstance(schema, Mapping) else None
        return schema

    def _unenforceable(self, what: str) -> RequestError:
        return RequestError(f"tools: {self.name} has {what}, which this model's call format cannot enforce", "tools")


def _moved(schema: Any, to: str) -> Any:
    """With its references to itself pointing below `to`."""
    if isinstance(schema, list | tuple):
        return [_moved(item, to) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    moved = {key: _moved(value, to) for key, value in schema.items()}
    if isinstance(reference := schema.get("$ref"), str) and (reference == "#" or reference.startswith("#/")):
        moved["$ref"] = f"#{to}{reference[1:]}"
    return moved


def _function(tool: Any) -> Function:
    match tool:
        case {"function": {"name": str(name)} as function} if tool.get("type", "function") == "function":
            pass
        case _:
            shape = '{"type": "function", "function": {"name": ..., "parameters": ...}}'
            raise RequestError(f"each of tools must have the form {shape}, not {brief(tool)}", "tools")
    if not name or not NAME.fullmatch(name):
        raise RequestError(f"tools: a name may hold only letters, digits and _.:/-, unlike {brief(name)}", "tools")
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    match {"properties": {}, "required": [], **parameters} if isinstance(parameters, Mapping) else None:
        case {"properties": {**properties}, "required": [*keys]} if all(type(k) is str for k in [*properties, *keys]):
            return Function(name, str(function.get("description") or ""), parameters, bool(function.get("strict")))
    raise RequestError(f"tools: the parameters of {name} must be the JSON Schema of an object", "tools")
