"""An estimate of the most work that one byte of an answer can cost llguidance.

The lexer takes a regex's derivative whole, and only then looks at its fuel. That is quadratic in two ways. Each part in
a run of optional ones lists all that can follow it, and each level of nesting copies the sequence that it starts with.
Either may lie in wait until mid-answer, on the engine's thread, so no trial can find them. Its parser is
likewise quadratic in a rule's choices, and in a run of rules that may match no text.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

_COPY = 32  # the steps that copying one node is worth, where listing one is a step
_PAIRS_A_STEP = 8  # of the choices in a rule
_REGEX_DEPTH = 64  # about the deepest that repeated groups can nest
_AT_LEAST_ONCE = re.compile(r"\+|[{~] *[1-9]")
_TOKEN = re.compile(
    r"""
      (?P<skip> (?:\s|(?:\#|//).*)++ (?=\|) | (?:\#|//).* | [ \t]+ )
    | (?P<json> %(?:json|regex|llguidance) \s* )
    | (?P<text> "(?:\\.|[^"\\])*+"i? | <[^<>\s]++> )
    | (?P<regex> /(?:\\.|[^/\\])++/[imslux]* )
    | (?P<defines> _?[A-Z][\w-]*+ ) [ \t]* (?:\.[ \t\d+-]*+)? :
    | (?P<name> \w[\w-]* )
    | (?P<repeat> [?*+] | \{[ \t\d,+]++\} | ~[ \t\d+]++\.\.[ \t\d+]++ )
    | (?P<end> \n(?:\s|(?:\#|//).*)*+ | \} )
    | (?P<sign> . )
    """,
    re.VERBOSE,
)


class _Part(NamedTuple):
    optional: bool = False  # it may match no text
    run: int = 0  # the optional parts that it ends with
    starts: int = 1  # the parts that it can begin with
    length: int = 1  # of its longest sequence


_NOTHING = _Part(optional=True, starts=0, length=0)
_Token = tuple[str, str]  # its kind and its text


def steps(lark: str) -> int:
    """Whatever is malformed is passed over, for llguidance to explain."""
    regexes: set[str] = set()
    definitions = _definitions(lark, regexes)
    uses = {name: [text for kind, text in tokens if kind == "name"] for name, tokens in definitions.items()}
    try:
        order = list(TopologicalSorter(uses).static_order())
    except CycleError as error:
        raise ValueError(f"the terminal {error.args[1][0][:80]} refers to itself") from None
    tally = _Tally()
    for name in order:
        if name in definitions:
            tally.define(name, definitions[name])
    return tally.steps + sum(map(_regex_steps, regexes))


def _regex_steps(regex: str) -> int:
    return len(regex) * (_marks(regex) + _COPY * min(regex.count("("), _REGEX_DEPTH))


def _marks(regex: str) -> int:
    """Each optional part needs one of these, so counting them is safe however the regex is spelled."""
    return sum(map(regex.count, "(?*{"))


def _definitions(lark: str, regexes: set[str]) -> dict[str, list[_Token]]:
    """The tokens of each terminal by its name, and of each other line by ":" and its place. Also fills `regexes`."""
    definitions: dict[str, list[_Token]] = defaultdict(list)
    tokens, at = definitions[":"], 0
    while match := _TOKEN.match(lark, at):
        kind, at = str(match.lastgroup), match.end()
        text = match[kind]
        if kind == "json":
            try:
                value, at = json.JSONDecoder().raw_decode(lark, at)
            except ValueError:
                break
            regexes.update(_patterns(value))
        elif kind == "regex":
            regexes.add(text)
        if kind in ("defines", "end"):
            tokens = definitions[text if kind == "defines" else f":{at}"]
            if tokens:  # an inline grammar can use a name again
                tokens.append(("sign", "|"))
        elif kind != "skip":
            tokens.append((kind, text))
    return definitions


def _patterns(value: Any) -> Iterator[str]:
    pending = [value]
    while pending:
        if isinstance(value := pending.pop(), list):
            pending += value
        elif isinstance(value, dict):
            pending += value.values()
            if isinstance(pattern := value.get("pattern"), str):
                yield pattern
            if isinstance(properties := value.get("patternProperties"), dict):
                yield from properties


class _Tally:
    """Adds up the steps of definitions, each given after the terminals that it uses."""

    def __init__(self) -> None:
        self.steps = 0
        self._terminals: dict[str, _Part] = {}
        self._in_rule = False

    def define(self, name: str, tokens: list[_Token]) -> None:
        self._in_rule = name.startswith(":")
        self._terminals[name] = self._choice(iter(tokens))

    def _choice(self, tokens: Iterator[_Token]) -> _Part:
        """Reads to the end of the group."""
        choices: list[list[_Part]] = [[]]
        negated = False
        for kind, text in tokens:
            parts = choices[-1]
            if text in (")", "]"):
                break
            if text in ("|", "&"):
                choices.append([])
            elif text == "~":
                negated = True
            elif kind == "repeat" and parts:
                self.steps += _COPY * parts[-1].length
                if not _AT_LEAST_ONCE.match(text):
                    parts[-1] = _optional(parts[-1])
            elif kind != "sign" or text in "([":
                part = self._part(kind, text, tokens)
                parts.append(_optional(part) if negated or text == "[" else part)
                negated = False
        if self._in_rule:
            self.steps += len(choices) ** 2 // _PAIRS_A_STEP
        sequences = [self._sequence(parts) for parts in choices]
        whole = _Part(
            run=max(sequence.run for sequence in sequences),
            starts=sum(sequence.starts for sequence in sequences),
            length=max(sequence.length for sequence in sequences),
        )
        return _optional(whole) if any(sequence.optional for sequence in sequences) else whole

    def _part(self, kind: str, text: str, tokens: Iterator[_Token]) -> _Part:
        if kind == "sign":
            return self._choice(tokens)
        if kind == "name":
            return self._terminals.get(text, _optional(_Part()))  # any rule may match no text
        if kind == "text" and not text.startswith('""'):
            return _Part(length=len(text))
        run = 1 + _marks(text)  # at worst, a regex is nothing but optional parts
        return _Part(optional=True, run=run, starts=run + text.count("|"), length=len(text))

    def _sequence(self, parts: list[_Part]) -> _Part:
        whole, leading = _NOTHING, 0
        for part in parts:
            self.steps += whole.run * part.starts + _COPY * leading
            leading = part.length if whole.optional else 0
            whole = _Part(
                optional=whole.optional and part.optional,
                run=part.run + (whole.run if part.optional else 0),
                starts=whole.starts + (part.starts if whole.optional else 0),
                length=whole.length + part.length,
            )
        return whole


def _optional(part: _Part) -> _Part:
    return part._replace(optional=True, run=max(part.run, 1))
