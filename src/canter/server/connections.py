"""The deadlines that an ASGI app cannot keep for itself: on a request's headers, and on a reply's being read."""

import asyncio
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol


class Connection(H11Protocol):
    """Drops a client that keeps it waiting. Unlike uvicorn's other parsers, h11 also bounds the size of headers."""

    def __init__(self, client_seconds: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._client_seconds = client_seconds
        self._deadlines: dict[str, asyncio.TimerHandle] = {}  # by what is awaited

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # so that `pause_writing` tells of any byte that the client has not taken
        self._expect("request")

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self.cycle is None or self.cycle.response_complete:  # part of the headers, or of a body that was refused
            self._expect("request")
        else:
            self._received("request")

    def pause_writing(self) -> None:
        super().pause_writing()
        self._expect("reading")

    def resume_writing(self) -> None:
        super().resume_writing()
        self._received("reading")

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for deadline in self._deadlines.values():
            deadline.cancel()

    def _expect(self, event: str) -> None:
        if event not in self._deadlines:
            self._deadlines[event] = self.loop.call_later(self._client_seconds, self.transport.abort)

    def _received(self, event: str) -> None:
        if deadline := self._deadlines.pop(event, None):
            deadline.cancel()
