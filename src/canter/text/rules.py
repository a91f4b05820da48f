"""Writing grammars in llguidance's dialect of Lark.

Its lexer is greedy and never backs up, so free text and the marker that ends it must be one terminal.
"""

import json
from collections.abc import Iterable

ANY = "/(?s:.*)/"
MAX_SOURCE = 4_000_000  # characters


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def without(marker: str) -> str:
    """A terminal for any text that does not contain `marker`."""
    return f"({ANY} & ~({ANY} {literal(marker)} {ANY}))"


def either(choices: Iterable[str]) -> str:
    return f"({' | '.join(choices)})"


def check_size(characters: int) -> None:
    if characters > MAX_SOURCE:
        raise ValueError(f"its grammar is over the limit of {MAX_SOURCE:,} characters")


class Rules:
    """Names the parts of one grammar."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._size = 0

    def rule(self, body: str) -> str:
        return self._name("rule", body)

    def terminal(self, body: str) -> str:
        return self._name("TERMINAL", body)

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *(f"{name}: {body}" for body, name in self._names.items())])

    def _name(self, kind: str, body: str) -> str:
        self._size += len(body)
        check_size(self._size)
        return self._names.setdefault(body, f"{kind}_{len(self._names)}")
