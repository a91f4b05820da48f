"""Reading GBNF, the grammar format of llama.cpp."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from reprlib import repr as brief

from canter.decoding.grammar.vocabulary import TokenIndex

Ranges = list[tuple[int, int]]  # in order, apart, and each with both its ends

_MAX_ITEMS = 200_000
_UNICODE = [(0, 0xD7FF), (0xE000, 0x10FFFF)]  # no text has a surrogate
_SPACE = r"(?:\s|\#[^\r\n]*+)*+"
_TOKEN = re.compile(
    rf"""{_SPACE} (?:
      (?P<defines> [\w-]++ ) [ \t]*+ ::=
    | (?P<name> [\w-]++ )
    | " (?P<text> (?:\\.|[^"\\])*+ ) "
    | \[ (?P<characters> (?:\\.|[^\]\\])*+ ) \]
    | (?P<tokens> !?<[^>]*+> )
    | (?P<repeat> [*+?] | \{{ \s*+ [0-9]++ \s*+ (?:, \s*+ [0-9]*+ \s*+)? \}} )
    | (?P<sign> [().|] )
    | (?P<end> \Z )
    | (?P<unknown> . )
    )""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|."
_ESCAPE = re.compile(_CHARACTER.removesuffix("|."), re.DOTALL)
_RANGE = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_ESCAPED = {"t": "\t", "r": "\r", "n": "\n"} | {sign: sign for sign in '\\"[]-'}
_REPEATS = {"*": "{0,}", "+": "{1,}", "?": "{0,1}"}


@dataclass(eq=False)
class Text:
    text: str


@dataclass(eq=False)
class Characters:
    """Any one of them."""

    ranges: Ranges


@dataclass(eq=False)
class Tokens:
    """Any one of them, by its id."""

    ranges: Ranges


@dataclass(eq=False)
class Repeat:
    item: "Node"
    least: int
    most: int | None


@dataclass(eq=False)
class Alternation:
    """A group or a rule. Each use of a rule is the same object."""

    sequences: list[list["Node"]] = field(default_factory=lambda: [[]])


Node = Text | Characters | Tokens | Repeat | Alternation


def parse(source: str, vocabulary: TokenIndex) -> Alternation:
    """The rule `root`. A rule runs until the next begins, so it may have line breaks where llama.cpp takes none."""
    rules: dict[str, Alternation] = {}
    defined: set[str] = set()
    groups: list[Alternation] = []  # a rule, and the groups that are open in it
    for kind, text in _tokens(source):
        if kind in ("defines", "end") and len(groups) > 1:
            raise ValueError("a ( is not closed")
        if kind == "end":
            break
        if kind == "defines":
            groups = [rules.setdefault(text, Alternation())]
            groups[0].sequences = [[]]  # the last definition counts
            defined.add(text)
            continue
        if not groups:
            raise ValueError(f"{brief(text)} comes before any rule")
        sequence = groups[-1].sequences[-1]
        match kind, text:
            case "name", _:
                sequence.append(rules.setdefault(text, Alternation()))
            case "text", _:
                sequence.append(_text(text))
            case "characters", _:
                sequence.append(_characters(text))
            case "tokens", _:
                sequence.append(_token_ids(text, vocabulary))
            case "repeat", _ if sequence:
                sequence.append(_repeat(sequence.pop(), text))
            case "sign", ".":
                sequence.append(Characters(_UNICODE))
            case "sign", "|":
                groups[-1].sequences.append([])
            case "sign", "(":
                groups.append(Alternation())
                sequence.append(groups[-1])
            case "sign", ")" if len(groups) > 1:
                groups.pop()
            case _:
                raise ValueError(f"{brief(text)} is out of place")
    if missing := [name for name in (*rules, "root") if name not in defined]:
        raise ValueError(f"the rule {brief(missing[0])} is not defined")
    return rules["root"]


def _tokens(source: str) -> Iterator[tuple[str, str]]:
    for count, match in enumerate(_TOKEN.finditer(source)):
        kind = str(match.lastgroup)
        if kind == "unknown":
            at = match.start(kind)
            line = source.count("\n", 0, at) + 1
            raise ValueError(f"line {line} cannot be read from {source[at : at + 20]!r}")
        if count > _MAX_ITEMS:
            raise ValueError(f"it is over the limit of {_MAX_ITEMS:,} items")
        yield kind, match[kind]


def _code(character: str) -> int:
    if len(character) == 1:
        return ord(character)
    if len(character) > 2:
        return int(character[2:], 16)
    if character[1] not in _ESCAPED:
        raise ValueError(f"{character!r} is not an escape")
    return ord(_ESCAPED[character[1]])


def _text(written: str) -> Text:
    return Text(_ESCAPE.sub(lambda match: chr(min(_code(match[0]), 0x110000)), written))


def _characters(written: str) -> Characters | Text:
    pairs = _RANGE.findall(written.removeprefix("^"))
    if not pairs:
        return Text("")  # as llama.cpp reads both [] and [^]
    ranges = [(_code(first), _code(last or first)) for first, last in pairs]
    excluded = ranges if written.startswith("^") else _without(_UNICODE, ranges)
    return Characters(_without(_UNICODE, excluded))


def _token_ids(written: str, vocabulary: TokenIndex) -> Tokens:
    """`<[7]>`, `<[7,10-20]>` or a token's own `<name>`. After `!`, any other token."""
    name = written.removeprefix("!")
    if re.fullmatch(r"<\[[0-9]+(-[0-9]+)?(,[0-9]+(-[0-9]+)?)*\]>", name):
        ranges = [(int(first), int(last or first)) for first, last in re.findall("([0-9]+)(?:-([0-9]+))?", name)]
    elif (token := vocabulary.spellings.tokenizer.token_id(name)) is not None:
        ranges = [(token, token)]
    else:
        raise ValueError(f"{brief(name)} is not one of this model's tokens")
    every = [(0, len(vocabulary.tokens) - 1)]
    excluded = ranges if written.startswith("!") else _without(every, ranges)
    ends = [(token, token) for token in vocabulary.end_tokens]  # which may come only once the grammar is matched
    return Tokens(_without(every, excluded + ends))


def _repeat(item: Node, written: str) -> Repeat:
    first, comma, last = _REPEATS.get(written, written).strip("{}").partition(",")
    least = int(first)
    most = int(last) if last.strip() else None if comma else least
    if most is not None and most < least:
        raise ValueError(f"{brief(written)} has its least count last")
    return Repeat(item, least, most)


def _without(whole: Ranges, excluded: Iterable[tuple[int, int]]) -> Ranges:
    """`excluded` may overlap, in any order. A range that runs backwards is empty."""
    gaps = sorted((first, last) for first, last in excluded if first <= last)
    left = []
    for start, end in whole:
        for first, last in gaps:
            if start < first and start <= end:
                left.append((start, min(first - 1, end)))
            start = max(start, last + 1)
        if start <= end:
            left.append((start, end))
    return left
