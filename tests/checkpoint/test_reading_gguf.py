import random
import struct
import weakref
from dataclasses import replace

import gguf
import numpy as np
import pytest

from canter.checkpoint import GenerationConfig, open_text
from canter.checkpoint.gguf_file import TYPE_NAMES, read_gguf
from canter.errors import CanterError, ModelError, UnsupportedError
from canter.graph.ops import Rope
from canter.models import open_model, trace
from tests.checkpoint.editing import edited_gguf, write_gguf
from tests.tiny import GGUFS, MODELS


def header(tensors, keys, body=b""):
    return struct.pack("<4sIQQ", b"GGUF", 3, tensors, keys) + body


def string(data):
    return struct.pack("<Q", len(data)) + data


@pytest.mark.parametrize("name", ["llama", "lfm2", "gpt2"])
def test_keys_and_tensors_equal_those_of_the_gguf_package(name):
    ours, theirs = read_gguf(GGUFS[name]), gguf.GGUFReader(GGUFS[name])
    fields = {key: field.contents() for key, field in theirs.fields.items() if not key.startswith("GGUF.")}
    assert ours.metadata.keys() == fields.keys()
    for key, value in ours.metadata.items():
        assert np.array_equal(np.float32(value) if isinstance(value, float) else value, fields[key]), key
    weights = ours.weights()
    assert list(weights) == [tensor.name for tensor in theirs.tensors]
    for tensor in theirs.tensors:
        assert np.array_equal(weights[tensor.name].values(), gguf.dequantize(tensor.data, tensor.tensor_type))


def test_type_numbers_are_ggmls():
    newer = {42: "Q2_0", 43: "F8_E4M3"}  # than the package
    assert TYPE_NAMES.items() <= (newer | {kind.value: kind.name for kind in gguf.GGMLQuantizationType}).items()


@pytest.mark.parametrize(
    ("number", "name"), [(139, "IQ4_K of ik_llama.cpp"), (212, "Q4_K_R4 of ik"), (77, "number 77")]
)
def test_another_engines_format_is_refused_by_name(number, name):
    file = read_gguf(GGUFS["llama"])
    with pytest.raises(UnsupportedError, match=f"weight format {name}"):
        file.weight(replace(file.tensors[0], type=number))


@pytest.mark.parametrize("odd_share", [0, 0.001, 0.3, 1])
def test_strings_that_look_like_lengths_are_read_whole(tmp_path, odd_share):
    draw = random.Random(0)
    odd = [b"", b"\0", b"\0" * 9, b"\1" + b"\0" * 7, b"a" + string(b"b"), b"x" * 255, b"x" * 256, b"\xe2\x96", b"\xff"]
    words = [
        draw.choice(odd) if draw.random() < odd_share else "é▁a"[: draw.randint(1, 3)].encode() * draw.randint(1, 9)
        for _ in range(12_000)
    ]
    array = string(b"words") + struct.pack("<IIQ", 9, 8, len(words)) + b"".join(map(string, words))
    (tmp_path / "a.gguf").write_bytes(header(0, 2, array + string(b"after") + struct.pack("<II", 4, 7)))
    expected = {"words": [word.decode(errors="replace") for word in words], "after": 7}
    assert read_gguf(tmp_path / "a.gguf").metadata == expected


def test_a_vocabulary_opens_as_text_but_not_as_a_model(tmp_path):
    path = write_gguf(tmp_path / "words.gguf", {"general.architecture": "any", "tokenizer.ggml.tokens": ["a", "b"]})
    assert open_text(path).metadata["tokenizer.ggml.tokens"] == ["a", "b"]
    with pytest.raises(ModelError, match="holds no weights"):
        open_model(path)


# The converter reorders a delta net's heads, and exponentiates Mamba2's decays. Only logits can compare those.
REWRITTEN = ("qwen35", "qwen3next", "qwen4", "granite4", "nemotron")


@pytest.mark.parametrize("name", [name for name in GGUFS if not name.startswith(REWRITTEN)])
def test_both_kinds_of_file_give_the_same_weights(name):
    ours, theirs = (open_model(path).weights for path in (GGUFS[name], MODELS[name]))
    assert ours.keys() == theirs.keys()
    for key in ours:
        assert np.array_equal(ours[key].values(), theirs[key].values()), key


@pytest.mark.parametrize("name", ["llama", "phi3"])
def test_quantized_rows_are_reordered_and_split_without_decoding(tmp_path, name):
    quantized = open_model(edited_gguf(tmp_path, name, quantize="Q4_0")).weights["blk.1.attn_k.weight"]
    original = open_model(MODELS[name]).weights["blk.1.attn_k.weight"].values()
    assert np.array_equal(quantized.read(), gguf.quantize(original, gguf.GGMLQuantizationType.Q4_0))


def test_an_older_latent_file_has_one_map_for_keys_and_values(tmp_path):
    """It may be quantized, though the keys' part has to be transposed."""
    name, kind = "blk.1.attn_{}_b.weight", gguf.GGMLQuantizationType.Q8_0
    newer = open_model(GGUFS["moonlight"])
    keys, values = (newer.weights[name.format(part)].values() for part in "kv")
    blocks = gguf.quantize(np.concatenate([keys.swapaxes(1, 2), values], 1).reshape(96, 32), kind)
    sizes = {"deepseek2.attention.key_length": 40, "deepseek2.attention.value_length": 16}
    without = [name.format("k"), name.format("v"), *(f"{key}_mla" for key in sizes)]
    older = open_model(edited_gguf(tmp_path, "moonlight", sizes, without, {name.format("kv"): (blocks, "Q8_0")}))
    assert older.config == newer.config
    rounded = gguf.dequantize(blocks, kind).reshape(2, 48, 32)
    assert np.array_equal(older.weights[name.format("k")].values(), rounded[:, :32].swapaxes(1, 2))
    assert np.array_equal(older.weights[name.format("v")].read(), blocks.reshape(2, 48, -1)[:, 32:].reshape(32, -1))


def test_delta_nets_follow_the_interval_unless_they_are_listed(tmp_path):
    path = edited_gguf(tmp_path, "qwen35", without=["qwen35.attention.recurrent_layers"])
    assert open_model(path).config == open_model(GGUFS["qwen35"]).config


def test_dropping_an_array_unmaps_it():
    array = base = open_model(GGUFS["llama"]).weights["blk.0.ffn_up.weight"].read()
    while isinstance(base, np.ndarray):
        base = base.base
    mapping = weakref.ref(base.obj)
    del array, base
    assert mapping() is None


def test_a_split_file_is_read_from_its_first_part(tmp_path):
    edited_gguf(tmp_path, split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    split, whole = open_model(first), open_model(GGUFS["llama"])
    assert (split.name, split.config) == ("edited", whole.config)
    assert all(np.array_equal(split.weights[key].read(), weight.read()) for key, weight in whole.weights.items())
    with pytest.raises(ModelError, match=f"part 2 of a split model: open {first.name}"):
        open_model(second)
    third.unlink()
    with pytest.raises(ModelError, match=f"{third.name} is missing"):
        open_model(first)


@pytest.mark.parametrize(("name", "base"), [("llama-yarn", 1e4), ("qwen2", 1e6), ("qwen3", 1e6)])
def test_the_rotary_base_has_a_default(tmp_path, name, base):
    key = open_model(GGUFS[name]).family.architecture + ".rope.freq_base"
    stated = open_model(edited_gguf(tmp_path, name, {key: base})).config
    assert open_model(edited_gguf(tmp_path, name, without=[key])).config == stated


def test_key_heads_default_to_query_heads(tmp_path):
    path = edited_gguf(tmp_path, "llama-yarn", without=["llama.attention.head_count_kv"])
    assert open_model(path).config == open_model(GGUFS["llama-yarn"]).config


def test_the_old_key_for_linear_scaling_counts(tmp_path):
    path = edited_gguf(tmp_path, "qwen2", {"qwen2.rope.scale_linear": 4.0, "qwen2.rope.freq_base": 256.0})
    assert open_model(path).config.layers[0].rotary == Rope(tuple(2.0**-pair / 4 for pair in range(8)))


def test_sampling_defaults_are_read(tmp_path):
    changes = {"general.sampling.temp": 0.7, "general.sampling.top_k": 20, "tokenizer.ggml.eot_token_id": 1}
    assert open_model(edited_gguf(tmp_path, changes=changes)).generation == GenerationConfig(0.7, 20, end_tokens=(2, 1))


@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [
        ({"without": ["llama.block_count"]}, ModelError, "lacks the key llama.block_count"),
        ({"without": ["blk.1.ffn_up.weight"]}, ModelError, "lacks the tensor blk.1.ffn_up.weight"),
        ({"changes": {"llama.block_count": 1 << 30}}, ModelError, "llama.block_count .* from 1 to 1,024"),
        ({"changes": {"llama.block_count": 1}}, UnsupportedError, "no place for: blk.1"),
        ({"changes": {"llama.feed_forward_length": 64}}, ModelError, "ffn_gate.weight has shape"),
        ({"changes": {"llama.rope.freq_base": float("nan")}}, ModelError, "llama.rope.freq_base"),
        ({"changes": {"general.architecture": "mamba"}}, UnsupportedError, "'mamba' is not supported"),
        ({"changes": {"llama.expert_count": 8}}, UnsupportedError, "llama.expert_count = 8"),
        ({"name": "moonlight", "changes": {"deepseek2.expert_group_count": 5}}, UnsupportedError, "group_count = 5"),
        ({"name": "moonlight", "changes": {"deepseek2.expert_gating_func": 4}}, UnsupportedError, "gating_func = 4"),
        ({"name": "moonlight", "changes": {"deepseek2.rope.scaling.type": "yarn"}}, UnsupportedError, "type = 'yarn'"),
        ({"name": "olmoe", "changes": {"olmoe.expert_used_count": 5}}, ModelError, "chooses 5 of 4 experts"),
        ({"name": "qwen35", "changes": {"qwen35.ssm.group_count": 3}}, ModelError, "cannot share 3 key heads"),
        ({"changes": {"llama.logit_scale": 0.25}}, UnsupportedError, "llama.logit_scale"),
        ({"name": "gemma3", "changes": {"gemma3.rope.dimension_count_swa": 8}}, UnsupportedError, "count_swa = 8"),
        ({"changes": {"llama.attention.causal": False}}, UnsupportedError, "llama.attention.causal"),
        ({"changes": {"llama.rope.scaling.type": "new"}}, UnsupportedError, "rope.scaling.type = 'new'"),
        ({"extra": {"a": (np.zeros((1, 292), np.uint8), "Q8_K")}}, UnsupportedError, "format Q8_K"),
        ({"extra": {"output_norm.bias": (np.ones(64, np.float32), "F32")}}, UnsupportedError, "output_norm.bias"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tmp_path, edit, error, message):
    with pytest.raises(error, match=message):
        trace(open_model(edited_gguf(tmp_path, **edit)), 64)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (header(1 << 60, 0), "claims"),
        (header(0, 1 << 60), "claims"),
        (header(0, 1, struct.pack("<Q", 1 << 63)), "cut off or damaged"),
        (header(0, 1, string(b"k") + struct.pack("<IIQ", 9, 8, 1 << 60)), "claims more than"),
        (header(0, 1, string(b"k") + struct.pack("<IIQ", 9, 6, 1 << 60)), "cut off or damaged"),
        (header(0, 1, string(b"k") + struct.pack("<IIQ", 9, 9, 1)), "type 9"),
        (header(0, 1, string(b"general.alignment") + struct.pack("<II", 4, 0)), "power of two"),
        (header(1, 0, string(b"t") + struct.pack("<I", 1 << 30)), "too many axes"),
        (header(1, 0, string(b"t") + struct.pack("<IQQIQ", 2, 1 << 63, 1 << 63, 0, 0)), "cut off or damaged"),
        (header(1, 0, string(b"t") + struct.pack("<IQIQ", 1, 1, 0, 1 << 63)), "cut off or damaged"),
        (header(1, 0, string(b"t") + struct.pack("<IQIQ", 1, 33, 2, 0)), "Q4_0 cannot store"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "big-endian"),
        (b"PK\3\4" + bytes(40), "not a GGUF file"),
    ],
    ids=range(13),
)
def test_impossible_headers_are_refused(tmp_path, data, message):
    (tmp_path / "a.gguf").write_bytes(data)
    with pytest.raises(CanterError, match=message):
        read_gguf(tmp_path / "a.gguf").weights()
