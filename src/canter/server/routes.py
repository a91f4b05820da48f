"""Routes that take a JSON body, and the OpenAPI document that describes them."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from typing import TypeVar

from pydantic.json_schema import models_json_schema
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from canter.server.adapters import with_adapter
from canter.server.bodies import Body, Object
from canter.server.options import ModelBody
from canter.server.reading import read_body
from canter.server.service import Commons, Service

B = TypeVar("B", bound=Body)
M = TypeVar("M", bound=ModelBody)


def served(request: Request) -> Commons:
    commons: Commons = request.app.state.commons
    return commons


async def service_for(request: Request, name: str, keep_alive: float | None = None) -> Service:
    """With the model that `name` picks, which is loaded if need be. Only a `BodyRoute` may ask."""
    commons = served(request)
    model = await commons.library.find(name)
    adapter = commons.library.adapter(name)
    request.scope["canter.log"]["model"] = adapter or model.name
    backend = await request.scope["canter.uses"].enter_async_context(commons.library.use(model, keep_alive))
    return Service(commons, model, with_adapter(backend, adapter) if adapter else backend)


class BodyRoute(Route):
    """Its body is JSON whatever its Content-Type says, since `curl -d` says otherwise."""

    def __init__(
        self, path: str, body: type[B], handle: Callable[[B, Request], Awaitable[Response]], method: str = "POST"
    ) -> None:
        async def endpoint(request: Request) -> Response:
            commons = served(request)
            return await handle(await read_body(body, request, commons.settings, commons.parsing), request)

        super().__init__(path, endpoint, methods=[method])
        self.body: type[Body] = body

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with AsyncExitStack() as scope["canter.uses"]:  # a model is in use until the reply has been sent
            await super().handle(scope, receive, send)


class JsonRoute(BodyRoute):
    """A POST that uses the model which its body names."""

    def __init__(self, path: str, body: type[M], handle: Callable[[M, Service], Awaitable[Response]]) -> None:
        async def with_model(given: M, request: Request) -> Response:
            return await handle(given, await service_for(request, given.model, given.keep_alive))

        super().__init__(path, body, with_model)


def openapi(routes: Sequence[Route], version: str) -> Object:
    references, definitions = models_json_schema(
        [(route.body, "validation") for route in routes if isinstance(route, BodyRoute)],
        ref_template="#/components/schemas/{model}",
    )

    def describe(route: Route) -> Object:
        operation: Object = {"responses": {"200": {"description": "Success"}}}
        if names := route.param_convertors:
            text = {"in": "path", "required": True, "schema": {"type": "string"}}
            operation["parameters"] = [{"name": name} | text for name in names]
        if isinstance(route, BodyRoute):
            content = {"application/json": {"schema": references[route.body, "validation"]}}
            operation["requestBody"] = {"required": True, "content": content}
        return {method.lower(): operation for method in route.methods or () if method != "HEAD"}

    return {
        "openapi": "3.1.0",
        "info": {"title": "Canter", "version": version},
        "paths": {route.path_format: describe(route) for route in routes if route.include_in_schema},
        "components": {"schemas": definitions["$defs"]},
    }
