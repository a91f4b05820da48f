"""Routes that generate nothing: health, metrics, the tokenizer and the list of models."""

from typing import ClassVar

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from canter.errors import UnsupportedError
from canter.server import sizes
from canter.server.bodies import Body, Ids, Object, Unsupported
from canter.server.failures import speaks_anthropic
from canter.server.routes import JsonRoute, served
from canter.server.service import Service
from canter.server.writers import model_name, timestamp

_OTHER_JOBS = ("/v1/audio/{job:path}", "/v1/images/{job:path}")


class TokenizeBody(Body):
    content: str
    add_special: bool = False
    with_pieces: bool = False

    unsupported: ClassVar[Unsupported] = {"parse_special": (True,)}


class DetokenizeBody(Body):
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
    name = model_name(served(request).backend.info)
    page = {"has_more": False, "first_id": name, "last_id": name} if speaks_anthropic(request.scope) else {}
    return JSONResponse({"object": "list", "data": [_model(request, name)], **page})


async def get_model(request: Request) -> Response:
    return JSONResponse(_model(request, request.path_params["name"]))


async def refuse(request: Request) -> Response:
    raise UnsupportedError("images and audio are not supported")


def _piece(spelling: bytes) -> str | list[int]:
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return list(spelling)


def _model(request: Request, name: str) -> Object:
    service = served(request)
    context = service.backend.info.context
    model = {"id": name, "context_length": context, "max_model_len": context}  # clients look for one or the other
    if not speaks_anthropic(request.scope):
        return model | {"object": "model", "created": service.started, "owned_by": "canter"}
    return model | {
        "type": "model",
        "display_name": model_name(service.backend.info),
        "created_at": timestamp(service.started),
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
    Route("/v1/models/{name:path}", get_model),
    *(Route(path, refuse, methods=["POST"], include_in_schema=False) for path in _OTHER_JOBS),
]
