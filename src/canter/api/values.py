"""The kinds of value that an option may have. Each holds its option's help, and checks a value."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cache
from numbers import Integral, Real
from os import PathLike
from os.path import exists
from pathlib import Path
from reprlib import repr as brief
from typing import Any, get_type_hints

from canter.errors import RequestError

_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?) *(?:([KMGT])(I?))?B?")


@dataclass(frozen=True)
class Option:
    """An option whose value is checked where it is used."""

    help: str
    _: KW_ONLY
    default: Any = None

    def check(self, value: Any) -> Any:
        """The value in its plain form. The message of a `ValueError` goes on from the option's name."""
        return value

    def checked(self, name: str, value: Any) -> Any:
        try:
            return self.check(value)
        except ValueError as error:
            raise RequestError(f"{name} {error}", name) from None

    @property
    def values(self) -> str:
        """Its range in words, if it has one."""
        return ""

    @property
    def description(self) -> str:
        """The help, with the range and the default."""
        facts = [self.values, "" if self.default is None else f"default: {self.default}"]
        return f"{self.help} [{'; '.join(filter(None, facts))}]" if any(facts) else self.help


class Switch(Option):
    def check(self, value: Any) -> bool:
        if value not in (True, False):
            raise ValueError(f"must be true or false, not {brief(value)}")
        return bool(value)


class String(Option):
    def check(self, value: Any) -> str:
        if not isinstance(value, str):
            raise ValueError(f"must be a string, not {brief(value)}")
        return value


class Schema(Option):
    """A JSON Schema, or a pydantic model."""


class GrammarText(Option):
    """Lark or GBNF."""


@dataclass(frozen=True)
class Integer(Option):
    low: float = -math.inf
    high: float = math.inf

    def check(self, value: Any) -> int:
        if not is_integer(value):
            raise ValueError(f"must be an integer, not {brief(value)}")
        if not self.low <= int(value) <= self.high:
            raise ValueError(f"must be {self.values}, not {brief(value)}")
        return int(value)

    @property
    def values(self) -> str:
        if self.high < math.inf:
            return f"from {self.low} to {self.high}"
        return f"at least {self.low}" if self.low > -math.inf else ""


@dataclass(frozen=True)
class Number(Option):
    low: float
    high: float

    def check(self, value: Any) -> float:
        if isinstance(value, bool) or not isinstance(value, Real) or value < self.low or not value <= self.high:
            raise ValueError(f"must be a number {self.values}, not {brief(value)}")
        return float(value)

    @property
    def values(self) -> str:
        return f"from {self.low:g} to {self.high:g}"


@dataclass(frozen=True)
class OneOf(Option):
    choices: tuple[str, ...]

    def check(self, value: Any) -> str:
        if not isinstance(value, str) or value.lower() not in self.choices:
            raise ValueError(f"must be one of {', '.join(self.choices)}, not {brief(value)}")
        return value.lower()

    @property
    def values(self) -> str:
        return " | ".join(self.choices)


class ByteSize(Option):
    """Bytes, or a text such as "4GB"."""

    def check(self, value: Any) -> int:
        if isinstance(value, str):
            if not (match := _SIZE.fullmatch(value.strip().upper())):
                raise ValueError(f"must be a size such as 4GB or 512MiB, not {brief(value)}")
            amount, prefix, binary = match.groups()
            power = "KMGT".index(prefix) + 1 if prefix else 0
            value = int(float(amount) * (1024 if binary else 1000) ** power)
        return Integer(self.help, 1).check(value)


class ModelName(Option):
    """A path, or a hub id."""

    def check(self, value: Any) -> str | Path:
        if not isinstance(value, str | PathLike):
            raise ValueError(f"must be a string or a path, not {brief(value)}")
        return value if isinstance(value, str) else Path(value)


class File(ModelName):
    """A file that is there: its lack is better found now than after a download and a load."""

    def check(self, value: Any) -> Path:
        path = Path(super().check(value))
        if not exists(path):
            raise ValueError(f"names a file, and there is no {path!s:.300}")
        return path


class NamedModels(Option):
    """Paths or hub ids, each under a name."""

    def check(self, value: Any) -> dict[str, str | Path]:
        if not isinstance(value, Mapping):
            raise ValueError(f"must map names to paths or hub ids, not {brief(value)}")
        for name in value:
            if not (isinstance(name, str) and name.isprintable() and name.strip()):
                raise ValueError(f"must have printable text for each name, not {brief(name)}")
        return {name: ModelName(self.help).check(place) for name, place in value.items()}


class LoadedName(String):
    """One of the names that a load option gave."""


@dataclass(frozen=True)
class Strings(Option):
    """One string, or several."""

    most: int
    longest: int

    def check(self, value: Any) -> tuple[str, ...]:
        strings = (value,) if isinstance(value, str) else value
        if not isinstance(strings, Sequence) or not all(isinstance(string, str) for string in strings):
            raise ValueError(f"must be a string or a list of strings, not {brief(value)}")
        if len(strings) > self.most or any(len(string) > self.longest for string in strings):
            raise ValueError(f"takes {self.values}")
        if any("\ud800" <= character <= "\udfff" for string in strings for character in string):
            raise ValueError("is not valid Unicode: it has a lone surrogate")
        return tuple(string for string in strings if string)

    @property
    def values(self) -> str:
        return f"up to {self.most} strings of up to {self.longest} characters"


@dataclass(frozen=True)
class Biases(Option):
    """Token ids, each with a number or with minus infinity."""

    largest: float

    def check(self, value: Any) -> dict[int, float]:
        if not isinstance(value, Mapping):
            raise ValueError(f"must map token ids to numbers, not {brief(value)}")
        finite = Number(self.help, -self.largest, self.largest)
        biases = [bias if bias == -math.inf else finite.check(bias) for bias in value.values()]
        return dict(zip(_TOKEN_IDS.check(value), biases, strict=True))


class TokenIds(Option):
    """Their range is for the engine or the tokenizer to check."""

    def check(self, value: Any) -> list[int]:
        if isinstance(value, str | bytes) or not isinstance(value, Iterable):
            raise ValueError(f"must be a list of token ids, not {brief(value)}")
        ids = list(value)
        for token in ids:
            if not is_integer(token):
                raise ValueError(f"has {brief(token)}, which is not a token id")
        return [int(token) for token in ids]


_TOKEN_IDS = TokenIds("Token ids.")


def token_ids(name: str, value: Any) -> list[int]:
    ids: list[int] = _TOKEN_IDS.checked(name, value)
    return ids


def is_integer(value: object) -> bool:
    """The first test is only for speed, since a prompt has many."""
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))


@cache
def declared(group: type) -> dict[str, Option]:
    """The options of a `TypedDict` whose every key is annotated with one."""
    return {name: hint.__metadata__[0] for name, hint in get_type_hints(group, include_extras=True).items()}


def checked(group: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are set, in their plain forms. `None` leaves an option unset."""
    options = declared(group)
    for name in given:
        if name not in options:
            raise RequestError(f"{name} is not an option; the options are {', '.join(options)}", name)
    return {name: options[name].checked(name, value) for name, value in given.items() if value is not None}


def defaults(group: type) -> dict[str, Any]:
    return {name: option.default for name, option in declared(group).items()}
