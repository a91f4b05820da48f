"""From what a user calls a model to its files."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from canter.checkpoint import hub, ollama
from canter.checkpoint.files import printable
from canter.checkpoint.gguf_file import GgufFile, model_name, read_gguf
from canter.checkpoint.kinds import Checkpoint, GgufCheckpoint, HubCheckpoint
from canter.checkpoint.source import GgufText, HubText, TextSource
from canter.checkpoint.stored import StoredModel
from canter.errors import ModelError


def open_checkpoint(
    model: str | Path, check: Callable[[Checkpoint], None], progress: bool = False, *, tokenizer: bool = True
) -> Checkpoint:
    """Open a GGUF file, a Hugging Face folder, a name in Ollama's store or a hub id.

    Before any weights are downloaded, `check` is shown the checkpoint without them, and may refuse it by raising.
    A draft head's repository need have no `tokenizer`.
    """
    return _open(*_locate(model, partial(_check_early, str(model), check), progress, tokenizer))


def open_newest(
    name: str, check: Callable[[Checkpoint], None], progress: bool, report: hub.Report | None
) -> tuple[Path, Checkpoint]:
    """A hub id as the hub has it now, whatever is in the cache, and its place there."""
    path, find_sidecar = hub.fetch_newest(*hub.hub_id(name), partial(_check_early, name, check), progress, report)
    return path, _open(name, path, find_sidecar)


def find_local(model: str | Path) -> Path:
    """Where a model is, with no request to the hub."""
    if path := _local_path(model):
        return path
    repository, tag = hub.hub_id(str(model))
    if path := hub.CachedRepository(repository).find(tag, weights=True, tokenizer=False):
        return path
    raise ModelError(f"{model} is no longer on this machine: `canter pull` fetches it")


def stored_models() -> list[StoredModel]:
    return [*hub.stored_models(), *ollama.stored_models()]


def open_sidecar(model: Checkpoint, check: Callable[[Checkpoint], None], progress: bool) -> GgufCheckpoint | None:
    """The `mtp-` file that was published with a GGUF. `check` is as in `open_checkpoint`."""
    if not isinstance(model, GgufCheckpoint) or not model.find_sidecar:
        return None
    path = model.find_sidecar(partial(_check_early, f"the sidecar of {model.name}", check), progress)
    return _open_gguf(model_name(path.name), path) if path else None


def open_text(model: str | Path) -> TextSource:
    """Only the tokenizer and template, so the model may be of any architecture, or have no weights."""
    _, path, _ = _locate(model, None, progress=False)
    if manifest := ollama.manifest_at(path):
        path = manifest.weights()
    return HubText(path) if os.path.isdir(path) else GgufText(read_gguf(path).metadata)


def _open(name: str, path: Path, find_sidecar: hub.FindSidecar) -> Checkpoint:
    if os.path.isdir(path):
        return HubCheckpoint.open(printable(name), path)
    if manifest := ollama.manifest_at(path):
        return replace(_open_gguf(manifest.name, manifest.weights()), manifest=manifest)
    return replace(_open_gguf(name, path), find_sidecar=find_sidecar)


def _open_gguf(name: str, path: Path) -> GgufCheckpoint:
    return GgufCheckpoint.open(printable(name), read_gguf(path).parts(), on_disk=True)


def _check_early(name: str, check: Callable[[Checkpoint], None], files: Path | Sequence[GgufFile]) -> None:
    if isinstance(files, Path):
        check(HubCheckpoint.open(name, files))
    else:
        check(GgufCheckpoint.open(name, files, on_disk=False))


def _local_path(model: str | Path) -> Path | None:
    """A path wins over a name in Ollama's store, and both over a hub id."""
    if os.path.exists(path := os.path.expanduser(model)):
        return Path(os.path.abspath(path))
    manifest = ollama.find(model) if isinstance(model, str) else None
    return manifest.path if manifest else None


def _locate(
    model: str | Path, check: hub.Check | None, progress: bool, tokenizer: bool = True
) -> tuple[str, Path, hub.FindSidecar]:
    """The model's name, its place on disk and the way to its sidecar."""
    if not isinstance(model, str | os.PathLike) or model == "":
        raise ModelError(f"a model is a path or a hub id, not {model!r}")
    if path := _local_path(model):
        return model_name(path.name), path, lambda check, progress: hub.sidecar_beside(path)
    named = hub.HUB_ID.fullmatch(model) if isinstance(model, str) else None
    if not named or named["repository"].endswith(".gguf"):
        others = "a hub id such as owner/name, or a name in Ollama's store"
        raise ModelError(f"there is no file or folder {model}, and it is not {others}")
    return named["id"], *hub.fetch(named["repository"], named["tag"], check, progress, tokenizer=tokenizer)
