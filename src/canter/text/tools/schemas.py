"""The schemas of a tool's arguments, taken apart into plain alternatives."""

from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any, TypeAlias

from canter.text.schema.keywords import KEYWORDS_OF

# One form that a value may take: one `type` and only the keywords for it, or no keyword at all for any value
Branch: TypeAlias = dict[str, Any]

_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "integer", type(None): "null"}


class Schemas:
    """The subschemas of `root`, which is in the terms of `enforceable`."""

    def __init__(self, root: Mapping[str, Any]) -> None:
        self.root = root
        self._known: dict[int, tuple[Any, list[Branch]]] = {}  # by id, with the schema so that the id stays its own

    def branches(self, schema: Any) -> list[Branch]:
        if id(schema) not in self._known:
            self._known[id(schema)] = schema, list(self._expand(schema))
        return self._known[id(schema)][1]

    def forms(self) -> list[Branch]:
        """The forms that the arguments may take together."""
        return self.branches(self.root)

    def argument(self, key: str) -> list[Branch]:
        return [branch for form in self.forms() for branch in self.branches(value_schema(form, key))]

    def fits(self, value: Any, branches: list[Branch], depth: int = 2) -> bool:
        """False only if the value is not valid. It looks `depth` levels into the value, and at no pattern or format."""
        for branch in branches:
            if has_type(value, branch) and _within_limits(value, branch):
                parts = _parts(value, branch) if depth else ()
                if all(self.fits(part, self.branches(schema), depth - 1) for part, schema in parts):
                    return True
        return False

    def _expand(self, schema: Any) -> Iterator[Branch]:
        pending, followed = [schema], set()
        while pending:
            match pending.pop():
                case {"$ref": reference}:
                    if reference not in followed:
                        followed.add(reference)
                        pending.append(self.root["$defs"][reference.removeprefix("#/$defs/")])
                case {"anyOf": choices}:
                    pending += reversed(choices)
                case dict() as rules:
                    yield from _by_type(rules)
                case True:
                    yield {}


def value_schema(branch: Branch, key: str) -> Any:
    """The schema of one value in an object."""
    return branch.get("properties", {}).get(key, branch.get("additionalProperties", True))


def has_type(value: Any, branch: Branch) -> bool:
    own = _type_of(value)
    return branch.get("type", own) in (own, "number" if own == "integer" else own)


def _type_of(value: Any) -> str:
    return "integer" if isinstance(value, float) and value.is_integer() else _TYPES.get(type(value), "number")


def _by_type(rules: Branch) -> Iterator[Branch]:
    if "type" in rules:
        names = [rules["type"]] if isinstance(rules["type"], str) else rules["type"]
    elif "enum" in rules:
        names = list(dict.fromkeys(map(_type_of, rules["enum"])))
    elif rules.keys() <= {"$defs"}:
        names = []
        yield {}
    else:
        names = ["object", "array", "string", "number", "boolean", "null"]
    for name in names:
        keywords = KEYWORDS_OF.get("number" if name == "integer" else name, set())
        branch = {"type": name} | {keyword: value for keyword, value in rules.items() if keyword in keywords}
        if further := [rule for rule in rules.get("allOf", ()) if _applies(rule, name, keywords)]:
            branch["allOf"] = further
        if "enum" in rules:
            branch["enum"] = [value for value in rules["enum"] if has_type(value, branch)]
        if branch.get("enum", True):
            yield branch


def _applies(rule: Branch, name: str, keywords: set[str]) -> bool:
    """An `allOf` holds further patterns or factors, or the sets of keys that make an object's count right."""
    return name == "object" if "anyOf" in rule else rule.keys() <= keywords


def _within_limits(value: Any, branch: Branch) -> bool:
    if "enum" in branch and value not in branch["enum"]:
        return False
    if isinstance(value, str | list | dict):
        unit = {str: "Length", list: "Items", dict: "Properties"}[type(value)]
        complete = all(key in value for key in branch.get("required", ()))
        return complete and bool(branch.get(f"min{unit}", 0) <= len(value) <= branch.get(f"max{unit}", len(value)))
    if branch.get("type") not in ("number", "integer"):
        return True
    infinity = float("inf")
    if not branch.get("exclusiveMinimum", -infinity) < value < branch.get("exclusiveMaximum", infinity):
        return False
    if 0 < branch.get("multipleOf", 0) < infinity and Fraction(str(value)) % Fraction(str(branch["multipleOf"])):
        return False
    return bool(branch.get("minimum", value) <= value <= branch.get("maximum", value))


def _parts(value: Any, branch: Branch) -> Iterator[tuple[Any, Any]]:
    """The values inside this one, each with its schema."""
    if isinstance(value, dict) and "patternProperties" not in branch:
        yield from ((part, value_schema(branch, key)) for key, part in value.items())
    elif isinstance(value, list):
        first = branch.get("prefixItems", ())
        yield from zip(value, first, strict=False)
        yield from ((part, branch.get("items", True)) for part in value[len(first) :])
