"""Typed access to untrusted keys and values. Every complaint names the key and its file."""

import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from canter.errors import ModelError, UnsupportedError

T = TypeVar("T")
MOST_INTEGER = (1 << 31) - 1
MOST_ENTRIES = 1 << 16  # of a list, each of which becomes several objects
MOST_REAL = 1e30  # inside float32's range, as is its reciprocal


@dataclass(frozen=True)
class Metadata:
    """A null counts as absent, and a key that is absent and has no default is an error."""

    values: Mapping[str, Any]
    origin: str
    prefix: str = ""

    def __contains__(self, key: str) -> bool:
        return self.raw(key) is not None

    def raw(self, key: str) -> Any:
        value = self.values.get(self.prefix + key)
        if isinstance(value, list | np.ndarray) and len(value) > MOST_ENTRIES:
            raise ModelError(f"{self.prefix}{key} in {self.origin} has more than {MOST_ENTRIES:,} entries")
        return value.tolist() if isinstance(value, np.ndarray) else value

    def integer(self, key: str, default: int | None = None, *, least: int = 1, most: int = MOST_INTEGER) -> int:
        need = f"an integer from {least} to {most:,}"
        return self._checked(key, default, need, lambda value: type(value) is int and least <= value <= most)

    def real(
        self, key: str, default: float | None = None, *, least: float = 1 / MOST_REAL, most: float = MOST_REAL
    ) -> float:
        need = f"a number from {least:g} to {most:g}"
        return float(self._checked(key, default, need, lambda value: _is_number(value) and least <= value <= most))

    def reals(self, key: str, count: int) -> list[float]:
        return [each.real(key) for each in self.each(key, count)]

    def flag(self, key: str, default: bool) -> bool:
        return self._checked(key, default, "true or false", lambda value: value in (True, False))

    def text(self, key: str, default: str | None = None) -> str:
        return self._checked(key, default, "a string", lambda value: isinstance(value, str))

    def choice(self, key: str, *supported: T) -> T:
        """An option whose other values would need other code. The first is its default."""
        value = self.raw(key)
        if value is None:
            return supported[0]
        if value not in supported:
            raise UnsupportedError(f"{self.prefix}{key} = {reprlib.repr(value)} in {self.origin} is not supported")
        return supported[supported.index(value)]

    def require(self, options: Mapping[str, Any]) -> None:
        """Options that change the arithmetic, and the one value of each that is supported."""
        for key, value in options.items():
            self.choice(key, value)

    def section(self, key: str) -> dict[str, Any]:
        empty: dict[str, Any] = {}
        return self._checked(key, empty, "an object", lambda value: isinstance(value, dict))

    def nested(self, key: str) -> "Metadata":
        return Metadata(self.section(key), self.origin)

    def under(self, prefix: str) -> "Metadata":
        return replace(self, prefix=self.prefix + prefix)

    def updated(self, changes: Mapping[str, Any]) -> "Metadata":
        prefixed = {self.prefix + key: value for key, value in changes.items()}
        return replace(self, values={**self.values, **prefixed})

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Metadata":
        return self.updated({key: value for key, value in defaults.items() if key not in self})

    def each(self, key: str, count: int | None = None) -> list["Metadata"]:
        """A view for each element of a list, in which `key` is that element. A lone value stands for `count` alike."""
        value = self.raw(key)
        elements = value if isinstance(value, list) else [value] * (count or 1)
        if count is not None and len(elements) != count:
            raise ModelError(f"{self.prefix}{key} in {self.origin} has {len(elements)} entries, and needs {count}")
        return [Metadata({self.prefix + key: element}, self.origin, self.prefix) for element in elements]

    def _checked(self, key: str, default: T | None, need: str, valid: Callable[[Any], bool]) -> T:
        value: T | None = self.raw(key)
        if value is None:
            if default is None:
                raise ModelError(f"{self.origin} lacks the key {self.prefix}{key}")
            return default
        if not valid(value):
            raise ModelError(f"{self.prefix}{key} in {self.origin} must be {need}, not {reprlib.repr(value)}")
        return value


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)
