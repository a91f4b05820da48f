"""JSON Schemas, as llguidance takes them."""

import json
from collections.abc import Mapping
from typing import Any

from canter.text.schema.document import Document
from canter.text.schema.keywords import TYPES
from canter.text.schema.narrowing import Narrowing

# One line, spaced as templates write it. With no choice of white space, a model cannot pad for ever, and keys and
# punctuation are forced text that lookahead gets for nothing.
_JSON_STYLE = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}


def enforceable(schema: Mapping[str, Any], *, lenient: bool = False) -> dict[str, Any]:
    """The schema that answers are held to in place of this one. Whatever matches it matches the original.

    It has no annotations, `const` or `oneOf`. `anyOf` and `$ref` stand alone, and a `$ref` is `#/$defs/NAME`. `allOf`
    holds only a string's further patterns, or a number's further factors. A rule that cannot be enforced raises a
    `ValueError`, or with `lenient` is left out.
    """
    return Narrowing(Document(schema, lenient)).root()


def unenforced(schema: Mapping[str, Any]) -> list[str]:
    """The rules that `lenient` leaves out."""
    document = Document(schema, lenient=True)
    Narrowing(document).root()
    return list(document.left_out)


def json_value(schema: Mapping[str, Any], *, lenient: bool = False) -> str:
    """Lark for a value that matches."""
    narrowed = Narrowing(Document(schema, lenient), mark_sets=True).root()
    return "%json " + json.dumps({**narrowed, "x-guidance": {**_JSON_STYLE, "lenient": lenient}}, allow_nan=False)


def outline(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Only the names and types of an object's properties, which can always be enforced."""
    properties = {}
    for key, inner in schema.get("properties", {}).items():
        named = inner.get("type") if isinstance(inner, Mapping) else None
        properties[key] = {"type": named} if named in TYPES else {}
    others = {} if schema.get("additionalProperties", False) is False else {"additionalProperties": True}
    return (
        {"type": "object", "required": schema.get("required", [])}
        | ({"properties": properties} if properties else {})
        | others
    )
