"""Ollama's descriptions of the model and of the server."""

import hashlib
from importlib.metadata import version

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from canter.api.protocol import ModelInfo
from canter.server.bodies import Object
from canter.server.routes import served
from canter.server.service import Service
from canter.server.writers import model_name, timestamp

# Clients switch features on by Ollama's version, so Canter's own would turn them off. This one has `/v1/responses`.
_API_VERSION = "0.13.4"


async def tags(request: Request) -> Response:
    return JSONResponse({"models": [_listing(served(request))]})


async def loaded(request: Request) -> Response:
    model = _listing(served(request)) | {"expires_at": "2200-01-01T00:00:00Z", "size_vram": 0}
    return JSONResponse({"models": [model]})


async def show(request: Request) -> Response:
    service = served(request)
    info = service.backend.info
    abilities = {
        "completion": info.task == "generate",
        "embedding": info.task == "embed",
        "tools": info.chat_template is not None,
        "insert": info.fills_in_middle,
        "thinking": info.reasons,
    }
    facts = {
        "general.architecture": info.architecture,
        "general.basename": model_name(info),
        "general.parameter_count": info.parameters,
        f"{info.architecture}.context_length": info.context,
        f"{info.architecture}.vocab_size": info.vocabulary,
        **({f"{info.architecture}.embedding_length": info.dimensions} if info.task == "embed" else {}),
    }
    return JSONResponse(
        {
            "modelfile": "",
            "parameters": f"num_ctx {info.context}",
            "template": info.chat_template or "",
            "details": _details(info),
            "model_info": facts,
            "capabilities": [name for name, able in abilities.items() if able],
            "modified_at": timestamp(service.started),
        }
    )


async def pull(request: Request) -> Response:
    """Every name is answered already, so there is nothing to fetch. The one line is a whole reply, and a stream."""
    return Response(b'{"status":"success"}\n', media_type="application/json")


async def api_version(request: Request) -> Response:
    return JSONResponse({"version": _API_VERSION, "canter": version("canter")})


def _listing(service: Service) -> Object:
    info = service.backend.info
    return {
        "name": model_name(info),
        "model": model_name(info),
        "modified_at": timestamp(service.started),
        "size": info.weight_bytes,
        "digest": hashlib.sha256(repr(info).encode()).hexdigest(),  # clients only tell models apart by it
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
    Route("/api/show", show, methods=["POST"]),
    Route("/api/pull", pull, methods=["POST"]),
    Route("/api/version", api_version),
]
