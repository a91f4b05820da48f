"""JSON Schemas, as llguidance takes them."""

import json
from collections.abc import Mapping
from typing import Any

# One line, spaced as templates write it. With no choice of white space, a model cannot pad for ever, and keys and
# punctuation are forced text that lookahead gets for nothing.
_JSON_STYLE = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}


def json_value(schema: Mapping[str, Any], *, lenient: bool = False) -> str:
    """With `lenient`, a keyword that cannot be enforced is a warning and not an error."""
    return "%json " + json.dumps({**schema, "x-guidance": {**_JSON_STYLE, "lenient": lenient}}, allow_nan=False)
