"""Writing a schema again, in the terms that llguidance enforces.

An object that lists keys is closed to any other, or a model would invent keys until its tokens ran out. One schema
cannot be closed by itself, since an `allOf` or a `$ref` beside it may list more. So each value is written from all the
parts that apply to it: choices are moved outwards, and the plain rules that are left are merged. A combination that
holds a `$ref` is written once, as a definition, which is what makes cycles end.
"""

from collections import deque
from reprlib import repr as brief
from typing import Any

from canter.text.schema.choices import disjoint_branches, first_choice
from canter.text.schema.document import Document
from canter.text.schema.keywords import (
    AS_IT_IS,
    KEYWORDS_OF,
    NEVER,
    TYPES,
    UNENFORCEABLE,
    Part,
    counts,
    intended_types,
    listed_values,
    stays_as_it_is,
    values_of,
)
from canter.text.schema.numbers import is_exact, number_rules
from canter.text.schema.objects import Keys, Names, counted
from canter.text.schema.strings import string_rules

# llguidance has no `uniqueItems`. Such an array may begin with this value instead, whose key only a schema can spell,
# and so `canter.decoding.grammar.sets` can ask a grammar which arrays it must watch.
SET_MARK = {"\x7f": None}
_STRING: Part = {"type": ["string"]}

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

    def _inner(self, schemas: list[Any], as_it_is: bool) -> Written:
        return self._value(self._document.parts(schemas) + ([AS_IT_IS] if as_it_is else []))

    def _value(self, parts: list[Part]) -> Written:
        if not any("$ref" in part or "oneOf" in part for part in parts):  # a `oneOf` looks through them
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
        choices = disjoint_branches(parts, at, self._document)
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
        as_it_is = stays_as_it_is(parts)
        for own in (
            self._object(parts, as_it_is) if "object" in types else {},
            self._array(parts, as_it_is) if "array" in types else {},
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

    def _array(self, parts: list[Part], as_it_is: bool) -> Part:
        rules = counts(parts, "minItems", "maxItems")
        prefixes = [part.get("prefixItems", []) for part in parts]
        prefix = []
        for at in range(max(map(len, prefixes), default=0)):
            pairs = zip(parts, prefixes, strict=True)
            schemas = [own[at] if at < len(own) else part.get("items", True) for part, own in pairs]
            prefix.append(self._inner(schemas, as_it_is))
        items = self._inner(values_of(parts, "items"), as_it_is) if values_of(parts, "items") else {}
        if any(values_of(parts, "uniqueItems")) and rules.get("maxItems", 2) > 1:
            if self._mark_sets:
                first = prefix.pop(0) if prefix else items
                first = {"type": list(TYPES)} if first == {} else first  # llguidance would absorb the mark into {}
                prefix.insert(0, {"anyOf": [first, {"const": SET_MARK}]})
            else:
                rules["uniqueItems"] = True
        return rules | ({"prefixItems": prefix} if prefix else {}) | ({} if items == {} else {"items": items})

    def _object(self, parts: list[Part], as_it_is: bool) -> Part:
        if not any(part.keys() & KEYWORDS_OF["object"] for part in parts):
            return {}
        keys, count = Keys(parts, self._document), counts(parts, "minProperties", "maxProperties")
        names = self._names(parts)
        properties = {key: names.allow(key) and self._inner(keys.schemas_at(key), as_it_is) for key in keys.listed}
        patterns = {}
        for pattern in keys.patterns:
            shared = any(map(keys.searcher(pattern), keys.listed))  # llguidance holds such a key to both schemas
            patterns[pattern] = self._inner(keys.schemas_under(pattern), as_it_is or shared)

        possible = sum(schema is not False for schema in properties.values())
        has_enough_keys = bool(patterns) or possible >= count.get("minProperties", 0)
        others: Written = {}
        if keys.closable and has_enough_keys and not as_it_is:
            others = False
        elif schemas := keys.other_schemas():
            others = self._inner(schemas, as_it_is)

        # llguidance has no `propertyNames`, so the keys that are not listed become a list or a pattern.
        has_unlisted = others is not False or bool(patterns)
        if has_unlisted and names.listed is not None:
            unlisted = [key for key in names.listed if key not in properties and names.allow(key)]
            properties |= {key: self._inner(keys.schemas_at(key), as_it_is) for key in unlisted}
            patterns, others = {}, False
        elif has_unlisted and names.patterns and (patterns or names.patterns[1:]):
            self._document.cannot_enforce("propertyNames, with more than one rule for a key,")
        elif has_unlisted and names.patterns:
            patterns, others = {names.patterns[0]: others}, False

        rules: Part = {"properties": properties, "required": list(keys.required), "patternProperties": patterns}
        rules = {keyword: value for keyword, value in rules.items() if value}
        if others != {} or properties or patterns:  # so that an open object stays open if it is narrowed again
            rules["additionalProperties"] = others
        return counted(rules, count)

    def _names(self, parts: list[Part]) -> Names:
        schemas = values_of(parts, "propertyNames")
        rules = _as_dict(self._in_place([*self._document.parts(schemas), _STRING])) if schemas else {}
        if (names := Names.of(rules)) is None:
            self._document.cannot_enforce(f"propertyNames of {brief(schemas[0])}")
        return names or Names()


def _as_dict(schema: Written) -> Part:
    return schema if isinstance(schema, dict) else {} if schema else NEVER
