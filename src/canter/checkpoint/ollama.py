"""Ollama's store, which is only ever read.

`manifests/HOST/NAMESPACE/MODEL/TAG` lists a model's layers, and each layer is the file `blobs/sha256-DIGEST`.
"""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from canter.checkpoint.files import parse_json, read_json
from canter.checkpoint.generation import USUAL_WINDOW, GenerationConfig
from canter.checkpoint.metadata import Metadata
from canter.checkpoint.stored import StoredModel
from canter.errors import ModelError, UnsupportedError
from canter.quant.extents import reading

_USUAL_FOLDERS = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")  # the second is that of Linux's service
_LAYER = "application/vnd.ollama.image."
_DIGEST = re.compile(r"sha256[:-](?P<hex>[0-9a-fA-F]{64})")
_RENAMED = {"num_predict": "max_tokens", "repeat_penalty": "repetition_penalty", "repeat_last_n": "repetition_window"}
_LACKING = {"mirostat": 0, "typical_p": 1, "tfs_z": 1}  # samplers, and the values that switch them off


@dataclass(frozen=True)
class Manifest:
    path: Path

    @property
    def name(self) -> str:
        """As `ollama list` shows it."""
        *place, tag = self.path.parts[-4:]
        return _shortest(f"{'/'.join(place)}:{tag}")

    def weights(self) -> Path:
        blobs = self._blobs("model")
        if len(blobs) != 1:
            raise UnsupportedError(f"{self.name} is not one GGUF file in Ollama's store: it has {len(blobs)}")
        return blobs[0]

    def adapters(self) -> dict[str, Path]:
        """Its own, under its own name, if it has one."""
        if len(blobs := self._blobs("adapter")) > 1:
            raise UnsupportedError(f"{self.name} has {len(blobs)} adapters, and Canter applies one at a time")
        return {self.name: blobs[0]} if blobs else {}

    def generation(self, own: GenerationConfig) -> GenerationConfig:
        """What its Modelfile says, over what its GGUF does."""
        parameters = Metadata(parse_json(self._read("params") or b"{}", f"{self.name}'s parameters"), self.name)
        parameters.require(_LACKING)
        listed = parse_json(b'{"messages": %b}' % (self._read("messages") or b"[]"), f"{self.name}'s messages")
        messages = [each.nested("messages") for each in Metadata(listed, self.name).each("messages")]
        return replace(
            own,
            options=_options(parameters) | {"adapter": self.name if self.adapters() else None},
            adapters=self.adapters(),
            system=self._read("system").decode(errors="replace"),
            examples=tuple({"role": each.text("role"), "content": each.text("content")} for each in messages),
        )

    def stored(self) -> StoredModel:
        size = sum(blob.stat().st_size for kind in ("model", "adapter", "projector") for blob in self._blobs(kind))
        return StoredModel(
            name=self.name, store="ollama", path=self.path, size=size, modified=self.path.stat().st_mtime
        )

    def _blobs(self, kind: str) -> list[Path]:
        manifest = Metadata(read_json(self.path), str(self.path))
        layers = [each.nested("layers") for each in manifest.each("layers")]
        return [self._blob(layer.text("digest")) for layer in layers if layer.text("mediaType") == _LAYER + kind]

    def _blob(self, digest: str) -> Path:
        if not (found := _DIGEST.fullmatch(digest)):
            raise ModelError(f"{self.path} is damaged: a layer's digest is not a SHA-256")
        return self.path.parents[4] / "blobs" / f"sha256-{found['hex']}"

    def _read(self, kind: str) -> bytes:
        """The last layer of a kind is the one that counts."""
        if not (blobs := self._blobs(kind)):
            return b""
        with reading(blobs[-1]):
            return blobs[-1].read_bytes()


def manifest_at(path: Path) -> Manifest | None:
    in_store = path.parts[-5:-4] == ("manifests",) and os.path.isdir(path.parents[4] / "blobs")
    return Manifest(path) if in_store and os.path.isfile(path) else None


def find(name: str) -> Manifest | None:
    """As in Ollama, case does not matter and the tag is `latest` unless one is given."""
    wanted = _shortest(name.lower())
    return next((each for each in _manifests() if each.name.lower() in (wanted, f"{wanted}:latest")), None)


def stored_models() -> list[StoredModel]:
    """Without those whose files are not all there, or are in Ollama's cloud."""
    models = []
    for manifest in _manifests():
        with suppress(ModelError, OSError):
            models.append(manifest.stored())
    return [model for model in models if model.size]


def _manifests() -> list[Manifest]:
    named = os.environ.get("OLLAMA_MODELS")
    paths: list[Path] = []
    for folder in [named] if named else _USUAL_FOLDERS:
        with suppress(OSError):  # it may be another user's
            paths += sorted(Path(os.path.abspath(os.path.expanduser(folder))).glob("manifests/*/*/*/[!.]*"))
    return [manifest for path in paths if (manifest := manifest_at(path))]


def _shortest(name: str) -> str:
    return name.removeprefix("registry.ollama.ai/").removeprefix("library/")


def _options(parameters: Metadata) -> dict[str, Any]:
    """By Canter's names. Some, such as `num_ctx`, are no options of a request, and say how to use the machine."""
    options = {_RENAMED.get(name, name): parameters.raw(name) for name in parameters.values if name in parameters}
    for name in ("max_tokens", "seed"):
        if options.get(name) in (-1, -2):
            del options[name]
    if any(name.endswith("_penalty") for name in options):
        options.setdefault("repetition_window", USUAL_WINDOW)
    return options
