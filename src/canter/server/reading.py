"""A request's body: read against a deadline, counted, and parsed."""

import asyncio
import re
from typing import TypeVar

import numpy as np
from pydantic import ValidationError
from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request

from canter.api.threads import ThreadPool
from canter.server import sizes
from canter.server.bodies import Body
from canter.server.budget import Claim
from canter.server.failures import Failure, invalid_body
from canter.server.settings import Settings

_LARGE_BODY_BYTES = 1 << 16  # checking one this long on the event loop could hold up the streams for 15 ms
_SLOWEST_BYTES_PER_SECOND = 100
_MAX_STRUCTURES = 500_000  # Python runs nothing else while the parser builds them
_MAX_ITEMS = 4_000_000
_HIGH, _LOW = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_SURROGATES = re.compile(b"(?P<pair>%b%b)|%b|%b" % (_HIGH, _LOW, _HIGH, _LOW))

B = TypeVar("B", bound=Body)


async def read_body(body: type[B], request: Request, settings: Settings, parsing: ThreadPool) -> B:
    claim: Claim = request.scope["canter.claim"]
    data = bytearray()
    try:
        await _receive(request, data, settings, claim)
        if len(data) < _LARGE_BODY_BYTES:
            checked, size = _checked(body, data)
        else:
            body.model_rebuild()  # here, so that two threads never build its checks at once
            checked, size = await parsing.run(_checked, body, bytes(data))
    finally:
        data.clear()  # or an error's traceback would keep it
    claim.hold(size)
    return checked


async def _receive(request: Request, data: bytearray, settings: Settings, claim: Claim) -> None:
    too_large = f"the body is over the limit of {settings.max_body_bytes:,} bytes"
    if int(request.headers.get("content-length", 0)) > settings.max_body_bytes:
        raise Failure(413, too_large)
    now = asyncio.get_running_loop().time
    due = now() + settings.client_seconds
    try:
        async with asyncio.timeout_at(due) as deadline:
            async for piece in request.stream():
                data += piece
                if len(data) > settings.max_body_bytes:
                    raise Failure(413, too_large)
                claim.hold(len(piece) * sizes.BODY_BYTE)
                # Each byte buys a little time, but none can be saved up for a long silence.
                due = min(due + len(piece) / _SLOWEST_BYTES_PER_SECOND, now() + settings.client_seconds)
                deadline.reschedule(due)
    except ClientDisconnect:
        raise Failure(499, "the client left") from None
    except TimeoutError:
        failure = Failure(408, f"the body stalled for {settings.client_seconds:g} seconds, after {len(data):,} bytes")
        failure.headers = {"connection": "close"}
        raise failure from None


def _checked(body: type[B], data: bytes | bytearray) -> tuple[B, int]:
    """The body, and the memory that its values take."""
    syntax = _outside_strings(data)
    structures = sum(map(syntax.count, b"[{:"))
    if structures > _MAX_STRUCTURES:
        counted = f"{structures:,} lists, objects and keys"
        raise Failure(413, f"the body has {counted}, over the limit of {_MAX_STRUCTURES:,}")
    if (items := syntax.count(b",")) > _MAX_ITEMS:
        raise Failure(413, f"the body has {items:,} values, over the limit of {_MAX_ITEMS:,}")
    try:  # unlike the standard parser, this one bounds nesting
        value = from_json(_without_lone_surrogates(data).removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        raise Failure(400, f"the body is not valid JSON in UTF-8: {error}") from None
    try:
        return body.model_validate(value), structures * sizes.JSON_STRUCTURE + items * sizes.JSON_ITEM
    except ValidationError as error:
        raise invalid_body(error, value) from None


def _outside_strings(data: bytes | bytearray) -> bytes:
    """Once escaped quotes are gone, a byte is inside a string if an odd number of quotes come before it."""
    codes = np.frombuffer(data.replace(rb"\\", b"").replace(rb"\"", b""), np.uint8)
    quotes = codes == ord('"')
    inside = np.logical_xor.accumulate(quotes, out=quotes)  # in place, since a body may be large
    return codes[np.logical_not(inside, out=inside)].tobytes()


def _without_lone_surrogates(data: bytes | bytearray) -> bytes | bytearray:
    """JavaScript cuts strings between the halves of an emoji, and sends the half with every later turn.

    It becomes U+FFFD, whose escape is as long.
    """
    if rb"\ud" not in data and rb"\uD" not in data:
        return data
    mended = bytearray(data)
    for match in _SURROGATES.finditer(data.replace(rb"\\", b"__")):  # an escaped backslash begins no escape
        if not match["pair"]:
            mended[match.start() : match.end()] = rb"\ufffd"
    return mended
