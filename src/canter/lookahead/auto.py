"""The default drafter. It learns what each source of guesses is worth and what rows cost, and buys what pays."""

import heapq
from collections import abc
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

from canter.decoding.sequence import Sequence
from canter.graph.batch import Tree
from canter.kernels.sampling import Choice
from canter.lookahead.drafter import Drafter
from canter.lookahead.jacobi import JacobiSettings, Window
from canter.lookahead.matches import LONGEST, ORDERS, Match, Matches
from canter.lookahead.pricing import Prices
from canter.lookahead.trees import Path, paths_of, tree_of, usable_prefixes

MOST_GUESSES = 15  # for one answer
MOST_PREDICTIONS = 20_000  # for one answer, after which the recycled ones are forgotten and learned again
RATE_MEMORY = 200  # outcomes that an acceptance rate is the average of
PRIOR_WEIGHT = 6  # outcomes that a kind's first chance counts as
CHEAP_WINDOW = 1.05  # the most that the Jacobi window may multiply a step's time by
EXPLORATION = 32  # every so many steps, a row more than seems worth it, to keep its price known
CROWD, DEAR = 8, 0.7  # past so many answers, once a row costs this much of an average one, drafting does not pay
_SURENESS = [min(length, 4) if length < 6 else length.bit_length() + 2 for length in range(LONGEST + 1)]


# Its chance until that has been learned, then which sources name it and how sure they are.
_Kind: TypeAlias = tuple[float, *tuple[Hashable, ...]]


class _State(NamedTuple):
    """All that the sources need to know of a text."""

    ending: tuple[int, ...]
    match: Match


@dataclass
class _Text:
    """What is kept for one answer. Which tokens were guessed shows, so no guess may come from another's text."""

    matches: Matches
    state: _State
    length: int  # of the answer's tokens that `state` has taken in
    sampled: bool
    window: Window | None = None
    predictions: dict[Hashable, int] = field(default_factory=dict)  # the likeliest token after a token, or after two


class Auto(Drafter):
    def __init__(self, jacobi: JacobiSettings) -> None:
        self._jacobi, self._prices, self._steps = jacobi, Prices(), 0
        self._resting = False
        self._texts: WeakKeyDictionary[Sequence, _Text] = WeakKeyDictionary()
        self._rates: dict[_Kind, tuple[float, int]] = {}  # how often right, and out of how many

    def propose(self, sequences: abc.Sequence[Sequence], rows: int, spare: int) -> list[Tree]:
        """Take guesses from the likeliest down, and keep as many as give the most expected tokens a second."""
        self._steps += 1
        self._prices.set_context(len(sequences[0].tokens))
        exploring = self._steps % EXPLORATION == 0
        self._resting = (
            len(sequences) > CROWD and not exploring and self._prices.growth(rows + min(spare, 1)) > 1 + DEAR / rows
        )
        if self._resting:
            return [Tree()] * len(sequences)
        bought: list[tuple[int, Path]] = []
        tokens, seconds, best, kept = float(rows), 1.0, float(rows), 0
        for index, path, chance in self._guesses(sequences):
            if len(bought) == spare:
                break
            bought.append((index, path))
            tokens, seconds = tokens + chance, seconds * self._prices.growth(rows + len(bought))
            if tokens / seconds > best:
                best, kept = tokens / seconds, len(bought)
            elif tokens / seconds < 0.97 * best or len(bought) > kept + 2:
                break
        paths: list[list[Path]] = [[] for _ in sequences]
        for index, path in bought[: kept + exploring]:
            paths[index].append(path)
        if len(sequences) == 1:
            paths[0] += self._window(sequences[0], rows + len(paths[0]), spare - len(paths[0]))
        return [tree_of(each) for each in paths]

    def observe(self, sequence: Sequence, tree: Tree, choices: abc.Sequence[Choice], path: abc.Sequence[int]) -> None:
        if self._resting:
            return
        text = self._text(sequence)  # which first holds the older predictions against the new tokens
        if len(text.predictions) > MOST_PREDICTIONS:
            text.predictions.clear()
        before, root = sequence.tokens[max(len(sequence.tokens) - len(path) - 3, 0)], sequence.tokens[-len(path) - 2]
        pairs = [(before, root)]
        for token, parent in zip(*tree, strict=True):
            pairs.append((pairs[parent + 1][1], token))
        for pair, choice in zip(pairs, choices, strict=True):
            text.predictions[pair] = text.predictions[pair[1]] = choice.likeliest
        if text.window:
            text.window.advance(root, dict(zip(paths_of(tree), choices, strict=True)))

    def timed(self, answers: int, rows: int, seconds: float) -> None:
        self._prices.learn(answers, rows, seconds)

    def _guesses(self, sequences: abc.Sequence[Sequence]) -> Iterator[tuple[int, Path, float]]:
        """Every answer's possible guesses, with the chance that each is reached and right, likeliest first."""
        texts, counts, order = [self._text(sequence) for sequence in sequences], [0] * len(sequences), count()
        forced = [tuple(sequence.cursor.forced) if sequence.cursor else () for sequence in sequences]
        heap: list[tuple[float, int, int, Path, _State]] = []

        def expand(index: int, path: Path, state: _State, chance: float) -> None:
            if len(path) >= sequences[index].guess_depth():
                return
            if len(path) < len(forced[index]) and path == forced[index][: len(path)]:
                rates = {forced[index][len(path)]: 0.95}  # the text is certain, though not how it is cut into tokens
            else:
                rates = {token: self._rate(kind) for token, kind in self._candidates(texts[index], state).items()}
            for token, rate in rates.items():
                if token not in sequences[index].job.end_tokens:
                    heapq.heappush(heap, (-chance * rate, next(order), index, (*path, token), state))

        for index, text in enumerate(texts):
            expand(index, (), text.state, 1.0)
        while heap:
            loss, _, index, path, state = heapq.heappop(heap)
            if counts[index] < MOST_GUESSES:
                counts[index] += 1
                yield index, path, -loss
                expand(index, path, _after(texts[index], state, path[-1]), -loss)

    def _candidates(self, text: _Text, state: _State) -> dict[int, _Kind]:
        """Tokens that may come next."""
        ending, (position, length) = state
        matched = text.matches.tokens[position] if length else None
        recycled, order = text.predictions.get(ending[-2:]), 2
        if recycled is None:
            recycled, order = text.predictions.get(ending[-1]), 1
        sureness = _SURENESS[length]
        found: dict[int, _Kind] = {}
        for ngram in text.window.pool.get(ending[-1], ()) if text.window else ():
            found[ngram[0]] = 0.2, "jacobi", text.sampled
        if recycled is not None:
            found[recycled] = 0.2, "recycled", text.sampled, min(sureness, 3), order
        if matched is not None:
            agreement = order == 2 and (1 if matched == recycled else -1)
            found[matched] = min(0.1 + 0.12 * sureness, 0.9), "matched", text.sampled, sureness, agreement
        return found

    def _rate(self, kind: _Kind) -> float:
        return self._rates.get(kind, kind)[0]

    def _text(self, sequence: Sequence) -> _Text:
        """Brought up to date. Every new token tests the candidates for it, whether or not they were bought."""
        tokens, text = sequence.tokens, self._texts.get(sequence)
        if text is None:
            matches, ending = Matches(tokens), tuple(tokens[-ORDERS[0] :])
            state = _State(ending, matches.following(Match(), ending))
            text = self._texts[sequence] = _Text(matches, state, len(tokens), sequence.job.sampling.temperature > 0)
        for position in range(text.length, len(tokens)):
            for token, kind in self._candidates(text, text.state).items():
                rate, seen = self._rates.get(kind, (kind[0], PRIOR_WEIGHT))
                self._rates[kind] = rate + ((token == tokens[position]) - rate) / (seen + 1), min(seen + 1, RATE_MEMORY)
            text.matches.add(text.state.ending, position)
            text.state, text.length = _after(text, text.state, tokens[position]), position + 1
        return text

    def _window(self, sequence: Sequence, rows: int, spare: int) -> list[Path]:
        """The Jacobi window's rows, if they are all but free."""
        size, price = self._jacobi.window * (self._jacobi.ngram - 1) - 1, 1.0
        for row in range(rows + 1, rows + min(size, spare) + 1):
            if (price := price * self._prices.growth(row)) > CHEAP_WINDOW:
                return []
        text = self._texts[sequence]
        text.window = text.window or Window(sequence, self._jacobi)
        columns = text.window.columns() if size <= spare else ()
        return [
            path
            for column in columns
            for path in usable_prefixes(column, sequence.guess_depth(), sequence.job.end_tokens)
        ]


def _after(text: _Text, state: _State, token: int) -> _State:
    ending = (*state.ending[1 - ORDERS[0] :], token)
    return _State(ending, text.matches.following(state.match, ending))
