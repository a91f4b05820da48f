"""A wrong draft head fails in silence, so each is held to llama.cpp's logits, for first and later guesses."""

import re
from contextlib import closing
from dataclasses import replace

import gguf
import numpy as np
import pytest

from canter import load_tokenizer
from canter.checkpoint.safetensors_file import read_folder
from canter.devices.cpu import Device
from canter.errors import CanterError, ModelError, UnsupportedError
from canter.graph import reference
from canter.graph.batch import Pages, Segment, Slot, Tree
from canter.graph.state import StateLayout
from canter.models import Model, open_draft, open_model, own_head, trace
from canter.models.heads.head import shared_matrices
from canter.models.heads.layer_inputs import layer_inputs
from canter.models.scope import Scope
from canter.quant import FORMATS, Weight
from canter.runtime import Plan, Program, Runner, State, WeightStore
from tests.checkpoint.editing import edit_header
from tests.engine.driving import EVERY_OP
from tests.models.guessing import changed_folder, changed_gguf, head_logits, stored_rows
from tests.tiny import CONTEXT, GGUFS, MODELS, VOCABULARY, mean_kl, toy
from tests.tiny.heads import FIRST_GUESSES, HEAD_TOKENS, HEADS, LATER_GUESSES, expected_guesses

LIMIT = 1e-4
MTP = ["qwen35", "qwen35moe", "glm-flash"]
EAGLES = ["specforge", "speculators"]
EAGLE_TARGET = HEADS / "qwen3.gguf"
KINDS = ["", "model.gguf"]


def assert_guesses(name, model, head):
    expected, actual = expected_guesses(name), head_logits(model, head, HEAD_TOKENS, LATER_GUESSES)
    if head.tokens is not None:
        expected = expected[:, head.tokens]
    for rows in (slice(FIRST_GUESSES), slice(FIRST_GUESSES, None)):
        assert mean_kl(expected[rows], actual[rows]) < LIMIT


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", MTP)
def test_a_models_own_head(name, kind):
    model = open_model(HEADS / name / kind)
    assert_guesses(name, model, own_head(model))


@pytest.mark.parametrize("kind", KINDS)
def test_a_sidecar_named_as_the_draft(kind):
    model = open_model(HEADS / "qwen35" / kind)
    assert_guesses("qwen35", model, open_draft(HEADS / "mtp-qwen35.gguf", model))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", EAGLES)
def test_eagle3(name, kind):
    model = open_model(EAGLE_TARGET)
    head = open_draft(HEADS / name / kind, model)
    assert head.tokens.tolist() == np.flatnonzero(np.isfinite(expected_guesses(name)[0])).tolist()
    assert_guesses(name, model, head)


def test_specforge_numbers_layers_by_their_outputs(tmp_path):
    model = open_model(EAGLE_TARGET)
    nested = {"eagle_aux_hidden_state_layer_ids": [-1 + number for number in (2, 4, 5)]}
    assert_guesses("specforge", model, open_draft(changed_folder(tmp_path, "specforge", eagle_config=nested), model))


def test_eagle31_normalizes_each_layers_input_and_its_own_output(tmp_path):
    """llama.cpp lacks this variant, so it is held to its definition. Three stored norms stand in for its own."""
    folder = changed_folder(tmp_path, "specforge", fc_norm=True, norm_output=True)
    stand_ins = ["norm.weight", "midlayer.hidden_norm.weight", "midlayer.input_layernorm.weight"]
    copies = {f"fc_norm.{index}.weight": name for index, name in enumerate(stand_ins)}
    edit_header(
        folder / "model.safetensors", lambda header: header.update({new: header[copies[new]] for new in copies})
    )
    model, stored = open_model(EAGLE_TARGET), read_folder(folder, lambda name: name.endswith("weight"))
    head, inputs = open_draft(folder, model), inputs_of(model)

    parts = [reference.evaluate(inputs[layer], HEAD_TOKENS) for layer in (2, 4, 5)]
    normed = np.hstack([part / np.sqrt(np.square(part).mean(1, keepdims=True) + 1e-5) for part in parts])
    features = (normed * np.hstack([stored[name].values() for name in stand_ins])) @ stored["fc.weight"].values().T
    traced = trace(model, CONTEXT, head).outputs["features"]
    np.testing.assert_allclose(reference.evaluate(traced, HEAD_TOKENS), features, atol=1e-5)
    found = {
        name: reference.evaluate(each, HEAD_TOKENS, hidden=features)
        for name, each in head.trace(CONTEXT).outputs.items()
    }
    np.testing.assert_allclose(found["hidden"] @ stored["lm_head.weight"].values().T, found["logits"], atol=1e-5)


def inputs_of(model):
    return layer_inputs(model, model.family.forward(Scope(model.weights), model.config))


@pytest.mark.parametrize("name", [*EVERY_OP, "gemma3", "gpt2", "lfm2", "olmoe"])
def test_a_layers_input_is_what_the_layers_before_it_leave(name):
    model = open_model(MODELS[name])
    first_layer = replace(model, config=replace(model.config, layers=model.config.layers[:1]))
    inputs = inputs_of(model)
    assert len(set(inputs)) == len(model.config.layers) + 1
    assert np.array_equal(*(reference.evaluate(x, HEAD_TOKENS) for x in (inputs[1], inputs_of(first_layer)[-1])))


# Ollama's converter renames these parts of a tensor's name, and leaves the rest of a head's as they are.
OLLAMA_NAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    r"self_attn\.o_proj": "attn_output",
    r"self_attn\.(\w)_proj": r"attn_\1",
    r"self_attn\.(\w)_norm": r"attn_\1_norm",
    r"mlp\.gate\.": "ffn_gate_inp.",
    r"mlp\.shared_expert\.(\w+)_proj": r"ffn_\1_shexp",
    r"mlp\.shared_expert_gate": "ffn_gate_inp_shexp",
    r"mlp\.(\w+)_proj": r"ffn_\1",
}


@pytest.mark.parametrize("added", [0, 1])
@pytest.mark.parametrize("name", ["qwen35", "qwen35moe"])
def test_ollamas_names(tmp_path, name, added):
    extra = {}
    for stored, weight in read_folder(HEADS / name, lambda stored: stored.startswith("mtp.")).items():
        for pattern, replacement in OLLAMA_NAMES.items():
            stored = re.sub(pattern, replacement, stored)
        extra[stored] = stored_rows(Weight.of(stored, weight.values() + added * stored.endswith("_norm.weight")))
    keys = {
        f"{name}.block_count": 2,
        f"{name}.nextn_predict_layers": 0,
        f"{name}.attention.recurrent_layers": [True, False],
    }
    model = open_model(changed_gguf(tmp_path / "blob", HEADS / name / "model.gguf", keys, r"^blk\.2\.", extra))
    assert_guesses(name, model, own_head(model))


def model_and_head(name):
    model = open_model(EAGLE_TARGET if name in EAGLES else HEADS / name)
    return model, open_draft(HEADS / name, model) if name in EAGLES else own_head(model)


def run(graph, store, tokens, quantize=None, **supplied):
    """The outputs of the compiled graph, of which the last three rows are wanted."""
    plan = Plan.of(graph, quantize)
    state = State(plan.state, [1] * len(plan.state.windows) + [2, 0], store)
    runner = Runner(Program(plan, store, state, context=32, max_rows=32))
    for name, rows in supplied.items():
        runner.inputs[name].write(rows)
    slots = [Slot(1)] * (len(tokens) + 1) if plan.state.slot_bytes else []
    runner.run([Segment(0, tokens, Tree(), 3, (Pages(0, (0,)),) * len(plan.state.windows), slots)])
    return {name: port[: len(tokens) if name == "features" else 3].copy() for name, port in runner.outputs.items()}


@pytest.mark.parametrize("name", ["qwen35", *(pytest.param(name, marks=pytest.mark.slow) for name in MTP[1:] + EAGLES)])
def test_on_the_compiled_kernels(name):
    model, head = model_and_head(name)
    with closing(Device(1)) as device:
        store, tokens = WeightStore(device), HEAD_TOKENS[: FIRST_GUESSES + 1]
        plain, featured = (run(trace(model, 32, each), store, tokens[:-1]) for each in (None, head))
        guessed = run(head.trace(32), store, tokens[1:], hidden=featured["features"])
        later = run(
            head.trace(32),
            store,
            HEAD_TOKENS[1 : len(tokens) + 1],
            hidden=np.r_[featured["features"], guessed["hidden"][-1:]],
        )
    assert list(plain) == ["logits"] and plain["logits"].tobytes() == featured["logits"].tobytes()
    expected = expected_guesses(name)[FIRST_GUESSES - 2 : FIRST_GUESSES + 1]
    assert mean_kl(expected if head.tokens is None else expected[:, head.tokens], later["logits"]) < LIMIT


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen35", "speculators"])
def test_features_change_no_bit_of_quantized_logits(name):
    model, head = model_and_head(name)
    with closing(Device(1)) as device:
        store = WeightStore(device)
        plain, featured = (run(trace(model, 32, each), store, HEAD_TOKENS, "q8_0") for each in (None, head))
    assert plain["logits"].tobytes() == featured["logits"].tobytes()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", MTP)
def test_a_head_shares_the_large_matrices_and_keeps_only_keys_and_values(name, kind):
    model = open_model(HEADS / name / kind)
    head, embedding = own_head(model), model.weights["token_embd.weight"]
    assert head.weights["token_embd.weight"] is embedding
    assert head.weights["output.weight"] is model.weights.get("output.weight", embedding)
    assert head.tokens is None and StateLayout.of(head.trace(CONTEXT)).slot_bytes == 0


@pytest.mark.parametrize("format", ["BF16", "Q8_0", "Q4_0"])
def test_a_copy_in_another_format_is_shared_and_another_matrix_is_not(format):
    target, other = np.random.default_rng(0).normal(size=(2, VOCABULARY, 64)).astype(np.float32)
    shared = {"token_embd.weight": Weight.of("theirs", target)}
    for values, is_copy in ((target, True), (target + other / 2, False)):
        data = gguf.quantize(values, gguf.GGMLQuantizationType[format])
        own = Weight("own", FORMATS[format], values.shape, data.copy)
        assert shared_matrices({"output.weight": own}, shared)["output.weight"].name == ("theirs" if is_copy else "own")


@pytest.mark.parametrize("name", ["llama", "moonlight", "qwen35", "glm-flash"])
def test_a_model_without_a_head(name):
    assert own_head(open_model(MODELS[name])) is None and own_head(open_model(GGUFS[name])) is None


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda header: header.pop("mtp.fc.weight"), "lacks the tensor blk.0.nextn.eh_proj.weight"),
        (lambda header: header["mtp.fc.weight"].update(shape=[64, 32]), r"mtp.fc.weight has shape \(64, 32\)"),
        (lambda header: header["mtp.fc.weight"].update(dtype="F8_E5M2"), "F8_E5M2"),
        (lambda header: header.update({"mtp.more": header["mtp.norm.weight"]}), "no place for: mtp.more"),
    ],
)
def test_a_damaged_head_is_named_and_spares_its_model(tmp_path, edit, cause):
    edit_header((folder := changed_folder(tmp_path, "qwen35")) / "model.safetensors", edit)
    trace(model := open_model(folder), CONTEXT)
    with pytest.raises(CanterError, match=cause):
        own_head(model)


@pytest.mark.parametrize("path", [MODELS["llama"], HEADS / "qwen35" / "model.gguf"])
def test_a_whole_model_is_a_draft_model_even_if_it_has_a_head(path):
    assert isinstance(open_draft(path, open_model(HEADS / "qwen35")), Model)


@pytest.mark.parametrize(
    ("draft", "target", "cause"),
    [
        ("mtp-qwen35.gguf", MODELS["llama"], "mtp-qwen35 is a draft head for another architecture than that of llama"),
        ("mtp-qwen35.gguf", HEADS / "qwen35moe", "mtp-qwen35 cannot draft for qwen35moe: .*ffn_gate_inp"),
        ("specforge", MODELS["qwen3"], r"specforge cannot draft for qwen3: it reads the layers \[2, 1, -1\]"),
        ("speculators/model.gguf", MODELS["llama"], "width 32, not 64"),
    ],
)
def test_a_head_for_another_model_is_refused(draft, target, cause):
    with pytest.raises(ModelError, match=cause):
        open_draft(HEADS / draft, open_model(target))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"vocab_size": 32_000}, "a vocabulary of 32,000 tokens, not 288"),
        ({"num_hidden_layers": 2}, "it has 2 layers"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 2]}, "fc.weight has shape"),
        ({"eagle_aux_hidden_state_layer_ids": [1] * 999}, "from 1 to 16 layers"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state"),
        ({"architectures": ["DFlashDraftModel"]}, "specforge is a DFlash or DSpark draft"),
        ({"speculators_model_type": "dspark"}, "specforge is a DFlash or DSpark draft"),
    ],
)
def test_an_eagle_that_cannot_run_is_refused(tmp_path, changes, cause):
    with pytest.raises(CanterError, match=cause):
        open_draft(changed_folder(tmp_path, "specforge", **changes), open_model(EAGLE_TARGET))


@pytest.mark.parametrize("token", [-1, 1, VOCABULARY, 1 << 40])
def test_guessed_tokens_must_be_the_models(tmp_path, token):
    listed = {"d2t": (np.r_[token, 1:96].astype("<i8"), "I64")}
    path = changed_gguf(tmp_path / "head.gguf", HEADS / "specforge" / "model.gguf", without="d2t", extra=listed)
    with pytest.raises(ModelError, match="d2t does not list distinct tokens"):
        open_draft(path, open_model(EAGLE_TARGET))


def test_a_dflash_gguf_is_refused(tmp_path):
    path = changed_gguf(tmp_path / "block.gguf", GGUFS["qwen3"], {"general.architecture": "dflash"})
    with pytest.raises(UnsupportedError, match="block is a DFlash or DSpark draft"):
        open_draft(path, open_model(EAGLE_TARGET))


@pytest.mark.parametrize("path", [HEADS / "mtp-qwen35.gguf", HEADS / "specforge", HEADS / "speculators" / "model.gguf"])
def test_a_head_is_no_model(path):
    with pytest.raises(CanterError):
        trace(open_model(path), CONTEXT)


@pytest.mark.parametrize("kind", KINDS)
def test_a_trained_head_guesses_its_models_next_two_tokens(kind):
    model = open_model(toy.TOY / kind)
    head, hits = own_head(model), []
    for count, prompt in enumerate(toy.prompts(10, seed=-1)):
        tokens = toy.token_ids(prompt + toy.continued(prompt, 2 + 5 * count))
        chosen = reference.logits(trace(model, CONTEXT), tokens).argmax(-1)
        assert chosen[len(prompt) - 1 : -1].tolist() == tokens[len(prompt) :]
        hits.append(head_logits(model, head, tokens, later=1).argmax(-1)[-2:] == chosen[-2:])
    assert np.mean(hits, axis=0).min() >= 0.9


def test_no_pair_of_the_toys_words_comes_twice_in_an_answer():
    [text] = toy.prompts(1, CONTEXT)
    assert len({text[index : index + 2] for index in range(CONTEXT - 1)}) == CONTEXT - 1
    assert load_tokenizer(toy.TOY).encode(text) == toy.token_ids(text)
