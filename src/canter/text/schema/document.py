"""A caller's schema, read as lists of parts that a value must all match."""

import json
from collections.abc import Iterable, Iterator, Mapping
from reprlib import repr as brief
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from canter.text.schema.keywords import FORMS, NEVER, Part, modernized

MAX_SUBSCHEMAS = 50_000
_STEPS_A_SUBSCHEMA = 20  # combining subschemas reads each of them several times
_ROOT = "https://schema.invalid/"  # the address that a relative `$id` is joined to. Nothing is ever fetched.


class Document:
    """A part is a schema's plain rules, or else one `anyOf`, one `oneOf`, or one `$ref` that holds its target.

    The same schema always gives the same objects, so their identities can name a combination of parts.
    """

    def __init__(self, schema: Mapping[str, Any], lenient: bool) -> None:
        self.root = json.loads(json.dumps(dict(schema)))  # which leaves only JSON's own types, and no cycle
        self.lenient = lenient
        self.left_out: dict[str, None] = {}
        self._steps = 0
        self._parts: dict[int, tuple[Any, list[Part]]] = {}  # with the schema, so that its identity is not reused
        self._references: dict[int, Part] = {}  # by the identity of their target
        self._named: dict[str, Any] = {_ROOT: self.root}  # by `$id` or `$anchor`
        self._bases: dict[int, str] = {}  # the address that each `$ref` is relative to
        self._index()

    def cannot_enforce(self, rule: str) -> None:
        """If this returns, the caller leaves the rule out."""
        if not self.lenient:
            raise ValueError(f"{rule} cannot be enforced")
        self.left_out[rule] = None

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MAX_SUBSCHEMAS * _STEPS_A_SUBSCHEMA or len(self._parts) > MAX_SUBSCHEMAS:
            raise ValueError(f"it is too large: over the limit of {MAX_SUBSCHEMAS:,} subschemas, once combined")

    def parts(self, schemas: Iterable[Any]) -> list[Part]:
        parts = [part for schema in schemas for part in self._split(schema)]
        self.spend(1 + len(parts))
        return list({id(part): part for part in parts}.values())

    def resolved(self, parts: list[Part]) -> list[Part]:
        """With the parts of each `$ref`'s target in its place."""
        found: dict[int, Part] = {}
        pending = parts[::-1]
        while pending:
            part = pending.pop()
            if id(part) not in found and "$ref" in part:
                inner = self.parts([part["$ref"]])
                if any(each is part for each in inner):
                    self.cannot_enforce("a $ref to itself, which no text can match,")
                pending += inner[::-1]
            found.setdefault(id(part), part)
        return [part for part in found.values() if "$ref" not in part]

    def _split(self, schema: Any) -> list[Part]:
        if isinstance(schema, bool):
            return [] if schema else [NEVER]
        if not isinstance(schema, dict):
            self.cannot_enforce(f"{brief(schema)}, which is not a schema,")
            return []
        if id(schema) not in self._parts:
            self._parts[id(schema)] = schema, list(self._read(schema))
        return self._parts[id(schema)][1]

    def _read(self, schema: dict[str, Any]) -> Iterator[Part]:
        """In the schema's own order, which is then the order of an object's properties."""
        rules = {}
        for keyword, value in modernized(schema).items():
            if keyword in FORMS and FORMS[keyword](value):
                rules[keyword] = value
            elif keyword in FORMS:
                self.cannot_enforce(f"{keyword} of {brief(value)}")
        plain = {key: value for key, value in rules.items() if key not in ("$ref", "allOf", "anyOf", "oneOf")}
        for keyword, value in rules.items():
            if keyword == "$ref":
                target = self._target(value, self._bases[id(schema)])
                yield self._references.setdefault(id(target), {"$ref": target})
            elif keyword == "allOf":
                yield from self.parts(value)
            elif keyword in ("anyOf", "oneOf"):
                yield {keyword: value}
            elif keyword == "properties":
                yield plain
        if plain and "properties" not in plain:
            yield plain

    def _index(self) -> None:
        draft_4 = "draft-04" in str(self.root.get("$schema"))  # which spells `$id` as `id`
        pending: list[tuple[Any, str]] = [(self.root, _ROOT)]
        while pending:
            value, base = pending.pop()
            if isinstance(value, dict):
                if isinstance(name := value.get("$id", value.get("id") if draft_4 else None), str):
                    address = urljoin(base, name).removesuffix("#")
                    self._named.setdefault(address, value)
                    base = urldefrag(address).url
                if isinstance(anchor := value.get("$anchor"), str):
                    self._named[f"{base}#{anchor}"] = value
                if "$ref" in value:
                    self._bases[id(value)] = base
                value = value.values()
            pending += [(inner, base) for inner in value if isinstance(inner, dict | list)]

    def _target(self, reference: str, base: str) -> Any:
        address, _, fragment = reference.partition("#")
        address = urljoin(base, address) if address else base
        try:
            if fragment and not fragment.startswith("/"):
                return self._named[f"{address}#{fragment}"]
            target = self._named[address]
            for step in unquote(fragment).split("/")[1:]:
                target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            self.cannot_enforce(f"the $ref {reference[:200]!r}, which is not in the schema,")
            return True
        return target
