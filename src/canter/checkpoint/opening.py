"""From what a user calls a model to its files."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from canter.checkpoint import hub
from canter.checkpoint.files import printable
from canter.checkpoint.gguf_file import GgufFile, model_name, read_gguf
from canter.checkpoint.kinds import Checkpoint, GgufCheckpoint, HubCheckpoint
from canter.checkpoint.source import GgufText, HubText, TextSource
from canter.errors import ModelError


def open_checkpoint(model: str | Path, check: Callable[[Checkpoint], None], progress: bool = False) -> Checkpoint:
    """Open a GGUF file, a Hugging Face folder or a hub id.

    Before any weights are downloaded, `check` is shown the checkpoint without them, and may refuse it by raising.
    """

    def check_early(files: Path | Sequence[GgufFile]) -> None:
        if isinstance(files, Path):
            check(HubCheckpoint.open(str(model), files))
        else:
            check(GgufCheckpoint.open(str(model), files, on_disk=False))

    name, path = _locate(model, check_early, progress)
    if os.path.isdir(path):
        return HubCheckpoint.open(printable(name), path)
    return GgufCheckpoint.open(printable(name), read_gguf(path).parts(), on_disk=True)


def open_text(model: str | Path) -> TextSource:
    """Only the tokenizer and template, so the model may be of any architecture, or have no weights."""
    _, path = _locate(model, None, progress=False)
    return HubText(path) if os.path.isdir(path) else GgufText(read_gguf(path).metadata)


def _locate(model: str | Path, check: hub.Check | None, progress: bool) -> tuple[str, Path]:
    """The model's name and its place on disk. A local path wins over a hub id."""
    if not isinstance(model, str | os.PathLike) or model == "":
        raise ModelError(f"a model is a path or a hub id, not {model!r}")
    path = Path(os.path.expanduser(model))
    if os.path.exists(path):
        path = Path(os.path.abspath(path))
        return model_name(path.name), path
    named = hub.HUB_ID.fullmatch(model) if isinstance(model, str) else None
    if not named or named["repository"].endswith(".gguf"):
        raise ModelError(f"there is no file or folder {model}, and it is not a hub id such as owner/name")
    return named["id"], hub.fetch(named["repository"], named["tag"], check, progress)
