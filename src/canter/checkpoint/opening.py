"""From what a user calls a model to its config, weights and text."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from pathlib import Path

from canter.checkpoint import gguf_config, hub, hub_config, layout, ollama
from canter.checkpoint.config import MOST_LAYERS, Config
from canter.checkpoint.families import Family, gguf_family
from canter.checkpoint.files import printable, read_json
from canter.checkpoint.gguf_file import GgufFile, model_name, read_gguf, read_weights
from canter.checkpoint.gguf_layers import ROPE_TENSORS
from canter.checkpoint.safetensors_file import ADAPTER, adapter_refusal, read_folder
from canter.checkpoint.settings import Settings
from canter.checkpoint.source import Generation, GgufText, HubText, TextSource
from canter.errors import ModelError, UnsupportedError
from canter.quant import FORMATS, Float, Weight


@dataclass(frozen=True)
class Checkpoint:
    name: str
    config: Config
    weights: Mapping[str, Weight] = field(repr=False)  # named and laid out as `layout` says
    generation: Generation
    text: TextSource

    def parameters(self) -> Counter[str]:
        """How many each format holds. Tied weights count once."""
        counts: Counter[str] = Counter()
        for weight in self.weights.values():
            counts[weight.format.name] += prod(weight.shape)
        return counts

    def main_format(self, quantize: str | None) -> str:
        """The format that holds most parameters once they are loaded. Only floats can be quantized."""
        [(stored, _)] = self.parameters().most_common(1)
        return quantize.upper() if quantize and isinstance(FORMATS[stored], Float) else stored


def open_checkpoint(model: str | Path, progress: bool = False) -> Checkpoint:
    """Read a GGUF file, a Hugging Face folder or a hub id. Weights stay on disk until they are asked for."""
    name, path = _locate(model, _check, progress)
    name = printable(name)
    return _open_folder(name, path) if os.path.isdir(path) else _open_gguf(name, path)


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


def _check(files: Path | Sequence[GgufFile]) -> None:
    if isinstance(files, Path):
        hub_config.read_config(*hub_config.read_settings(files / "config.json"))
    else:
        family, keys, stored = _read_header(files)
        gguf_config.read_config(family, keys, {key: stored[key] for key in stored if key not in ROPE_TENSORS})


def _read_header(parts: Sequence[GgufFile]) -> tuple[Family, Settings, dict[str, Weight]]:
    path = parts[0].path
    keys = Settings(parts[0].metadata, str(path))
    if keys.raw("general.type") == "adapter" or "adapter.type" in keys:
        raise UnsupportedError(f"{path} is an adapter, which Canter does not apply; merge it with llama-export-lora")
    keys.choice("prism.hadamard.version", None)
    stored = read_weights(parts, lambda name: not name.startswith(ollama.OTHER_PARTS))
    if not stored:
        raise ModelError(f"{path} holds no weights")
    architecture = keys.text("general.architecture")
    family = gguf_family({"glm4moelite": "deepseek2"}.get(architecture, architecture))
    has_tower = any(tensor.name.startswith(("v.", "mm.")) for part in parts for tensor in part.tensors)
    return family, *ollama.repaired(replace(keys, prefix=f"{architecture}."), stored, has_tower)


def _open_folder(name: str, folder: Path) -> Checkpoint:
    if os.path.exists(folder / ADAPTER):
        raise adapter_refusal(folder)
    if not os.path.exists(folder / "config.json"):
        files = ", ".join(sorted(path.name for path in folder.glob("*.gguf")))
        raise ModelError(f"{folder} has no config.json" + (f"; name one of its GGUF files: {files}" if files else ""))
    family, settings = hub_config.read_settings(folder / "config.json")
    config = hub_config.read_config(family, settings)
    stored = _own_layers(read_folder(folder, layout.is_weight), config, settings, "num_nextn_predict_layers")
    weights = layout.from_hub(stored, family, config)
    config = replace(config, tied=config.tied and "output.weight" not in weights)
    path = folder / "generation_config.json"
    stated = Settings(read_json(path) if path.exists() else {}, str(path))
    ends = _token_ids(stated, "eos_token_id") + _token_ids(settings, "eos_token_id")
    generation = _generation(stated, "temperature", "repetition_penalty", ends)
    if not stated.flag("do_sample", True):
        generation = replace(generation, temperature=0.0)
    return Checkpoint(name, config, weights, generation, HubText(folder))


def _open_gguf(name: str, path: Path) -> Checkpoint:
    file = read_gguf(path)
    family, keys, stored = _read_header(file.parts())
    config = gguf_config.read_config(family, keys, stored)
    stored = {key: weight for key, weight in stored.items() if key not in ROPE_TENSORS}
    stored = _own_layers(stored, config, keys, "nextn_predict_layers")
    names = ("eos_token_id", "eot_token_id", "eom_token_id", "eos_token_ids")
    ends = [token for name in names for token in _token_ids(replace(keys, prefix="tokenizer.ggml."), name)]
    generation = _generation(replace(keys, prefix="general.sampling."), "temp", "penalty_repeat", ends)
    return Checkpoint(name, config, layout.from_gguf(stored, family, config), generation, GgufText(file.metadata))


def _own_layers(stored: Mapping[str, Weight], config: Config, settings: Settings, key: str) -> dict[str, Weight]:
    """Less the layers for multi-token prediction, which `key` counts. They are numbered after the model's own."""
    extra = range(len(config.layers), len(config.layers) + settings.integer(key, 0, least=0, most=MOST_LAYERS))
    prefixes = tuple(f"{stem}.{index}." for stem in ("blk", "model.layers") for index in extra)
    return {name: weight for name, weight in stored.items() if not name.startswith(prefixes)}


def _token_ids(settings: Settings, key: str) -> list[int]:
    """Some files say "none" with -1, or with its unsigned twin."""
    stated = [each for each in settings.each(key) if each.raw(key) not in (None, -1, 0xFFFFFFFF)]
    return [each.integer(key, least=0) for each in stated]


def _generation(settings: Settings, temperature: str, penalty: str, end_tokens: list[int]) -> Generation:
    return Generation(
        temperature=settings.real(temperature, least=0) if temperature in settings else None,
        top_k=max(settings.integer("top_k", least=-1), 0) if "top_k" in settings else None,
        top_p=settings.real("top_p", least=0, most=1) if "top_p" in settings else None,
        min_p=settings.real("min_p", least=0, most=1) if "min_p" in settings else None,
        repetition_penalty=settings.real(penalty) if penalty in settings else None,
        end_tokens=tuple(dict.fromkeys(end_tokens)),
    )
