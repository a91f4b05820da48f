"""From a model, or a draft's name, to a head that fits the model."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from canter.checkpoint import Checkpoint, open_checkpoint, open_sidecar
from canter.errors import ModelError, UnsupportedError
from canter.models.family import HeadFamily, find_head_family
from canter.models.heads.head import Head
from canter.models.model import Model, check_model, read_model, trace

# These guess a whole block of tokens in one pass. Their files often claim to be ordinary models.
_BLOCK_DRAFTS = re.compile("dflash|dspark", re.IGNORECASE)
_NAMING_KEYS = ("general.architecture", "model_type", "architectures", "speculators_model_type")


def own_head(model: Model, progress: bool = False) -> Head | None:
    """The head that was published with the model, if there is one. One that cannot run raises a `CanterError`."""
    family = model.family.head
    if family is None:
        return None
    name = f"{model.name}'s own head"
    with _explained(f"{name} cannot run"):
        if head := family.read(model.checkpoint, model):
            head.trace(model.config.context)  # it checks every tensor
            return replace(head, name=name)

    def check(sidecar: Checkpoint) -> None:
        if not family.claims(sidecar):
            raise ModelError(f"{sidecar.name} is not a draft head for the architecture of {model.name}")

    if sidecar := open_sidecar(model.checkpoint, check, progress):
        check(sidecar)
        return _fitted(family, sidecar, model)
    return None


def open_draft(name: str | Path, model: Model, progress: bool = False) -> Head | Model:
    """A head for `model`, or else an ordinary model, from a GGUF file, a Hugging Face folder or a hub id."""

    def check(checkpoint: Checkpoint) -> None:
        if not _head_family(checkpoint, model):
            check_model(checkpoint)

    checkpoint = open_checkpoint(name, check, progress, tokenizer=False)
    family = _head_family(checkpoint, model)
    return _fitted(family, checkpoint, model) if family else read_model(checkpoint)


def _head_family(checkpoint: Checkpoint, model: Model) -> HeadFamily | None:
    """The kind of head that a checkpoint is, if it is one. It needs no weights."""
    if _BLOCK_DRAFTS.search(str([checkpoint.keys.raw(key) for key in _NAMING_KEYS])):
        raise UnsupportedError(
            f"{checkpoint.name} is a DFlash or DSpark draft, which is not supported; "
            "use an EAGLE-3 head, an MTP head or a small model"
        )
    family = find_head_family(checkpoint)
    if family and not family.for_any_model and family is not model.family.head:
        raise ModelError(f"{checkpoint.name} is a draft head for another architecture than that of {model.name}")
    return family


def _fitted(family: HeadFamily, checkpoint: Checkpoint, model: Model) -> Head:
    with _explained(f"{checkpoint.name} cannot draft for {model.name}"):
        head = family.read(checkpoint, model)
        if head is None:
            raise ModelError("it has none of a head's matrices")
        head.trace(model.config.context)
        trace(model, model.config.context, head)
    return head


@contextmanager
def _explained(failure: str) -> Iterator[None]:
    """The shared readers speak of "the model", so their errors must say that this is about a head."""
    try:
        yield
    except (ModelError, UnsupportedError) as error:
        raise type(error)(f"{failure}: {error}") from None
