"""`canter serve`."""

import logging
import math
import os
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from canter.api.options import LoadOptions, Options
from canter.cli.options import load_model
from canter.errors import RequestError

if TYPE_CHECKING:
    from canter.api.protocol import Backend
    from canter.server import Settings

_KEEP_ALIVE_SECONDS = 300.0  # as in Ollama


def serve(
    models: Annotated[
        list[str] | None,
        Argument(metavar="[[NAME=]MODEL]...", help="With none, every model that `canter list` shows is offered."),
    ] = None,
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
    keep_alive: Annotated[
        str | None,
        Option(metavar="DURATION", help="Unload a model that is idle this long: 5m, or never if there is just one."),
    ] = None,
    manage: Annotated[bool, Option("--manage", help="Let clients pull and delete models.")] = False,
    system: Annotated[str | None, Option(help="The system message of chats that have none.")] = None,
    truncate: Annotated[
        bool, Option("--truncate", help="Cut what is too long: a chat's oldest turns, or a text to embed or rerank.")
    ] = False,
    replicas: Annotated[int | None, Option(min=1, help="Run this many copies of the model, on Ray Serve.")] = None,
    ray_address: Annotated[
        str | None, Option(metavar="HOST:PORT|auto", help="Put the replicas on this Ray cluster, not on a local one.")
    ] = None,
    load: LoadOptions,
    sampling: Options,
) -> None:
    """Serve the OpenAI, Anthropic, Ollama and llama.cpp APIs, and a chat page.

    Sampling flags are defaults, for requests that do not set them.
    """
    from canter import server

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
        "manage": manage,
        "system": system,
        "truncate": truncate,
        "defaults": sampling,
    }
    settings = server.Settings(**{name: value for name, value in flags.items() if value is not None})
    server.listen(settings).close()  # a port in use is better reported before a long load than after
    _start_log()
    named = [_named(argument) for argument in models or ()]
    seconds = None if keep_alive is None else _seconds(keep_alive)
    if ray_address is not None and not replicas:
        raise RequestError("--ray-address needs --replicas", "replicas")
    if replicas or load.get("tensor_parallel"):
        if len(named) != 1 or manage or keep_alive is not None:
            raise RequestError("--replicas and --tensor-parallel serve one model, without --manage or --keep-alive")
        _serve_spread(*named[0], load, settings, replicas, ray_address)
    elif len(named) == 1:
        _serve_one(*named[0], load, settings, math.inf if seconds is None else seconds)
    else:
        _serve_several(named, load, settings, _KEEP_ALIVE_SECONDS if seconds is None else seconds)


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


def _named(argument: str) -> tuple[str | None, str]:
    """The name that it gives its model, if any, and the model. A path may have an equals sign too."""
    name, equals, model = argument.partition("=")
    if not equals or os.path.exists(os.path.expanduser(argument)):
        return None, argument
    if not (name and name.isprintable() and model):
        raise RequestError(f"{argument!r} must be MODEL, or NAME=MODEL")
    return name, model


def _seconds(keep_alive: str) -> float:
    from canter.server.durations import seconds_in

    try:
        return seconds_in(keep_alive)
    except ValueError as error:
        raise RequestError(f"--keep-alive is {keep_alive!r}, and {error}") from None


def _serve_one(name: str | None, model: str, load: LoadOptions, settings: "Settings", keep_alive: float) -> None:
    """It is loaded before the port opens."""
    from canter import server
    from canter.api.catalog import Catalog, ModelOffer, renamed, with_local_adapters
    from canter.server.library import Library
    from canter.server.writers import model_name

    load = with_local_adapters(load, sys.stderr.isatty())
    llm = load_model(model, load)
    offer = ModelOffer(name or model_name(llm.info), model)
    library = Library(Catalog([offer], load), keep_alive, several=settings.manage)
    library.adopt(library.models[offer.name], renamed(llm, offer.name))
    with library.open():
        _check_names([offer.name], load)
        _check_defaults(llm, settings)
        # Warming up is no request, so a model that may be unloaded at any moment goes without.
        server.serve(library, settings, llm.warm_up if keep_alive == math.inf else None)


def _serve_several(
    models: Sequence[tuple[str | None, str]], load: LoadOptions, settings: "Settings", keep_alive: float
) -> None:
    """Those that are named are fetched and checked now, and loaded on first use."""
    from canter import server
    from canter.api.catalog import Catalog, ModelOffer, fetch, with_local_adapters
    from canter.server.library import Library

    draft, progress = load.get("draft", "auto"), sys.stderr.isatty()
    if not models and (draft not in ("auto", "none") or load.keys() & {"adapters", "chat_template"}):
        raise RequestError("--adapter, --draft and --chat-template are for the first model that is named, and none is")
    offers: dict[str, ModelOffer] = {}
    for name, model in models:
        own_name = fetch(model, "auto" if offers and draft != "none" else draft, progress)
        offer = ModelOffer(name or own_name, model)
        if offers.setdefault(offer.name, offer) is not offer:
            raise RequestError(f"two models are called {offer.name}: name them apart, as in NAME={model}")
    _check_names(offers, load)
    catalog = Catalog(list(offers.values()), with_local_adapters(load, progress))
    with Library(catalog, keep_alive).open() as library:
        server.serve(library, settings)


def _serve_spread(
    name: str | None, model: str, load: LoadOptions, settings: "Settings", replicas: int | None, ray_address: str | None
) -> None:
    """A model that is spread over other processes stays loaded."""
    from canter import server
    from canter.api.catalog import renamed

    if replicas:
        from canter.cluster import open_cluster

        with open_cluster(model, replicas, ray_address, load, sys.stderr.isatty()) as cluster:
            _check_defaults(cluster, settings)
            server.serve(renamed(cluster, name), settings)
    else:
        with load_model(model, load) as llm:
            _check_defaults(llm, settings)
            server.serve(renamed(llm, name), settings, llm.warm_up)


def _check_names(models: Iterable[str], load: LoadOptions) -> None:
    for name in models:
        if name in (load.get("adapters") or ()):
            raise RequestError(f"a model and an adapter are both called {name}: name them apart, as in NAME=PATH")


def _check_defaults(backend: "Backend", settings: "Settings") -> None:
    """Or a bad default would fail every request."""
    from canter.api.protocol import Completion, Request

    if backend.info.task == "generate":
        backend.prepare(Request(Completion([0]), settings.defaults))
