"""JSON Schemas, as llguidance takes them."""

import json
from collections.abc import Mapping
from typing import Any

# One line, spaced as templates write it. With no choice of white space, a model cannot pad for ever, and keys and
# punctuation are forced text that lookahead gets for nothing.
_JSON_STYLE = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}


def enforceable(schema: Mapping[str, Any], *, lenient: bool = False) -> dict[str, Any]:
    """The schema that answers are held to in place of this one."""
    return {keyword: value for keyword, value in schema.items() if keyword != "x-guidance"}


def json_value(schema: Mapping[str, Any], *, lenient: bool = False) -> str:
    """With `lenient`, a keyword that cannot be enforced is a warning and not an error."""
    options = {**_JSON_STYLE, "lenient": lenient}
    return "%json " + json.dumps({**enforceable(schema, lenient=lenient), "x-guidance": options}, allow_nan=False)
