"""Bounds on numbers. llguidance reads them as doubles, and writes them out through 64-bit integers."""

import math
from decimal import Decimal

from canter.text.schema.document import Document
from canter.text.schema.keywords import BOUNDS, Part, values_of

_LARGEST = 9_223_372_036_854_774_000  # just under 2**63
_SMALLEST = 1e-20  # each digit after the point is a level of nesting in a regex
_MOST_FOR_ONE_SIDE = 10**18 - 1_000  # a range with no other end is written up to the next power of ten


def number_rules(parts: list[Part], document: Document) -> Part:
    rules: Part = {}
    for keyword in BOUNDS:
        inwards = 1 if keyword.endswith("inimum") else -1
        bound = (max if inwards > 0 else min)(values_of(parts, keyword), default=-inwards * math.inf)
        if bound == -inwards * math.inf:
            continue
        beyond = abs(bound) > _LARGEST
        # A tool that is not strict keeps every value that it allows, sooner than have its range cut.
        if beyond and (document.lenient or bound * inwards > 0):
            document.cannot_enforce(f"a {keyword} of {Decimal(bound):.6g}")
            continue
        rules[keyword] = _writable(-inwards * _LARGEST if beyond else bound, inwards)
        opposite = "maximum" if inwards > 0 else "minimum"
        if bound * inwards > _MOST_FOR_ONE_SIDE:
            rules.setdefault(opposite, _writable(inwards * _LARGEST, -inwards))

    factors = [{"multipleOf": factor} for factor in dict.fromkeys(values_of(parts, "multipleOf"))]
    return rules | (factors[0] if factors else {}) | ({"allOf": factors[1:]} if factors[1:] else {})


def is_exact(number: float) -> bool:
    """Whether it is still the same number as a double, and as that double's shortest digits."""
    return abs(number) <= 2**53 or (abs(number) <= _LARGEST and number == float(number) == Decimal(repr(float(number))))


def _writable(bound: float, inwards: int) -> float:
    """The nearest bound that allows no more."""
    if 0 < abs(bound) < _SMALLEST:
        return inwards * _SMALLEST if bound * inwards > 0 else 0
    return bound if is_exact(bound) else int(math.nextafter(bound, inwards * math.inf))
