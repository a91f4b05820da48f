"""What several parts say, together, of an object's keys."""

from collections.abc import Callable
from functools import cache
from itertools import combinations
from math import inf
from reprlib import repr as brief
from typing import Any

from canter.text.schema.document import Document
from canter.text.schema.keywords import Part, values_of
from canter.text.schema.strings import searcher, without_look_around

_MOST_OPTIONAL = 8  # keys whose subsets are written out


class Keys:
    def __init__(self, parts: list[Part], document: Document) -> None:
        self._parts, self._document = parts, document
        self.searcher: Callable[[str], Callable[[str], bool]] = cache(searcher)
        self.required = dict.fromkeys(key for keys in values_of(parts, "required") for key in keys)
        properties = [pair for listed in values_of(parts, "properties") for pair in listed.items()]
        self.listed = dict.fromkeys(key for key, _ in properties) | self.required
        patterns = dict.fromkeys(pattern for listed in values_of(parts, "patternProperties") for pattern in listed)
        self.patterns = [pattern for pattern in patterns if without_look_around(pattern) == [pattern]]
        self._loose = len(self.patterns) < len(patterns)  # some keys' rules are unknown, so any other key must pass
        if self._loose:
            document.cannot_enforce(f"patternProperties with look-around, in {brief(list(patterns))},")
        describes = bool(self.patterns) or any(schema is not False for _, schema in properties)
        # Whether the schema describes some keys, and has no word on the rest.
        self.closable = describes and not self._loose and not values_of(parts, "additionalProperties")

    def schemas_at(self, key: str) -> list[Any]:
        """All that the key's value must match."""
        self._document.spend(len(self._parts) * (1 + len(self.patterns)))
        matched = [pattern for pattern in self.patterns if self.searcher(pattern)(key)]
        schemas = []
        for part in self._parts:
            own = [part["properties"][key]] if key in part.get("properties", ()) else []
            own += [part["patternProperties"][each] for each in matched if each in part.get("patternProperties", ())]
            schemas += own or self._others([part])
        return schemas

    def schemas_under(self, pattern: str) -> list[Any]:
        """The same, for a key that is not listed and matches only this pattern."""
        self._document.spend(len(self._parts))
        schemas = []
        for part in self._parts:
            own = part.get("patternProperties", {})
            schemas += [own[pattern]] if pattern in own else self._others([part])
        return schemas

    def other_schemas(self) -> list[Any]:
        """The same, for any other key."""
        return self._others(self._parts)

    def _others(self, parts: list[Part]) -> list[Any]:
        return [] if self._loose else values_of(parts, "additionalProperties")


class Names:
    """The keys that `propertyNames` allows: those that are listed, if any are, and that match all the patterns."""

    def __init__(
        self, listed: dict[str, None] | None = None, pattern: str = "", least: int = 0, most: float = inf
    ) -> None:
        self.listed = listed
        self.patterns = [pattern] if pattern else []
        if least or most < inf:
            self.patterns.append(f"^(?s:.{{{least},{most if most < inf else ''}}})$")
        self._matches = searcher(pattern) if pattern else None
        self._least, self._most = least, most

    @staticmethod
    def of(rules: Part) -> "Names | None":
        """From a string's schema that has been narrowed. None if it has any other kind of rule."""
        choices = rules.get("anyOf", ())
        if choices and all(each.keys() == {"type", "enum"} for each in choices):
            return Names(dict.fromkeys(name for each in choices for name in each["enum"]))
        if not rules.keys() <= {"type", "enum", "pattern", "minLength", "maxLength"}:
            return None
        listed = dict.fromkeys(rules["enum"]) if "enum" in rules else None
        return Names(listed, rules.get("pattern", ""), rules.get("minLength", 0), rules.get("maxLength", inf))

    def allow(self, key: str) -> bool:
        if self.listed is not None and key not in self.listed:
            return False
        return self._least <= len(key) <= self._most and (self._matches is None or self._matches(key))


def counted(rules: Part, count: Part) -> Part:
    """An object's rules with `minProperties` and `maxProperties`, which llguidance takes only if no key is optional."""
    possible = [key for key, schema in rules.get("properties", {}).items() if schema is not False]
    optional = [key for key in possible if key not in rules.get("required", ())]
    count = dict(count)
    if count.get("minProperties", 0) <= len(possible) - len(optional):
        count.pop("minProperties", None)
    closed = rules.get("additionalProperties") is False and "patternProperties" not in rules
    if closed and count.get("maxProperties", 0) >= len(possible):
        count.pop("maxProperties", None)
    if not count or not 0 < len(optional) <= _MOST_OPTIONAL:
        return rules | count
    subsets = [subset for size in range(len(optional) + 1) for subset in combinations(optional, size)]
    choices = [
        {"required": list(present), "properties": {key: False for key in optional if key not in present}}
        for present in subsets
    ]
    return rules | count | {"allOf": [{"anyOf": choices}]}
