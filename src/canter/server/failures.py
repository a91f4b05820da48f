"""What went wrong with a request, and how each dialect says so."""

import logging
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import Scope

from canter.errors import CanterError, ContextLengthError, RequestError, ResourceError, UnsupportedError

logger = logging.getLogger("canter.server")

OVERLONG = "context_length_exceeded"

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_OPENAI_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class Failure(HTTPException):
    def __init__(self, status: int, message: str, field: str | None = None, code: str | None = None) -> None:
        named = message if field is None or field in message else f"{field}: {message}"
        super().__init__(status, named, _HEADERS.get(status))
        self.field = field
        self.code = code

    def for_openai(self) -> dict[str, Any]:
        kind = _OPENAI_TYPES.get(self.status_code, "invalid_request_error")
        return {"error": {"message": self.detail, "type": kind, "param": self.field, "code": self.code}}

    def for_anthropic(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status_code, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.detail} | self._code()}

    def for_ollama(self) -> dict[str, Any]:
        return {"error": self.detail} | self._code()

    def response(self, scope: Scope) -> JSONResponse:
        if scope["path"].startswith("/api/"):
            body = self.for_ollama()
        elif speaks_anthropic(scope):
            body = self.for_anthropic()
        else:
            body = self.for_openai()
        return JSONResponse(body, self.status_code, self.headers)

    def _code(self) -> dict[str, str]:
        return {"code": self.code} if self.code else {}


def speaks_anthropic(scope: Scope) -> bool:
    """`/v1/models` belongs to two dialects, so the path alone does not tell."""
    path: str = scope["path"]
    return path.startswith("/v1/messages") or (
        path.startswith("/v1/models") and "anthropic-version" in Headers(scope=scope)
    )


def explain(error: BaseException, names: Mapping[str, str] | None = None) -> Failure:
    """The client's view of an error. `names` gives the dialect's names for the backend's fields."""
    match error:
        case Failure():
            return error
        case HTTPException():
            failure = Failure(error.status_code, error.detail)
            failure.headers = error.headers
            return failure
        case RequestError():
            field = error.field and (names or {}).get(error.field, error.field)
            return _overlong(error, field) if isinstance(error, ContextLengthError) else Failure(400, str(error), field)
        case UnsupportedError():
            return Failure(400, str(error))
        case ResourceError():
            return Failure(503, str(error))
        case CanterError():
            return Failure(500, str(error))
    logger.error("a request failed unexpectedly", exc_info=error)
    return Failure(500, "the server failed unexpectedly; its log has the cause")


def _overlong(error: ContextLengthError, field: str | None) -> Failure:
    """Agents shorten their conversation when they find these words, or this code."""
    words = "prompt is too long: "
    failure = Failure(400, words + str(error).removeprefix(words), code=OVERLONG)
    failure.field = field
    return failure


def invalid_body(error: ValidationError, body: Any) -> Failure:
    # Every branch of a union reports a fault. The branch that got furthest is the one that the client meant.
    fault = max(error.errors(), key=lambda fault: len(_path(fault, body)))
    path = _path(fault, body)
    if not path:
        return Failure(400, "the body must be a JSON object")
    cause = fault.get("ctx", {}).get("error")  # what one of our own validators said
    field = "".join(path).removeprefix(".")
    return Failure(400, f"{field}: {cause or fault['msg']}", field)


def _path(fault: Mapping[str, Any], value: Any) -> list[str]:
    """A fault's place in the body, without the names of union branches that pydantic mixes in."""
    path = []
    steps = fault["loc"]
    for position, step in enumerate(steps, 1):
        if isinstance(value, list) and isinstance(step, int):
            path.append(f"[{step}]")
            value = value[step]
        elif isinstance(value, dict) and (step in value or (fault["type"] == "missing" and position == len(steps))):
            path.append(f".{step}")
            value = value.get(step)
    return path
