"""All that a rank other than 0 does. Rank 0 reports its errors, and hears signals for it."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

from canter.devices.host import shared_host
from canter.errors import CanterError
from canter.parallel.program import RankProgram
from canter.parallel.ranks import Ranks
from canter.parallel.shares import CLOSE, Open, Share, open_account, open_device
from canter.runtime import Runner, State, WeightStore


def follow(ranks: Ranks) -> NoReturn:
    """Until rank 0 exits."""
    with _on_signals(signal.SIG_IGN):
        try:
            while True:
                if isinstance(order := ranks.next_order(), Open):
                    try:
                        _hold(ranks, order)
                    except CanterError as error:
                        ranks.answer(error)
        except Exception as error:
            ranks.abort(error)


def _hold(ranks: Ranks, order: Open) -> None:
    """Load this rank's share of a model, and run it until rank 0 closes it."""
    with ExitStack() as resources:
        with _on_signals(_exit):  # a load may take minutes, and has nothing to finish
            host = resources.enter_context(shared_host("cpu"))
            plan, device = order.plan(ranks), resources.enter_context(open_device(host, ranks, order.settings))
            account = resources.enter_context(open_account(host, ranks, plan, device, order.settings))
        ranks.answer(Share.of(plan, account))
        if (sizes := ranks.next_order()) == CLOSE:
            return
        context, capacities = sizes
        with _on_signals(_exit):
            store = WeightStore(device)
            runner = Runner(RankProgram(plan, store, State(plan.state, capacities, store), context, ranks))
        ranks.answer(None)
        while True:
            match ranks.next_order():
                case "step", segments:
                    runner.run(segments)
                case "move", moves:
                    runner.state.move(moves)
                case "release", pool, unit:
                    runner.state.release(pool, unit)
                case _:
                    return


def _exit(number: int, frame: object) -> None:
    """Without finalizing MPI, which would wait for rank 0. The launcher then ends the others."""
    os._exit(128 + number)


@contextmanager
def _on_signals(handler: signal.Handlers | Callable[[int, Any], None]) -> Iterator[None]:
    """The launcher passes Ctrl-C and SIGTERM to every rank, and a server needs them all to finish its answers."""
    before = {number: signal.signal(number, handler) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)
