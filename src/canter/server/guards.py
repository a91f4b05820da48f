"""Who gets in. Plain ASGI middleware, which costs a stream nothing once it has started."""

import hmac
from collections.abc import Sequence
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from canter.server.failures import Failure
from canter.server.settings import Settings, is_loopback

_DESKTOP_SCHEMES = ("app", "tauri", "vscode-file", "vscode-webview")
_LOCAL_NAMES = ("host.docker.internal", "tauri.localhost")  # the second is Tauri's origin on Windows


class SiteGuard:
    """Keeps other sites' pages from a server without a key: `Origin` shows a plain call, `Host` a rebound name."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._hosts = {_split(f"//{host}")[1] or host for host in (settings.host, *settings.allow_hosts)}
        self._origins = {origin.lower().removesuffix("/") for origin in settings.allow_origins}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        failure = self._refusal(Headers(scope=scope)) if scope["type"] == "http" else None
        await (failure.response(scope) if failure else self._app)(scope, receive, send)

    def _refusal(self, headers: Headers) -> Failure | None:
        host = headers.get("host", "").lower()
        name = _split(f"//{host}")[1]
        if not (_is_local(name) or self._hosts & {name, "*"}):
            return Failure(403, f"the Host {host!r} is not allowed: start the server with --allow-host or --api-key")
        if (origin := headers.get("origin")) is None:
            return None
        scheme, name = _split(origin)
        own_page = origin == f"{scheme}://{host}"
        if own_page or scheme in _DESKTOP_SCHEMES or _is_local(name) or self._origins & {origin, "*"}:
            return None
        return Failure(403, f"the Origin {origin!r} is not allowed: start the server with --allow-origin or --api-key")


class KeyGuard:
    """Asks for a key everywhere but on the chat page's files and the health check. It becomes the "canter.key"."""

    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        self._keys = keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and not _is_public(scope["path"]):
            scope["canter.key"] = self._valid_key(Headers(scope=scope))
            if scope["canter.key"] is None:
                message = "a valid API key is needed, as 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
                app = Failure(401, message, code="invalid_api_key").response(scope)
        await app(scope, receive, send)

    def _valid_key(self, headers: Headers) -> str | None:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        bearer = token.strip() if scheme.lower() == "bearer" else ""
        for offered in (bearer, headers.get("x-api-key", "")):
            for key in self._keys:
                if hmac.compare_digest(offered.encode("latin-1"), key.encode()):
                    return key
        return None


def _is_public(path: str) -> bool:
    return path in ("/", "/health") or path.startswith("/page/")


def _split(url: str) -> tuple[str, str]:
    """The scheme and the host name, both empty for a malformed address."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return "", ""
    return parts.scheme, parts.hostname or ""


def _is_local(name: str) -> bool:
    return is_loopback(name) or name in _LOCAL_NAMES
