"""A LoRA adapter's files: a PEFT folder, or a GGUF as llama.cpp's converter writes one."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from canter.checkpoint import hub
from canter.checkpoint.files import read_json
from canter.checkpoint.gguf_file import read_gguf, read_weights
from canter.checkpoint.hub.adapters import fetch_adapter
from canter.checkpoint.metadata import MOST_REAL, Metadata
from canter.checkpoint.safetensors_file import ADAPTER, ADAPTER_WEIGHTS, read_file
from canter.errors import ModelError, UnsupportedError
from canter.quant import Weight

# Of PEFT's settings, those that are applied, and those that tell nothing that the tensors do not. Any other that is
# switched on is a variant with other arithmetic, such as `use_dora`, even if it is newer than this list.
_APPLIED = {"peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "init_lora_weights"}
_IMMATERIAL = {
    *("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision", "task_type"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias", "ensure_weight_tying"),
    *("fan_in_fan_out", "lora_dropout", "megatron_core", "qalora_group_size", "runtime_config"),
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),  # for `init_lora_weights`
}
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # others, such as PiSSA, also change the base model
_VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "modules_to_save": "whole trained modules",
    "target_parameters": "LoRA on stacked experts",
}
_PEFT_PREFIX = "base_model.model."
_MERGE = "merge it into its base model first"


class Pair(NamedTuple):
    """A matrix gains `scale` × `up` @ `down`."""

    down: Weight
    up: Weight
    scale: float


@dataclass(frozen=True, kw_only=True)
class AdapterFile:
    path: Path
    pairs: Mapping[str, Pair] = field(repr=False)  # by the name that this kind of file has for the base model's matrix
    architecture: str | None = None  # of a GGUF; a PEFT folder names none
    output_matrix: Weight | None = None  # the base model's own, which PEFT saves with an adapter of it


def open_adapter(name: str | Path, progress: bool = False) -> AdapterFile:
    """A local path wins over a hub id."""
    path = Path(os.path.expanduser(name))
    if name == "" or not os.path.exists(path):
        named = hub.HUB_ID.fullmatch(name) if isinstance(name, str) else None
        if not named or named["repository"].endswith(".gguf"):
            raise ModelError(f"there is no adapter at {name}, and it is not a hub id such as owner/name")
        path = fetch_adapter(named["repository"], named["tag"], progress)
    return _read_peft(path) if os.path.isdir(path) else _read_gguf(path)


def _read_peft(folder: Path) -> AdapterFile:
    if not os.path.exists(folder / ADAPTER):
        raise ModelError(f"{folder} has no {ADAPTER}; an adapter is a PEFT folder or a GGUF file")
    keys = Metadata(read_json(folder / ADAPTER), str(folder / ADAPTER))
    keys.text("peft_type")  # it has no default
    keys.choice("peft_type", "LORA")
    keys.choice("init_lora_weights", *_PLAIN_STARTS)
    for key, value in keys.values.items():
        if value and key not in _APPLIED | _IMMATERIAL:
            variant = f" ({_VARIANTS[key]})" if key in _VARIANTS else ""
            raise UnsupportedError(f"{key:.64}{variant} in {keys.origin} is not supported; {_MERGE}")
    if not os.path.exists(folder / ADAPTER_WEIGHTS):
        raise ModelError(f"{folder} has no {ADAPTER_WEIGHTS}; Canter never loads pickles such as adapter_model.bin")
    stored = read_file(folder / ADAPTER_WEIGHTS, lambda name: True)
    tensors = {weight.name.removeprefix(_PEFT_PREFIX): weight for weight in stored}
    output_matrix = tensors.pop("lm_head.base_layer.weight", None)
    pairs = {}
    for module, (down, up) in _paired(tensors, ".lora_A.weight", ".lora_B.weight", folder).items():
        ranks, rank_key = _setting(keys, "rank_pattern", module, "r")
        alphas, alpha_key = _setting(keys, "alpha_pattern", module, "lora_alpha")
        rank, alpha = ranks.integer(rank_key, 8), alphas.real(alpha_key, 8, least=-MOST_REAL)
        if rank != down.rows:
            raise ModelError(f"{keys.origin} gives {module} the rank {rank}, but its tensors have {down.rows}")
        pairs[f"{module}.weight"] = Pair(down, up, alpha / (rank**0.5 if keys.flag("use_rslora", False) else rank))
    return AdapterFile(path=folder, pairs=pairs, output_matrix=output_matrix)


def _setting(keys: Metadata, patterns: str, module: str, usual: str) -> tuple[Metadata, str]:
    """Where a module's setting is. As in PEFT, the first pattern that matches the end of its name wins."""
    for pattern in keys.section(patterns):
        try:
            if re.match(rf"(.*\.)?({pattern})$", module):
                return keys.nested(patterns), pattern
        except re.error as error:
            raise ModelError(f"{patterns} in {keys.origin} has the invalid pattern {pattern!r:.64}: {error}") from None
    return keys, usual


def _read_gguf(path: Path) -> AdapterFile:
    file = read_gguf(path)
    keys = Metadata(file.metadata, str(path))
    if "adapter.type" not in keys:
        raise ModelError(f"{path} is not an adapter: it lacks the key adapter.type")
    keys.choice("adapter.type", "lora")
    if "adapter.alora.invocation_tokens" in keys:
        raise UnsupportedError(f"adapter.alora.invocation_tokens (activated LoRA) in {path} is not supported")
    alpha = keys.real("adapter.lora.alpha", 0, least=-MOST_REAL)  # for llama.cpp, 0 means no scaling
    halves = _paired(read_weights(file.parts(), lambda name: True), ".lora_a", ".lora_b", path)
    pairs = {name: Pair(down, up, alpha / down.rows if alpha else 1.0) for name, (down, up) in halves.items()}
    return AdapterFile(path=path, pairs=pairs, architecture=keys.text("general.architecture"))


def _paired(tensors: Mapping[str, Weight], a: str, b: str, path: Path) -> dict[str, tuple[Weight, Weight]]:
    """The tensors whose names end in `a` and `b`, by the rest of their names. There may be no others."""
    for name in tensors:
        if ".lora_embedding_" in name or name.startswith("token_embd."):
            raise UnsupportedError(f"{path} adapts the embeddings ({name:.200}), which is not supported; {_MERGE}")
        if not name.endswith((a, b)):
            raise UnsupportedError(f"{path} has the tensor {name:.200}, which is no part of plain LoRA; {_MERGE}")
    if not tensors:
        raise ModelError(f"{path} holds no weights")
    pairs = {}
    for stem in dict.fromkeys(name[: -len(a)] for name in tensors):
        if missing := [name for name in (stem + a, stem + b) if name not in tensors]:
            raise ModelError(f"{path} lacks the tensor {missing[0]:.200}")
        pairs[stem] = down, up = tensors[stem + a], tensors[stem + b]
        if len(down.shape) != 2 or len(up.shape) != 2:
            raise UnsupportedError(f"{path} adapts {stem:.200}, which is not a plain matrix; {_MERGE}")
        if down.rows != up.columns:
            raise ModelError(f"the halves of {stem:.200} in {path} have the ranks {down.rows} and {up.columns}")
    return pairs
