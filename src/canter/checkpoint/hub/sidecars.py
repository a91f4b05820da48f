"""Which of the files that were published with a GGUF is its draft head."""

import re
from collections.abc import Collection
from itertools import takewhile
from pathlib import Path, PurePosixPath

from canter.checkpoint.gguf_file import model_name, part_names
from canter.checkpoint.hub.cache import files_in
from canter.checkpoint.hub.names import FORMAT_NAME, matching_ggufs

_PREFIX = "mtp-"
LEAST_BITS = 4  # below this, a head's guesses suffer more than its reading gains
USUAL_BITS = 8  # of a sidecar whose name states no format


def sidecar_beside(model: Path) -> Path | None:
    """For a local file: in its folder, or in the subfolder that some publishers keep for heads."""
    if len(model.parents) > 2 and model.parents[2].name == "snapshots":  # a subfolder of a repository in the cache
        return sidecar_among(model.parents[1], files_in(model.parents[1]), model)
    found = [*model.parent.glob("*.gguf"), *model.parent.glob("[Mm][Tt][Pp]/*.gguf")]
    return sidecar_among(model.parent, [path.relative_to(model.parent).as_posix() for path in found], model)


def sidecar_among(folder: Path, files: Collection[str], model: Path) -> Path | None:
    name = choose_sidecar(files, model.name)
    return folder / name if name else None


def choose_sidecar(files: Collection[str], model: str) -> str | None:
    """The first file of the head that is named most like `model`: in the model's format, or else a small one.

    A folder may hold several models, so a head whose name is more like another's is left to that one.
    """
    models = matching_ggufs(files, None)
    sidecars = [
        name
        for name in sorted(files)
        if _stem(name).startswith(_PREFIX) and name.endswith(".gguf") and part_names(name)[0] == name
        if all(_likeness(name, other) <= _likeness(name, model) for other in models)
    ]

    def rank(name: str) -> tuple[int, bool, bool, int]:
        return -_likeness(name, model), _format(name) != _format(model), _bits(name) < LEAST_BITS, _bits(name)

    return min(sidecars, key=rank, default=None)


def _stem(name: str) -> str:
    return model_name(PurePosixPath(name).name).lower()


def _likeness(sidecar: str, model: str) -> int:
    """How many words their names begin with alike, formats aside."""
    stems = _stem(sidecar).removeprefix(_PREFIX), _stem(model)
    words = (re.findall(r"[^-_]+", FORMAT_NAME.sub("", stem).rstrip(".")) for stem in stems)
    return sum(takewhile(bool, map(str.__eq__, *words)))


def _format(name: str) -> str:
    found = FORMAT_NAME.search(_stem(name))
    return found[0].removeprefix("ud-") if found else ""


def _bits(name: str) -> int:
    found = re.search(r"\d+", _format(name))
    return int(found[0]) if found else USUAL_BITS
