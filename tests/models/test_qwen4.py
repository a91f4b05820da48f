"""Qwen4's files in each of their layouts, its n-grams, and its draft head."""

import json
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from canter.checkpoint.gguf_file import read_gguf
from canter.errors import ModelError, UnsupportedError
from canter.graph import reference
from canter.graph.ngrams import Hashing, embed_ngrams
from canter.models import open_draft, open_model, own_head, trace
from canter.quant import Weight
from canter.runtime import Plan
from canter.text.tokenizer.pre_tokenizers import recognize
from tests.checkpoint.editing import edit_header, edited_folder, edited_gguf
from tests.decoding.test_draft_networks import assert_same_outputs, with_head
from tests.engine import test_same_bits
from tests.engine.driving import Stepping, draft_eagerly
from tests.kernels.running import run
from tests.models.test_heads import KINDS, assert_guesses
from tests.models.test_published_files import logits
from tests.text.test_template_families import CHATML, opened
from tests.text.vocabularies import byte_level
from tests.tiny import CONTEXT, GGUFS, MODELS, TOKENS, expected_logits, mean_kl
from tests.tiny.heads import HEADS

NAME, TABLE = "qwen4moe", "per_layer_token_embd"
STORED = read_gguf(GGUFS[NAME]).weights()
CONFIG = json.loads((MODELS[NAME] / "config.json").read_text())["text_config"]


def changed_gguf(tmp_path, changes=None, without=(), extra=None, **options):
    keys = {f"qwen4exp.{key}": value for key, value in (changes or {}).items()}
    return edited_gguf(tmp_path, NAME, keys, without, extra, **options)


def changed_folder(tmp_path, **changes):
    return edited_folder(tmp_path, NAME, text_config=CONFIG | changes)


def floats(values):
    return np.ascontiguousarray(values, np.float32), "F32"


def assert_right(path):
    assert mean_kl(expected_logits(NAME), logits(path)) < 1e-4


@pytest.mark.parametrize("mistake", ["end token", "budget"])
def test_the_reference_has_an_end_token_in_its_text_and_is_past_the_budget(mistake):
    model = open_model(MODELS[NAME])
    config = model.config
    assert config.ngrams.end_token in TOKENS[1:-2]
    wrong = {
        "end token": replace(config, ngrams=replace(config.ngrams, end_token=2)),
        "budget": replace(config, indexer=replace(config.indexer, budget=config.indexer.budget + 4)),
    }[mistake]
    actual = reference.logits(trace(replace(model, config=wrong), CONTEXT), TOKENS)
    assert mean_kl(expected_logits(NAME), actual) > 1e-4


def test_a_gguf_with_its_matrices_apart_and_a_row_of_each_norm_for_each_stream(tmp_path):
    parts = {
        "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject", 32),
        "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject", 32),
        "attn_qkv_gate": ("attn_qkv", "attn_gate", 128),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha", 4),
    }
    extra, without = {}, []
    for name, weight in STORED.items():
        if (fused := name.split(".")[-2]) in parts:
            *halves, rows = parts[fused]
            without.append(name)
            for half, values in zip(halves, np.split(weight.values(), [rows]), strict=True):
                extra[name.replace(fused, half)] = floats(values)
        elif "norm" in name and weight.shape == (4 * 32,):
            extra[name] = floats(weight.values().reshape(4, 32))
    assert len(without) == 6
    assert_right(
        changed_gguf(tmp_path, {"full_attention_interval": 2}, [*without, "qwen4exp.attention.recurrent_layers"], extra)
    )


def test_a_table_with_a_scale(tmp_path):
    extra = {f"{TABLE}.weight": floats(STORED[f"{TABLE}.weight"].values() * 8), f"{TABLE}.scale": floats([1 / 8])}
    assert_right(changed_gguf(tmp_path, extra=extra))


def test_a_table_in_another_part_of_a_split_file(tmp_path):
    changed_gguf(tmp_path, split_max_tensors=1)
    assert_right(next(tmp_path.glob("*-00001-of-*.gguf")))


def test_a_ratio_of_zero_is_dense_attention(tmp_path):
    dense = logits(changed_gguf(tmp_path, {"attention.compress_ratios": [0, 0]}))
    assert np.array_equal(dense, logits(changed_gguf(tmp_path, {"attention.indexer.top_k": 40})))


@pytest.mark.parametrize("path", [MODELS[NAME], GGUFS[NAME]])
def test_the_table_stays_in_its_files_even_when_the_rest_is_quantized(path):
    model = open_model(path)
    table = model.weights["blk.0.ple_table.weight"]
    assert table in Plan.of(trace(model, CONTEXT), "q4_0").tables
    assert len(table.extents) == (CONFIG["split_ngram_parts"] if path.is_dir() else 1)


@pytest.mark.parametrize("spelling", ["full_attention", "indexed_attention", "qwen_sparse_attention"])
def test_the_previews_config(tmp_path, spelling):
    """These are the keys of Qwen3.8-Flash-Next that the tiny model lacks."""
    head = {"hybrid": True, "layer_types": ["full_attention"], "mtp_use_hidden_state_from_layer": None}
    text = CONFIG | {
        "model_type": "qwen4_exp_text",
        "layer_types": ["linear_attention", spelling],
        "attention_bias": False,
        "hidden_act": "silu",
        "mamba_ssm_dtype": "float32",
        "mtp": head,
        "mtp_use_dedicated_embeddings": False,
        "pad_token_id": None,
        "partial_rotary_factor": 0.25,
        "tie_word_embeddings": False,
    }
    assert_right(edited_folder(tmp_path, NAME, model_type="qwen4_exp", text_config=text))


def test_of_several_end_tokens_the_first_ends_an_ngram(tmp_path):
    assert_right(changed_folder(tmp_path, eos_token_id=[CONFIG["eos_token_id"], 2]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ple.head_vocab_sizes": [53, 59, 61, 68]}, "do not lie within its 240 rows"),
        ({"ple.head_vocab_sizes": [53, 0, 61, 67]}, "do not lie within"),
        ({"ple.head_offsets": [0, 53]}, r"ple.head_offsets has shape \(2,\)"),
        ({"ple.layers": [0, 1]}, "has 2 entries, and needs 1"),
        ({"attention.indexer.top_k": 10}, "not whole blocks of 4"),
    ],
)
def test_keys_that_do_not_fit_are_refused(tmp_path, changes, message):
    with pytest.raises(ModelError, match=message):
        logits(changed_gguf(tmp_path, changes))


def test_a_gguf_without_its_table_is_refused(tmp_path):
    with pytest.raises(UnsupportedError, match="lacks its n-gram table"):
        open_model(changed_gguf(tmp_path, without=[f"{TABLE}.weight"]))


@pytest.mark.parametrize("shard", [0, 5, 11])
def test_a_missing_shard_is_refused(tmp_path, shard):
    folder = changed_folder(tmp_path)
    edit_header(
        folder / "model.safetensors",
        lambda header: header.pop(next(name for name in header if f"shard_{shard}." in name)),
    )
    with pytest.raises(ModelError, match=r"ple_table|do not lie within"):
        logits(folder)


def test_a_gguf_that_names_no_template_or_pre_tokenizer_has_those_of_qwen35():
    tokenizer = byte_level(["<s>", "</s>", *CHATML.split()], "qwen4exp")
    assert opened("qwen4exp", tokenizer).source == opened("qwen35", tokenizer).source
    assert recognize("qwen4exp", ()) == "qwen35"


def test_ngrams_are_hashed_in_whole_integers():
    multipliers, end = (23_703_573_157_769, 20_109_073_645_365, 8_052_911_324_071, (1 << 57) + 1), 3
    sizes, offsets = (101, 103, 107), (0, 101, 204)
    found = embed_ngrams(Weight.of("table", np.arange(311)[:, None]), Hashing(multipliers, offsets, sizes, end), 40)
    expected = []
    for token in range(40):  # each is at the position of its own id
        earlier = [token - age if token - age > (end if token > end else -1) else end for age in (1, 2, 3)]
        hashed, row = token * multipliers[0], []
        for other, multiplier, size, offset in zip(earlier, multipliers[1:], sizes, offsets, strict=True):
            hashed ^= other * multiplier
            row.append(hashed % size + offset)
        expected.append(row)
    assert run(found, 40).tolist() == reference.evaluate(found, range(40)).tolist() == expected


def test_a_guess_has_the_ngrams_and_the_blocks_of_its_own_path():
    with closing(Stepping(NAME, None)) as model:
        test_same_bits.test_a_tree_and_each_of_its_paths(model, np.random.default_rng(0), 30)


def test_a_hash_that_would_overflow_is_refused():
    with pytest.raises(ModelError, match="overflow"):
        embed_ngrams(Weight.of("table", np.ones((5, 1))), Hashing((1, 1 << 60), (0,), (5,), 0), 40)


@pytest.mark.parametrize("kind", KINDS)
def test_its_head_gives_the_logits_of_transformers(kind):
    model = open_model(HEADS / NAME / kind)
    assert_guesses(NAME, model, own_head(model))


@pytest.mark.slow
def test_its_head_leaves_the_output_alone(monkeypatch):
    draft_eagerly(monkeypatch)
    assert_same_outputs(*with_head(HEADS / NAME))


def test_its_head_as_a_sidecar():
    model = open_model(HEADS / NAME / "model.gguf")
    assert_guesses(NAME, model, open_draft(HEADS / f"mtp-{NAME}.gguf", model))


@pytest.mark.parametrize("path", [MODELS[NAME], GGUFS[NAME]])
def test_a_file_without_a_head_has_none(path):
    assert own_head(open_model(path)) is None
