"""Where the server listens, whom it lets in, and its limits."""

import hashlib
import ipaddress
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

from canter.api.chat import with_opening
from canter.api.options import CONSTRAINTS, Options
from canter.api.protocol import Chat, Completion
from canter.errors import RequestError

_HELD_BYTES = 512 << 20
_HELD_BODIES = 8


@dataclass(frozen=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = 8000  # 0 takes any free port
    api_key: str | Sequence[str] | None = field(default=None, repr=False)  # clients of each share no prefixes
    no_auth: bool = False  # listen beyond loopback without a key
    allow_origins: Sequence[str] = ()
    allow_hosts: Sequence[str] = ()
    max_body_bytes: int = 64 << 20  # clients send every picture of a conversation again with each turn
    max_held_bytes: int | None = None  # by all requests together; see `budget`
    max_samples: int = 128  # in one request: its prompts times `n`
    max_queue: int = 512  # samples, running or waiting
    client_seconds: float = 30.0  # how long a client may keep the server waiting
    drain_seconds: float = 15.0
    keep_alive_seconds: float = 5.0
    manage: bool = False  # clients may pull and delete models
    system: str | None = None  # for a chat that does not begin with a system message
    truncate: bool = False  # a chat that is too long loses its oldest turns, and a text to embed or rerank its end
    defaults: Options = field(default_factory=Options)  # for whatever a request leaves unset

    def __post_init__(self) -> None:
        if self.api_key is not None and not (self.keys and all(self.keys)):
            raise RequestError("an API key is empty", "api_key")
        if not (self.keys or self.no_auth or is_loopback(self.host)):
            raise RequestError(
                f"other machines can reach the host {self.host!r}: set --api-key, or pass --no-auth to let anyone in",
                "host",
            )

    @property
    def keys(self) -> list[str]:
        keys = [self.api_key] if isinstance(self.api_key, str) else self.api_key or []
        return [key.strip() for key in keys]

    @property
    def budget(self) -> int:
        """The bytes that requests may hold. By default there is room for the largest body, however large that is."""
        return self.max_held_bytes or max(_HELD_BYTES, _HELD_BODIES * self.max_body_bytes)

    def with_defaults(self, options: Options, key: str | None = None) -> Options:
        """The options of a request from a client that showed this key."""
        settled = {**self.defaults, **options, "cache_salt": self._salt(options.get("cache_salt"), key)}
        if options.keys() & CONSTRAINTS:  # a request's own replaces any of the three
            settled |= {name: options.get(name) for name in CONSTRAINTS}
        return cast(Options, {name: value for name, value in settled.items() if value is not None})

    def with_system(self, given: Completion | Chat) -> Completion | Chat:
        return with_opening(given, self.system) if self.system and isinstance(given, Chat) else given

    def _salt(self, own: str | None, key: str | None) -> str | None:
        """A client's salt can only narrow whom it shares prefixes with. As JSON, no part can pass for another."""
        if key is None and self.defaults.get("cache_salt") is None:
            return own
        tenant = key and hashlib.sha256(key.encode()).hexdigest()  # the key itself goes no further
        return json.dumps([tenant, self.defaults.get("cache_salt"), own])


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
