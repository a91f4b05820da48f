"""A string's rules as a terminal for its bare text. llguidance has them only for text in JSON's quotes and escapes."""

import re
from itertools import accumulate

from canter.text.rules import ANY, BYTES, either, one_of
from canter.text.tools.schemas import Branch

_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_FORMATS = {"hostname": _HOSTNAME, "email": rf"{_ATOM}(\.{_ATOM})*@{_HOSTNAME}"}  # any other has become a pattern

_REGEX_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*+\]?|.", re.DOTALL)
_RANGE = re.compile(r"(?=(.)-\\?(.))", re.DOTALL)
_WIDE = re.compile(r"[<\n]|\[\^|.\[:|\\(?![dw])[a-zA-Z]")
_NEVER = "[a&&b]"


def bare_string(branch: Branch) -> str:
    """Unless the string `is_one_word`, this may also allow bytes that are not UTF-8."""
    conditions = [one_of(branch["enum"])] if "enum" in branch else []
    if "minLength" in branch or "maxLength" in branch:
        conditions.append(f"/(?s:.{{{branch.get('minLength', 0)},{branch.get('maxLength', '')}}})/")
    if "pattern" in branch:
        conditions.append(containing(branch["pattern"]))
    if "format" in branch:
        conditions.append(_regex(_FORMATS[branch["format"]]))
    conditions += map(bare_string, branch.get("allOf", ()))
    return f"({' & '.join(conditions)})" if conditions else ANY


def is_one_word(branch: Branch) -> bool:
    """True only if the string can hold no `<` and no line break, and so nothing that could end it early."""
    if "enum" in branch:
        return not any("<" in word or "\n" in word for word in branch["enum"])
    if "format" in branch or any(map(is_one_word, branch.get("allOf", ()))):
        return True
    tokens = _REGEX_TOKEN.findall(branch.get("pattern", ""))
    depths = accumulate((token == "(") - (token == ")") for token in tokens)
    has_choices = any(token == "|" and depth == 0 for token, depth in zip(tokens, depths, strict=True))
    anchored = tokens[:1] == ["^"] and tokens[-1:] == ["$"] and not has_choices
    return anchored and not any(map(_may_break, set(tokens)))


def _may_break(token: str) -> bool:
    """Whether one token of a regex might match `<` or a line break."""
    ranges = _RANGE.findall(token[1:-1]) if token.startswith("[") else []
    spans = any(first <= each <= last for first, last in ranges for each in "<\n")
    return token == "." or spans or _WIDE.search(token) is not None


def containing(pattern: str) -> str:
    """Text with a match somewhere in it. Where text precedes the match `^` fails, and where text follows `$` does."""
    tokens = _REGEX_TOKEN.findall(pattern)
    starts, ends = {"^", r"\A"} & {*tokens}, {"$", r"\z"} & {*tokens}
    choices = []
    for before in (False, True) if starts else (True,):
        for after in (False, True) if ends else (True,):
            failing = (starts if before else set()) | (ends if after else set())
            match = _regex("".join(_NEVER if token in failing else token for token in tokens))
            choices.append(f"{BYTES if before else ''} {match} {BYTES if after else ''}")
    return either(choices)


def _regex(pattern: str) -> str:
    from llguidance import regex_to_lark  # a launch needs no grammar

    return f"/(?:{regex_to_lark(pattern, use_ascii='dw')})/"
