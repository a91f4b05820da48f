"""Keeps a control token's name as text where a user wrote it, through any template.

A secret mark goes inside each name that the user wrote, so the names that are still whole after rendering are the
template's own. Those are swapped for aliases, which a second encoder knows in place of the names.
"""

import re
import secrets
from collections.abc import Callable, Iterable, Mapping

import tokenizers


class _Names:
    """Finds any of a set of strings. One regular expression for thousands of them would be slow to compile."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = frozenset(names)
        self._lengths = sorted({len(name) for name in self._names}, reverse=True)
        self._start = re.compile("|".join({re.escape(name[:2]) for name in self._names}) or "(?!)")

    def replace(self, text: str, change: Callable[[str], str]) -> str:
        parts, done, position = [], 0, 0
        while match := self._start.search(text, position):
            start = match.start()
            position = start + 1
            for length in self._lengths:
                if (name := text[start : start + length]) in self._names:
                    parts += [text[done:start], change(name)]
                    done = position = start + len(name)
                    break
        return "".join(parts) + text[done:]


class Quoting:
    def __init__(self, added: Mapping[int, tokenizers.AddedToken]) -> None:
        self._added = added
        self._controls = {entry.content: token for token, entry in added.items() if entry.special}
        self._mark = str(secrets.randbits(128))  # digits come through JSON, repr and changes of case
        self._whole = _Names(self._controls)
        # A template may supply the closing bracket, as in <function=NAME>.
        self._begun = _Names(name[:-1] if len(name) > 3 else name for name in self._controls)

    def quote(self, text: str) -> str:
        return self._begun.replace(text, lambda name: name[0] + self._mark + name[1:])

    def unquote(self, text: str) -> str:
        return text.replace(self._mark, "")

    def encode(self, text: str, encoder: tokenizers.Tokenizer) -> list[int]:
        aliases: dict[str, int] = {}
        secret = secrets.token_hex(16)

        def alias(name: str) -> str:
            aliases[spelling := f"\ue000{secret}{self._controls[name]}\ue000"] = self._controls[name]
            return spelling

        text = self.unquote(self._whole.replace(text, alias))
        known = aliases | {entry.content: token for token, entry in self._added.items() if not entry.special}
        second = tokenizers.Tokenizer(encoder.model)  # shared, not copied
        second.normalizer, second.pre_tokenizer = encoder.normalizer, encoder.pre_tokenizer
        second.add_tokens([self._respell(token, spelling) for spelling, token in known.items()])
        meaning = {second.token_to_id(spelling): token for spelling, token in known.items()}

        tokens: list[int] = []
        for token in second.encode_batch_fast([text], add_special_tokens=False)[0].ids:
            if token in meaning:
                tokens.append(meaning[token])
            elif token in self._added and self._added[token].special:  # the merges themselves spelled a control
                name = self._added[token].content
                tokens += [part.id for character in name for part in encoder.model.tokenize(character)]
            else:
                tokens.append(token)
        return tokens

    def _respell(self, token: int, spelling: str) -> tokenizers.AddedToken:
        entry = self._added[token]
        normalized = entry.normalized and not entry.special
        return tokenizers.AddedToken(spelling, lstrip=entry.lstrip, rstrip=entry.rstrip, normalized=normalized)
