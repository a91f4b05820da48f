"""Writing a schema again, in the terms that llguidance enforces.

An object that lists keys is closed to any other, or a model would invent keys until its tokens ran out. One schema
cannot be closed by itself, since an `allOf` or a `$ref` beside it may list more. So each value is written from all the
parts that apply to it: choices are moved outwards, and the plain rules that are left are merged. A combination that
holds a `$ref` is written once, as a definition, which is what makes cycles end.
"""

from collections import deque
from collections.abc import Callable
from reprlib import repr as brief
from typing import Any

from canter.text.schema.choices import branches, exclusive, first_choice
from canter.text.schema.document import Document
from canter.text.schema.keywords import (
    KEYWORDS_OF,
    NEVER,
    TYPES,
    UNENFORCEABLE,
    Part,
    counts,
    intended_types,
    listed_values,
    values_of,
)
from canter.text.schema.numbers import is_exact, number_rules
from canter.text.schema.objects import Keys, counted
from canter.text.schema.strings import searcher, string_rules

# llguidance has no `uniqueItems`. Such an array may begin with this value instead, whose key only a schema can spell,
# and so `canter.decoding.grammar.sets` can ask a grammar which arrays it must watch.
SET_MARK = {"\x7f": None}
_STRING: Part = {"type": ["string"]}
_OPEN: Part = {}  # among a value's parts, it keeps objects open at every depth, since others' rules apply to it too

Written = Part | bool


class Narrowing:
    def __init__(self, document: Document, mark_sets: bool = False) -> None:
        self._document = document
        self._mark_sets = mark_sets
        self._references: dict[tuple[int, ...], tuple[list[Part], Part]] = {}  # by the identities of the parts
        self._undefined: deque[tuple[list[Part], Part]] = deque()

    def root(self) -> Part:
        root = _as_dict(self._in_place(self._document.parts([self._document.root])))
        definitions = {}
        while self._undefined:
            parts, reference = self._undefined.popleft()
            if (written := self._in_place(parts)) is False:  # llguidance refuses such a definition, even if optional
                del reference["$ref"]
                reference |= NEVER
            else:
                definitions[reference["$ref"].removeprefix("#/$defs/")] = _as_dict(written)
        return root | ({"$defs": definitions} if definitions else {})

    def _inner(self, schemas: list[Any], keep_open: bool) -> Written:
        return self._value(self._document.parts(schemas) + [_OPEN] * keep_open)

    def _value(self, parts: list[Part]) -> Written:
        if not any("$ref" in part or "oneOf" in part for part in parts):  # `exclusive` looks through references
            return self._in_place(parts)
        key = tuple(dict.fromkeys(map(id, parts)))
        if key not in self._references:
            self._references[key] = parts, {"$ref": f"#/$defs/d{len(self._references)}"}
            self._undefined.append(self._references[key])
        return self._references[key][1]

    def _in_place(self, parts: list[Part]) -> Written:
        parts = self._document.resolved(parts)
        self._document.spend(4 + len(parts))
        if (at := first_choice(parts)) is None:
            return self._merged(parts)
        choices = branches(parts, at, self._document)
        if "oneOf" in parts[at]:
            choices = exclusive(choices, self._document)
        written = [schema for schema in self._choices(choices) if schema is not False]
        if len(written) > 1:
            return {} if {} in written else {"anyOf": written}
        return written[0] if written else False

    def _choices(self, choices: list[list[Part]]) -> list[Written]:
        """A decimal is a number, or a string with a pattern that may be past enforcing. The number then serves."""
        types = [values_of(parts, "type") for parts in choices]
        written = []
        for parts, own in zip(choices, types, strict=True):
            try:
                written.append(self._value(parts))
            except ValueError:
                if own != [["string"]] or [["number"]] not in types:
                    raise
        return written

    def _merged(self, parts: list[Part]) -> Written:
        types, values = intended_types(parts), listed_values(parts)
        if not types or values == {}:
            return False
        self._check(parts, types)
        rules: Part = {}
        if len(types) < len(TYPES):
            names = [name for name in types if name != "integer" or "number" not in types]
            rules["type"] = names if len(names) > 1 else names[0]
        if values is not None and self._can_spell(list(values.values())):
            rules["enum"] = list(values.values())
        keep_open = values is not None or any(part is _OPEN for part in parts)
        for own in (
            self._object(parts, keep_open) if "object" in types else {},
            self._array(parts, keep_open) if "array" in types else {},
            string_rules(parts, self._document) if "string" in types else {},
            number_rules(parts, self._document) if "integer" in types else {},
        ):
            further = rules.get("allOf", []) + own.get("allOf", [])
            rules |= own | ({"allOf": further} if further else {})
        if types == ["object"] and any(rules["properties"][key] is False for key in rules.get("required", ())):
            return False
        return rules

    def _check(self, parts: list[Part], types: list[str]) -> None:
        idle = {keyword for name, own in KEYWORDS_OF.items() if name not in types for keyword in own}
        for keyword in UNENFORCEABLE:
            if keyword not in idle and values_of(parts, keyword):
                self._document.cannot_enforce(f"the keyword {keyword}")

    def _can_spell(self, values: list[Any]) -> bool:
        self._document.spend(len(values))
        rounded = [value for value in values if isinstance(value, int | float) and not is_exact(value)]
        if rounded:
            self._document.cannot_enforce(f"the constant {brief(rounded[0])}, which has too many digits,")
        return not rounded

    def _array(self, parts: list[Part], keep_open: bool) -> Part:
        rules = counts(parts, "minItems", "maxItems")
        prefixes = [part.get("prefixItems", []) for part in parts]
        prefix = []
        for at in range(max(map(len, prefixes), default=0)):
            pairs = zip(parts, prefixes, strict=True)
            schemas = [own[at] if at < len(own) else part.get("items", True) for part, own in pairs]
            prefix.append(self._inner(schemas, keep_open))
        items = self._inner(values_of(parts, "items"), keep_open) if values_of(parts, "items") else {}
        if any(values_of(parts, "uniqueItems")) and rules.get("maxItems", 2) > 1:
            if self._mark_sets:
                first = prefix.pop(0) if prefix else items
                first = {"type": list(TYPES)} if first == {} else first  # llguidance would absorb the mark into {}
                prefix.insert(0, {"anyOf": [first, {"const": SET_MARK}]})
            else:
                rules["uniqueItems"] = True
        return rules | ({"prefixItems": prefix} if prefix else {}) | ({} if items == {} else {"items": items})

    def _object(self, parts: list[Part], keep_open: bool) -> Part:
        if not any(part.keys() & KEYWORDS_OF["object"] for part in parts):
            return {}
        keys, count = Keys(parts, self._document), counts(parts, "minProperties", "maxProperties")
        properties = {key: self._inner(keys.schemas_at(key), keep_open) for key in keys.listed}
        patterns = {}
        for pattern in keys.patterns:
            # llguidance holds a listed key to the pattern's schema as well.
            shared = any(map(keys.searcher(pattern), keys.listed))
            patterns[pattern] = self._inner(keys.schemas_under(pattern), keep_open or shared)
        enough = bool(patterns) or sum(each is not False for each in properties.values()) >= count.get(
            "minProperties", 0
        )
        if keys.closable and enough and not keep_open:
            others: Written = False
        else:
            others = self._inner(keys.other_schemas(), keep_open) if keys.other_schemas() else {}

        if names := self._names(parts):
            allowed, unlisted = names
            if isinstance(unlisted, list):
                if others is not False or patterns:
                    free = [key for key in unlisted if key not in properties]
                    properties |= {key: self._inner(keys.schemas_at(key), keep_open) for key in free}
                patterns, others = {}, False
            elif patterns or (others is not False and unlisted is None):
                self._document.cannot_enforce("propertyNames, with more than one rule for a key,")
            elif others is not False:
                patterns, others = {str(unlisted): others}, False
            properties = {key: schema if allowed(key) else False for key, schema in properties.items()}

        rules = {"properties": properties, "required": list(keys.required), "patternProperties": patterns}
        rules = {keyword: value for keyword, value in rules.items() if value}
        # An object that is open by its own word stays so if it is narrowed again.
        said = others != {} or bool(properties or patterns)
        return counted(rules | ({"additionalProperties": others} if said else {}), count)

    def _names(self, parts: list[Part]) -> tuple[Callable[[str], bool], list[str] | str | None] | None:
        """What `propertyNames` allows, if not all: a test, and the same as a list or one pattern if it can be."""
        schemas = values_of(parts, "propertyNames")
        rules = _as_dict(self._in_place([*self._document.parts(schemas), _STRING])) if schemas else {}
        choices = rules.get("anyOf", [rules])
        if all(each.keys() <= {"type", "enum"} and "enum" in each for each in choices):
            names = {name: None for each in choices for name in each["enum"] if isinstance(name, str)}
            return names.__contains__, list(names)
        if not rules.keys() <= {"type", "pattern", "minLength", "maxLength"}:
            self._document.cannot_enforce(f"propertyNames of {brief(schemas[0])}")
            return None
        patterns = [rules["pattern"]] if "pattern" in rules else []
        least, most = rules.get("minLength", 0), rules.get("maxLength", "")
        if least or most != "":
            patterns.append(f"^(?s:.{{{least},{most}}})$")
        if not patterns:
            return None

        def allowed(key: str) -> bool:
            fits = least <= len(key) and (most == "" or len(key) <= most)
            return fits and matches(key)

        matches = searcher(rules.get("pattern", ""))
        return allowed, patterns[0] if len(patterns) == 1 else None


def _as_dict(schema: Written) -> Part:
    return schema if isinstance(schema, dict) else {} if schema else NEVER
