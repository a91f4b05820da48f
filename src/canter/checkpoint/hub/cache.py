"""The hub's cache, by its documented layout: the library's own lookup imports its whole client."""

from contextlib import suppress
from pathlib import Path

from canter.checkpoint.files import contents
from canter.checkpoint.gguf_file import part_names
from canter.checkpoint.hub.names import TEMPLATE, TOKENIZERS, matching_ggufs
from canter.checkpoint.safetensors_file import ADAPTER, weight_files


def cache_folder() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


class CachedRepository:
    """One repository's part of it. A snapshot is a folder, named after a commit, of the files fetched from that."""

    def __init__(self, repository: str) -> None:
        self.root = cache_folder() / f"models--{repository.replace('/', '--')}"

    def find(self, tag: str | None, *, weights: bool, tokenizer: bool = True) -> Path | None:
        """A snapshot that has all that the model needs, or the GGUF that `tag` picks."""
        snapshots = {folder: files_in(folder) for folder in self._snapshots()}
        if tag is None and any(files & {"config.json", *TOKENIZERS} for files in snapshots.values()):
            whole = (folder for folder, files in snapshots.items() if _is_whole(folder, files, weights, tokenizer))
            return next(whole, None)
        ggufs = self.ggufs()
        chosen = matching_ggufs(ggufs, tag)
        return ggufs[chosen[0]] if len(chosen) == 1 else None

    def ggufs(self) -> dict[str, Path]:
        """Those whose parts are all here, by their names in the repository."""
        found: dict[str, Path] = {}
        for folder in self._snapshots():
            files = files_in(folder)
            for name in files:
                if name.endswith(".gguf") and files.issuperset(part_names(name)):
                    found.setdefault(name, folder / name)
        return found

    def snapshot_of(self, path: Path) -> Path:
        return self.root / "snapshots" / path.relative_to(self.root / "snapshots").parts[0]

    def set_main(self, commit: str) -> None:
        """The library notes this only for a download that names the branch, whose files may be of several commits."""
        (self.root / "refs").mkdir(exist_ok=True)
        (self.root / "refs" / "main").write_text(commit)

    def may_lack_template(self, snapshot: Path) -> bool:
        """Tools that fetch only *.json and *.safetensors leave the chat template behind."""
        if any(path.exists() for path in (snapshot / TEMPLATE, self._absence(snapshot, TEMPLATE))):
            return False
        for path in (snapshot / "tokenizer_config.json", snapshot / "chat_template.json"):
            if path.exists():
                with contents(path) as data:
                    if data.find(b'"chat_template"') >= 0:
                        return False
        return True

    def note_absent(self, snapshot: Path, name: str) -> None:
        """As the library does, so that nobody asks for this file again."""
        path = self._absence(snapshot, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()

    def _absence(self, snapshot: Path, name: str) -> Path:
        return self.root / ".no_exist" / snapshot.name / name

    def _snapshots(self) -> list[Path]:
        """That of the main branch, and then earlier ones, newest first. Those of other branches are other models."""
        with suppress(OSError):
            main = self.root / "snapshots" / (self.root / "refs" / "main").read_text().strip()
            named = {path.read_text().strip() for path in (self.root / "refs").rglob("*") if path.is_file()}
            earlier = [folder for folder in (self.root / "snapshots").iterdir() if folder.name not in named]
            return [main, *sorted(earlier, key=lambda folder: folder.stat().st_mtime, reverse=True)]
        return []


def files_in(folder: Path) -> set[str]:
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def _is_whole(folder: Path, files: set[str], weights: bool, tokenizer: bool) -> bool:
    if tokenizer and files.isdisjoint(TOKENIZERS):
        return False
    return not weights or ADAPTER in files or files.issuperset(["config.json", *weight_files(folder)])
