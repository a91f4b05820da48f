"""What a guess costs: steps of a few rows, against the larger of their memory and matmul times."""

import random
import time
from array import array
from contextlib import closing
from statistics import median

from common import parser, print_setting, print_table, times

from canter.cache import Cache, capacities_for
from canter.devices.cpu import Device
from canter.devices.ledger import Demand, Ledger
from canter.graph.batch import MAX_ROWS, Segment, Tree
from canter.models import open_model, trace
from canter.runtime import Plan, Program, Runner, State, WeightStore

BUDGET = 2 << 30


class Steps:
    """One sequence at a fixed depth, whose last token has a chain of guesses."""

    def __init__(self, model, device, depth):
        plan, store = Plan.of(trace(open_model(model), depth + MAX_ROWS)), WeightStore(device)
        state = State(plan.state, capacities_for(plan.state, BUDGET), store)
        self._runner = Runner(Program(plan, store, state, depth + MAX_ROWS))
        account = Ledger().open(Demand(weight_bytes=0, cache_bytes=BUDGET), available=BUDGET)
        self._cache = account.holder = Cache(plan.state, account, state.release, prefixes=True)
        self._random, self._depth = random.Random(0), depth
        self._tokens = array("i", self._random.choices(range(self._runner.tokens), k=depth + 1))

    def seconds(self, rows):
        cache, tokens = self._cache, self._tokens
        lease = cache.open(tokens, self._depth)
        while trunk := tokens[lease.length : min(lease.length + MAX_ROWS, self._depth)]:
            self._run(lease, trunk, Tree())
            cache.commit(lease, tokens, len(trunk))
        guesses = self._random.choices(range(self._runner.tokens), k=rows - 1)
        seconds = self._run(lease, tokens[-1:], Tree(guesses, range(-1, rows - 2)))
        cache.close(lease)
        return seconds

    def _run(self, lease, trunk, tree):
        assert self._cache.reserve(lease, len(trunk)) and self._cache.reserve_guesses(lease, len(tree.tokens))
        start = time.perf_counter()
        self._runner.run([Segment(lease.length, trunk, tree, 1, lease.tables, lease.slots)])
        return time.perf_counter() - start


def main():
    made = parser(__doc__)
    made.set_defaults(rounds=15)
    made.add_argument("--rows", type=int, nargs="+", default=[2, 3, 4, 5, 6, 8])
    made.add_argument("--depth", type=int, default=256, help="tokens before the step; a multiple of 32")
    given = made.parse_args()
    sizes, table = [1, *given.rows, 64], []
    for model in given.models:
        with closing(Device(given.threads)) as device:
            steps = Steps(model, device, given.depth)
            rounds = [{rows: steps.seconds(rows) for rows in sizes} for _ in range(given.rounds + 1)][1:]
        # One row is bound by memory, and many by arithmetic. Ratios are taken within a round, since memory drifts.
        ratios = [median(each[rows] / max(each[1], each[64] * rows / 64) for each in rounds) for rows in given.rows]
        one, many = (1e3 * median(each[rows] for each in rounds) / rows for rows in (1, 64))
        table.append([model.stem, f"{one:.2f}", f"{many:.2f}", *map(times, ratios)])
    heads = ["File", "ms for one row", "ms for each of 64", *(f"{rows} rows" for rows in given.rows)]
    print_table("A step's time, over the larger of one row's and its rows' share of 64:", heads, table)
    print_setting(given.threads)


if __name__ == "__main__":
    main()
