"""Copies of the tiny models with one thing changed."""

import json
import shutil

import gguf
import numpy as np

from canter.checkpoint.gguf_file import read_gguf
from tests.tiny import GGUFS, MODELS


def edited_folder(tmp_path, name="llama", without=(), **changes):
    folder = shutil.copytree(MODELS[name], tmp_path / "my modèl", dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in without}))
    return folder


def edit_header(path, edit):
    """Rewrite a safetensors file after `edit` has changed its header in place."""
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    edit(header)
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[start:])


def write_gguf(path, metadata, tensors=None, **options):
    """Through the gguf package's writer. `tensors` maps a name to its bytes by row and its format's name."""
    writer = gguf.GGUFWriter(path, metadata.get("general.architecture", "llama"), **options)
    for key, value in metadata.items():
        if key != "general.architecture":
            wide = gguf.GGUFValueType.UINT64 if getattr(value, "dtype", None) == np.uint64 else None
            value = value.tolist() if isinstance(value, np.ndarray) else value
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value), wide)
    for name, (data, format) in (tensors or {}).items():
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[format])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def edited_gguf(tmp_path, name="llama", changes=None, without=(), extra=None, quantize=None, **options):
    file = read_gguf(GGUFS[name])
    metadata = {key: value for key, value in (file.metadata | (changes or {})).items() if key not in without}
    tensors = {}
    for key, weight in file.weights().items():
        if quantize and len(weight.shape) == 2 and weight.columns % 32 == 0:
            tensors[key] = gguf.quantize(weight.values(), gguf.GGMLQuantizationType[quantize]), quantize
        elif key not in without:
            tensors[key] = weight.read().reshape(*weight.shape[:-1], -1), weight.format.name
    return write_gguf(tmp_path / "edited.gguf", metadata, tensors | (extra or {}), **options)


def renamed_gguf(tmp_path, name, tensor=str, key=str, changes=None, extra=None):
    """`tensor` and `key` give the new name for an old one."""
    file = read_gguf(GGUFS[name])
    metadata = {key(old): value for old, value in file.metadata.items()} | (changes or {})
    tensors = {
        tensor(old): (weight.read().reshape(*weight.shape[:-1], -1), weight.format.name)
        for old, weight in file.weights().items()
    }
    return write_gguf(tmp_path / "renamed.gguf", metadata, tensors | (extra or {}))
