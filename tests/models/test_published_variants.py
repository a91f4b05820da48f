"""Ministral 3, LFM3, LFM2's mixtures and Qwen3-Next, in the forms that their makers and the converters publish."""

import json
import shutil

import numpy as np
import pytest

from canter.checkpoint.gguf_file import read_gguf
from canter.checkpoint.safetensors_file import read_folder
from canter.graph import reference
from canter.models import open_model, own_head, trace
from canter.text.reasoning import Reasoning
from canter.text.tools.formats import call_format
from canter.text.tools.json_objects import MistralArgs
from canter.text.tools.tagged import QWEN_XML
from tests.checkpoint.editing import edit_header, edited_folder, edited_gguf, renamed_gguf
from tests.models.guessing import changed_folder, stored_rows
from tests.models.test_heads import assert_guesses
from tests.models.test_published_files import TOWER, logits
from tests.models.test_scales import write_safetensors
from tests.text.conversations import CASES
from tests.text.test_template_families import CHATML, opened
from tests.text.vocabularies import byte_level
from tests.tiny import CONTEXT, GGUFS, MODELS, TOKENS, expected_logits, mean_kl

LIMIT = 1e-4
# What the published config.json files say beside their sizes.
PUBLISHED = {
    "lfm3": {
        "conv_L_cache": 7, "conv_bias": False, "norm_eps": 1e-5, "tie_word_embeddings": True, "use_sandwich_norm": True,
        "layer_types": ["conv", "conv", "full_attention", "conv", "sliding_attention"],
        "rope_parameters": {
            "full_attention": {"partial_rotary_factor": 0.5, "rope_theta": 1e6, "rope_type": "default"},
            "sliding_attention": {"rope_theta": 10_000, "rope_type": "default"},
        },
    },
    "lfm2moe": {
        "conv_L_cache": 3, "conv_bias": False, "norm_eps": 1e-5, "norm_topk_prob": True, "routed_scaling_factor": 1.0,
        "use_expert_bias": True, "rope_parameters": {"rope_theta": 1e3, "rope_type": "default"},
    },
    "qwen3next": {
        "decoder_sparse_step": 1, "hidden_act": "silu", "linear_conv_kernel_dim": 4, "mlp_only_layers": [],
        "norm_topk_prob": True, "partial_rotary_factor": 0.25, "rms_norm_eps": 1e-6, "rope_scaling": None,
        "tie_word_embeddings": False, "use_sliding_window": False,
    },
}  # fmt: skip


def config_of(name):
    return json.loads((MODELS[name] / "config.json").read_text())


def behind_a_tower(tmp_path, name, model_type, prefix):
    folder = shutil.copytree(MODELS[name], tmp_path / name)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, "text_config": config_of(name)}))

    def nest(header):
        header.update({prefix + key.removeprefix("model."): header.pop(key) for key in list(header) if "model." in key})
        header["model.vision_tower.layers.0.ffn_norm.weight"] = {}

    edit_header(folder / "model.safetensors", nest)
    return folder


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_once_shrunk(tmp_path, name):
    assert mean_kl(expected_logits(name), logits(edited_folder(tmp_path, name, **PUBLISHED[name]))) < LIMIT


@pytest.mark.parametrize(
    ("name", "model_type", "prefix"),
    [("ministral3", "mistral3", "language_model.model."), ("lfm3", "lfm3_vl", "model.language_model.")],
)
def test_the_text_model_behind_a_vision_tower(tmp_path, name, model_type, prefix):
    assert np.array_equal(logits(behind_a_tower(tmp_path, name, model_type, prefix)), logits(MODELS[name]))


def test_ministrals_published_rope_is_its_default_and_has_no_magnitude(tmp_path):
    rope = {"beta_fast": 32.0, "beta_slow": 1.0, "factor": 16.0, "llama_4_scaling_beta": 0.1, "mscale": 1.0}
    rope |= {"mscale_all_dim": 1.0, "original_max_position_embeddings": 16_384, "rope_theta": 1e6, "rope_type": "yarn"}
    config = open_model(edited_folder(tmp_path, "ministral3", rope_parameters=rope)).config
    assert config == open_model(edited_folder(tmp_path, "ministral3", without=["rope_parameters"])).config
    assert (config.sharpening, config.original_context, config.layers[0].rotary.magnitude) == (0.1, 16_384, 1)


def test_ministrals_sharpening_counts_and_a_short_context_gives_the_same_bits(tmp_path):
    unsharpened = edited_gguf(tmp_path, "ministral3", {"mistral3.attention.temperature_scale": 0.0})
    assert mean_kl(expected_logits("ministral3"), logits(unsharpened)) > 10 * LIMIT
    model = open_model(GGUFS["ministral3"])
    assert np.array_equal(*(reference.logits(trace(model, context), TOKENS[:12]) for context in (12, CONTEXT)))


def test_ollamas_ministral(tmp_path):
    def key(old):
        old = old.replace("attention.temperature_scale", "rope.scaling_beta")
        return old.replace("yarn_log_multiplier", "mscale_all_dim").replace("yarn_beta", "beta")

    path = renamed_gguf(tmp_path, "ministral3", key=key, changes={"mistral3.rope.scaling.mscale": 1.0}, extra=TOWER)
    assert np.array_equal(logits(path), logits(GGUFS["ministral3"]))


def test_lfm2s_experts_are_scaled_alike_from_a_folder_and_from_ollamas_file(tmp_path):
    folder = logits(edited_folder(tmp_path, "lfm2moe", routed_scaling_factor=2.5))
    assert np.array_equal(logits(edited_gguf(tmp_path, "lfm2moe", {"lfm2moe.expert_weights_scale": 2.5})), folder)
    assert mean_kl(expected_logits("lfm2moe"), folder) > LIMIT


def test_ollamas_qwen3next(tmp_path):
    keys = read_gguf(GGUFS["qwen3next"]).metadata
    heads = [0, 1, 1][: keys["qwen3next.block_count"]]
    path = renamed_gguf(
        tmp_path,
        "qwen3next",
        tensor=lambda old: old.replace("ssm_dt.bias", "ssm_dt"),
        key=lambda old: old.replace("recurrent_layers", "unknown").replace("full_attention_interval", "unheard_of"),
        changes={"qwen3next.attention.head_count_kv": heads, "qwen3next.norm_top_k_prob": True},
    )
    assert np.array_equal(logits(path), logits(GGUFS["qwen3next"]))


def test_the_first_ggufs_of_qwen3next_kept_one_projection_for_the_delta_net(tmp_path):
    [fused] = read_folder(MODELS["qwen3next"], lambda name: "in_proj_qkvz" in name).values()
    without, extra = ["blk.0.attn_qkv.weight", "blk.0.attn_gate.weight"], {"blk.0.ssm_in.weight": stored_rows(fused)}
    path = edited_gguf(tmp_path, "qwen3next", without=without, extra=extra)
    assert np.array_equal(logits(path), logits(GGUFS["qwen3next"]))


def test_qwen3nexts_draft_head_is_that_of_qwen35(tmp_path):
    """The tiny Qwen3.5 has one value head for each of its two key heads, of 16 elements each."""
    folder = changed_folder(tmp_path, "qwen35moe", model_type="qwen3_next")
    tensors = {name: weight.values().copy() for name, weight in read_folder(folder, bool).items()}
    for fused, parts, size in (("qkvz", ("qkv", "z"), 16), ("ba", ("b", "a"), 1)):
        rows = np.vstack([tensors.pop(f"model.layers.0.linear_attn.in_proj_{part}.weight") for part in parts])
        by_head = rows.reshape(-1, 2, size, rows.shape[1]).swapaxes(0, 1).reshape(rows.shape)
        tensors[f"model.layers.0.linear_attn.in_proj_{fused}.weight"] = by_head
    write_safetensors(folder / "model.safetensors", {name: ("F32", values) for name, values in tensors.items()})
    model = open_model(folder)
    assert_guesses("qwen35moe", model, own_head(model))


def test_a_ministral_with_no_template_lists_its_tools_first_and_gives_calls_no_ids():
    controls = "<s> </s> [INST] [/INST] [SYSTEM_PROMPT] [TOOL_CALLS] [ARGS] [THINK]"
    template = opened("mistral3", byte_level(controls.split(), "mistral3"))
    text = template.render(**CASES["after a tool"]).text
    assert text.startswith("<s>[AVAILABLE_TOOLS][{")
    assert text.endswith(
        '[TOOL_CALLS]weather[ARGS]{"city": "Zürich", "days": [1, 2]}</s>[TOOL_RESULTS]{"high": 21}[/TOOL_RESULTS]'
        "Warm.</s>[INST]And Bern?[/INST]"
    )
    assert isinstance(call_format(template.source), MistralArgs)
    assert Reasoning.of(template.source).start == "[THINK]"


def test_an_lfm3_with_no_template_reasons_and_calls_between_tags():
    template = opened("lfm3", byte_level(["<s>", "</s>", *CHATML.split()], "lfm3"))
    assert template.render(**CASES["tool result"]).text.endswith(
        "<think></think><tool_call>\n<function=weather>\n<parameter=city>\nZürich\n</parameter>\n"
        "<parameter=days>\n[1, 2]\n</parameter>\n</function>\n</tool_call><|im_end|>\n<|im_start|>tool\n"
        '<tool_response>\n{"high": 21}\n</tool_response><|im_end|>\n<|im_start|>assistant\n<think>'
    )
    assert template.render(**CASES["thinking off"]).text.endswith("<think></think>")
    assert call_format(template.source) is QWEN_XML
