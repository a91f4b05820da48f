"""Rules on strings. llguidance intersects patterns, but has no look-around."""

import re
from collections.abc import Callable
from reprlib import repr as brief

from canter.text.schema import formats
from canter.text.schema.document import Document
from canter.text.schema.keywords import Part, counts, values_of

_CLASS = r"\[(?:\\.|[^\]\\])++\]"
_TOKEN = re.compile(rf"(?P<unsupported>\(\?<?[=!]|\\[1-9bBk])|\\.|{_CLASS}|.", re.DOTALL)
_ONE = rf"(?:{_CLASS}|\\[dDsSwW\W]|[\w @/-])"  # a pattern for one character
# What a negative look-ahead at the start rules out, and the pattern that rules out the same.
_OPPOSITES = {
    re.compile(rf"({_ONE})"): "^($|[^{0}])",
    re.compile(rf"({_ONE})\*\$"): "[^{0}]",
    re.compile(rf"\.\*({_ONE})"): "^[^{0}]*$",
    re.compile(rf"\.\*({_ONE})\1"): "^({0}?[^{0}])*{0}?$",
}


def string_rules(parts: list[Part], document: Document) -> Part:
    rules: list[Part] = []
    for pattern in dict.fromkeys(values_of(parts, "pattern")):
        if (plain := without_look_around(pattern)) is None:
            document.cannot_enforce(f"the pattern {brief(pattern)}, with its look-around or back-reference,")
        rules += [{"pattern": each} for each in plain or ()]
    has_pattern = bool(rules)
    for name in dict.fromkeys(values_of(parts, "format")):
        if name in formats.PATTERNS:
            rules.append({"pattern": f"^({formats.PATTERNS[name]})$"})
        elif name in formats.BUILT_IN:
            rules.append({"format": formats.BUILT_IN[name]})
        elif name not in formats.ANY_TEXT and not has_pattern:  # zod defines each format of its own by a pattern
            document.cannot_enforce(f"the format {brief(name)}")
    lengths = counts(parts, "minLength", "maxLength")
    return lengths | (rules[0] if rules else {}) | ({"allOf": rules[1:]} if rules[1:] else {})


def without_look_around(pattern: str) -> list[str] | None:
    """Patterns that together say the same, if any can. A look-ahead at the very start is just one more pattern."""
    tokens = list(_TOKEN.finditer(pattern))
    if not any(token["unsupported"] for token in tokens):
        return [pattern]
    if not pattern.startswith("^"):
        return None
    patterns = []
    depth, start = 0, 1  # `start` is past the look-aheads that have been taken
    for token in tokens[1:]:
        leading = token.start() == start and token[0] in ("(?=", "(?!")
        if (token["unsupported"] and not leading) or (token[0] == "|" and depth == 0):
            return None
        depth += token[0].startswith("(") - (token[0] == ")")
        if token[0] == ")" and depth == 0 and pattern.startswith(("(?=", "(?!"), start):
            body = pattern[start + 3 : token.start()].removeprefix("^")
            plain = f"^({body})" if pattern.startswith("(?=", start) else _opposite(body)
            if plain is None or pattern.startswith(("?", "*", "+", "{"), token.end()):
                return None
            patterns.append(plain)
            start = token.end()
    return [f"^{pattern[start:]}", *patterns]


def _opposite(body: str) -> str | None:
    for form, opposite in _OPPOSITES.items():
        if match := form.fullmatch(body):
            return opposite.format(match[1])  # llguidance reads a class within a class as their union
    return None


def searcher(pattern: str) -> Callable[[str], bool]:
    """Through the regex engine that pydantic has, since a caller's pattern could keep Python's busy for years."""
    from pydantic_core import SchemaError, SchemaValidator, core_schema

    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern, regex_engine="rust-regex")).isinstance_python
    except SchemaError:
        raise ValueError(f"the pattern {brief(pattern)} cannot be enforced") from None
