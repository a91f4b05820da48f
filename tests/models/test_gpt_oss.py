"""gpt-oss as it is published: with experts in MXFP4, and as Ollama lays it out."""

import json
from dataclasses import replace

import gguf
import numpy as np
import pytest

from canter.checkpoint.gguf_file import read_gguf
from canter.errors import ModelError
from canter.graph import reference
from canter.models import open_model, trace
from tests.checkpoint.editing import edited_folder, edited_gguf, write_gguf
from tests.models.test_against_transformers import LIMIT, compiled
from tests.models.test_published_files import logits
from tests.tiny import CONTEXT, GGUFS, TOKENS, expected_logits, mean_kl

NAME = "gpt-oss"
STORED = read_gguf(GGUFS[NAME])
MXFP4 = gguf.GGMLQuantizationType.MXFP4
EXPERTS = {name: gguf.quantize(each.values(), MXFP4) for name, each in STORED.weights().items() if len(each.shape) == 3}


def alternating(gate, up):
    return np.stack([gate, up], axis=2).reshape(len(gate), -1, *gate.shape[2:])


def quantized_folder(tmp_path, change=lambda tensors: None):
    """In transformers' MXFP4, a byte's low half is a weight and its high half the next."""
    folder = edited_folder(tmp_path, NAME, quantization_config={"quant_method": "mxfp4"})
    data = (folder / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    tensors = {
        name: (entry["dtype"], entry["shape"], data[start:][slice(*entry["data_offsets"])])
        for name, entry in json.loads(data[8:start]).items()
        if not name.endswith(("_proj", "__metadata__"))
    }
    for layer in range(2):
        gate, up, down = (EXPERTS[f"blk.{layer}.ffn_{part}_exps.weight"] for part in ("gate", "up", "down"))
        for name, rows in (("gate_up_proj", alternating(gate, up)), ("down_proj", down)):
            blocks = rows.reshape(*rows.shape[:2], -1, 17)
            codes = np.concatenate([blocks[..., 1:] & 15, blocks[..., 1:] >> 4], axis=-1)
            for part, array in (("blocks", codes[..., ::2] | codes[..., 1::2] << 4), ("scales", blocks[..., 0])):
                tensors[f"model.layers.{layer}.mlp.experts.{name}_{part}"] = "U8", array.shape, array.tobytes()
    change(tensors)
    header, body = {}, b""
    for name, (dtype, shape, stored) in tensors.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": (len(body), len(body) + len(stored))}
        body += stored
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + body)
    return folder


def test_mxfp4_experts_stay_packed_and_are_the_same_from_both_kinds_of_file(tmp_path):
    path = edited_gguf(tmp_path, NAME, extra={name: (rows, "MXFP4") for name, rows in EXPERTS.items()})
    opened = open_model(quantized_folder(tmp_path))
    for name, rows in EXPERTS.items():
        assert opened.weights[name].format.name == "MXFP4" and opened.weights[name].read().tobytes() == rows.tobytes()
    assert np.array_equal(reference.logits(trace(opened, CONTEXT), TOKENS), logits(path))
    assert mean_kl(logits(path), compiled(opened, TOKENS)) < 1e-2  # activations are rounded to bytes


@pytest.mark.parametrize(
    "change",
    [
        lambda tensors: tensors.pop("model.layers.0.mlp.experts.down_proj_scales"),
        lambda tensors: tensors.update({"model.layers.0.mlp.experts.down_proj_scales": ("U8", [2], b"ab")}),
        lambda tensors: tensors.update({"model.norm.weight": ("U8", [32], bytes(32))}),
    ],
)
def test_bytes_that_make_no_mxfp4_are_refused(tmp_path, change):
    with pytest.raises(ModelError, match="blocks"):
        open_model(quantized_folder(tmp_path, change))


@pytest.mark.parametrize("fused", [False, True])
def test_ollamas_files(tmp_path, fused):
    absent = ("rope.scaling.type", "feed_forward_length")
    keys = {key.replace(NAME, "gptoss"): each for key, each in STORED.metadata.items() if not key.endswith(absent)}
    names = {"attn_output": "attn_out", "attn_sinks.weight": "attn_sinks", "post_attention_norm": "ffn_norm"}
    tensors = {name: weight.values() for name, weight in STORED.weights().items()}
    for old, new in names.items():
        tensors = {name.replace(old, new): values for name, values in tensors.items()}
    for name in [name for name in tensors if fused and "ffn_gate_exps" in name]:
        tensors[name.replace("gate", "gate_up")] = alternating(
            tensors.pop(name), tensors.pop(name.replace("gate", "up"))
        )
        parts = [tensors.pop(name.replace("ffn_gate_exps", f"attn_{part}")) for part in "qkv"]
        tensors[name.replace("ffn_gate_exps", "attn_qkv")] = np.concatenate(parts)
    keys["general.architecture"] = "gptoss"
    path = write_gguf(tmp_path / "blob", keys, {name: (values, "F32") for name, values in tensors.items()})
    assert np.array_equal(logits(path), logits(GGUFS[NAME]))


@pytest.mark.parametrize("mistake", [{"limit": 8.0}, {"gain": 1.0}])
def test_the_reference_shows_the_activations_constants(mistake):
    opened = open_model(GGUFS[NAME])
    wrong = replace(opened, config=replace(opened.config, **mistake))
    assert mean_kl(expected_logits(NAME), reference.logits(trace(wrong, CONTEXT), TOKENS)) > LIMIT


def test_the_published_configs_yarn_is_the_same_in_both_kinds_of_file(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}
    published = {
        "experts_per_token": 3,
        "initial_context_length": 4096,
        "layer_types": ["sliding_attention", "full_attention"],
        "max_position_embeddings": 131_072,
        "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
        "rope_scaling": yarn | {"original_max_position_embeddings": 4096},
        "rope_theta": 150_000,
        "swiglu_limit": 7.0,
    }
    keys = {"context_length": 131_072, "rope.freq_base": 150_000.0, "rope.scaling.factor": 32.0}
    keys = {f"{NAME}.{key}": value for key, value in (keys | {"rope.scaling.original_context_length": 4096}).items()}
    paths = edited_folder(tmp_path, NAME, **published), edited_gguf(tmp_path, NAME, keys)
    assert open_model(paths[0]).config.layers == open_model(paths[1]).config.layers
    assert mean_kl(*map(logits, paths)) < 1e-9
