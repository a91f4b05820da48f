"""The models that a server offers: finding them, describing them without their weights, and loading them."""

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
    """Any thread may call it. With no `named` models it offers all that are stored."""

    def __init__(self, named: Sequence[ModelOffer], options: LoadOptions) -> None:
        self.named = named
        self._options: Mapping[str, Any] = options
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
        tokenizer, template = open_dialogue(model.text, self._options.get("chat_template"))
        return replace(
            info,
            chat_template=template.source if template else None,
            reasons=template is not None and ChatFormat(template, tokenizer).reasons,
            fills_in_middle=tokenizer.fill_in_middle is not None,
        )

    def load(self, offer: ModelOffer) -> "LLM":
        options = dict(self._options)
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


def renamed(model: F, name: str | None) -> F:
    model.info = replace(model.info, name=name or model.info.name)
    return model


def fetch(model: str, progress: bool) -> str:
    """Have a model and its draft head on this machine, as loading it would. The result is its name."""
    from canter.api.drafts import find_draft
    from canter.models import open_model

    opened = open_model(model, progress)
    find_draft("auto", opened, progress)
    return opened.name


def pull(name: str, *, progress: bool = False, report: hub.Report | None = None) -> Path:
    """Fetch a hub id's newest revision, with its draft head. The name is never taken for a path."""
    from canter.api.drafts import find_draft
    from canter.models.model import check_model, read_model

    path, checkpoint = open_newest(name, check_model, progress, report)
    find_draft("auto", read_model(checkpoint), progress)
    return path
