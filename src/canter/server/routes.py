"""Routes that take a JSON body, and the OpenAPI document that describes them."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from pydantic.json_schema import models_json_schema
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from canter.server.bodies import Body, Object
from canter.server.reading import read_body
from canter.server.service import Service

B = TypeVar("B", bound=Body)


def served(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


class JsonRoute(Route):
    """A POST whose body is JSON whatever its Content-Type says, since `curl -d` says otherwise."""

    def __init__(self, path: str, body: type[B], handle: Callable[[B, Service], Awaitable[Response]]) -> None:
        async def endpoint(request: Request) -> Response:
            service = served(request)
            return await handle(await read_body(body, request, service.settings, service.parsing), service)

        super().__init__(path, endpoint, methods=["POST"])
        self.body: type[Body] = body


def openapi(routes: Sequence[Route], version: str) -> Object:
    references, definitions = models_json_schema(
        [(route.body, "validation") for route in routes if isinstance(route, JsonRoute)],
        ref_template="#/components/schemas/{model}",
    )

    def describe(route: Route) -> Object:
        operation: Object = {"responses": {"200": {"description": "Success"}}}
        if names := route.param_convertors:
            text = {"in": "path", "required": True, "schema": {"type": "string"}}
            operation["parameters"] = [{"name": name} | text for name in names]
        if isinstance(route, JsonRoute):
            content = {"application/json": {"schema": references[route.body, "validation"]}}
            operation["requestBody"] = {"required": True, "content": content}
        return {method.lower(): operation for method in route.methods or () if method != "HEAD"}

    return {
        "openapi": "3.1.0",
        "info": {"title": "Canter", "version": version},
        "paths": {route.path_format: describe(route) for route in routes if route.include_in_schema},
        "components": {"schemas": definitions["$defs"]},
    }
