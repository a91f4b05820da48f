"""NVFP4 and FP8 files keep a factor beside each matrix, or each expert's, since their own numbers have little range."""

import json

import gguf
import numpy as np
import pytest

from canter.checkpoint.gguf_file import read_gguf
from canter.checkpoint.safetensors_file import read_folder
from canter.errors import ModelError, UnsupportedError
from canter.graph import reference
from canter.models import open_model, trace
from canter.quant import FORMATS, Weight
from tests.checkpoint.editing import edited_folder, edited_gguf, write_gguf
from tests.engine.driving import engine_of
from tests.marks import slow_but
from tests.parallel.test_sharding import assert_same_meaning, split
from tests.quant.blocks import random_weight
from tests.tiny import CONTEXT, GGUFS, MODELS, TOKENS, expected_logits, mean_kl

ONE = np.ones(1, np.float32), "F32"
FP8 = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}


def in_numpy(path):
    return reference.logits(trace(open_model(path), CONTEXT), TOKENS)


def compiled(path):
    with engine_of(trace(open_model(path), CONTEXT), CONTEXT, threads=1) as engine:
        return engine.logits(TOKENS)


def with_scales(tmp_path, name):
    """The same model, with a factor taken out of every matrix."""
    file, rng, tensors = read_gguf(GGUFS[name]), np.random.default_rng(0), {}
    for key, weight in file.weights().items():
        values, stem = weight.values(), key.removesuffix(".weight")
        if values.ndim > 1 and weight.format.name != "F32":
            scales = rng.uniform(0.01, 0.1, values.shape[:-2]).astype(np.float32)
            values = values / scales[..., None, None]
            tensors |= {f"{stem}.scale": (scales.reshape(-1), "F32"), f"{stem}.input_scale": ONE}
        tensors[key] = values, "F32"
    tensors |= {"blk.1.attn_k.k_scale": ONE, "blk.1.attn_v.v_scale": ONE}
    return write_gguf(tmp_path / "scaled.gguf", file.metadata, tensors)


@pytest.mark.parametrize(
    "name", ["llama", "llama-yarn", "phi3", "lfm3", "olmoe", "qwen35", "qwen35moe", "qwen3next", "nemotron3"]
)
def test_factors_are_multiplied_back_in(tmp_path, name):
    """These have tied, biased and fused matrices, and experts whose gate and up are fused or apart."""
    assert mean_kl(expected_logits(name), in_numpy(with_scales(tmp_path, name))) < 1e-4


@pytest.mark.parametrize("name", slow_but(["olmoe", "qwen35moe"], "olmoe"))
def test_so_they_are_by_the_kernels(tmp_path, name):
    assert mean_kl(expected_logits(name), compiled(with_scales(tmp_path, name))) < 1e-4


def test_and_by_ranks(tmp_path):
    graph = trace(open_model(with_scales(tmp_path, "qwen35moe")), CONTEXT)
    assert_same_meaning(graph, split(graph, 3))


@pytest.mark.parametrize(("tensor", "size"), [("attn_q", 32), ("ffn_up_exps", 3), ("ffn_down_exps", 1)])
def test_factors_of_any_other_shape_are_refused(tmp_path, tensor, size):
    path = edited_gguf(tmp_path, "olmoe", extra={f"blk.0.{tensor}.scale": (np.ones(size, np.float32), "F32")})
    with pytest.raises((ModelError, UnsupportedError), match=rf"{tensor}\.scale"):
        in_numpy(path)


def test_an_nvfp4_file_is_its_matrices_times_their_factors(tmp_path):
    weight, scale = random_weight(np.random.default_rng(0), "NVFP4", 64, 64), np.full(1, 2e-4, np.float32)
    stored = {"blk.0.attn_q.weight": (weight.read(), "NVFP4"), "blk.0.attn_q.scale": (scale, "F32")}
    floats = gguf.dequantize(weight.read(), gguf.GGMLQuantizationType.NVFP4) * scale
    expected = in_numpy(edited_gguf(tmp_path, extra={"blk.0.attn_q.weight": (floats, "F32")}))
    assert mean_kl(expected, in_numpy(edited_gguf(tmp_path, extra=stored))) < 1e-8


def write_safetensors(path, tensors):
    header, data = {}, b""
    for name, (dtype, array) in tensors.items():
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": [len(data), len(data) + array.nbytes]}
        data += array.tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def test_an_fp8_folder_as_ministrals_are_published(tmp_path):
    codes = np.r_[0:0x7F, 0x80:0xFF].astype(np.uint8)
    levels = Weight("levels", FORMATS["F8_E4M3"], (1, len(codes)), lambda: codes[None]).values()[0]
    stored, floats = {}, {}
    for name, weight in read_folder(MODELS["ministral3"], bool).items():
        values = weight.values()
        stored[name] = floats[name] = "F32", values
        if "_proj" in name:
            scale = np.asarray(abs(values).max() / np.float32(448))
            nearest = abs(values[..., None] / scale - levels).argmin(-1)
            stored[name], floats[name] = ("F8_E4M3", codes[nearest]), ("F32", levels[nearest] * scale)
            stored[f"{name}_scale_inv"] = stored[name.replace("weight", "activation_scale")] = "F32", scale
    folder = edited_folder(tmp_path, "ministral3")
    write_safetensors(folder / "model.safetensors", floats)
    expected = in_numpy(folder)
    write_safetensors(edited_folder(tmp_path, "ministral3", quantization_config=FP8) / "model.safetensors", stored)
    assert open_model(folder).main_format(None) == "F8_E4M3"
    assert mean_kl(expected, compiled(folder)) < 1e-4


def test_fp8_with_a_factor_for_each_block_is_refused(tmp_path):
    folder = edited_folder(tmp_path, quantization_config=FP8 | {"weight_block_size": [128, 128]})
    with pytest.raises(UnsupportedError, match=r"quantization_config \(fp8 in blocks\)"):
        open_model(folder)
