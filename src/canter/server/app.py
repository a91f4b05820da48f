"""The routes and middleware, put together."""

import traceback
from importlib.metadata import version

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from canter.api.protocol import Backend
from canter.errors import CanterError
from canter.server import operations, static
from canter.server.budget import Budgeted
from canter.server.dialects import (
    anthropic,
    chat,
    completions,
    embeddings,
    llama_cpp,
    ollama,
    ollama_models,
    ollama_store,
    responses,
)
from canter.server.failures import explain
from canter.server.guards import KeyGuard, SiteGuard
from canter.server.library import Library
from canter.server.monitoring import AccessLog
from canter.server.routes import openapi
from canter.server.service import Commons
from canter.server.settings import Settings

_DIALECTS = (chat, completions, embeddings, responses, anthropic, ollama, ollama_models, ollama_store, llama_cpp)
_ROUTES = [route for module in (*_DIALECTS, operations, static) for route in module.ROUTES]


def create_app(backend: Backend | Library, settings: Settings | None = None) -> Starlette:
    settings = settings or Settings()
    commons = Commons(backend if isinstance(backend, Library) else Library.of(backend), settings)
    # The guards decide who gets in, so CORS says yes to all. A preflight has no key, and a 401 must be readable.
    cors = Middleware(
        CORSMiddleware, allow_origins=["*"], allow_methods=["*"], allow_headers=["*"], allow_private_network=True
    )
    guards = [cors, Middleware(KeyGuard, settings.keys)] if settings.keys else [Middleware(SiteGuard, settings), cors]
    app = Starlette(
        routes=[*_ROUTES, Route("/openapi.json", _describe)],
        middleware=[Middleware(AccessLog, commons.metrics), *guards, Middleware(Budgeted, commons.budget)],
        exception_handlers=dict.fromkeys((CanterError, HTTPException), _report),
    )
    app.state.commons = commons
    return app


async def _describe(request: Request) -> Response:
    return JSONResponse(openapi(_ROUTES, version("canter")))


async def _report(request: Request, error: Exception) -> Response:
    traceback.clear_frames(error.__traceback__)  # they hold the body, in a cycle that is seldom collected
    return explain(error).response(request.scope)
