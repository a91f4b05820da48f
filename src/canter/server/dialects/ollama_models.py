"""Ollama's descriptions of the models and of the server."""

import hashlib
from datetime import UTC, datetime
from importlib.metadata import version

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from canter.api.protocol import ModelInfo
from canter.server.bodies import Object
from canter.server.library import ServedModel
from canter.server.options import NamingBody
from canter.server.routes import BodyRoute, served
from canter.server.writers import model_name, timestamp

# Clients switch features on by Ollama's version, so Canter's own would turn them off. This one has `/v1/responses`.
_API_VERSION = "0.13.4"
_NEVER = datetime(2200, 1, 1, tzinfo=UTC).timestamp()


async def tags(request: Request) -> Response:
    models = await served(request).library.listing()
    return JSONResponse({"models": [_listing(request, model, info) for model, info in models]})


async def loaded(request: Request) -> Response:
    models = [
        _listing(request, model, backend.info)
        | {"size": backend.info.weight_bytes, "size_vram": 0, "expires_at": timestamp(min(model.expires_at, _NEVER))}
        for model, backend in served(request).library.loaded()
    ]
    return JSONResponse({"models": models})


async def show(body: NamingBody, request: Request) -> Response:
    library = served(request).library
    model = await library.find(body.model)
    info = await library.describe(model, dialogue=True)
    abilities = {
        "completion": info.task == "generate",
        "embedding": info.task == "embed",
        "tools": info.chat_template is not None,
        "insert": info.fills_in_middle,
        "thinking": info.reasons,
    }
    facts = {
        "general.architecture": info.architecture,
        "general.basename": model.name,
        "general.parameter_count": info.parameters,
        f"{info.architecture}.context_length": info.context,
        f"{info.architecture}.vocab_size": info.vocabulary,
        **(
            {f"{info.architecture}.embedding_length": info.dimensions}
            if info.task == "embed" and info.dimensions
            else {}
        ),
    }
    return JSONResponse(
        {
            "modelfile": "",
            "parameters": f"num_ctx {info.context}",
            "template": info.chat_template or "",
            "details": _details(info),
            "model_info": facts,
            "capabilities": [name for name, able in abilities.items() if able],
            "modified_at": _modified(request, model),
        }
    )


async def api_version(request: Request) -> Response:
    return JSONResponse({"version": _API_VERSION, "canter": version("canter")})


def _modified(request: Request, model: ServedModel) -> str:
    return timestamp(model.offer.stored.modified if model.offer.stored else served(request).started)


def _listing(request: Request, model: ServedModel, info: ModelInfo) -> Object:
    return {
        "name": model_name(info),
        "model": model_name(info),
        "modified_at": _modified(request, model),
        "size": model.offer.stored.size if model.offer.stored else info.weight_bytes,
        "digest": hashlib.sha256(
            repr((model.offer, info.name)).encode()
        ).hexdigest(),  # clients only tell models apart by it
        "context_length": info.context,
        "details": _details(info),
    }


def _details(info: ModelInfo) -> Object:
    billions = info.parameters / 1e9
    return {
        "parent_model": "",
        "format": "canter",
        "family": info.architecture,
        "families": [info.architecture],
        "parameter_size": f"{billions:.1f}B" if billions >= 1 else f"{billions * 1000:.2f}M",
        "quantization_level": info.format.upper(),
    }


ROUTES = [
    Route("/api/tags", tags),
    Route("/api/ps", loaded),
    BodyRoute("/api/show", NamingBody, show),
    Route("/api/version", api_version),
]
