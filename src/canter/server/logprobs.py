"""Logprobs as replies list them."""

from collections.abc import Callable, Sequence
from typing import Any

from canter.decoding.job import Token
from canter.server.bodies import Object
from canter.server.encoding import Deferred

_LEAST_LOGPROB = -9999.0  # JSON has no infinity, and this is OpenAI's stand-in


def listed(tokens: Sequence[Token], token_bytes: Callable[[int], bytes]) -> list[Any]:
    """Tokens with their alternatives, as chat completions, Responses and Ollama all list them. Each is `Deferred`."""

    def entry(token: int, logprob: float | None) -> Object:
        spelling = token_bytes(token)
        return {"token": spelling.decode(errors="replace"), "logprob": finite(logprob), "bytes": list(spelling)}

    def with_alternatives(token: Token) -> Object:
        return entry(token.id, token.logprob) | {"top_logprobs": [entry(*other) for other in token.alternatives]}

    return [Deferred(with_alternatives, token) for token in tokens]


def finite(logprob: float | None) -> float | None:
    return logprob and max(logprob, _LEAST_LOGPROB)
