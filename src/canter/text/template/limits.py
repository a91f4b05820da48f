"""What one rendering of a template may spend, and what each operation would cost."""

import re
import string
import time
from collections.abc import Callable, ItemsView, Mapping, Sequence, ValuesView
from typing import Any

from canter.errors import ModelError

# Sizes are in characters. Each limit is a base, plus a multiple of the size of the conversation.
MAX_SECONDS = 2.0  # and as much again for each million characters
MAX_VALUE = 1 << 20
MAX_TOTAL = 1 << 26
_ITEM = 16  # what an item of a list or dict counts for
_MAX_INTEGER_BITS = 1 << 14


class Refusal(Exception):
    """A template cannot render these variables, though it may render others."""


def measure(value: Any, limit: float = float("inf")) -> int:
    """About how long `value` is when written out. It stops counting at `limit`, for parts may be shared many times."""
    size, pending = 0, [value]
    while pending and size <= limit:
        item = pending.pop()
        if isinstance(item, str):
            size += len(item)
        elif isinstance(item, int):
            size += item.bit_length() // 3
        elif isinstance(item, dict):
            size += 2 * _ITEM * len(item)
            pending += [*item, *item.values()]
        elif isinstance(item, (list, tuple, set, range, ItemsView, ValuesView, type({}.keys()))):
            size += _ITEM * len(item)
            pending += item
    return size


class RenderBudget:
    """Every value that a template makes is charged here, and the few that can dwarf their inputs are foreseen."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        given = measure(dict(variables))
        self._largest = MAX_VALUE + 8 * given
        self._left = MAX_TOTAL + 64 * given
        self._seconds = MAX_SECONDS * (1 + given / 1e6)
        self._deadline = time.thread_time() + self._seconds  # processor time, so a busy machine refuses nothing
        self._ticks = 0

    def tick(self, work: int = 0) -> None:
        self._ticks += 100 + work
        if self._ticks > 1000:  # reading the clock is a system call
            self._ticks = 0
            if time.thread_time() > self._deadline:
                raise ModelError(f"The chat template was stopped after running for {self._seconds:.0f} seconds.")

    def foresee(self, size: int) -> None:
        if size > min(self._largest, self._left):
            raise ModelError("The chat template was stopped for using too much memory.")

    def check(self, value: Any) -> None:
        self.foresee(measure(value, self._largest))

    def spend(self, size: int) -> None:
        self.foresee(size)
        self._left -= size
        self.tick(size)

    def charge(self, value: Any) -> Any:
        if isinstance(value, int) and value.bit_length() > _MAX_INTEGER_BITS:
            raise ModelError("The chat template was stopped for making too large a number.")
        self.spend(measure(value, self._largest))
        return value


def operator_cost(operator: str, left: Any, right: Any) -> int:
    if operator == "**" and isinstance(left, int) and isinstance(right, int):
        return left.bit_length() * right
    if operator == "*" and isinstance(left, int) != isinstance(right, int):
        return measure(right) * left if isinstance(left, int) else measure(left) * _count([right])
    if operator == "%" and isinstance(left, str):
        return _formatted(left, [right], percent=True)
    return 0


def call_cost(name: str, subject: Any, arguments: Sequence[Any]) -> int:
    """At most what a filter, or a method of a string, would make. Zero if that is never far more than it is given."""
    return _COSTS[name](subject, arguments) if name in _COSTS else 0


def _count(arguments: Sequence[Any]) -> int:
    return max((abs(argument) for argument in arguments if isinstance(argument, int)), default=0)


def _width(arguments: Sequence[Any]) -> int:
    return _count(arguments) + measure(list(arguments))


def _formatted(pattern: str, arguments: Sequence[Any], *, percent: bool = False) -> int:
    """Any number in the pattern may be a width."""
    if percent:
        computes_width = "*" in pattern
    else:
        computes_width = any("{" in (spec or "") for _, _, spec, _ in string.Formatter().parse(pattern))
    if computes_width:
        raise ModelError("The chat template was stopped for formatting with a computed width.")
    widths = [int(digits[:20]) for digits in re.findall(r"[^\D0]\d*", pattern)]
    fields = pattern.count("%") + pattern.count("{")
    return fields * (max(widths, default=0) + measure(list(arguments)))


def _replaced(text: Any, arguments: Sequence[Any]) -> int:
    strings = [str(argument) for argument in arguments[:2]]
    return max(str(text).count(old) * len(new) for old, new in (strings, strings[::-1]))  # keywords come in any order


def _joined(separator: Any, arguments: Sequence[Any]) -> int:
    return len(separator) * len(arguments[0]) + measure(arguments[0])


def _searched(text: Any, arguments: Sequence[Any]) -> int:
    """These compare each place in the text with the whole argument. Their cost is time."""
    return measure(text) * (measure(list(arguments)) // 256)


_COSTS: dict[str, Callable[[Any, Sequence[Any]], int]] = {
    "format": _formatted,
    "replace": _replaced,
    "join": _joined,
    "indent": lambda text, arguments: len(str(text).splitlines()) * _width(arguments) + _count(arguments),
    "batch": lambda _, arguments: _count(arguments) * measure(list(arguments)),
    "sum": lambda _, arguments: MAX_TOTAL**2 * any(isinstance(start, (list, tuple)) for start in arguments),
    **dict.fromkeys(["center", "ljust", "rjust", "zfill", "round"], lambda _, arguments: _count(arguments)),
    **dict.fromkeys(["strip", "lstrip", "rstrip", "trim", "rfind", "rindex", "rsplit", "rpartition"], _searched),
}
