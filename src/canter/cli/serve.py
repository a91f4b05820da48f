"""`canter serve`."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from canter.api.options import LoadOptions, Options
from canter.cli.options import ModelArgument, load_model
from canter.errors import RequestError

if TYPE_CHECKING:
    from canter.api.protocol import Backend


def serve(
    model: ModelArgument,
    *,
    host: Annotated[str | None, Option(help="The address to listen on. Defaults to 127.0.0.1.")] = None,
    port: Annotated[int | None, Option(min=0, max=65535, help="Defaults to 8000; 0 takes any free port.")] = None,
    api_key: Annotated[
        list[str] | None,
        Option(help="Require this key of clients. May be repeated. Defaults to the lines of CANTER_API_KEY."),
    ] = None,
    no_auth: Annotated[bool, Option("--no-auth", help="Listen beyond loopback without a key.")] = False,
    allow_origin: Annotated[list[str] | None, Option(help="Let this site's pages call. May be repeated.")] = None,
    allow_host: Annotated[list[str] | None, Option(help="Answer to this Host name too. May be repeated.")] = None,
    max_queue: Annotated[int | None, Option(min=1, help="Samples running or waiting before a 429.")] = None,
    max_body_bytes: Annotated[int | None, Option(min=1, help="The largest request body.")] = None,
    max_held_bytes: Annotated[int | None, Option(min=1, help="The memory that all requests may hold.")] = None,
    client_seconds: Annotated[int | None, Option(min=1, help="How long a client may keep the server waiting.")] = None,
    drain_seconds: Annotated[int | None, Option(min=0, help="How long answers may run on after SIGTERM.")] = None,
    truncate: Annotated[bool, Option("--truncate", help="Cut texts that are too long to embed or rerank.")] = False,
    replicas: Annotated[int | None, Option(min=1, help="Run this many copies of the model, on Ray Serve.")] = None,
    ray_address: Annotated[
        str | None, Option(metavar="HOST:PORT|auto", help="Put the replicas on this Ray cluster, not on a local one.")
    ] = None,
    load: LoadOptions,
    sampling: Options,
) -> None:
    """Serve the OpenAI, Anthropic and Ollama APIs, and a chat page.

    Sampling flags are defaults, for requests that do not set them.
    """
    from canter import server
    from canter.api.protocol import Completion, Request

    flags: dict[str, Any] = {
        "host": host,
        "port": port,
        "api_key": api_key or _keys_from_environment(),
        "no_auth": no_auth,
        "allow_origins": allow_origin,
        "allow_hosts": allow_host,
        "max_queue": max_queue,
        "max_body_bytes": max_body_bytes,
        "max_held_bytes": max_held_bytes,
        "client_seconds": client_seconds,
        "drain_seconds": drain_seconds,
        "truncate": truncate,
        "defaults": sampling,
    }
    settings = server.Settings(**{name: value for name, value in flags.items() if value is not None})
    server.listen(settings).close()  # a port in use is better reported before a long load than after
    _start_log()
    with _backend(model, load, replicas, ray_address) as (backend, warm_up):
        if backend.info.task == "generate":
            backend.prepare(Request(Completion([0]), settings.defaults))  # or a bad default would fail every request
        server.serve(backend, settings, warm_up)


def _keys_from_environment() -> list[str] | None:
    """One a line, since a key may hold spaces and commas."""
    text = os.environ.get("CANTER_API_KEY")
    return [line for line in text.splitlines() if line.strip()] if text else None


def _start_log() -> None:
    from canter.api.logs import plain_text

    handler = logging.StreamHandler()
    handler.addFilter(plain_text)
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S", handlers=[handler])
    for name in ("canter.server", "canter.cluster"):
        logging.getLogger(name).setLevel(logging.INFO)


@contextmanager
def _backend(
    model: str, load: LoadOptions, replicas: int | None, ray_address: str | None
) -> Iterator[tuple["Backend", Callable[[], None] | None]]:
    """The backend, and what is left to warm up."""
    if replicas:
        from canter.cluster import open_cluster

        with open_cluster(model, replicas, ray_address, load, sys.stderr.isatty()) as cluster:
            yield cluster, None
    elif ray_address is not None:
        raise RequestError("--ray-address needs --replicas", "replicas")
    else:
        with load_model(model, load) as llm:
            yield llm, llm.warm_up
