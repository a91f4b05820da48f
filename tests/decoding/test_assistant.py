"""Gemma 4's assistant: its logits are transformers', in NumPy and in the engine, and it changes no output."""

import shutil
from functools import partial

import numpy as np
import pytest

import canter
from canter.engine import Draft
from canter.errors import ModelError
from canter.graph import reference
from canter.graph.ops import Attention
from canter.lookahead.borrowing_head import BorrowingHead
from canter.lookahead.drafter import Drafter
from canter.lookahead.trees import tree_of
from canter.models import open_draft, open_model, trace
from canter.runtime import Plan
from tests.decoding.test_draft_networks import assert_same_outputs, draft_of, eager  # noqa: F401
from tests.engine.driving import engine_of, job, run
from tests.tiny import CONTEXT, GGUFS, MODELS, TOKENS, mean_kl
from tests.tiny.heads import FIRST_GUESSES, HEAD_TOKENS, HEADS, expected_guesses

FOLDER, SIDECAR = HEADS / "gemma4-assistant", HEADS / "mtp-gemma4.gguf"


def opened(target=MODELS["gemma4"], draft=FOLDER):
    model = open_model(target)
    head = open_draft(draft, model)
    return trace(model, CONTEXT, head), head.trace(CONTEXT)


def meaning(model, head, text, later):
    """The logits of a first guess after each token of `text` but the first, and then of the guesses after `later`."""
    layers = [tensor for tensor in model.tensors if type(tensor.op) is Attention and tensor.op.name]
    kept = {
        each.op.name: reference.kept(each.op, *(reference.evaluate(used, text) for used in each.inputs[1:]))
        for each in layers
    }
    tokens, hidden = list(text), np.roll(reference.evaluate(model.outputs["features"], text), 1, axis=0)
    rows = [*reference.evaluate(head.outputs["logits"], tokens, hidden=hidden, **kept)[1:]]
    for token in later:
        hidden[-1] = reference.evaluate(head.outputs["hidden"], tokens, hidden=hidden, **kept)[-1]
        tokens[-1] = token
        rows.append(reference.evaluate(head.outputs["logits"], tokens, hidden=hidden, **kept)[-1])
    return np.array(rows)


@pytest.mark.parametrize(("target", "draft"), [(MODELS["gemma4"], FOLDER), (GGUFS["gemma4"], SIDECAR)])
def test_first_and_later_guesses_are_those_of_transformers(target, draft):
    actual = meaning(*opened(target, draft), HEAD_TOKENS[: FIRST_GUESSES + 1], HEAD_TOKENS[FIRST_GUESSES + 1 :])
    for rows in (slice(FIRST_GUESSES), slice(FIRST_GUESSES, None)):
        assert mean_kl(expected_guesses("gemma4-assistant")[rows], actual[rows]) < 1e-4


class Asking(Drafter):
    """It notes the logits of two guesses in each step. Its trees are right, but only off their first branch."""

    follows = True

    def __init__(self, answer, seen, network):
        self._answer, self._seen, self._network = answer, seen, network

    def propose(self, sequences, rows, spare):
        for path in ((), (7,)):
            self._network.predict(dict.fromkeys(sequences, path))
            logits = self._network._guesser.runner.outputs["logits"][: len(sequences)].copy()
            self._seen += [(list(each.tokens), path, row) for each, row in zip(sequences, logits, strict=True)]
        coming = [tuple(self._answer[len(each.tokens) :][: min(2, each.guess_depth())]) for each in sequences]
        return [tree_of([(5,), right[:1], right] if right else []) for right in coming]

    def observe(self, sequence, tree, choices, path):
        pass

    def follow(self, progress):
        self._network.follow(progress)


def test_the_engine_gives_it_the_right_features_keys_and_positions():
    (model, head), seen, prompt = opened(), [], TOKENS[:28]
    with engine_of(model) as engine:
        [plain] = run(engine, job(prompt, 24))
    draft = Draft(plan=Plan.of(head), context=CONTEXT, drafter=partial(Asking, [*prompt, *plain.ids], seen))
    with engine_of(model, lookahead=draft) as engine:
        heard = run(engine, job(prompt, 24), job([*prompt, *plain.ids[:2]], 22))
    assert heard[0].ids == plain.ids and heard[0].usage.tokens_per_step > 2 and len(seen) > 24
    expected = [meaning(model, head, text, path)[-1] for text, path, _ in seen]
    assert mean_kl(expected, [logits for _, _, logits in seen]) < 1e-4


@pytest.mark.slow
@pytest.mark.usefixtures("eager")
def test_it_leaves_the_output_alone():
    model, head = opened()
    assert_same_outputs(model, draft_of(head))


def test_a_prompt_still_skips_the_layers_that_share_keys():
    plain, with_head = (Plan.of(graph) for graph in (trace(open_model(MODELS["gemma4"]), CONTEXT), opened()[0]))
    assert [stage.narrow for stage in with_head.stages] == [stage.narrow for stage in plain.stages]


@pytest.mark.usefixtures("eager")
def test_it_is_named_as_the_draft_or_found_beside_its_model(tmp_path, monkeypatch):
    path = shutil.copy(GGUFS["gemma4"], tmp_path / "gemma4.gguf")
    shutil.copy(SIDECAR, tmp_path)
    results, runs, predict = [], [], BorrowingHead.predict
    monkeypatch.setattr(BorrowingHead, "predict", lambda self, paths: runs.append(1) or predict(self, paths))
    for draft in ("none", "auto", FOLDER):
        with canter.load(path, threads=1, draft=draft) as llm:
            results.append(llm.generate("The", max_tokens=30, seed=1, logprobs=0, ignore_eos=True))
        assert bool(runs) == (draft != "none")
        runs.clear()
    assert len({(*result.tokens, *result.logprobs) for result in results}) == 1


@pytest.mark.parametrize(("target", "match"), [("gemma4-unified", "none like it"), ("gemma3", "another architecture")])
def test_it_is_refused_for_a_model_whose_keys_it_cannot_read(target, match):
    with pytest.raises(ModelError, match=match):
        open_draft(FOLDER, open_model(MODELS[target]))
