"""The models that a server offers: finding them, describing them without their weights, and loading them."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from canter.api.chat import ChatFormat
from canter.api.loading import load, open_dialogue
from canter.api.options import LoadOptions
from canter.api.protocol import ModelInfo
from canter.checkpoint import StoredModel, find_local, hub, open_newest, stored_models

if TYPE_CHECKING:
    from canter.api.frontend import Frontend
    from canter.api.llm import LLM

_FIRST_MODELS_OPTIONS = ("adapters", "draft", "chat_template")

F = TypeVar("F", bound="Frontend")


@dataclass(frozen=True)
class ModelOffer:
    name: str  # for clients
    source: str  # as `canter.load` takes it
    stored: StoredModel | None = None

    @staticmethod
    def of(stored: StoredModel) -> "ModelOffer":
        return ModelOffer(stored.name, stored.name, stored)

    def path(self) -> Path:
        """Opening this downloads nothing, which opening the source might."""
        return self.stored.path if self.stored else find_local(self.source)


class Catalog:
    """Any thread may call it. With no `named` models it offers all that are stored.

    The options that only suit one model, such as its adapters, are for the first that is named.
    """

    def __init__(self, named: Sequence[ModelOffer], options: LoadOptions) -> None:
        self.named = named
        self._options: Mapping[str, Any] = options
        self.adapters = list(options.get("adapters") or ())
        self._pulled: set[Path] = set()

    def offers(self) -> list[ModelOffer]:
        stored = stored_models() if self._pulled or not self.named else []
        others = [ModelOffer.of(model) for model in stored if not self.named or model.path in self._pulled]
        by_name: dict[str, ModelOffer] = {}
        for offer in (*self.named, *others):
            by_name.setdefault(offer.name, offer)
        return list(by_name.values())

    def describe(self, offer: ModelOffer, *, dialogue: bool) -> ModelInfo:
        """What can be said without loading it. `dialogue` adds what takes its tokenizer to tell."""
        from canter.models import open_model

        model = open_model(offer.path())
        info = ModelInfo(
            name=offer.name,
            architecture=model.family.architecture,
            parameters=model.parameters().total(),
            format=model.main_format(self._options.get("quantize")),
            weight_bytes=sum(weight.nbytes for weight in model.weights.values()),
            context=self._options.get("context") or model.config.context,
            vocabulary=model.config.vocabulary,
            chat_template=None,
            reasons=False,
            fills_in_middle=False,
        )
        if not model.generates:
            from canter.models.encoding import read_encoding

            encoding = read_encoding(model)
            context = self._options.get("context") or encoding.context
            return replace(info, task="rerank" if encoding.ranks else "embed", context=context)
        if not dialogue:
            return info
        tokenizer, template = open_dialogue(model.text, self._options_for(offer).get("chat_template"))
        return replace(
            info,
            chat_template=template.source if template else None,
            reasons=template is not None and ChatFormat(template, tokenizer).reasons,
            fills_in_middle=tokenizer.fill_in_middle is not None,
        )

    def load(self, offer: ModelOffer) -> "LLM":
        options = self._options_for(offer)
        if options.get("draft", "auto") not in ("auto", "none", None):
            options["draft"] = find_local(options["draft"])
        return renamed(load(offer.path(), **options), offer.name)

    def pull(self, name: str, report: hub.Report) -> None:
        """Fetch a model from the hub, and offer it from now on."""
        self._pulled.add(pull(name, report=report))

    @contextmanager
    def taking_turns(self, make_room: Callable[[], bool]) -> Iterator[None]:
        """Meanwhile a load that finds the device crowded calls `make_room`: see `Host`."""
        from canter.devices.host import shared_host

        with shared_host(self._options.get("device", "cpu")) as host:
            host.make_room = make_room
            try:
                yield
            finally:
                host.make_room = None

    def _options_for(self, offer: ModelOffer) -> dict[str, Any]:
        if offer in self.named[:1]:
            return dict(self._options)
        shared = {name: value for name, value in self._options.items() if name not in _FIRST_MODELS_OPTIONS}
        return shared | {"draft": "none" if self._options.get("draft") == "none" else "auto"}


def renamed(model: F, name: str | None) -> F:
    model.info = replace(model.info, name=name or model.info.name)
    return model


def with_local_adapters(options: LoadOptions, progress: bool) -> LoadOptions:
    """They are fetched and checked now, and named by their paths, so that no later load downloads one."""
    if not (adapters := options.get("adapters")):
        return options
    from canter.checkpoint.adapters import open_adapter

    paths = {name: open_adapter(os.fspath(place), progress).path for name, place in adapters.items()}
    return {**options, "adapters": paths}


def fetch(model: str, draft: Any, progress: bool) -> str:
    """Have a model and its draft on this machine, as loading it would. The result is its name."""
    from canter.api.drafts import find_draft
    from canter.models import open_model

    opened = open_model(model, progress)
    find_draft(draft, opened, progress)
    return opened.name


def pull(name: str, *, progress: bool = False, report: hub.Report | None = None) -> Path:
    """Fetch a hub id's newest revision, with its draft head. The name is never taken for a path."""
    from canter.api.drafts import find_draft
    from canter.models.model import check_model, read_model

    path, checkpoint = open_newest(name, check_model, progress, report)
    find_draft("auto", read_model(checkpoint), progress)
    return path
