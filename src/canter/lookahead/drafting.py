"""When to run a draft network, and how deep. A run is priced like a row: against the tokens it is likely to add."""

import time
from collections import abc
from typing import NamedTuple

from canter.decoding.sequence import Sequence
from canter.lookahead.network import Network
from canter.lookahead.sources import GuessSources, Kind, Rates, Spot
from canter.lookahead.trees import Path

MOST_DEPTH = 8
SURE = 0.8  # a chance that the text gives, above which the network is not asked
FURTHER = 1.25  # a run is worth more than its best guess: it names rivals, and lets the chain go on
SHORT_LAG = 16  # tokens that a network reads in about the time of one
STAKE = 0.02  # of the engine's time, that a network may spend without earning it back
FIRST_STEPS, MOST_STEPS = 4, 200  # that the balance is worth at first, and at most


class Market(NamedTuple):
    """What a step can buy. Its unit of time is the step itself, with no guesses."""

    step_seconds: float
    token_rate: float  # the tokens that a unit of time yields in the long run
    row_time: float  # of one more row


class _Chain(NamedTuple):
    path: Path
    spot: Spot
    reach: float  # the chance that all of it is right


class Drafting:
    """A network keeps a balance of seconds. It pays for its runs, and earns what its guesses are expected to save.

    So one that is slow or often wrong, or whose sequences end before it has caught up with them, costs `STAKE` at most.
    """

    def __init__(self, network: Network, rates: Rates) -> None:
        self.network, self._rates = network, rates
        self._balance: float | None = None
        self._run_seconds: dict[int, float] = {}  # by the scale of the number of chains

    def passed(self, seconds: float) -> None:
        """The engine has worked for so long."""
        self._balance = FIRST_STEPS * seconds if self._balance is None else self._balance + STAKE * seconds

    def consult(self, sources: abc.Mapping[Sequence, GuessSources], market: Market, exploring: bool) -> float:
        """Add the network's beliefs to the sources, for as long as that pays. Returns the time that it took."""
        self._balance = min(self._balance or 0.0, MOST_STEPS * market.step_seconds)
        if self._balance <= 0:
            return 0.0
        spent = 0.0
        chains = {sequence: _Chain((), each.spot, 1.0) for sequence, each in sources.items()}
        for depth in range(MOST_DEPTH):
            worth = {each: self._worth(each, sources[each], chain, market) for each, chain in chains.items()}
            worth = {sequence: each for sequence, each in worth.items() if each[0] > 0 or (exploring and each[1])}
            scale = len(worth).bit_length()
            price = self._run_seconds.get(scale, 0.0) / market.step_seconds * market.token_rate
            if not worth or (sum(gain for gain, _, _ in worth.values()) <= price and not (exploring and not depth)):
                break
            brief = depth or sum(map(self.network.lag, worth)) <= SHORT_LAG * len(worth)
            start = time.perf_counter()
            beliefs = self.network.predict({sequence: chains[sequence].path for sequence in worth})
            seconds = time.perf_counter() - start
            self._balance -= seconds
            if brief:
                usual = self._run_seconds.get(scale, seconds)
                self._run_seconds[scale] = usual + (min(seconds, 2 * usual) - usual) / 8  # despite interruptions
                spent += seconds / market.step_seconds

            asked, chains = chains, {}
            for sequence, found in beliefs.items():
                (path, spot, reach), (_, kind, before), own = asked[sequence], worth[sequence], sources[sequence]
                own.beliefs[path] = found
                chances = own.chances(spot, path)
                best = max(chances, key=chances.__getitem__, default=None)
                chance = 0.0 if best is None else chances[best]
                assert kind
                self._rates.learn(kind, chance)
                gain = _surplus(reach * chance, market) - _surplus(reach * before, market)
                self._balance += FURTHER * max(gain, 0) / len(sources) * market.step_seconds
                if best is not None and best not in sequence.job.end_tokens:
                    chains[sequence] = _Chain((*path, best), own.after(spot, best), reach * chance)
            exploring = False
        return spent

    def _worth(
        self, sequence: Sequence, sources: GuessSources, chain: _Chain, market: Market
    ) -> tuple[float, Kind | None, float]:
        """The tokens that a run is expected to add, the kind of that estimate, and the text's own best chance."""
        path, spot, reach = chain
        before = max(sources.chances(spot, path).values(), default=0.0)
        forced = sequence.cursor and not path and sequence.cursor.forced
        if before > SURE or forced or len(path) >= sequence.guess_depth():
            return 0.0, None, before
        kind = max(0.6, round(before, 1)), "network's best", sources.sampled, int(before * 4)
        gain = _surplus(reach * self._rates.of(kind), market) - _surplus(reach * before, market)
        return FURTHER * gain, kind, before


def _surplus(chance: float, market: Market) -> float:
    """What a guess adds beyond the price of its row, in tokens."""
    return max(chance - market.token_rate * market.row_time, 0.0)
