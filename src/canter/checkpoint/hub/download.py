"""Fetching a model. What would be refused is refused before its weights are fetched."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from canter.checkpoint.gguf_file import GgufFile, parse_start, part_names
from canter.checkpoint.hub.cache import CachedRepository, files_in
from canter.checkpoint.hub.failures import explained
from canter.checkpoint.hub.names import TEMPLATE, TEXT_FILES, TOKENIZERS, choose_gguf, module_files
from canter.checkpoint.hub.sidecars import choose_sidecar, sidecar_among
from canter.checkpoint.safetensors_file import ADAPTER, INDEX, WHOLE, adapter_refusal, weight_files
from canter.errors import ModelError

# It is shown a folder without its weights, or the headers of a GGUF's parts, and raises if the model cannot run.
Check = Callable[[Path | Sequence[GgufFile]], None]
FIRST_HEADER_BYTES = 1 << 16


# It is given a check, and whether to show progress. It gives the first file of a GGUF's draft head, if there is one.
FindSidecar = Callable[[Check, bool], Path | None]
# It is told a file's name, the bytes of it that have come, and its size. By raising, it stops the download.
Report = Callable[[str, int, int], None]


def fetch(
    repository: str, tag: str | None, check: Check | None, progress: bool, *, tokenizer: bool = True
) -> tuple[Path, FindSidecar]:
    """The cached folder, or the GGUF that `tag` picks. With no `check`, a folder need hold only its text files.

    A sidecar is asked of the hub only for a model that was, so that one in the cache still starts with no request.
    """
    cache = CachedRepository(repository)
    path = cache.find(tag, weights=check is not None, tokenizer=tokenizer)
    if path is None:
        return fetch_newest(repository, tag, check, progress, tokenizer=tokenizer)
    if path.is_dir() and cache.may_lack_template(path):
        with suppress(ModelError), explained(repository):  # with no hub, the model still starts
            _add_text_files(_Revision(repository, path.name, progress), path, cache)
    snapshot = cache.snapshot_of(path)
    return path, lambda check, progress: sidecar_among(snapshot, files_in(snapshot), path)


def fetch_newest(
    repository: str,
    tag: str | None,
    check: Check | None,
    progress: bool,
    report: Report | None = None,
    *,
    tokenizer: bool = True,
) -> tuple[Path, FindSidecar]:
    """As `fetch`, but it always asks the hub. Files that have not changed are not downloaded again."""
    with explained(repository):
        revision = _Revision(repository, None, progress, report)
        path = _download(revision, tag, check, CachedRepository(repository), tokenizer)
    return path, partial(_download_sidecar, revision, path)


class _Revision:
    """One commit of a repository, so that a download never mixes the files of two. By default it is the newest."""

    def __init__(self, repository: str, commit: str | None, progress: bool, report: Report | None = None) -> None:
        from huggingface_hub import constants, model_info

        # Unlike list_repo_files, this does not retry for half a minute where there is no network.
        listing = model_info(repository, revision=commit, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
        self.repository, self.commit, self.progress = repository, commit or listing.sha, progress
        self.files = {file.rfilename for file in listing.siblings or ()}
        self._report = report

    def get(self, names: Iterable[str]) -> list[Path]:
        from huggingface_hub import hf_hub_download

        download = partial(hf_hub_download, self.repository, revision=self.commit)
        return [Path(download(name, tqdm_class=self._bar(name))) for name in names]

    def _bar(self, name: str) -> Any:
        """The class of a file's progress bar, or `None` for the library's own."""
        from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

        report = self._report

        class Reporting(tqdm):
            def update(self, count: float | None = 1) -> None:
                self.n += count or 0
                if report:
                    report(name, int(self.n), int(self.total or 0))

        return None if self.progress else partial(Reporting, disable=True)

    def gguf_header(self, name: str) -> GgufFile:
        """A header does not state its length, so ever more of the file is read until it parses."""
        data, size = b"", FIRST_HEADER_BYTES
        while True:
            data += self._range(name, len(data), size)
            if header := parse_start(Path(self.repository, name), data, whole=len(data) < size):
                return header
            size *= 4

    def _range(self, name: str, start: int, stop: int) -> bytes:
        from huggingface_hub import constants, get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

        url = hf_hub_url(self.repository, name, revision=self.commit)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        with get_session().stream("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as response:
            hf_raise_for_status(response)
            skipped = start if response.status_code == 206 else 0  # a mirror may ignore the range
            data = bytearray()
            for chunk in response.iter_bytes():
                data += chunk
                if skipped + len(data) >= stop:
                    break
        return bytes(data[start - skipped : stop - skipped])


def _download(
    revision: _Revision, tag: str | None, check: Check | None, cache: CachedRepository, tokenizer: bool
) -> Path:
    has_safetensors = bool(revision.files & {WHOLE, INDEX})
    if tag is not None or (any(name.endswith(".gguf") for name in revision.files) and not has_safetensors):
        path = _download_gguf(revision, choose_gguf(revision.repository, revision.files, tag), check)
    else:
        path = _download_folder(revision, check, cache, tokenizer)
    if revision.commit:
        cache.set_main(revision.commit)
    return path


def _download_gguf(revision: _Revision, first: str, check: Check | None) -> Path:
    names = part_names(first)
    if check:
        check([revision.gguf_header(name) for name in names])
    return revision.get(names)[0]


def _download_sidecar(revision: _Revision, model: Path, check: Check, progress: bool) -> Path | None:
    name = choose_sidecar(revision.files, model.name)
    if name is None:
        return None
    revision.progress = progress
    with explained(f"{revision.repository}:{name}"):
        return _download_gguf(revision, name, check)


def _download_folder(revision: _Revision, check: Check | None, cache: CachedRepository, needs_tokenizer: bool) -> Path:
    repository, files = revision.repository, revision.files
    if check and ADAPTER in files:
        raise adapter_refusal(repository)
    if check and not files & {WHOLE, INDEX}:
        raise ModelError(f"{repository} has neither {WHOLE} nor a GGUF file; Canter never loads pickles")
    tokenizer = next((name for name in TOKENIZERS if name in files), TOKENIZERS[0])
    for name in ("config.json", tokenizer) if check else (tokenizer,):
        if name not in files and (needs_tokenizer or name != tokenizer):
            raise ModelError(f"{repository} has no {name}; look for a GGUF of this model")
    revision.get(module_files(files))  # first, since a model without them would pool in another way
    folder = revision.get(name for name in ("config.json", *TEXT_FILES, tokenizer) if name in files)[-1].parent
    _add_text_files(revision, folder, cache)
    if check:
        check(folder)
        revision.get([WHOLE if WHOLE in files else INDEX])
        revision.get(name for name in weight_files(folder) if name != WHOLE)
    return folder


def _add_text_files(revision: _Revision, snapshot: Path, cache: CachedRepository) -> None:
    names = (*module_files(revision.files), *TEXT_FILES)
    revision.get(name for name in names if name in revision.files and not (snapshot / name).exists())
    if TEMPLATE not in revision.files:
        cache.note_absent(snapshot, TEMPLATE)
