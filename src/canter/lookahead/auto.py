"""The default drafter. It learns what each source of guesses is worth and what rows cost, and buys what pays."""

import heapq
from collections import abc
from itertools import count

from canter.decoding.sequence import Sequence
from canter.graph.batch import Tree
from canter.kernels.sampling import Choice
from canter.lookahead.drafter import Drafter, Progress
from canter.lookahead.drafting import Drafting, Market
from canter.lookahead.jacobi import JacobiSettings, Window
from canter.lookahead.network import Network
from canter.lookahead.pricing import Prices
from canter.lookahead.sources import GuessSources, Rates, Spot
from canter.lookahead.trees import Path, paths_of, tree_of, usable_prefixes

MOST_GUESSES = 15  # for one answer
FORCED_CHANCE = 0.95  # a grammar's text is certain, though not how it is cut into tokens
CHEAP_WINDOW = 1.05  # the most that the Jacobi window may multiply a step's time by
EXPLORATION = 32  # every so many steps, a row more than seems worth it, to keep its price known
PLAIN_EVERY = 128  # steps, and oftener at first, one has no guesses: the rows that are always bought have prices too
CROWD = 8  # answers, past which drafting rests while rows are expensive
EXPENSIVE_ROW = 0.7  # of the time of an average row
SPEEDUP_MEMORY = 24  # steps


class Auto(Drafter):
    def __init__(self, jacobi: JacobiSettings, network: Network | None = None) -> None:
        self._jacobi, self._prices, self._rates, self._steps = jacobi, Prices(), Rates(), 0
        self._drafting = Drafting(network, self._rates) if network else None
        self.follows = network is not None
        self._resting = False
        self._sources: dict[Sequence, GuessSources] = {}
        self._tokens = self._time = 1.0  # recent steps' averages, each over what it would be with no guesses

    def propose(self, sequences: abc.Sequence[Sequence], rows: int, spare: int) -> list[Tree]:
        """Take guesses from the likeliest down, while they yield more tokens than their time otherwise would."""
        self._steps += 1
        self._prices.set_context(len(sequences[0].tokens))
        exploring, row_time = self._steps % EXPLORATION == 0, self._prices.growth(rows + min(spare, 1)) - 1
        self._resting = len(sequences) > CROWD and not exploring and row_time > EXPENSIVE_ROW / rows
        plain = self._steps % PLAIN_EVERY == 0 or self._steps in (4, 16, 48)
        if self._resting or plain or not spare:
            return [Tree()] * len(sequences)
        sources = {sequence: self._sources_of(sequence) for sequence in sequences}
        token_rate, drafting_time = rows * max(self._tokens / self._time, 1.0), 0.0
        if self._drafting and rows == len(sequences) and self._prices.step_seconds:
            market = Market(self._prices.step_seconds, token_rate, self._prices.row_time(rows, spare))
            drafting_time = self._drafting.consult(sources, market, exploring)

        offered: list[tuple[Sequence, Path]] = []
        tokens, time = float(rows), 1.0
        best_surplus, bought, outcome = 0.0, 0, (tokens, time)
        for sequence, path, chance in self._guesses(sources):
            offered.append((sequence, path))
            tokens, time = tokens + chance, time * self._prices.growth(rows + len(offered))
            surplus = tokens - rows - token_rate * (time - 1)
            if surplus > best_surplus:
                best_surplus, bought, outcome = surplus, len(offered), (tokens, time)
            # A row may be cheaper than the one before it, so the search goes on a little.
            if len(offered) == spare or len(offered) > bought + 2 or surplus < best_surplus - 0.05 * tokens:
                break
        self._tokens += (outcome[0] / rows - self._tokens) / SPEEDUP_MEMORY
        self._time += (outcome[1] + drafting_time - self._time) / SPEEDUP_MEMORY

        paths: dict[Sequence, list[Path]] = {sequence: [] for sequence in sequences}
        for sequence, path in offered[: bought + exploring]:
            paths[sequence].append(path)
        if len(sequences) == 1:
            own = paths[sequences[0]]
            own += self._window(sequences[0], rows + len(own), spare - len(own))
        return [tree_of(each) for each in paths.values()]

    def observe(self, sequence: Sequence, tree: Tree, choices: abc.Sequence[Choice], path: abc.Sequence[int]) -> None:
        if self._resting:
            return
        sources = self._sources_of(sequence)  # which first holds the older predictions against the new tokens
        root_position = len(sequence.tokens) - len(path) - 2
        root = sequence.tokens[root_position]
        pairs = [(sequence.tokens[max(root_position - 1, 0)], root)]  # each row's token, after the one before it
        for token, parent in zip(*tree, strict=True):
            pairs.append((pairs[parent + 1][1], token))
        for pair, choice in zip(pairs, choices, strict=True):
            sources.predictions[pair] = sources.predictions[pair[1]] = choice.likeliest
        if sources.window:
            sources.window.advance(root, dict(zip(paths_of(tree), choices, strict=True)))

    def follow(self, progress: abc.Sequence[Progress]) -> None:
        if self._drafting:
            self._drafting.network.follow(progress)

    def timed(self, answers: int, rows: int, seconds: float) -> None:
        if answers:
            self._prices.learn(answers, rows, seconds)
        if self._drafting:
            self._drafting.passed(seconds)

    def release(self, sequence: Sequence) -> None:
        self._sources.pop(sequence, None)
        if self._drafting:
            self._drafting.network.release(sequence)

    def _guesses(self, sources: abc.Mapping[Sequence, GuessSources]) -> abc.Iterator[tuple[Sequence, Path, float]]:
        """Every answer's possible guesses, with the chance that each is reached and right, likeliest first."""
        counts, order = dict.fromkeys(sources, 0), count()
        heap: list[tuple[float, int, Sequence, Path, Spot]] = []

        def expand(sequence: Sequence, path: Path, spot: Spot, reach: float) -> None:
            if len(path) >= sequence.guess_depth():
                return
            forced = tuple(sequence.cursor.forced) if sequence.cursor else ()
            if len(path) < len(forced) and path == forced[: len(path)]:
                chances = {forced[len(path)]: FORCED_CHANCE}
            else:
                chances = sources[sequence].chances(spot, path)
            for token, chance in chances.items():
                if token not in sequence.job.end_tokens:
                    heapq.heappush(heap, (-reach * chance, next(order), sequence, (*path, token), spot))

        for sequence, own in sources.items():
            expand(sequence, (), own.spot, 1.0)
        while heap:
            loss, _, sequence, path, spot = heapq.heappop(heap)
            if counts[sequence] < MOST_GUESSES:
                counts[sequence] += 1
                yield sequence, path, -loss
                expand(sequence, path, sources[sequence].after(spot, path[-1]), -loss)

    def _sources_of(self, sequence: Sequence) -> GuessSources:
        """Brought up to date."""
        sources = self._sources.get(sequence)
        if sources is None:
            sources = self._sources[sequence] = GuessSources(sequence, self._rates)
        sources.update()
        return sources

    def _window(self, sequence: Sequence, rows: int, spare: int) -> list[Path]:
        """The Jacobi window's rows, if they are all but free."""
        size, price = self._jacobi.window * (self._jacobi.ngram - 1) - 1, 1.0
        for row in range(rows + 1, rows + min(size, spare) + 1):
            if (price := price * self._prices.growth(row)) > CHEAP_WINDOW:
                return []
        sources = self._sources[sequence]
        sources.window = sources.window or Window(sequence, self._jacobi)
        columns = sources.window.columns() if size <= spare else ()
        depth, end_tokens = sequence.guess_depth(), sequence.job.end_tokens
        return [path for column in columns for path in usable_prefixes(column, depth, end_tokens)]
