"""Files as they are really published, by Ollama or with keys missing or misleading, give the model's own logits."""

import os
import shutil

import numpy as np
import pytest

import canter
from canter.checkpoint.gguf_file import read_gguf
from canter.errors import UnsupportedError
from canter.graph import reference
from canter.models import open_model, trace
from tests.checkpoint.editing import edited_folder, edited_gguf, renamed_gguf, write_gguf
from tests.tiny import CONTEXT, GGUFS, MODELS, TOKENS, expected_logits, mean_kl

VECTOR = np.ones(8, np.float32), "F32"
# A tower's formats need not be ones that Canter runs.
TOWER = {"v.blk.0.attn_q.weight": (np.zeros((1, 292), np.uint8), "Q8_K"), "mm.norm.weight": VECTOR}
UNSCALED = ["gemma3.rope.scaling.type", "gemma3.rope.scaling.factor"]


def logits(path):
    return reference.logits(trace(open_model(path), CONTEXT), TOKENS)


def test_ollamas_small_gemma3_has_a_stale_cap_and_its_own_names_for_the_bases(tmp_path):
    bases = {"gemma3.rope.freq_base": 500.0, "gemma3.rope.freq_base_swa": 50.0}
    expected = logits(edited_gguf(tmp_path, "gemma3", bases, UNSCALED))
    changes = {"rope.global.freq_base": 500.0, "rope.local.freq_base": 50.0, "final_logit_softcapping": 30.0}
    changes = {f"gemma3.{key}": value for key, value in changes.items()}
    assert np.array_equal(logits(edited_gguf(tmp_path, "gemma3", changes, [*bases, *UNSCALED])), expected)


def test_a_cap_from_the_usual_converter_is_meant(tmp_path):
    path = edited_gguf(tmp_path, "gemma3", {"gemma3.final_logit_softcapping": 30.0})
    assert open_model(path).config.logit_softcap == 30


@pytest.mark.parametrize(("context", "extra"), [(131_072, TOWER), (131_072, {}), (8192, TOWER)])
def test_ollamas_larger_gemma3_states_no_epsilon_and_no_scaling(tmp_path, context, extra):
    without = [*UNSCALED, "gemma3.attention.layer_norm_rms_epsilon", "gemma3.rope.freq_base"]
    path = edited_gguf(tmp_path, "gemma3", {"gemma3.context_length": context}, without, extra)
    assert np.array_equal(logits(path), logits(GGUFS["gemma3"]))


def test_ollamas_gemma3_has_a_token_that_the_embedding_lacks(tmp_path):
    keys = read_gguf(GGUFS["gemma3"]).metadata
    changes = {
        "tokenizer.ggml.tokens": [*keys["tokenizer.ggml.tokens"], "<image_soft_token>"],
        "tokenizer.ggml.token_type": [*keys["tokenizer.ggml.token_type"].tolist(), 4],
    }
    answers = []
    for path in (GGUFS["gemma3"], edited_gguf(tmp_path, "gemma3", changes, extra=TOWER)):
        with canter.load(path, threads=1) as llm:
            answers.append(llm.generate("The", max_tokens=4, temperature=0).text)
    assert answers[0] == answers[1]


@pytest.mark.parametrize(("name", "kv_heads"), [("qwen35", [0, 0, 0, 1, 1]), ("qwen35moe", [0, 1, 1])])
def test_ollamas_qwen35(tmp_path, name, kv_heads):
    changes = {"attention.head_count_kv": kv_heads, "rope.dimension_sections": [2, 1, 1], "ssm.v_head_reordered": True}
    path = renamed_gguf(
        tmp_path,
        name,
        tensor=lambda old: old.replace("ssm_dt.bias", "ssm_dt"),
        changes={f"{name}.{key}": value for key, value in changes.items()},
        extra=TOWER | {"mtp.norm.weight": VECTOR},
    )
    assert np.array_equal(logits(path), logits(GGUFS[name]))


def test_a_delta_nets_heads_may_be_in_the_order_of_safetensors(tmp_path):
    path = edited_gguf(tmp_path, "qwen35", {"qwen35.ssm.v_head_reordered": False})
    assert open_model(path).config.delta_net == open_model(MODELS["qwen35"]).config.delta_net


def test_ollamas_qwen3moe_states_no_width_for_its_experts(tmp_path):
    path = edited_gguf(tmp_path, "qwen3moe", without=["qwen3moe.expert_feed_forward_length"])
    assert open_model(path).config == open_model(GGUFS["qwen3moe"]).config


def test_ollamas_lfm2(tmp_path):
    changes = {"lfm2.feed_forward_length": 130}
    path = renamed_gguf(tmp_path, "lfm2", lambda old: old.replace("token_embd_norm", "output_norm"), changes=changes)
    assert np.array_equal(logits(path), logits(GGUFS["lfm2"]))


def test_ollamas_glm_flash(tmp_path):
    def key(old):
        if "attention.key_length" in old or "attention.value_length" in old:
            old = old.removesuffix("_mla") if old.endswith("_mla") else old + "_mla"
        return old.replace("deepseek2.", "glm4moelite.")

    changes = {"general.architecture": "glm4moelite", "tokenizer.ggml.eos_token_ids": [2, 7, 9]}
    path = renamed_gguf(tmp_path, "glm-flash", key=key, changes=changes)
    assert np.array_equal(logits(path), logits(GGUFS["glm-flash"]))
    assert open_model(path).generation.end_tokens == (2, 7, 9)


def test_ollamas_mistral3(tmp_path):
    changes = {"mistral3.rope.scaling.type": "", "mistral3.rope.scaling.factor": 0.0}
    path = edited_gguf(tmp_path, "mistral3", changes, extra=TOWER)
    assert np.array_equal(logits(path), logits(GGUFS["mistral3"]))


def test_ollamas_key_for_normalizing_the_experts_weights_counts(tmp_path):
    path = edited_gguf(tmp_path, "qwen3moe", {"qwen3moe.norm_top_k_prob": False})
    assert not open_model(path).config.layers[0].experts.normalized


@pytest.mark.parametrize("key", ["attention.temperature_scale", "rope.scaling_beta"])
def test_query_scaling_is_refused_in_another_familys_gguf(tmp_path, key):
    with pytest.raises(UnsupportedError, match=r"temperature_scale = 0\.1"):
        open_model(edited_gguf(tmp_path, "llama", {f"llama.{key}": 0.1}))


def test_query_scaling_is_refused_in_another_familys_folder(tmp_path):
    with pytest.raises(UnsupportedError, match=r"llama_4_scaling_beta = 0\.1"):
        open_model(edited_folder(tmp_path, "mistral", rope_scaling={"llama_4_scaling_beta": 0.1}))


@pytest.mark.parametrize("factor", [0.878, 1.0])
def test_yarns_attn_factor_is_not_the_magnitude(tmp_path, factor):
    path = edited_gguf(tmp_path, "llama-yarn", {"llama.rope.scaling.yarn_attn_factor": factor})
    assert mean_kl(expected_logits("llama-yarn"), logits(path)) < 1e-4


MISTRAL_7B = {"embedding_length": 4096, "feed_forward_length": 14_336, "attention.head_count_kv": 8}


@pytest.mark.parametrize(
    ("name", "keys", "window"),
    [
        ("a fine-tune", MISTRAL_7B | {"rope.freq_base": 1e4}, 4096),
        ("mistralai_mistral-7b-instruct-v0.1", {"rope.freq_base": 1e4}, 4096),
        ("Mistral 7B v0.2", MISTRAL_7B | {"rope.freq_base": 1e6}, None),
        ("Llama 3 8B", MISTRAL_7B | {"rope.freq_base": 5e5}, None),
        ("Yarn Mistral", MISTRAL_7B | {"rope.freq_base": 1e4, "rope.scaling.factor": 8.0}, None),
        ("Llama 2", {"rope.freq_base": 1e4}, None),
    ],
)
def test_the_first_mistral_gets_back_its_window(tmp_path, name, keys, window):
    changes = {f"llama.{key}": value for key, value in keys.items()} | {"general.name": name}
    layers = open_model(edited_gguf(tmp_path, "llama", changes)).config.layers
    assert {layer.window for layer in layers} == {window}


def test_weights_in_a_rotated_basis_are_refused(tmp_path):
    with pytest.raises(UnsupportedError, match=r"prism\.hadamard"):
        open_model(edited_gguf(tmp_path, "qwen35", {"prism.hadamard.version": 1}))


@pytest.mark.parametrize("with_base", [True, False])
def test_a_folder_with_an_adapter_is_refused(tmp_path, with_base):
    folder = edited_folder(tmp_path) if with_base else tmp_path
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(UnsupportedError, match=r"holds an adapter \(adapter_config\.json\)"):
        open_model(folder)


def test_a_gguf_adapter_is_refused(tmp_path):
    keys = {"general.type": "adapter", "adapter.type": "lora"}
    with pytest.raises(UnsupportedError, match="is an adapter"):
        open_model(write_gguf(tmp_path / "a.gguf", keys, {"blk.0.attn_q.weight.lora_a": VECTOR}))


@pytest.mark.parametrize(
    ("stored", "name"), [(b"caf\xe9", "caf\ufffd"), (b"a\x1b[2J\n", "a\ufffd[2J\ufffd"), ("模 型".encode(), "模 型")]
)
@pytest.mark.parametrize("is_folder", [True, False])
def test_a_models_name_is_printable_text(tmp_path, stored, name, is_folder):
    try:
        path = tmp_path / os.fsdecode(stored if is_folder else stored + b".gguf")
        shutil.copytree(MODELS["llama"], path) if is_folder else shutil.copy(GGUFS["llama"], path)
    except (OSError, UnicodeError):
        pytest.skip("this file system has no such names")
    with canter.load(path, threads=1) as llm:
        assert llm.info.name == name
