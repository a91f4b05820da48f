"""`oneOf`, which a grammar can enforce only as an `anyOf` whose choices do not overlap."""

from collections.abc import Callable, Hashable, Iterator
from functools import cached_property

from canter.text.schema.document import Document
from canter.text.schema.keywords import (
    AS_IT_IS,
    Part,
    declared_types,
    intended_types,
    listed_values,
    stays_as_it_is,
    type_of,
)
from canter.text.schema.objects import Keys

_DEPTH = 4  # of nested objects that are searched for a difference
_PAIRS_A_STEP = 4

_Branching = Callable[[list[Part], int, Document], list[list[Part]]]


def first_choice(parts: list[Part]) -> int | None:
    return next((at for at, part in enumerate(parts) if "anyOf" in part or "oneOf" in part), None)


def disjoint_branches(parts: list[Part], at: int, document: Document) -> list[list[Part]]:
    """`_branches`, narrowed if need be so that what matches one choice of a `oneOf` matches no other.

    Objects are told apart by a key: a tag that has a default becomes required, or a key that another choice requires
    is left out.
    """
    choices = _branches(parts, at, document)
    if "oneOf" not in parts[at]:
        return choices
    forms = [list(_forms(choice, document, _branches)) for choice in choices]
    document.spend(sum(map(len, forms)) ** 2 // _PAIRS_A_STEP)
    narrowed = []
    for choice, own in zip(choices, forms, strict=True):
        rivals = [form for other in forms if other is not own for form in other]
        if all(form.apart_from(rivals) == [] for form in own):
            narrowed.append(choice)
            continue
        for form in _forms(choice, document, disjoint_branches):
            further = form.apart_from(rivals)
            if further is None:
                document.cannot_enforce("oneOf, whose choices may overlap,")
                return choices
            narrowed.append(form.parts + further)
    return narrowed


def _branches(parts: list[Part], at: int, document: Document) -> list[list[Part]]:
    """The parts, with each of the choices of one of them in its place."""
    (choices,) = parts[at].values()
    document.spend(len(choices) * len(parts))
    return [[*parts[:at], *document.parts([choice]), *parts[at + 1 :]] for choice in choices]


def _forms(parts: list[Part], document: Document, branches: _Branching) -> Iterator["_Form"]:
    """With every choice made, in each possible way."""
    pending = [parts]
    while pending:
        parts = document.resolved(pending.pop())
        if (at := first_choice(parts)) is None:
            yield _Form(parts, document)
        else:
            pending += branches(parts, at, document)[::-1]


class _Form:
    """Parts with no choice left in them."""

    def __init__(self, parts: list[Part], document: Document) -> None:
        self.parts, self._document = parts, document
        values = listed_values(parts)
        self._values: set[Hashable] | None = None if values is None else set(values)
        self._allowed = set(declared_types(parts))  # as a validator sees it
        if values is not None:
            self._allowed &= {type_of(value) for value in values.values()}
        self._written = self._allowed & set(intended_types(parts))  # in an answer
        self._inner: dict[str, list[_Form]] = {}

    @cached_property
    def _keys(self) -> Keys:
        return Keys(self.parts, self._document)

    def apart_from(self, rivals: list["_Form"]) -> list[Part] | None:
        """The further parts that keep an answer from matching any rival, if that can be done."""
        required: dict[str, None] = {}
        absent: dict[str, bool] = {}
        for rival in rivals:
            if self._excludes(rival, _DEPTH):
                continue
            if self._written & rival._allowed != {"object"}:
                return None
            optional = [key for key in self._keys.listed if key not in self._keys.required and key not in absent]
            tags = [key for key in optional if self._differs_at(key, rival, _DEPTH)]
            # A tag has one value. Any other key is required only if nothing else would do.
            fixed = [key for key in tags if [len(form._values or ()) for form in self._at(key)] == [1]]
            needed = [key for key in rival._keys.required if key not in self._keys.required and key not in required]
            if needed and not fixed:
                absent[needed[0]] = False
            elif tags:
                required[(fixed or tags)[0]] = None
            else:
                return None
        return [{"required": list(required), "properties": absent}] if required or absent else []

    def _excludes(self, rival: "_Form", depth: int) -> bool:
        """Whether no answer that is written for this form matches the rival."""
        if self._values is not None and rival._values is not None:
            return self._values.isdisjoint(rival._values)
        shared = self._written & rival._allowed
        if shared != {"object"} or not depth:
            return not shared
        return any(self._differs_at(key, rival, depth) for key in self._keys.required)

    def _differs_at(self, key: str, rival: "_Form", depth: int) -> bool:
        own, theirs = self._at(key), rival._at(key)
        self._document.spend(len(own) * len(theirs))
        return all(form._excludes(other, depth - 1) for form in own for other in theirs)

    def _at(self, key: str) -> list["_Form"]:
        if key not in self._inner:
            parts = self._document.parts(self._keys.schemas_at(key))
            parts += [AS_IT_IS] if stays_as_it_is(self.parts) else []
            self._inner[key] = list(_forms(parts, self._document, _branches))
        return self._inner[key]
