"""Sending a reply as it is encoded, so that a long one is never all in memory and never holds up the event loop."""

from collections.abc import Iterator

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from canter.api.threads import ThreadPool
from canter.server.bodies import Object
from canter.server.encoding import BATCH_BYTES, next_batch, pieces


class LongReply(Response):
    """A JSON object that may be large. `held_bytes` is what it takes before it is encoded."""

    def __init__(self, value: Object, held_bytes: int, encoding: ThreadPool) -> None:
        super().__init__()
        self._value = value
        self._held_bytes = held_bytes
        self._encoding = encoding

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["canter.claim"].hold(self._held_bytes)
        await send_json(send, pieces(self._value), self._encoding)


async def send_json(send: Send, reply: Iterator[bytes], encoding: ThreadPool) -> None:
    """A reply that is longer than a batch has no length."""
    batch = await encoding.run(next_batch, reply)
    length = {"content-length": str(len(batch))} if len(batch) < BATCH_BYTES else {}
    await send_headers(send, {"content-type": "application/json"} | length)
    while len(batch) >= BATCH_BYTES:
        await send_body(send, batch)
        batch = await encoding.run(next_batch, reply)
    await send_body(send, batch, more=False)


async def send_headers(send: Send, headers: dict[str, str]) -> None:
    raw_headers = [(name.encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": 200, "headers": raw_headers})


async def send_body(send: Send, data: bytes, more: bool = True) -> None:
    await send({"type": "http.response.body", "body": data, "more_body": more})
