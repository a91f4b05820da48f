"""A tool that a model may call."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from reprlib import repr as brief
from typing import Any

from canter.errors import RequestError
from canter.text.schema import enforceable

NAME = re.compile(r"[\w.:/-]*")
MAX_TOOLS = 512

_MORE_KEYS = ("required", "$ref", "allOf", "anyOf", "oneOf", "patternProperties")  # they may name arguments too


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

    def schema(self) -> dict[str, Any]:
        """The arguments' schema. A function that lists none takes none, unless it says otherwise."""
        own = self.parameters
        takes_none = own.get("properties") == {} and not any(own.get(keyword) for keyword in _MORE_KEYS)
        return {"type": "object", **({"additionalProperties": False} if takes_none else {}), **own}

    @cached_property
    def guide(self) -> dict[str, Any]:
        """The schema in plain terms, to read values by. One that cannot be understood allows anything."""
        try:
            return enforceable(self.schema(), lenient=True)
        except (ValueError, TypeError, RecursionError):
            return {}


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
