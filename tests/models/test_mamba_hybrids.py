"""Nemotron-H and Granite, as their files are really published and as they may be mistaken."""

import json
from dataclasses import replace
from math import inf

import numpy as np
import pytest

from canter.errors import ModelError, UnsupportedError
from canter.graph import reference
from canter.models import open_model, trace
from tests.checkpoint.editing import edit_header, edited_folder, edited_gguf, renamed_gguf
from tests.models.test_published_files import TOWER, VECTOR, logits
from tests.tiny import CONTEXT, GGUFS, MODELS, TOKENS, expected_logits, mean_kl


@pytest.mark.parametrize("architecture", ["nemotron_h_moe", "nemotron_h_omni"])
def test_ollamas_nemotron_has_its_own_names_for_the_latent_and_no_key_for_its_width(tmp_path, architecture):
    path = renamed_gguf(
        tmp_path,
        "nemotron3",
        tensor=lambda old: old.replace("latent_down", "latent_in").replace("latent_up", "latent_out"),
        key=lambda old: old.replace("nemotron_h_moe", architecture).replace("moe_latent_size", "unread"),
        changes={"general.architecture": architecture},
        extra=TOWER | {"a.blk.0.norm.weight": VECTOR, "mtp.layers.0.enorm.weight": VECTOR},
    )
    assert np.array_equal(logits(path), logits(GGUFS["nemotron3"]))


def test_a_nemotron_gguf_may_have_only_the_other_epsilon_and_list_how_many_experts_each_layer_chooses(tmp_path):
    changes, without = {"nemotron_h_moe.expert_used_count": [0, 2, 0]}, "attention.layer_norm_rms_epsilon"
    path = edited_gguf(tmp_path, "nemotron3", changes, [f"nemotron_h_moe.{without}"])
    assert np.array_equal(logits(path), logits(GGUFS["nemotron3"]))


@pytest.mark.parametrize(
    ("name", "without", "changes"),
    [
        ("nemotron-h", ["head_dim"], {"attention_head_dim": 16, "time_step_limit": [0.0, inf], "rope_theta": 10}),
        ("nemotron-h", ["n_groups"], {"mamba_n_groups": 2}),
        ("nemotron3", ["hybrid_override_pattern"], {"layers_block_type": ["mamba", "moe", "attention"]}),
        ("granite4", ["position_embedding_type"], {"mamba_d_head": 16, "intermediate_size": 7}),
    ],
)
def test_other_spellings_of_a_config(tmp_path, name, without, changes):
    assert np.array_equal(logits(edited_folder(tmp_path, name, without, **changes)), logits(MODELS[name]))


def test_nemotrons_tensors_may_be_under_model_in_place_of_backbone(tmp_path):
    def rename(header):
        assert "backbone.norm_f.weight" in header
        for name in list(header):
            header[name.replace("backbone.", "model.")] = header.pop(name)

    folder = edited_folder(tmp_path, "nemotron3")
    edit_header(folder / "model.safetensors", rename)
    assert np.array_equal(logits(folder), logits(MODELS["nemotron3"]))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("nemotron-h", {"time_step_limit": [0.001, 100.0]}),
        ("nemotron-h", {"mlp_hidden_act": "silu"}),
        ("nemotron-h", {"hybrid_override_pattern": "M-GM"}),
        ("nemotron-h", {"hybrid_override_pattern": "M" * 100_000}),
        ("nemotron-h", {"hybrid_override_pattern": None}),
        ("nemotron3", {"n_group": 2}),
        ("granite4", {"time_step_limit": [0.0, 100.0]}),
        ("granite4", {"position_embedding_type": "alibi"}),
        ("granite4", {"layer_types": ["mamba", "sliding_attention"]}),
    ],
    ids=lambda value: json.dumps(value)[:40],
)
def test_other_arithmetic_is_refused_by_its_key(tmp_path, name, changes):
    with pytest.raises((UnsupportedError, ModelError), match=next(iter(changes))):
        open_model(edited_folder(tmp_path, name, **changes))


@pytest.mark.parametrize("name", ["nemotron-h", "nemotron3", "granite4", "granite4-moe"])
def test_the_references_show_a_state_that_fades_a_little_too_fast(name):
    opened = open_model(MODELS[name])
    decay = opened.weights["blk.0.ssm_a_log.weight"]
    weights = {**opened.weights, "blk.0.ssm_a_log.weight": decay.of(decay.name, decay.values() + 0.3)}
    wrong = reference.logits(trace(replace(opened, weights=weights), CONTEXT), TOKENS)
    assert mean_kl(expected_logits(name), wrong) > 1e-4
