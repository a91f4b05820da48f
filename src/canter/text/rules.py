"""Writing grammars in llguidance's dialect of Lark.

Its lexer is greedy and never backs up, so free text and the marker that ends it must be one terminal.
"""

import json
from collections.abc import Iterable

ANY = "/(?s:.*)/"
SPACES = r"/[\s\x1c-\x1f]*/"  # Python, and so the parser, counts four more characters as white space
NOTHING = "/[a&&b]/"
# Under a `~`, this lets llguidance see at once that no text is left. With `ANY` it would search, and might give up.
BYTES = f"(~{NOTHING})"
MAX_SOURCE = 4_000_000  # characters


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def either(choices: Iterable[str]) -> str:
    return f"({' | '.join(choices)})"


def one_of(texts: Iterable[str]) -> str:
    literals = [json.dumps(text, ensure_ascii=False) for text in texts]
    return literals[0] if len(literals) == 1 else either(literals)


def without(*terminals: str) -> str:
    """A terminal for any text that contains none of these."""
    return f"({ANY} & ~({BYTES} {either(terminals)} {BYTES}))"


def check_size(characters: int) -> None:
    if characters > MAX_SOURCE:
        raise ValueError(f"its grammar is over the limit of {MAX_SOURCE:,} characters")


class Rules:
    """Names the parts of one grammar."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}  # by kind and body
        self._lines: list[str] = []
        self._count = 0
        self._size = 0

    def rule(self, body: str) -> str:
        return self._name("rule", body)

    def terminal(self, body: str) -> str:
        return self._name("TERMINAL", body)

    def declare(self, kind: str = "rule") -> str:
        """A name to `define` later, for a rule that leads back to itself."""
        self._count += 1
        return f"{kind}_{self._count}"

    def define(self, name: str, body: str) -> None:
        self._size += len(body)
        check_size(self._size)
        self._lines.append(f"{name}: {body}")

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def _name(self, kind: str, body: str) -> str:
        key = f"{kind} {body}"
        if key not in self._names:
            self._names[key] = self.declare(kind)
            self.define(self._names[key], body)
        return self._names[key]
