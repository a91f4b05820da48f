"""An adapter, offered as a model of its own."""

from dataclasses import replace
from typing import Any, cast

from canter.api.protocol import Backend, PreparedRequest, Request
from canter.errors import RequestError


class _Adapted:
    def __init__(self, backend: Backend, adapter: str) -> None:
        self.info = replace(backend.info, name=adapter)
        self._backend = backend

    def prepare(self, request: Request) -> PreparedRequest:
        if (other := request.options.get("adapter", self.info.name)) != self.info.name:
            raise RequestError(f"model is the adapter {self.info.name}, so adapter cannot be {other!r:.100}", "adapter")
        return self._backend.prepare(replace(request, options={**request.options, "adapter": other}))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)


def with_adapter(backend: Backend, adapter: str) -> Backend:
    """The model under the adapter's name, which all its requests then take."""
    return cast(Backend, _Adapted(backend, adapter))
