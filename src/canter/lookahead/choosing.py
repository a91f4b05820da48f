"""The drafters by name."""

from canter.errors import RequestError
from canter.graph.batch import MAX_ROWS
from canter.lookahead.auto import Auto
from canter.lookahead.drafter import Drafter
from canter.lookahead.jacobi import Jacobi, JacobiSettings


def make_drafter(name: str, window: int, ngram: int, guesses: int) -> Drafter | None:
    if name == "off":
        return None
    for field, value, least in ("jacobi_window", window, 1), ("jacobi_ngram", ngram, 2), ("jacobi_guesses", guesses, 1):
        if value < least:
            raise RequestError(f"{field} must be at least {least}, not {value}", field)
    if (rows := (window + guesses) * (ngram - 1)) > MAX_ROWS:
        raise RequestError(
            f"these Jacobi settings need {rows} rows a step, and the limit is {MAX_ROWS}", "jacobi_window"
        )
    settings = JacobiSettings(window, ngram, guesses)
    return {"auto": Auto, "jacobi": Jacobi}[name](settings)
