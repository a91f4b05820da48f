"""The models in the hub's cache, and removing them from it."""

import os
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from canter.checkpoint.gguf_file import part_names
from canter.checkpoint.hub.cache import CachedRepository, cache_folder, files_in
from canter.checkpoint.hub.names import HUB_ID, hub_id, matching_ggufs, shortest_tag
from canter.checkpoint.stored import StoredModel
from canter.errors import ModelError


def stored_models() -> list[StoredModel]:
    """Those that are whole. A repository has one for each of its GGUFs."""
    folders = sorted(cache_folder().glob("models--*--*"))
    names = [folder.name.removeprefix("models--").replace("--", "/") for folder in folders]
    return [model for name in names if HUB_ID.fullmatch(name) for model in models_of(name)]


def models_of(repository: str) -> list[StoredModel]:
    cache, models = CachedRepository(repository), []
    with suppress(ModelError, OSError):  # other programs keep what they like there, and may be changing it
        if (folder := cache.find(None, weights=True)) and folder.is_dir():
            models.append(_stored(repository, folder, [folder / name for name in files_in(folder)]))
    with suppress(ModelError, OSError):
        ggufs = cache.ggufs()
        firsts = matching_ggufs(ggufs, None)
        for first in firsts:
            tag, path = shortest_tag(first, ggufs), ggufs[first]
            name = repository if tag == first and len(firsts) == 1 and not models else f"{repository}:{tag}"
            models.append(_stored(name, path, [path.with_name(part) for part in part_names(path.name)]))
    return models


def _stored(name: str, path: Path, files: Iterable[Path]) -> StoredModel:
    facts = [file.stat() for file in files]
    size, modified = sum(each.st_size for each in facts), max(each.st_mtime for each in facts)
    return StoredModel(name=name, store="hub", path=path, size=size, modified=modified)


@dataclass(frozen=True)
class Removal:
    """What removing a model would delete."""

    models: Sequence[str]
    paths: Sequence[Path]  # a whole repository, or some of its snapshots' files
    blobs: Collection[Path]  # which only those files link to
    size: int

    def carry_out(self) -> None:
        from huggingface_hub import scan_cache_dir

        # The library's own choice of files would follow links out of the cache, and take a commit for one
        # repository's. It does the deleting, since it also knows of blobs that repositories share.
        nothing = scan_cache_dir(cache_folder()).delete_revisions()
        folders = frozenset(path for path in self.paths if path.is_dir())
        for path in set(self.paths) - folders:
            path.unlink()
        replace(nothing, repos=folders, blobs=frozenset(self.blobs)).execute()
        if left := [path for path in (*self.paths, *self.blobs) if os.path.lexists(path)]:
            raise ModelError(f"cannot delete {left[0]}")


def plan_removal(name: str) -> Removal:
    """A name with no tag means the whole repository, and so does that of its last model."""
    repository, tag = hub_id(name)
    cache = CachedRepository(repository)
    if not cache.root.is_dir():
        raise ModelError(f"{name} is not in the Hugging Face cache")
    _check_inside(cache.root)
    models, files = models_of(repository), list(cache.root.glob("snapshots/*/**/*"))
    if tag is not None:
        if not (path := cache.find(tag, weights=True)):
            held = ", ".join(model.name for model in models) or "no whole model"
            raise ModelError(f"{name} is not one model in the Hugging Face cache, which has {held}")
        doomed = [file for file in files if file.name in part_names(path.name) and _same_folder(cache, file, path)]
        kept = [file for file in files if file not in doomed]
        if _has_weights(kept):
            blobs = {blob for blob in _targets(doomed) - _targets(kept) if blob.parent == cache.root / "blobs"}
            for each in (*doomed, *blobs):
                _check_inside(each.parent)
            names = [model.name for model in models if model.path == path] or [name]
            return Removal(names, doomed, blobs, _size([*blobs, *(file for file in doomed if not file.is_symlink())]))
    size = _size([*cache.root.glob("blobs/*"), *(file for file in files if not file.is_symlink())])
    return Removal([model.name for model in models] or [repository], [cache.root], (), size)


def _same_folder(cache: CachedRepository, one: Path, other: Path) -> bool:
    return one.parent.relative_to(cache.snapshot_of(one)) == other.parent.relative_to(cache.snapshot_of(other))


def _has_weights(files: Sequence[Path]) -> bool:
    """Of any other model, whoever fetched it. A draft head or a projector is of no use alone."""
    others = [file.name for file in files if file.suffix not in (".gguf", ".json", ".jinja", ".md", "")]
    return bool(others or matching_ggufs([file.name for file in files], None))


def _targets(files: Iterable[Path]) -> set[Path]:
    """One step only: a blob may itself be a link, to one that repositories share."""
    return {Path(os.path.abspath(file.parent / file.readlink())) for file in files if file.is_symlink()}


def _check_inside(folder: Path) -> None:
    if folder.is_symlink() or not folder.resolve().is_relative_to(cache_folder().resolve()):
        raise ModelError(f"{folder} links to {folder.resolve()}, and Canter deletes nothing outside the cache")


def _size(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files if file.is_file())
