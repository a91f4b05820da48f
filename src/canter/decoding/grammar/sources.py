"""A caller's schema, regex or grammar, in llguidance's Lark."""

import re
from collections.abc import Mapping
from functools import lru_cache
from reprlib import repr as brief
from typing import Any

from llguidance import regex_to_lark

from canter.decoding.grammar import gbnf, lexemes
from canter.decoding.grammar.vocabulary import TokenIndex
from canter.errors import RequestError
from canter.text.rules import check_size
from canter.text.schema import json_value

_MAX_PARTS = 50_000  # so that the compiling thread's stack is deep enough. A schema has the same limit.
_MAX_GBNF_RULES = 5_000
_GBNF_RULE = re.compile(r"(?:\A\ufeff?|[\r\n])[ \t]*+[\w-]++[ \t]*+::=")


def plain(field: str, value: Any) -> Any:
    """The value of the option `field` as a dict or a string."""
    if field != "json_schema":
        if not isinstance(value, str):
            raise RequestError(f"{field} must be a string, not {brief(value)}", field)
        return value
    try:
        if hasattr(value, "model_json_schema"):
            value = _model_schema(value if isinstance(value, type) else type(value))
    except Exception as error:  # a model can run any code to make its schema
        raise RequestError(f"json_schema is a model with no JSON Schema: {error}", field) from error
    if not isinstance(value, Mapping):
        raise RequestError(f"json_schema must be a dict or a pydantic model, not {brief(value)}", field)
    return dict(value)


@lru_cache(8)  # pydantic writes it anew for each call, which would be once for each prompt
def _model_schema(model: Any) -> Any:
    from canter.text.schema.models import Exact  # pydantic is slow to import

    # A model that has replaced the method need not take the argument, and its author has said what the schema is.
    replaced = not getattr(model.model_json_schema, "__module__", "").startswith("pydantic.")
    return model.model_json_schema() if replaced else model.model_json_schema(schema_generator=Exact)


def lark(field: str, value: Any, vocabulary: TokenIndex) -> str:
    """`value` comes from `plain`."""
    if field == "json_schema":
        return f"start: {json_value(value)}"
    check_size(len(value))
    return _from_regex(value) if field == "regex" else _from_grammar(value.removeprefix("\ufeff"), vocabulary)


def is_gbnf(grammar: str) -> bool:
    return _GBNF_RULE.search(grammar) is not None


def _from_regex(regex: str) -> str:
    backslashes = len(regex) - len(regex.rstrip("\\"))
    if backslashes % 2:  # llguidance would drop it
        raise RequestError("regex ends with a lone backslash", "regex")
    return f"start: /{regex_to_lark(regex, use_ascii='dw')}/" if regex else 'start: ""'


def _from_grammar(text: str, vocabulary: TokenIndex) -> str:
    source = _from_gbnf(text, vocabulary) if is_gbnf(text) else re.sub(r"\r\n?", "\n", text)
    if sum(map(source.count, ":([")) > _MAX_PARTS:
        raise RequestError(f"grammar is over the limit of {_MAX_PARTS:,} rules and opening brackets", "grammar")
    return source


def _from_gbnf(text: str, vocabulary: TokenIndex) -> str:
    if text.count("::=") > _MAX_GBNF_RULES:
        raise RequestError(f"grammar is over the limit of {_MAX_GBNF_RULES:,} rules in GBNF", "grammar")
    try:
        root = gbnf.parse(text, vocabulary)
    except ValueError as error:
        raise RequestError(f"grammar is not valid GBNF: {error}", "grammar") from None
    return lexemes.lark(root)
