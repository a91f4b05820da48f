"""LoRA adapters: PEFT's logits, the same bits whatever the load, and a refusal for all that cannot be applied."""

import json
import shutil
from contextlib import closing

import numpy as np
import pytest

import canter
from canter.api.protocol import Completion, Request
from canter.checkpoint.adapters import open_adapter
from canter.errors import ModelError, RequestError, UnsupportedError
from canter.graph.adapters import LowRank, terms_of
from canter.graph.reference import evaluate
from canter.models import open_model, trace
from canter.models.adapters import with_adapters
from canter.models.families.qwen35 import BY_VALUE_HEAD
from canter.runtime import Plan
from canter.runtime.rewrite import add_adapters
from tests.tiny import CONTEXT, GGUFS, HERE, MODELS, TOKENS, expected_logits, mean_kl

ADAPTERS = HERE.with_name("tiny-adapters")
BOTH = {"every": ADAPTERS / "llama", "patterns": ADAPTERS / "llama-patterns"}
Q = "base_model.model.model.layers.0.self_attn.q_proj"


def peft_logits(adapter):
    return np.load(ADAPTERS / adapter / "logits.npy").astype(np.float32)


def adapted(model, adapter):
    return with_adapters(open_model(model), [open_adapter(adapter)])


def reference_logits(model, count):
    graph = add_adapters(trace(model, CONTEXT))
    return evaluate(graph.outputs["logits"], TOKENS[:count], adapters=np.ones(count))


def write_adapter(folder, tensors, **config):
    header, data = {}, b""
    for name, values in tensors.items():
        values = np.asarray(values, "<f4")
        header[name] = {"dtype": "F32", "shape": values.shape, "data_offsets": [len(data), len(data) + values.nbytes]}
        data += values.tobytes()
    text = json.dumps(header).encode()
    (folder / "adapter_model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2} | config))
    return folder


def pair(module, outputs, inputs, value=1.0):
    return {f"{module}.lora_A.weight": np.full((2, inputs), value), f"{module}.lora_B.weight": np.ones((outputs, 2))}


@pytest.fixture(scope="module")
def llm():
    with canter.load(MODELS["llama"], adapters=BOTH, threads=2) as loaded:
        yield loaded


@pytest.mark.parametrize(
    ("model", "adapter"),
    [
        *(
            (files[name], f"{name}{file}")
            for name in ("llama", "phi3", "qwen35")
            for files in (MODELS, GGUFS)
            for file in ("", "/adapter.gguf")
        ),
        (GGUFS["llama"], "llama-patterns"),
        (MODELS["gpt2"], "gpt2"),
        (GGUFS["gpt2"], "gpt2"),
    ],
)
def test_either_kind_of_adapter_means_what_peft_does_on_either_kind_of_model(model, adapter):
    expected = peft_logits(adapter.partition("/")[0])
    assert mean_kl(expected, reference_logits(adapted(model, ADAPTERS / adapter), len(expected))) < 1e-5


@pytest.mark.parametrize("name", BOTH)
def test_the_kernels_give_pefts_logits(llm, name):
    expected = peft_logits(BOTH[name].name)
    assert mean_kl(expected, expected_logits("llama")[: len(expected)]) > 0.01
    assert mean_kl(expected, llm.logits(TOKENS[: len(expected)], adapter=name)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["phi3", "gpt2", "qwen35"])
def test_the_kernels_give_pefts_logits_in_other_families(name):
    expected = peft_logits(name)
    with canter.load(MODELS[name], adapters={name: ADAPTERS / name}) as loaded:
        assert mean_kl(expected, loaded.logits(TOKENS[: len(expected)], adapter=name)) < 1e-4


@pytest.mark.parametrize("quantize", [None, pytest.param("q8_0", marks=pytest.mark.slow)])
def test_other_adapters_in_the_model_change_no_bit(quantize):
    def logits(adapters, *names):
        with canter.load(MODELS["llama"], adapters=adapters, quantize=quantize, threads=1) as loaded:
            return [loaded.logits(TOKENS, adapter=name) for name in names]

    plain, every = logits(dict(reversed(BOTH.items())), None, "every")
    assert plain.tobytes() == logits({}, None)[0].tobytes()
    assert every.tobytes() == logits({"every": BOTH["every"]}, "every")[0].tobytes()
    expected = peft_logits("llama")
    assert mean_kl(expected, every[: len(expected)]) < 5e-3


def answers(llm, names, **options):
    options |= {"max_tokens": 24, "temperature": 0, "logprobs": 5, "ignore_eos": True}
    return llm.results([llm.prepare(Request(Completion(TOKENS), options | {"adapter": name})) for name in names])


def scores(result):
    return repr((result.tokens, result.logprobs, result.top_logprobs))


def test_a_mixed_batch_with_guesses_has_the_bits_of_each_request_alone():
    names = ["patterns", None, "every", "patterns"]
    with canter.load(MODELS["llama"], adapters=BOTH, lookahead="off", prefix_cache=False, threads=1) as alone:
        expected = [scores(answers(alone, [name])[0]) for name in names]
    with canter.load(MODELS["llama"], adapters=BOTH, lookahead="jacobi", threads=3) as together:
        assert list(map(scores, answers(together, names))) == expected
    assert len(set(expected)) == 3


def test_adapters_share_no_prefix(llm):
    names = [None, "every", "patterns", "every", None]
    cached = [answers(llm, [name], cache_salt="prefixes")[0].usage.cached_tokens for name in names]
    assert cached == [0, 0, 0, 32, 32]


def test_an_unknown_adapter_is_refused_with_the_known_ones(llm):
    with pytest.raises(RequestError, match="no adapter 'other'; the model has every, patterns"):
        llm.generate("Hi", adapter="other")
    with closing(llm.stream("Hi", adapter="every", max_tokens=1)) as chunks:
        assert list(chunks)[-1].finish_reason


def test_adapters_count_as_weights():
    plain, tuned = open_model(MODELS["llama"]), adapted(MODELS["llama"], BOTH["every"])
    numbers = sum(half.rows * half.columns for each in open_adapter(BOTH["every"]).pairs.values() for half in each[:2])
    before, after = (Plan.of(trace(model, CONTEXT)).footprint.weight_bytes for model in (plain, tuned))
    assert after - before == 2 * numbers


def test_small_and_large_numbers_keep_their_precision():
    down, up = (np.random.default_rng(0).normal(0, size, (8, 8)).astype(np.float32) for size in (1e-9, 1e7))
    term = LowRank.of(down, up, 3)
    np.testing.assert_allclose(term.factor * (term.up.astype(float) @ term.down), 3 * up @ down, atol=3e-4)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"use_dora": True}, r"use_dora \(DoRA\)"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"lora_bias": True}, "lora_bias"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"alora_invocation_tokens": [5]}, "activated LoRA"),
        ({"a_future_variant": {"on": 1}}, "a_future_variant"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"r": 7}, "the rank 7, but its tensors have 2"),
        ({"alpha_pattern": {"(": 1}}, "invalid pattern"),
    ],
)
def test_a_variant_is_refused_by_name(tmp_path, change, cause):
    config = shutil.copytree(BOTH["every"], tmp_path / "adapter") / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises((ModelError, UnsupportedError), match=cause):
        open_adapter(config.parent)


@pytest.mark.parametrize(
    ("name", "tensors", "cause"),
    [
        ("llama", {}, "holds no weights"),
        ("llama", {f"{Q}.lora_A.weight": np.ones((2, 64))}, "lacks the tensor .*lora_B"),
        ("llama", pair(Q, 64, 64) | {f"{Q}.base_layer.bias": np.ones(64)}, "q_proj.base_layer.bias"),
        ("llama", {"model.embed_tokens.lora_embedding_A": np.ones((2, 288))}, "adapts the embeddings"),
        ("llama", pair(Q, 8, 8), r"not an adapter of llama: .*q_proj.weight is \(8, 8\)"),
        ("llama", pair(Q.replace("0", "9"), 64, 64), "layers.9.self_attn.q_proj"),
        ("llama", pair(Q, 64, 64, np.nan), "not finite"),
        ("gemma3", pair("vision_tower.encoder.layers.0.self_attn.q_proj", 8, 8), "vision_tower"),
        ("olmoe", pair("model.layers.0.mlp.experts.0.up_proj", 32, 32), "ffn_up_exps"),
    ],
)
def test_tensors_that_cannot_be_applied_are_refused(tmp_path, name, tensors, cause):
    with pytest.raises((ModelError, UnsupportedError), match=cause):
        adapted(MODELS[name], write_adapter(tmp_path, tensors))


def test_the_output_matrix_that_peft_saves_must_be_the_models_own(tmp_path):
    weights = open_model(MODELS["llama"]).weights
    matrix = weights.get("output.weight", weights["token_embd.weight"]).values().copy()
    tensors = pair("lm_head", *matrix.shape) | {"lm_head.base_layer.weight": matrix}
    assert adapted(GGUFS["llama"], write_adapter(tmp_path, tensors))
    matrix[-1] *= 1.1
    with pytest.raises(UnsupportedError, match="replaces lm_head"):
        adapted(GGUFS["llama"], write_adapter(tmp_path, tensors))


def test_the_wrong_kind_of_file_is_refused():
    with pytest.raises(ModelError, match="is not an adapter"):
        open_adapter(GGUFS["llama"])
    with pytest.raises(ModelError, match="no adapter_config"):
        open_adapter(MODELS["llama"])
    with pytest.raises(ModelError, match="for the architecture phi3, not llama"):
        adapted(MODELS["llama"], ADAPTERS / "phi3" / "adapter.gguf")


def test_heads_of_an_unknown_order_are_refused(tmp_path):
    queries = next(each for name, each in open_model(MODELS["nemotron-h"]).weights.items() if "attn_q." in name)
    write_adapter(tmp_path, pair(queries.name.removesuffix(".weight"), *queries.shape))
    assert adapted(MODELS["nemotron-h"], tmp_path)
    with pytest.raises(UnsupportedError, match="another order; convert it"):
        adapted(GGUFS["nemotron-h"], tmp_path)


@pytest.mark.parametrize("name", GGUFS)
def test_both_kinds_of_file_give_the_same_matrices_but_for_those_listed(name):
    """An adapter of one kind of file is applied to a model of the other."""
    folder, file = open_model(MODELS[name]), open_model(GGUFS[name])
    different = {
        key.split(".")[-2]
        for key, weight in folder.weights.items()
        if len(weight.shape) == 2 and key in file.weights and "conv1d" not in key
        if not np.allclose(weight.values(), file.weights[key].values(), rtol=0.01, atol=1e-4)
    }
    architecture = file.family.architecture
    reordered = dict.fromkeys(["qwen35", "qwen35moe", "qwen4exp"], BY_VALUE_HEAD) | {"nemotron_h": ["attn_q", "attn_k"]}
    assert different <= set(reordered.get(architecture, ()))  # any other family would need a `reorder_adapter`


@pytest.mark.parametrize("name", [name for name in GGUFS if not name.startswith("nemotron")])
def test_every_family_finds_a_peft_folders_matrix_in_its_gguf(tmp_path, name):
    weights = open_model(MODELS[name]).weights
    key = next(key for key in weights if key.endswith("attn_output.weight"))
    write_adapter(tmp_path, pair(weights[key].name.removesuffix(".weight"), *weights[key].shape))
    assert [each for each, weight in adapted(GGUFS[name], tmp_path).weights.items() if terms_of(weight)] == [key]
