import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from canter.checkpoint import GenerationConfig, HubText, open_text
from canter.errors import ModelError, UnsupportedError
from canter.models import open_model, trace
from canter.quant import BF16
from tests.checkpoint.editing import edit_header, edited_folder
from tests.tiny import MODELS

INDEX = "model.safetensors.index.json"


def test_tensors_equal_those_of_the_safetensors_package():
    theirs = load_file(MODELS["qwen2"] / "model.safetensors")
    ours = {weight.name: weight.values() for weight in open_model(MODELS["qwen2"]).weights.values()}
    assert ours.keys() == theirs.keys()
    assert all(np.array_equal(ours[name], theirs[name]) for name in ours)


def test_bfloat16_stays_bfloat16():
    assert {weight.format for weight in open_model(MODELS["mistral"]).weights.values()} == {BF16}


@pytest.mark.parametrize("name", MODELS)
def test_transformers_4_and_5_spell_the_same_config(tmp_path, name):
    folder = edited_folder(tmp_path, name)
    shutil.copy(folder / "config.transformers5.json", folder / "config.json")
    assert open_model(folder).config == open_model(MODELS[name]).config


def test_a_config_saved_on_windows_is_the_same_config(tmp_path):
    path = edited_folder(tmp_path) / "config.json"
    path.write_text((MODELS["llama"] / "config.json").read_text(), encoding="utf-8-sig", newline="\r\n")
    assert open_model(str(path.parent)).config == open_model(MODELS["llama"]).config


def test_weights_survive_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(MODELS["llama"])
    opened = open_model(".")
    monkeypatch.chdir(tmp_path)
    assert opened.name == "llama"
    assert opened.weights["output_norm.weight"].values().shape == (64,)


@pytest.mark.parametrize(
    ("name", "changes", "windows"),
    [
        ("qwen2", {"max_window_layers": 1}, [None, 7]),
        ("qwen3", {"layer_types": ["sliding_attention", "full_attention"]}, [7, None]),
        ("qwen3moe", {}, [7, 7]),
        ("smollm3", {}, [None, None, None, 7]),
    ],
)
def test_some_windows_count_only_when_switched_on(tmp_path, name, changes, windows):
    for used, expected in ((True, windows), (False, [None] * len(windows))):
        folder = edited_folder(tmp_path, name, use_sliding_window=used, sliding_window=7, **changes)
        assert [layer.window for layer in open_model(folder).config.layers] == expected


def test_gemma3_never_caps_attention(tmp_path):
    assert open_model(edited_folder(tmp_path, "gemma3", attn_logit_softcapping=50.0)).config.attention_softcap is None


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        (
            {"temperature": 0.6, "top_p": 0.9, "eos_token_id": [7, 2]},
            GenerationConfig(0.6, top_p=0.9, end_tokens=(7, 2)),
        ),
        (
            {"do_sample": False, "repetition_penalty": 1.1},
            GenerationConfig(0.0, repetition_penalty=1.1, end_tokens=(2,)),
        ),
    ],
)
def test_sampling_defaults_are_read(tmp_path, stated, expected):
    folder = edited_folder(tmp_path)
    (folder / "generation_config.json").write_text(json.dumps(stated))
    assert open_model(folder).generation == expected


@pytest.mark.parametrize(("stored", "tied"), [("twice", True), ("as the output", True), ("with one row tuned", False)])
def test_tied_weights_are_read_as_in_transformers(tmp_path, stored, tied):
    path = edited_folder(tmp_path, "qwen2", tie_word_embeddings=True) / "model.safetensors"
    tensors = load_file(path)
    embedding = tensors["model.embed_tokens.weight"]
    tensors["lm_head.weight"] = output = embedding.copy()
    if stored == "as the output":
        del tensors["model.embed_tokens.weight"]
    elif stored == "with one row tuned":
        output[-1] += 1
    save_file(tensors, path)

    opened = open_model(path.parent)
    trace(opened, 64)
    assert opened.config.tied == tied
    assert np.array_equal(opened.weights["token_embd.weight"].values(), embedding)
    assert tied or np.array_equal(opened.weights["output.weight"].values(), output)


def test_text_needs_no_config(tmp_path):
    assert open_text(tmp_path) == HubText(tmp_path)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"model_type": "mixtral"}, UnsupportedError, "'mixtral' is not supported"),
        ({"hidden_act": "relu"}, UnsupportedError, "hidden_act = 'relu'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, UnsupportedError, "rope_type = 'dynamic'"),
        ({"rope_scaling": {"rope_type": "linear"}}, ModelError, "lacks the key factor"),
        ({"quantization_config": {"quant_method": "awq"}}, UnsupportedError, r"quantization_config \(awq\)"),
        ({"layer_types": ["full_attention", "chunked_attention"]}, UnsupportedError, "chunked_attention"),
        ({"name": "moonlight", "n_group": 5}, UnsupportedError, "n_group = 5"),
        ({"name": "moonlight", "without": ["n_group"]}, UnsupportedError, "n_group = 8"),
        ({"name": "moonlight", "scoring_func": "softmax"}, UnsupportedError, "scoring_func = 'softmax'"),
        ({"name": "moonlight", "rope_scaling": {"type": "yarn", "factor": 4}}, UnsupportedError, "rope_type = 'yarn'"),
        ({"name": "glm-flash", "mlp_layer_types": ["sparse", "dense"]}, UnsupportedError, "mlp_layer_types"),
        ({"name": "olmoe", "clip_qkv": 8.0}, UnsupportedError, "clip_qkv = 8.0"),
        ({"name": "olmoe", "num_experts": 5}, ModelError, "lacks the tensor blk.0.ffn_gate_exps.4.weight"),
        ({"name": "qwen3moe", "mlp_only_layers": [1]}, UnsupportedError, "mlp_only_layers"),
        ({"name": "qwen35", "output_gate_type": "sigmoid"}, UnsupportedError, "output_gate_type"),
        ({"is_causal": False}, UnsupportedError, "is_causal"),
        ({"without": ["hidden_size"]}, ModelError, "lacks the key hidden_size"),
        ({"hidden_size": "64"}, ModelError, "hidden_size .* must be an integer"),
        ({"vocab_size": 300}, ModelError, r"embed_tokens.weight has shape \(288, 64\)"),
        ({"num_key_value_heads": 4}, ModelError, "k_proj.weight has shape"),
        ({"tie_word_embeddings": False}, ModelError, "lacks the tensor output.weight"),
        ({"name": "qwen3", "model_type": "llama"}, UnsupportedError, "no place for: .*k_norm"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tmp_path, changes, error, message):
    with pytest.raises(error, match=message):
        trace(open_model(edited_folder(tmp_path, **changes)), 64)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dtype": "F8_E5M2"}, "dtype = 'F8_E5M2' in tensor model.norm.weight"),
        ({"shape": [63]}, "offsets disagree"),
        ({"data_offsets": [1 << 40, (1 << 40) + 128]}, "cut off"),
        ({"data_offsets": [-128, 0]}, "data_offsets"),
    ],
)
def test_a_bad_entry_is_named(tmp_path, change, message):
    folder = edited_folder(tmp_path)
    edit_header(folder / "model.safetensors", lambda header: header["model.norm.weight"].update(change))
    with pytest.raises((ModelError, UnsupportedError), match=message):
        open_model(folder)


@pytest.mark.parametrize(
    "shard", ["../a.safetensors", "/a.safetensors", "..\\a.safetensors", "C:a.safetensors", "a.bin"]
)
def test_a_shard_stays_in_its_folder(tmp_path, shard):
    folder = edited_folder(tmp_path, "mistral")
    (folder / INDEX).write_text(json.dumps({"weight_map": {"model.norm.weight": shard}}))
    with pytest.raises(ModelError, match="not a safetensors file beside it"):
        open_model(folder)


def test_pickles_are_not_loaded(tmp_path):
    folder = edited_folder(tmp_path)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(ModelError, match="never loads pickles"):
        open_model(folder)


def test_a_folder_of_ggufs_lists_them(tmp_path):
    (tmp_path / "a.gguf").touch()
    with pytest.raises(ModelError, match=r"name one of its GGUF files: a\.gguf"):
        open_model(tmp_path)


@pytest.mark.parametrize("model", ["nothing", "models/nothing.gguf", "./a/b", "a" * 5000, "a\0b"], ids=range(5))
def test_a_missing_path_is_not_sought_on_the_hub(model):
    with pytest.raises(ModelError, match="there is no file or folder"):
        open_model(model)
