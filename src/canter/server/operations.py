"""Routes that generate nothing: health, metrics, the tokenizer and the list of models."""

from dataclasses import replace
from typing import ClassVar

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from canter.api.protocol import ModelInfo
from canter.errors import UnsupportedError
from canter.server import sizes
from canter.server.bodies import Ids, Object, Unsupported
from canter.server.failures import speaks_anthropic
from canter.server.library import ServedModel
from canter.server.options import ModelBody
from canter.server.routes import JsonRoute, served
from canter.server.service import Service
from canter.server.writers import model_name, timestamp

_OTHER_JOBS = ("/v1/audio/{job:path}", "/v1/images/{job:path}")


class TokenizeBody(ModelBody):
    content: str
    add_special: bool = False
    with_pieces: bool = False

    unsupported: ClassVar[Unsupported] = {"parse_special": (True,)}


class DetokenizeBody(ModelBody):
    tokens: Ids


async def health(request: Request) -> Response:
    return JSONResponse({"status": "ok"})


def metrics(request: Request) -> Response:
    return Response(generate_latest(served(request).metrics.registry), media_type=CONTENT_TYPE_LATEST)


async def tokenize(body: TokenizeBody, service: Service) -> Response:
    backend = service.backend
    tokens = await service.tokenizing.run(backend.tokenize, body.content, body.add_special)
    spelled = ({"id": id, "piece": _piece(backend.token_bytes(id))} for id in tokens)  # each made as it is encoded
    return service.long_reply({"tokens": spelled if body.with_pieces else tokens}, len(tokens) * sizes.TOKEN_ID)


async def detokenize(body: DetokenizeBody, service: Service) -> Response:
    text = await service.tokenizing.run(service.backend.detokenize, body.tokens)
    return service.long_reply({"content": text}, len(text) * sizes.BODY_BYTE)


async def list_models(request: Request) -> Response:
    models = [_model(request, model, info) for model, info in await served(request).library.listing()]
    names = [model["id"] for model in models] or [None]
    page = {"has_more": False, "first_id": names[0], "last_id": names[-1]} if speaks_anthropic(request.scope) else {}
    return JSONResponse({"object": "list", "data": models, **page})


async def get_model(request: Request) -> Response:
    library = served(request).library
    model = await library.find(name := request.path_params["name"])
    info = replace(await library.describe(model), name=library.adapter(name) or model.name)
    return JSONResponse(_model(request, model, info))


async def refuse(request: Request) -> Response:
    raise UnsupportedError("images and audio are not supported")


def _piece(spelling: bytes) -> str | list[int]:
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return list(spelling)


def _model(request: Request, model: ServedModel, info: ModelInfo) -> Object:
    started, context = served(request).started, info.context
    facts = {"id": model_name(info), "context_length": context, "max_model_len": context}  # clients look for either
    if not speaks_anthropic(request.scope):
        return facts | {
            "object": "model",
            "created": started,
            "owned_by": "canter",
            "status": {"value": model.status},
            "task": info.task,
        }
    return facts | {
        "type": "model",
        "display_name": model_name(info),
        "created_at": timestamp(started),
        "lifecycle": "active",
        "max_input_tokens": context,
        "max_tokens": context,
    }


ROUTES = [
    Route("/health", health),
    Route("/metrics", metrics),
    JsonRoute("/tokenize", TokenizeBody, tokenize),
    JsonRoute("/detokenize", DetokenizeBody, detokenize),
    Route("/v1/models", list_models),
    Route("/v1/models/", list_models, include_in_schema=False),
    Route("/models", list_models, include_in_schema=False),  # where llama.cpp's clients look
    Route("/v1/models/{name:path}", get_model),
    *(Route(path, refuse, methods=["POST"], include_in_schema=False) for path in _OTHER_JOBS),
]
