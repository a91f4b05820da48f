"""The two kinds of checkpoint. Each gives its keys and tensors as they are stored, for a family to read."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from canter.checkpoint import generation, mxfp4
from canter.checkpoint.files import read_json
from canter.checkpoint.generation import GenerationConfig
from canter.checkpoint.gguf_file import GgufFile, read_weights
from canter.checkpoint.hub import FindSidecar
from canter.checkpoint.hub.names import MODULES
from canter.checkpoint.metadata import Metadata
from canter.checkpoint.ollama import Manifest
from canter.checkpoint.safetensors_file import ADAPTER, ADAPTER_ADVICE, adapter_refusal, read_folder
from canter.checkpoint.source import GgufText, HubText
from canter.errors import ModelError, UnsupportedError
from canter.quant import Weight
from canter.quant.integers import INTEGERS

GGUF_POOLINGS = {1: "mean", 2: "cls", 3: "lasttoken", 4: "rank"}


@dataclass(frozen=True)
class HubCheckpoint:
    """A folder as Hugging Face lays it out."""

    name: str
    folder: Path
    keys: Metadata = field(repr=False)  # config.json

    @classmethod
    def open(cls, name: str, folder: Path) -> "HubCheckpoint":
        path = folder / "config.json"
        if os.path.exists(folder / ADAPTER):
            raise adapter_refusal(folder)
        if not os.path.exists(path):
            ggufs = ", ".join(sorted(file.name for file in folder.glob("*.gguf")))
            advice = f"; name one of its GGUF files: {ggufs}" if ggufs else ""
            raise ModelError(f"{folder} has no config.json{advice}")
        keys = Metadata(read_json(path), str(path))
        if "quantization_config" in keys:
            _check_quantization(keys.nested("quantization_config"))
        return cls(name, folder, keys)

    @property
    def architecture(self) -> str:
        return self.keys.text("model_type")

    @property
    def text(self) -> HubText:
        return HubText(self.folder)

    @property
    def pools(self) -> bool:
        """Whether it makes one vector or score of a text, whatever its architecture."""
        return (self.folder / MODULES).exists()

    @property
    def classifies(self) -> bool:
        return "ForSequenceClassification" in str(self.keys.raw("architectures"))

    def weights(self, wanted: Callable[[str], bool]) -> dict[str, Weight]:
        """The tensors whose names are `wanted`. The others may be of any format."""
        if self.keys.section("quantization_config").get("quant_method") == "mxfp4":
            return mxfp4.read_folder(self.folder, wanted)
        return read_folder(self.folder, wanted)

    def integers(self, wanted: Callable[[str], bool]) -> dict[str, Weight]:
        """As `weights`, for tensors of 64-bit integers."""
        return read_folder(self.folder, wanted, INTEGERS)

    def generation(self) -> GenerationConfig:
        path = self.folder / "generation_config.json"
        return generation.from_hub(Metadata(read_json(path) if path.exists() else {}, str(path)), self.keys)


def _check_quantization(keys: Metadata) -> None:
    """MXFP4 runs, and so does FP8 with one factor for each matrix."""
    method = keys.text("quant_method", "unnamed")
    if method == "mxfp4" or (method == "fp8" and keys.values.get("weight_block_size", (128, 128)) is None):
        return
    kind = "fp8 in blocks" if method == "fp8" else method
    raise UnsupportedError(
        f"{keys.origin} has a quantization_config ({kind}), which is not supported; "
        "use a GGUF of the model, or its float weights with --quantize"
    )


@dataclass(frozen=True)
class GgufCheckpoint:
    """A GGUF file, or all the parts of a split one."""

    name: str
    parts: Sequence[GgufFile] = field(repr=False)
    keys: Metadata = field(repr=False)
    shapes: Mapping[str, tuple[int, ...]] = field(repr=False)  # of every tensor
    on_disk: bool  # or else only the headers have been fetched, and no tensor can be read
    find_sidecar: FindSidecar | None = field(default=None, repr=False)
    manifest: Manifest | None = None  # in Ollama's store

    @classmethod
    def open(cls, name: str, parts: Sequence[GgufFile], *, on_disk: bool) -> "GgufCheckpoint":
        path = parts[0].path
        keys = Metadata(parts[0].metadata, str(path))
        if keys.raw("general.type") == "adapter" or "adapter.type" in keys:
            raise UnsupportedError(f"{path} is an adapter; {ADAPTER_ADVICE}")
        shapes = {tensor.name: tensor.shape for part in parts for tensor in part.tensors}
        if not shapes:
            raise ModelError(f"{path} holds no weights")
        return cls(name, parts, keys, shapes, on_disk)

    @property
    def architecture(self) -> str:
        return self.keys.text("general.architecture")

    @property
    def text(self) -> GgufText:
        return GgufText(self.keys.values)

    @property
    def pools(self) -> bool:
        """Whether it makes one vector or score of a text, whatever its architecture."""
        return self.keys.raw(f"{self.architecture}.pooling_type") in tuple(GGUF_POOLINGS)

    def weights(self, wanted: Callable[[str], bool]) -> dict[str, Weight]:
        """The tensors whose names are `wanted`. The others may be of any format."""
        return read_weights(self.parts, wanted)

    def integers(self, wanted: Callable[[str], bool]) -> dict[str, Weight]:
        """As `weights`, for tensors of 64-bit integers."""
        return read_weights(self.parts, wanted, INTEGERS)

    def generation(self) -> GenerationConfig:
        own = generation.from_gguf(self.keys)
        return self.manifest.generation(own) if self.manifest else own


Checkpoint: TypeAlias = HubCheckpoint | GgufCheckpoint
