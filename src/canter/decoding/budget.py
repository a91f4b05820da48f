"""Closing a model's reasoning once it has taken its share of tokens."""

import codecs
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from canter.decoding.constraints import Constraint, allows
from canter.decoding.grammar.vocabulary import TokenIndex
from canter.errors import RequestError
from canter.text.answer import AnswerFormat
from canter.text.channels import BODY, OPENING, Channels, Header
from canter.text.reasoning import Reasoning

_CONTINUATION = rb"\A[\x80-\xbf]{1,3}\Z"  # a token that holds only later bytes of a character
_LONGEST_HEADER = 256  # characters


class _Rule:
    """What all the copies of a budget share."""

    def __init__(self, tokens: int, tags: Reasoning, openers: Sequence[str], vocabulary: TokenIndex) -> None:
        self.tokens, self.tags, self.openers = tokens, tags, openers
        self.spell = vocabulary.spell
        self.longest = max(map(len, (tags.end, *openers)))
        self.spellings = vocabulary.spellings
        self.continuations = vocabulary.matching(_CONTINUATION)
        self.start = vocabulary.spell(tags.start)
        # The tokens that finish the end tag, by the part that has come, longest first. A tag that is one token is
        # always written as that token.
        lengths = range(len(tags.end)) if len(vocabulary.spell(tags.end)) > 1 else [0]
        self.closings = {tags.end[:length]: vocabulary.spell(tags.end[length:]) for length in reversed(lengths)}


@dataclass(frozen=True)
class _Progress:
    """How far the reasoning has got, as the answer's parser will see it."""

    opening: bool  # nothing but white space and part of the start tag has come
    reasoning: bool
    spent: int = 0  # tokens since the start tag
    tail: str = ""  # the last text, which may be part of a tag
    undecoded: bytes = b""  # part of a character
    has_opener: bool = False  # a tool call may have begun in the reasoning
    exits: tuple[str, ...] = ()  # the end tag has come, and one of these must follow

    def after(self, token: int, rule: _Rule) -> "_Progress":
        data = self.undecoded + rule.spellings[token]
        text, used = codecs.utf_8_decode(data, "replace", False)
        return self._after_text(text, data[used:], rule)

    def _after_text(self, text: str, undecoded: bytes, rule: _Rule) -> "_Progress":
        tail = self.tail + text
        reasoning, spent = self.reasoning, self.spent + self.reasoning
        if self.opening:
            tail = tail.lstrip()
            if tail.startswith(rule.tags.start):
                tail, reasoning = tail.removeprefix(rule.tags.start), True
            elif rule.tags.start.startswith(tail):
                return replace(self, spent=spent, tail=tail, undecoded=undecoded)
        return _Progress(
            opening=False,
            reasoning=reasoning and rule.tags.end not in tail,
            spent=spent,
            tail=tail[-rule.longest :],
            undecoded=undecoded,
            has_opener=self.has_opener or any(opener in tail for opener in rule.openers),
        )


@dataclass(frozen=True)
class _ChannelProgress(_Progress):
    """Any header may open reasoning, so a spent budget also holds the next one to text or a call."""

    headers: tuple[str, ...] = ()  # those, from the end tag on
    reopens: bool = True  # not under a grammar, where a header that comes later is part of a string

    def _after_text(self, text: str, undecoded: bytes, rule: _Rule) -> "_Progress":
        tail, reasoning, opening = self.tail + text, self.reasoning, self.opening
        spent = self.spent + (reasoning and rule.tags.end not in tail)
        exits = _rests(self.exits, text)
        while (marker := rule.tags.end if reasoning else BODY) in tail:
            before, _, tail = tail.partition(marker)
            if reasoning:
                reasoning, exits = False, _rests(self.headers, tail) if spent >= rule.tokens else ()
            elif opening:
                header = Header(before.rpartition(rule.tags.end)[2])
                reasoning, opening = header.reasons and not header.tool, self.reopens
        tail = tail[-_LONGEST_HEADER:]
        return replace(
            self, opening=opening, reasoning=reasoning, spent=spent, tail=tail, undecoded=undecoded, exits=exits
        )

    @staticmethod
    def start(channels: Channels, tools: Iterable[str], reopens: bool) -> "_ChannelProgress":
        headers = (channels.texts[0] + BODY, *map(channels.calls[0].format, tools))
        return _ChannelProgress(
            opening=reopens or not channels.begun,
            reasoning=channels.begun == "reasoning",
            headers=tuple(OPENING + header for header in headers),
            reopens=reopens,
        )


def _rests(choices: Iterable[str], text: str) -> tuple[str, ...]:
    """What is left of the choices that start with `text`, or nothing once one of them is complete."""
    rests = tuple(choice[len(text) :] for choice in choices if choice.startswith(text) or text.startswith(choice))
    return rests if all(rests) else ()


class ReasoningBudget:
    """A constraint that adds to another, or to none: once the budget is spent, only the end tag can come."""

    def __init__(self, rule: _Rule, progress: _Progress, inner: Constraint | None) -> None:
        self._rule, self._progress, self._inner = rule, progress, inner

    @staticmethod
    def around(
        inner: Constraint | None, tokens: int, answer_format: AnswerFormat, vocabulary: TokenIndex
    ) -> "ReasoningBudget":
        tags, tools = answer_format.reasoning, answer_format.tools
        if channels := answer_format.channels:
            rule = _Rule(tokens, Reasoning(channels.reasoning + BODY, channels.end), [], vocabulary)
            progress = _ChannelProgress.start(channels, tools.functions if tools else (), reopens=inner is None)
            return ReasoningBudget(rule, progress, inner)
        assert tags is not None
        rule = _Rule(tokens, tags, list(tools.format.openers) if tools and tools.functions else [], vocabulary)
        return ReasoningBudget(rule, _Progress(opening=not tags.begun, reasoning=tags.begun), inner)

    def copy(self) -> "ReasoningBudget":
        return ReasoningBudget(self._rule, self._progress, self._inner.copy() if self._inner else None)

    def mask(self) -> bytes | None:
        mask = self._inner.mask() if self._inner else None
        if self._progress.exits:
            wanted = list({self._rule.spell(text)[0] for text in self._progress.exits})
        elif self._spent():
            wanted = self._finishing_a_character() or (self._closing()[:1] if self._can_close() else [])
        else:
            return mask
        allowed = sum(1 << token for token in wanted if allows(mask, token))
        return allowed.to_bytes(-(-allowed.bit_length() // 8), "little") or mask

    def advance(self, token: int) -> None:
        if self._inner:
            self._inner.advance(token)
        if self._progress.opening or self._progress.reasoning or self._progress.exits:
            self._progress = self._progress.after(token, self._rule)

    def forced(self) -> Sequence[int]:
        if self._spent() and not self._progress.undecoded:
            return self._closing()
        return self._inner.forced() if self._inner else []

    def complete(self) -> bool:
        return self._inner is not None and self._inner.complete()

    def _spent(self) -> bool:
        return self._progress.reasoning and self._progress.spent >= self._rule.tokens

    def _can_close(self) -> bool:
        """Not while a grammar holds the model to a call, where the tag is out of place or would be part of a value.

        Only in a value could the start tag come next.
        """
        if self._inner is None or not self._progress.has_opener:
            return True
        trial = self._inner.copy()
        return _takes(trial, self._closing()) and not _takes(trial, self._rule.start)

    def _closing(self) -> list[int]:
        tail = "" if self._progress.undecoded else self._progress.tail
        return next(tokens for begun, tokens in self._rule.closings.items() if tail.endswith(begun))

    def _finishing_a_character(self) -> list[int]:
        """The tokens that add to a character which has been begun, and begin no other."""
        begun, spellings = self._progress.undecoded, self._rule.spellings
        return [token for token in self._rule.continuations if _is_sound(begun + spellings[token])] if begun else []


def _takes(constraint: Constraint, tokens: Sequence[int]) -> bool:
    try:
        for token in tokens:
            constraint.advance(token)
    except RequestError:
        return False
    return True


def _is_sound(data: bytes) -> bool:
    """Whether it is UTF-8, or the start of some."""
    try:
        codecs.utf_8_decode(data, "strict", False)
    except UnicodeDecodeError:
        return False
    return True
