"""One budget for the memory that all requests hold, from a body's first byte to a reply's last.

Nothing is reserved, since most answers end long before their limit. Each request counts what it holds as it gains it,
and when the sum passes the budget, one of them is ended to make room for the rest.
"""

import asyncio
import time
from collections.abc import Callable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from canter.server.failures import Failure

FAREWELL_SECONDS = 1.0  # for a request that is being ended to tell its client why
_PIECE_BYTES = 1 << 15  # replies are written in pieces, so that a slow reader can be told from one that has stopped
_NEWCOMERS_SHARE = 0.25


class Claim:
    """One request's part of the budget, and the means to end that request."""

    def __init__(self, budget: "MemoryBudget", deadline: asyncio.Timeout) -> None:
        self.bytes = 0
        self.grown_at = time.monotonic()
        self.begun = False  # the model has started on it, so ending it would waste work
        self.farewell: Callable[[Failure], None] | None = None  # ends it in good order; without one it is cancelled
        self.failure: Failure | None = None  # why it was ended
        self._budget = budget
        self._deadline = deadline

    def hold(self, count: int) -> None:
        """Count more bytes. This may end any request, this one included."""
        if self in self._budget.claims:
            self.bytes += count
            self.grown_at = time.monotonic()
            self._budget.held += count
            self._budget.make_room(self)

    def release(self, count: int) -> None:
        if self in self._budget.claims:
            self.bytes -= count
            self._budget.held -= count

    def end(self, failure: Failure) -> None:
        if self in self._budget.claims:
            self.failure = failure
            seconds = FAREWELL_SECONDS if self.farewell else 0
            self._deadline.reschedule(asyncio.get_running_loop().time() + seconds)
            if self.farewell:
                self.farewell(failure)
            self.close()

    def close(self) -> None:
        self.release(self.bytes)
        self._budget.claims.discard(self)
        self.farewell = None


class MemoryBudget:
    """Only the event loop touches it."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.held = 0
        self.claims: set[Claim] = set()

    def make_room(self, grown: Claim) -> None:
        if grown.bytes > self.limit:
            message = f"this request alone holds more than the limit of {self.limit:,} bytes for all requests"
            grown.end(Failure(400, f"{message}: ask for fewer samples, tokens or logprobs"))
        while self.held > self.limit:
            message = f"requests hold their limit of {self.limit:,} bytes of memory; try again shortly"
            self._first_to_end().end(Failure(429, message, code="rate_limit_exceeded"))

    def end_all(self, failure: Failure) -> None:
        for claim in list(self.claims):
            claim.end(failure)

    def _first_to_end(self) -> Claim:
        """Ending a request that has not begun wastes no work, but answers must not shut out every newcomer."""
        waiting = [claim for claim in self.claims if not claim.begun and claim.bytes]
        if sum(claim.bytes for claim in waiting) > self.limit * _NEWCOMERS_SHARE:
            now = time.monotonic()
            return max(waiting, key=lambda claim: claim.bytes * (now - claim.grown_at))  # it has probably stalled
        return max(self.claims, key=lambda claim: claim.bytes)


class Budgeted:
    """Gives each request a `Claim`, as the scope's "canter.claim", and counts its reply until that has been sent."""

    def __init__(self, app: ASGIApp, budget: MemoryBudget) -> None:
        self._app = app
        self._budget = budget

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        deadline = asyncio.timeout(None)
        claim = scope["canter.claim"] = Claim(self._budget, deadline)
        replying = False

        async def send_counted(message: Message) -> None:
            nonlocal replying
            replying = True
            if len(message.get("body", b"")) <= _PIECE_BYTES:
                await send(message)
            else:
                await _send_in_pieces(message, send, claim)

        try:
            async with deadline:
                self._budget.claims.add(claim)
                try:
                    await self._app(scope, receive, send_counted)
                finally:
                    claim.close()
        except TimeoutError:
            if claim.failure is None:
                raise
            scope["canter.log"]["status"] = claim.failure.status_code
            if not replying:
                await claim.failure.response(scope)(scope, receive, send)


async def _send_in_pieces(message: Message, send: Send, claim: Claim) -> None:
    body = message["body"]
    claim.hold(len(body))
    for start in range(0, len(body), _PIECE_BYTES):
        await asyncio.sleep(0)  # a send that need not wait gives no other task a turn
        end = start + _PIECE_BYTES
        more = end < len(body) or message.get("more_body", False)
        await send({**message, "body": body[start:end], "more_body": more})
    claim.release(len(body))
