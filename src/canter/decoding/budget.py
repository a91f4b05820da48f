"""Closing a model's reasoning once it has taken its share of tokens."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass, replace

from canter.decoding.constraints import Constraint, allows
from canter.decoding.grammar.vocabulary import TokenIndex
from canter.errors import RequestError
from canter.text.answer import AnswerFormat
from canter.text.reasoning import Reasoning

_CONTINUATION = rb"\A[\x80-\xbf]{1,3}\Z"  # a token that holds only later bytes of a character


class _Rule:
    """What all the copies of a budget share."""

    def __init__(self, tokens: int, tags: Reasoning, openers: Sequence[str], vocabulary: TokenIndex) -> None:
        self.tokens, self.tags, self.openers = tokens, tags, openers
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

    def after(self, token: int, rule: _Rule) -> "_Progress":
        data = self.undecoded + rule.spellings[token]
        text, used = codecs.utf_8_decode(data, "replace", False)
        tail, undecoded = self.tail + text, data[used:]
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


class ReasoningBudget:
    """A constraint that adds to another, or to none: once the budget is spent, only the end tag can come."""

    def __init__(self, rule: _Rule, progress: _Progress, inner: Constraint | None) -> None:
        self._rule, self._progress, self._inner = rule, progress, inner

    @staticmethod
    def around(
        inner: Constraint | None, tokens: int, answer_format: AnswerFormat, vocabulary: TokenIndex
    ) -> "ReasoningBudget":
        tags, tools = answer_format.reasoning, answer_format.tools
        assert tags is not None
        rule = _Rule(tokens, tags, list(tools.format.openers) if tools and tools.functions else [], vocabulary)
        return ReasoningBudget(rule, _Progress(opening=not tags.begun, reasoning=tags.begun), inner)

    def copy(self) -> "ReasoningBudget":
        return ReasoningBudget(self._rule, self._progress, self._inner.copy() if self._inner else None)

    def mask(self) -> bytes | None:
        mask = self._inner.mask() if self._inner else None
        if not self._spent():
            return mask
        wanted = self._finishing_a_character() or (self._closing()[:1] if self._can_close() else [])
        allowed = sum(1 << token for token in wanted if allows(mask, token))
        return allowed.to_bytes(-(-allowed.bit_length() // 8), "little") or mask

    def advance(self, token: int) -> None:
        if self._inner:
            self._inner.advance(token)
        if self._progress.opening or self._progress.reasoning:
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
