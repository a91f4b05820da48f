"""Safetensors, sharded or not. The library's NumPy reader copies each tensor and has no bfloat16, so this maps them."""

from collections.abc import Callable, Mapping
from pathlib import Path

from canter.checkpoint.files import (
    MOST_JSON_BYTES,
    MOST_TENSORS,
    contents,
    cut_off,
    parse_json,
    read_json,
    stored_weight,
)
from canter.checkpoint.metadata import Metadata
from canter.errors import ModelError, UnsupportedError
from canter.quant import FORMATS, Format, Weight

WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
ADAPTER_ADVICE = "name its base model instead, and give this with --adapter, or with `adapters` in Python"
MOST_OFFSET = 1 << 62
FLOATS = {name: FORMATS[name] for name in ("F32", "F16", "BF16", "F8_E4M3")}


def adapter_refusal(place: str | Path) -> UnsupportedError:
    """Weights beside an adapter are those of its base model, and would give that model's answers."""
    return UnsupportedError(f"{place} holds an adapter ({ADAPTER}); {ADAPTER_ADVICE}")


def weight_files(folder: Path) -> list[str]:
    """The names of the files that should hold a folder's weights."""
    if (folder / WHOLE).exists() or not (folder / INDEX).exists():
        return [WHOLE]
    shards = Metadata(read_json(folder / INDEX), str(folder / INDEX)).nested("weight_map")
    names = sorted({shards.text(tensor) for tensor in shards.values})
    for name in names:
        if not name.endswith(".safetensors") or not name.isprintable() or set(name) & set("/\\:") or len(name) > 200:
            raise ModelError(f"{folder / INDEX} names the shard {name[:200]!r}, not a safetensors file beside it")
    return names


def read_folder(
    folder: Path, wanted: Callable[[str], bool], formats: Mapping[str, Format] = FLOATS
) -> dict[str, Weight]:
    names = weight_files(folder)
    if names == [WHOLE] and not (folder / WHOLE).exists():
        raise ModelError(f"{folder} has no {WHOLE}; Canter never loads pickles such as pytorch_model.bin")
    found = [weight for name in names for weight in read_file(folder / name, wanted, formats)]
    weights = {weight.name: weight for weight in found}
    if len(weights) != len(found):
        raise ModelError(f"two shards in {folder} hold a tensor of the same name")
    return weights


def read_file(path: Path, wanted: Callable[[str], bool], formats: Mapping[str, Format] = FLOATS) -> list[Weight]:
    with contents(path) as data:
        size, start = len(data), 8 + int.from_bytes(data[:8], "little")
        if size > 8 and (data[8:9] != b"{" or start > MOST_JSON_BYTES):
            raise ModelError(f"{path} is not a safetensors file")
        if start > size:
            raise cut_off(path, start, size)
        header = Metadata(parse_json(data[8:start], f"the header of {path}"), str(path))
    if len(header.values) > MOST_TENSORS:
        raise ModelError(f"{path} is damaged: it claims {len(header.values):,} tensors")
    weights = []
    for name in header.values:
        if name == "__metadata__" or not wanted(name):
            continue
        entry = Metadata(header.section(name), f"tensor {name[:256]} of {path}")
        entry.text("dtype")  # it has no default
        format = formats[entry.choice("dtype", *formats)]
        if len(axes := entry.each("shape")) > 4:
            raise ModelError(f"{entry.origin} has {len(axes)} axes")
        shape = tuple(axis.integer("shape") for axis in axes)
        begin, end = (each.integer("data_offsets", least=0, most=MOST_OFFSET) for each in entry.each("data_offsets", 2))
        weights.append(stored_weight(name, format, shape, path, size, start + begin))
        if weights[-1].nbytes != end - begin:
            raise ModelError(f"{entry.origin} is damaged: its offsets disagree with its shape")
    if sum(weight.nbytes for weight in weights) > size:
        raise ModelError(f"{path} is damaged: its tensors overlap")
    return weights
