"""What Gemma 4 adds to the checks that every family gets: its saving in prefill, and its published files."""

import json
from dataclasses import replace

import numpy as np
import pytest

import canter
from canter.checkpoint.gguf_file import read_gguf
from canter.errors import ModelError, UnsupportedError
from canter.graph.ops import Linear
from canter.models import open_model, trace
from canter.runtime import Plan
from tests.checkpoint.editing import edited_folder, edited_gguf, renamed_gguf
from tests.models.test_against_transformers import LIMIT, in_numpy, one_key_more
from tests.models.test_published_files import VECTOR, logits
from tests.tiny import CONTEXT, GGUFS, MODELS, TOKENS, expected_logits, mean_kl


def with_text(tmp_path, name, **changes):
    text = json.loads((MODELS[name] / "config.json").read_text())["text_config"]
    return edited_folder(tmp_path, name, text_config=text | changes)


def test_layers_that_share_keys_keep_none_and_skip_the_rows_that_want_no_logits():
    plan = Plan.of(trace(open_model(GGUFS["gemma4"]), CONTEXT))
    assert plan.footprint.token_bytes == 2 * 2 * (16 + 16 + 32)
    ops = [each.op for stage in plan.stages if not stage.narrow for each in stage.producers]
    every_row = {weight.name for op in ops if isinstance(op, Linear) for weight in op.weights}
    assert {name.split(".")[1] for name in every_row if name.startswith("blk.")} == {"0", "1", "2"}
    assert "blk.2.attn_output.weight" not in every_row


@pytest.mark.parametrize("name", ["gemma4", "gemma4-unified", "gemma4-moe"])
def test_the_references_show_a_window_that_is_one_key_off(name):
    opened = open_model(MODELS[name])
    wrong = replace(opened.config, layers=tuple(map(one_key_more, opened.config.layers)))
    assert mean_kl(expected_logits(name), in_numpy(replace(opened, config=wrong), TOKENS)) > LIMIT


def test_both_kinds_of_file_leave_the_same_pairs_unturned():
    for path in (MODELS["gemma4"], GGUFS["gemma4"]):
        assert [each > 0 for each in open_model(path).config.layers[-1].rotary.frequencies] == [True] * 4 + [False] * 12


def test_matrices_for_keys_in_a_layer_that_shares_them_are_left_out(tmp_path):
    extra = {f"blk.{layer}.{name}.weight": VECTOR for layer in (3, 4) for name in ("attn_k", "attn_v", "attn_k_norm")}
    assert np.array_equal(logits(edited_gguf(tmp_path, "gemma4", extra=extra)), logits(GGUFS["gemma4"]))


def test_ollamas_file_has_its_towers_and_its_own_name_for_the_experts_scales(tmp_path):
    def tensor(old):
        return old.replace("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")

    towers = dict.fromkeys(["a.blk.0.ln1.weight", "v.std_bias", "mm.a.fc.bias", "model.vision_tower.std_scale"], VECTOR)
    path = renamed_gguf(tmp_path, "gemma4-moe", tensor, changes={"gemma4.audio.block_count": 1}, extra=towers)
    assert np.array_equal(logits(path), logits(GGUFS["gemma4-moe"]))


def test_tokens_that_the_files_suppress_come_only_if_a_request_asks_for_them(tmp_path):
    def first(path, **options):
        with canter.load(path, threads=1) as llm:
            return llm.generate(TOKENS, max_tokens=1, temperature=0, **options).tokens[0]

    best, second = np.argsort(-expected_logits("gemma4-unified")[-1])[:2].tolist()
    folder = edited_folder(tmp_path, "gemma4-unified")
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": [best, 258_883]}))
    gguf = edited_gguf(tmp_path, "gemma4-unified", {"tokenizer.ggml.suppress_tokens": [best]})
    assert [first(folder), first(gguf), first(gguf, logit_bias={best: 0})] == [second, second, best]


def test_queries_keys_and_values_may_be_fused(tmp_path):
    weights, names = read_gguf(GGUFS["gemma4"]).weights(), [f"blk.0.attn_{part}.weight" for part in "qkv"]
    fused = {"blk.0.attn_qkv.weight": (np.vstack([weights[name].read() for name in names]), "BF16")}
    assert np.array_equal(logits(edited_gguf(tmp_path, "gemma4", without=names, extra=fused)), logits(GGUFS["gemma4"]))


@pytest.mark.parametrize(
    ("changes", "error", "match"),
    [
        ({"use_bidirectional_attention": "all"}, UnsupportedError, "use_bidirectional_attention"),
        ({"per_layer_config": {"2": {"sliding_window": 3}}}, UnsupportedError, "per_layer_config .* 'sliding_window'"),
        ({"num_kv_shared_layers": 3}, ModelError, "none like it"),
    ],
)
def test_what_would_run_wrongly_is_refused(tmp_path, changes, error, match):
    with pytest.raises(error, match=match):
        open_model(with_text(tmp_path, "gemma4", **changes))
