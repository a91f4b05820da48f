"""From a model's name to a `Backend` with replicas behind it."""

import os
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import closing, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from canter.api.encoding import PreparedTexts
from canter.api.frontend import Frontend
from canter.api.loading import open_dialogue
from canter.api.preprocessor import Preprocessor
from canter.api.protocol import Chunk, PreparedRequest
from canter.cluster import hosts
from canter.cluster.fleet import Fleet
from canter.cluster.shares import on_gpu
from canter.decoding.job import Load
from canter.errors import UnsupportedError
from canter.models import open_model


class Cluster(Frontend):
    """Requests are prepared here, so that a bad one is refused before a stream begins, and run by the fleet."""

    def __init__(self, preprocessor: Preprocessor, fleet: Fleet) -> None:
        super().__init__(preprocessor, fleet.info)
        self._fleet = fleet

    def chunks(
        self, prepared: PreparedRequest, *, stream: bool = True, paced: bool = False
    ) -> AsyncGenerator[Chunk, None]:
        return self._fleet.chunks(prepared, stream, paced)

    async def encode(self, prepared: PreparedTexts) -> NDArray[np.float32]:
        return await self._fleet.encode(prepared)

    def load(self) -> Load:
        return self._fleet.load()


@contextmanager
def open_cluster(
    model: str, replicas: int, address: str | None, options: Mapping[str, Any], progress: bool = False
) -> Iterator[Cluster]:
    """`options` are those of `canter.load`, for each replica. With no `address`, Ray is started and stopped here."""
    if not find_spec("ray"):
        raise UnsupportedError("replicas need Ray Serve: install Canter with its ray extra")
    if options.get("tensor_parallel"):
        raise UnsupportedError("replicas cannot be combined with tensor parallelism")
    opened = open_model(model, progress=progress)  # one download, and a wrong name is reported at once
    template_path = options.get("chat_template")
    tokenizer, template = open_dialogue(opened.text, template_path)
    # A replica has another working directory.
    options = {**options, "chat_template": template_path and Path(template_path).absolute()}
    if (draft := options.get("draft", "auto")) not in ("auto", "none") and os.path.exists(draft):
        options = {**options, "draft": os.path.abspath(draft)}
    if adapters := options.get("adapters"):
        options = {**options, "adapters": {name: _absolute(place) for name, place in adapters.items()}}
    model = _absolute(model)
    with hosts.connected(address, on_gpu(options)):
        from canter.cluster.deployment import deployed  # Ray reads its settings as it is imported

        with deployed(model, replicas, options) as remotes, closing(Fleet(remotes)) as fleet:
            preprocessor = Preprocessor(fleet.limits, tokenizer, template, opened.generation)
            if opened.generates:
                preprocessor.warm_up()
            yield Cluster(preprocessor, fleet)


def _absolute(name: str) -> str:
    """A hub id stays as it is."""
    return os.path.abspath(name) if os.path.exists(name) else name
