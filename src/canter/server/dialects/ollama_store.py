"""Ollama's pull and delete, over the Hugging Face cache. They change nothing unless the server may `manage` it."""

import asyncio
import threading
from collections.abc import AsyncIterator

from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from canter.checkpoint.hub import HUB_ID, plan_removal
from canter.errors import ModelError
from canter.server.bodies import Object
from canter.server.failures import Failure, explain, logger
from canter.server.library import Library
from canter.server.options import NamingBody
from canter.server.routes import BodyRoute, served
from canter.server.writers import encode

_REPORT_SECONDS = 0.1
_SUCCESS = {"status": "success"}


class PullBody(NamingBody):
    stream: bool = True


class _AbandonedError(Exception):
    """Stops a download whose client has left."""


async def pull(body: PullBody, request: Request) -> Response:
    commons = served(request)
    if commons.settings.manage and HUB_ID.fullmatch(body.model):
        lines = _pulling(commons.library, body.model)
        if body.stream:
            return StreamingResponse(_framed(lines), media_type="application/x-ndjson")
        return JSONResponse([line async for line in lines][-1])
    try:  # agents pull the model that they are about to use, and one that is answered already needs nothing
        await commons.library.find(body.model)
    except Failure as failure:
        _check_manages(request)
        raise Failure(failure.status_code, f"{failure.detail}; only a Hugging Face id can be pulled") from None
    return Response(encode(_SUCCESS) + b"\n", media_type="application/json")  # a whole reply, and a stream


async def delete(body: NamingBody, request: Request) -> Response:
    _check_manages(request)
    library = served(request).library
    if not body.model:
        raise Failure(400, "a model must be named", "model")
    model = await library.find(body.model, or_default=False)
    stored = model.offer.stored
    if not stored or stored.store != "hub":
        reason = "is in Ollama's store, which Canter only reads" if stored else "was named when the server started"
        raise Failure(403, f"{model.name} {reason}")
    removal = await library.in_thread(lambda: plan_removal(stored.name))
    if len(removal.models) > 1:
        raise Failure(409, f"{stored.name} shares its files with other models: use `canter rm`")
    await library.remove(model, removal.carry_out)
    logger.info("Deleted %s", model.name)
    return Response()


def _check_manages(request: Request) -> None:
    if not served(request).settings.manage:
        raise Failure(403, "this server does not pull or delete models: start it with --manage")


async def _pulling(library: Library, name: str) -> AsyncIterator[Object]:
    """The download's thread leaves the latest news of each file, so a slow reader costs no memory."""
    news: dict[str, Object] = {}
    left = threading.Event()

    def report(file: str, completed: int, total: int) -> None:
        if left.is_set():
            raise _AbandonedError
        news[file] = {"status": f"pulling {file}", "digest": file, "total": total, "completed": completed}

    yield {"status": "pulling manifest"}
    download = asyncio.create_task(library.in_thread(lambda: library.catalog.pull(name, report)))
    try:
        while news or not download.done():
            await asyncio.wait([download], timeout=_REPORT_SECONDS)
            for file in list(news):
                yield news.pop(file)
        download.result()
    except ModelError as error:
        raise Failure(400, str(error)) from None
    finally:
        left.set()
        download.cancel()
    logger.info("Pulled %s", name)
    yield _SUCCESS


async def _framed(lines: AsyncIterator[Object]) -> AsyncIterator[bytes]:
    try:
        async for line in lines:
            yield encode(line) + b"\n"
    except Exception as error:
        yield encode(explain(error).for_ollama()) + b"\n"


ROUTES = [BodyRoute("/api/pull", PullBody, pull), BodyRoute("/api/delete", NamingBody, delete, method="DELETE")]
