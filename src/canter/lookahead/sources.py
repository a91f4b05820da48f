"""The tokens that may come next in one answer, by every source, and how often each kind of them has been right."""

from collections.abc import Hashable
from typing import NamedTuple, TypeAlias

from canter.decoding.sequence import Sequence
from canter.lookahead.jacobi import Window
from canter.lookahead.matches import LONGEST, ORDERS, Matches, SuffixMatch
from canter.lookahead.network import Beliefs
from canter.lookahead.trees import Path

MOST_PREDICTIONS = 20_000  # for one answer, after which the recycled ones are forgotten and learned again
RATE_MEMORY = 200  # outcomes that an acceptance rate is the average of
PRIOR_WEIGHT = 6  # outcomes that a kind's first chance counts as
BELIEF_BANDS = 8
_SURENESS = [min(length, 4) if length < 6 else length.bit_length() + 2 for length in range(LONGEST + 1)]

# Its chance until that has been learned, then which sources name it and how sure they are.
Kind: TypeAlias = tuple[float, *tuple[Hashable, ...]]


class Rates:
    """All that outlives a request. Which tokens were guessed shows, so no guess may come from another's text."""

    def __init__(self) -> None:
        self._rates: dict[Kind, tuple[float, int]] = {}  # how often right, and out of how many

    def __len__(self) -> int:
        return len(self._rates)

    def of(self, kind: Kind) -> float:
        return self._rates.get(kind, kind)[0]

    def learn(self, kind: Kind, outcome: float) -> None:
        rate, seen = self._rates.get(kind, (kind[0], PRIOR_WEIGHT))
        self._rates[kind] = rate + (outcome - rate) / (seen + 1), min(seen + 1, RATE_MEMORY)


class Spot(NamedTuple):
    """All that the sources need to know of a text."""

    ending: tuple[int, ...]
    match: SuffixMatch


class GuessSources:
    def __init__(self, sequence: Sequence, rates: Rates) -> None:
        self._tokens, self._rates = sequence.tokens, rates
        self.sampled = sequence.job.sampling.temperature > 0
        self.window: Window | None = None
        self.predictions: dict[Hashable, int] = {}  # the likeliest token after a token, or after two
        self.beliefs: dict[Path, Beliefs] = {}  # a network's, after each path from `spot`
        self._matches, ending = Matches(self._tokens), tuple(self._tokens[-ORDERS[0] :])
        self.spot = Spot(ending, self._matches.following(SuffixMatch(), ending))
        self._length = len(self._tokens)  # that `spot` has taken in

    def update(self) -> None:
        """Take in the answer's new tokens. Each tests the candidates for it, whether or not they were bought."""
        start = self._length
        if start == len(self._tokens):
            return
        for position in range(start, len(self._tokens)):
            actual, candidates = self._tokens[position], self.from_text(self.spot)
            tested = list(candidates.items())
            if self.beliefs and (path := tuple(self._tokens[start:position])) in self.beliefs:
                tested += self._with_beliefs(candidates, self.spot, path).items()
            for token, kind in tested:
                self._rates.learn(kind, token == actual)
            self._matches.add(self.spot.ending, position)
            self.spot = self.after(self.spot, actual)
        self._length = len(self._tokens)
        self.beliefs.clear()
        if len(self.predictions) > MOST_PREDICTIONS:
            self.predictions.clear()

    def after(self, spot: Spot, token: int) -> Spot:
        ending = (*spot.ending[1 - ORDERS[0] :], token)
        return Spot(ending, self._matches.following(spot.match, ending))

    def chances(self, spot: Spot, path: Path) -> dict[int, float]:
        """Of the tokens that may follow `path`, which leads to `spot`."""
        candidates = self.from_text(spot)
        if path in self.beliefs:
            candidates = self._with_beliefs(candidates, spot, path)
        return {token: self._rates.of(kind) for token, kind in candidates.items()}

    def from_text(self, spot: Spot) -> dict[int, Kind]:
        ending, (position, length, _) = spot
        matched = self._tokens[position] if length else None
        recycled, order = self.predictions.get(ending[-2:]), 2
        if recycled is None:
            recycled, order = self.predictions.get(ending[-1]), 1
        sureness = _SURENESS[length]
        found: dict[int, Kind] = {}
        for ngram in self.window.pool.get(ending[-1], ()) if self.window else ():
            found[ngram[0]] = 0.2, "jacobi", self.sampled
        if recycled is not None:
            found[recycled] = 0.2, "recycled", self.sampled, min(sureness, 3), order
        if matched is not None:
            agreement = order == 2 and (1 if matched == recycled else -1)
            found[matched] = min(0.1 + 0.12 * sureness, 0.9), "matched", self.sampled, sureness, agreement
        return found

    def _with_beliefs(self, candidates: dict[int, Kind], spot: Spot, path: Path) -> dict[int, Kind]:
        """The network's word comes first. The text can second it, and what the text alone names is less likely."""
        position, length, _ = spot.match
        matched, strength = self._tokens[position] if length else None, 1 + (length >= 3) + (length >= 8)
        found: dict[int, Kind] = {}
        for token in candidates:
            support = strength if token == matched else 0
            found[token] = 0.02 + 0.03 * support**2, "overruled", self.sampled, support
        for token, belief in self.beliefs[path]:
            band = min(int(belief * BELIEF_BANDS), BELIEF_BANDS - 1)
            support = strength if token == matched else -(strength > 1)
            first_chance = min((band + 0.5) / BELIEF_BANDS + 0.08 * support, 0.95)
            found[token] = max(first_chance, 0.03), "drafted", self.sampled, band, support
        return found
