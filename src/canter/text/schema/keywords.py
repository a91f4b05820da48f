"""The keywords of JSON Schema that constrain a value. Any other is an annotation."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

Part = dict[str, Any]

NEVER: Part = {"enum": []}
TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
# Among a value's parts, this stops it being narrowed at any depth, since it must still equal a constant, say.
AS_IT_IS: Part = {"type": list(TYPES)}
BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
# A keyword says nothing of values of another type.
KEYWORDS_OF = {
    "object": {
        *("properties", "patternProperties", "additionalProperties", "propertyNames", "required"),
        *("minProperties", "maxProperties", "dependentSchemas", "unevaluatedProperties"),
    },
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains", "unevaluatedItems"},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {*BOUNDS, "multipleOf"},
}
UNENFORCEABLE = (
    *("not", "if", "$dynamicRef", "$recursiveRef"),
    *("contains", "dependentSchemas", "unevaluatedProperties", "unevaluatedItems"),
)
_TYPE_OF = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}
_IN_PLACE = {"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas", "dependencies", "contains"}


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and value == value


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 0 and value % 1 == 0


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _is(*kinds: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, kinds)


# Whether a keyword's value is well formed.
FORMS: dict[str, Callable[[Any], bool]] = {
    "type": lambda names: _is_names(names) and set(names) <= set(TYPES),
    "required": _is_names,
    "uniqueItems": _is(bool),
    **dict.fromkeys(("$ref", "pattern", "format"), _is(str)),
    **dict.fromkeys(("enum", "allOf", "anyOf", "oneOf", "prefixItems"), _is(list)),
    **dict.fromkeys(("properties", "patternProperties"), _is(dict)),
    **dict.fromkeys(("items", "additionalProperties", "propertyNames"), _is(dict, bool)),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"), _is_count),
    **dict.fromkeys((*BOUNDS, "multipleOf"), _is_number),
    **dict.fromkeys(UNENFORCEABLE, _is(object)),
}


def modernized(schema: dict[str, Any]) -> dict[str, Any]:
    """With one spelling for each rule, that of the 2020 draft, and without those that constrain nothing."""
    rules = dict(schema)
    if isinstance(rules.get("type"), str):
        rules["type"] = [rules["type"]]
    if isinstance(rules.get("items"), list):
        rules["prefixItems"], rules["items"] = rules["items"], rules.get("additionalItems", True)
    for exclusive, inclusive in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(rules.get(exclusive), bool) and rules.pop(exclusive) and inclusive in rules:
            rules[exclusive] = rules.pop(inclusive)
    for unevaluated, others in (("unevaluatedProperties", "additionalProperties"), ("unevaluatedItems", "items")):
        if unevaluated in rules and (others in rules or not rules.keys() & _IN_PLACE or _is_any(rules[unevaluated])):
            rules.setdefault(others, rules.pop(unevaluated))

    further = list(_dependencies(rules))
    if "const" in rules:
        further.append({"enum": [rules["const"]]})
    if _is_any(rules.get("not")):
        further.append(NEVER)
    if further and isinstance(rules.get("allOf", []), list):
        rules["allOf"] = [*rules.get("allOf", []), *further]

    idle = {
        "not": rules.get("not") is False or _is_any(rules.get("not")),
        "if": _is_any(rules.get("then", True)) and _is_any(rules.get("else", True)),
        "contains": rules.get("minContains") == 0 and "maxContains" not in rules,
        "dependentSchemas": not rules.get("dependentSchemas"),
    }
    return {keyword: value for keyword, value in rules.items() if not idle.get(keyword)}


def _is_any(schema: Any) -> bool:
    return schema is True or schema == {}


def _dependencies(rules: dict[str, Any]) -> Iterable[Part]:
    """Either a key is absent, or what depends on it holds."""
    for keyword in ("dependentRequired", "dependencies"):
        for key, needs in rules[keyword].items() if isinstance(rules.get(keyword), dict) else ():
            present = {"required": [key, *needs]} if isinstance(needs, list) else needs
            yield {"anyOf": [{"properties": {key: False}}, present]}


def values_of(parts: Iterable[Part], keyword: str) -> list[Any]:
    return [part[keyword] for part in parts if keyword in part]


def declared_types(parts: list[Part]) -> list[str]:
    """The types that every part allows. With "number" comes "integer"."""
    types = list(TYPES)
    for names in values_of(parts, "type"):
        types = [name for name in types if name in names or (name == "integer" and "number" in names)]
    return types


def intended_types(parts: list[Part]) -> list[str]:
    """The same, but a schema that names no type is taken to mean those that its keywords speak of."""
    keywords = {keyword for part in parts for keyword in part}
    spoken_of = [name for name, own in KEYWORDS_OF.items() if own & (keywords - {"format"})]
    if keywords & {"type", "enum"} or not spoken_of:
        return declared_types(parts)
    return declared_types([{"type": spoken_of}])


def listed_values(parts: list[Part]) -> dict[Hashable, Any] | None:
    """The values that every `enum` lists, by `identity`, if there is any `enum`. Each has a type that is allowed."""
    lists = [{identity(value): value for value in values} for values in values_of(parts, "enum")]
    if not lists:
        return None
    types = declared_types(parts)
    shared = {key: value for key, value in lists[0].items() if all(key in other for other in lists[1:])}
    return {key: value for key, value in shared.items() if type_of(value) in types}


def stays_as_it_is(parts: list[Part]) -> bool:
    """Whether the values within this one must not be narrowed."""
    return any(part is AS_IT_IS or "enum" in part for part in parts)


def type_of(value: Any) -> str:
    return _TYPE_OF.get(type(value)) or ("number" if value % 1 else "integer")


def identity(value: Any) -> Hashable:
    """Equal just when JSON Schema calls two values equal: 1 is 1.0, but is not true."""
    if isinstance(value, dict):
        return frozenset((key, identity(inner)) for key, inner in value.items())
    if isinstance(value, list):
        return tuple(map(identity, value))
    return (bool, value) if isinstance(value, bool) else value


def counts(parts: list[Part], least: str, most: str) -> Part:
    """The tightest of a pair of keywords such as `minItems` and `maxItems`. No answer is billions long."""
    lowest, highest = max(values_of(parts, least), default=0), min(values_of(parts, most), default=1 << 31)
    return ({least: int(lowest)} if lowest else {}) | ({most: int(highest)} if highest < 1 << 31 else {})
