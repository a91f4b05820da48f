"""The drafters by name."""

from canter.lookahead.auto import Auto
from canter.lookahead.drafter import Drafter
from canter.lookahead.jacobi import Jacobi, JacobiSettings


def make_drafter(name: str, window: int, ngram: int, guesses: int) -> Drafter | None:
    if name == "off":
        return None
    settings = JacobiSettings(window, ngram, guesses)
    return {"auto": Auto, "jacobi": Jacobi}[name](settings)
