"""Draft models and draft heads change how many steps an answer takes, and nothing else."""

import json
import shutil
import time
from functools import partial

import numpy as np
import pytest

import canter
from canter.engine import Draft
from canter.lookahead.auto import Auto
from canter.lookahead.head import DraftHead
from canter.lookahead.jacobi import JacobiSettings
from canter.lookahead.network import Network
from canter.models import open_model, own_head, trace
from canter.runtime import Plan
from tests.decoding.test_lookahead import outputs, play, varied_jobs
from tests.engine.driving import draft_eagerly, engine_of, graph_of, job, random_tokens, run
from tests.marks import slow_but
from tests.models.guessing import changed_folder
from tests.tiny import CONTEXT, HERE, MODELS, TOKENS, toy

HEADS = HERE.with_name("tiny-heads")


@pytest.fixture
def eager(monkeypatch):
    draft_eagerly(monkeypatch)


def draft_of(graph, quantize=None, context=CONTEXT):
    return Draft(plan=Plan.of(graph, quantize), context=context, drafter=partial(Auto, JacobiSettings()))


def with_head(path):
    model = open_model(path)
    head = own_head(model)
    return trace(model, CONTEXT, head), draft_of(head.trace(CONTEXT))


def assert_same_outputs(graph, draft):
    """Together and apart, cold and cached. Returns the tokens a step of those that ran apart."""
    with engine_of(graph) as engine:
        run(engine, *(expected := varied_jobs()))
    with engine_of(graph, lookahead=draft) as engine:
        run(engine, *(together := varied_jobs()))
        for each in (apart := varied_jobs()):
            run(engine, each)
        assert engine.load().bytes_held == 0
    assert outputs(together) == outputs(apart) == outputs(expected)
    assert all(each.listener.usage.guesses for each in apart[:3])
    return [each.listener.usage.tokens_per_step for each in apart]


@pytest.mark.parametrize("name", slow_but(["llama", "qwen35", "gemma3", "recurrentgemma", "phi3"], "llama", "qwen35"))
def test_a_model_that_drafts_for_itself_is_nearly_always_right_whatever_the_sampling(eager, name):
    greedy, sampled, penalized, *_ = assert_same_outputs(graph_of(name), draft_of(graph_of(name), "q8_0"))
    assert min(greedy, sampled) > 3 and penalized > 2.5  # without the same noise, the second would be under 2


@pytest.mark.slow
def test_a_draft_with_longrope_takes_its_long_factors_past_its_short_length(eager):
    graph = graph_of("phi3")
    with engine_of(graph, lookahead=draft_of(graph)) as engine:
        prompt = random_tokens(np.random.default_rng(0), engine.limits.short_length + 40)
        for length in len(prompt) - 45, len(prompt):  # the first crosses it, and leaves prefixes of both kinds
            assert run(engine, job(prompt[:length], 80))[0].usage.tokens_per_step > 3


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_a_draft_of_another_family_with_a_shorter_context_in_little_memory(eager, prefix_cache):
    draft = draft_of(graph_of("lfm2", 280), context=280)
    with engine_of("llama") as engine:
        run(engine, *(expected := varied_jobs()))
    with engine_of("llama", lookahead=draft, cache_memory=600 * 256, prefix_cache=prefix_cache) as engine:
        run(engine, *(actual := varied_jobs()))
        assert engine.load().preemptions > 0
    assert outputs(actual) == outputs(expected)


@pytest.mark.parametrize("name", slow_but(["qwen35", "qwen35moe", "glm-flash"], "qwen35"))
def test_a_head_leaves_the_output_alone(eager, name):
    assert_same_outputs(*with_head(HEADS / name))


@pytest.mark.parametrize("file", ["", "model.gguf"])
def test_a_trained_head_guesses_what_no_suffix_can(eager, file):
    def tokens_per_step(**options):
        with canter.load(toy.TOY / file, **options) as llm:
            results = [llm.generate(prompt, max_tokens=60, temperature=0) for prompt in toy.prompts(3)]
        assert [result.text for result in results] == [toy.continued(prompt, 60) for prompt in toy.prompts(3)]
        return min(result.usage.tokens_per_step for result in results)

    assert tokens_per_step(draft=None) < 1.2 and tokens_per_step() > 2.5


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_a_heads_beliefs_are_the_same_after_a_prefix_hit_and_after_preemption(eager, monkeypatch, prefix_cache):
    predict, seen, repeats = DraftHead.predict, {}, []

    def noting(self, paths):
        beliefs = predict(self, paths)
        for sequence, found in beliefs.items():
            text = (*sequence.tokens, None, *paths[sequence])
            repeats.append(text in seen)
            assert seen.setdefault(text, found) == found
        return beliefs

    monkeypatch.setattr(DraftHead, "predict", noting)
    graph, draft = with_head(toy.TOY)
    prompts = [toy.token_ids(prompt) for prompt in toy.prompts(6, length=40)]
    with engine_of(graph, lookahead=draft, prefix_cache=prefix_cache) as engine:
        for prompt in prompts * 2:
            [heard] = run(engine, job(prompt, 50))
        assert heard.usage.cached_tokens == 32 * prefix_cache and sum(repeats) > 100
        repeats.clear()

        def preempt():
            engine._scheduler.set_aside(interrupted.sequence)

        for prompt in prompts:
            interrupted = job(prompt, 50, each=lambda heard: len(heard.tokens) != 1 or engine.host.post(preempt))
            assert run(engine, interrupted)[0].ending == "length"
        assert sum(repeats) > 30


def test_a_head_sits_out_the_step_of_an_answer_that_resumes_with_all_but_its_last_token_cached(eager):
    graph, draft = with_head(HEADS / "glm-flash")
    prompt = random_tokens(np.random.default_rng(0), 32)
    with engine_of(graph, lookahead=draft) as engine:
        [expected] = run(engine, job(prompt, 20))

        def preempt():
            engine._scheduler.set_aside(interrupted.sequence)

        interrupted = job(prompt, 20, each=lambda heard: len(heard.tokens) != 1 or engine.host.post(preempt))
        assert run(engine, interrupted)[0].output == expected.output


def test_a_head_that_was_saved_with_a_sliding_window_reads_past_it(eager, tmp_path):
    folder = changed_folder(tmp_path, "specforge", layer_types=["sliding_attention"], sliding_window=16)
    results = []
    for draft in "none", folder:
        with canter.load(HEADS / "qwen3.gguf", draft=draft) as llm:
            results.append(llm.generate(TOKENS[:60], max_tokens=40, seed=1, ignore_eos=True).tokens)
    assert results[0] == results[1]


def test_a_large_output_matrix_is_cut_for_text_of_common_tokens(eager, monkeypatch):
    monkeypatch.setattr("canter.engine.drafts.LEAST_COMMON_TOKENS", 96)
    monkeypatch.setattr("canter.engine.drafts._OUTPUT_SHARE", 100)
    common, rare = (dict.fromkeys(banned, -np.inf) for banned in (range(96, 288), range(96)))
    with engine_of("llama", lookahead=draft_of(graph_of("llama"))) as engine:
        guesser = engine._stepper.drafter._drafting.network._guesser
        for prompt, bias, width in ([5], common, 96), ([200], rare, 288):
            [heard] = run(engine, job(prompt, 80, logit_bias=bias, temperature=1.0, repetition_penalty=1.1))
            assert heard.usage.tokens_per_step > 1.5 and guesser.runner.outputs["logits"].width == width


def test_a_draft_model_reuses_prefixes_within_a_salt(eager):
    prompt, rows = random_tokens(np.random.default_rng(0), 200), []
    with engine_of("llama", lookahead=draft_of(graph_of("llama"))) as engine:
        runner = engine._stepper.drafter._drafting.network._guesser.runner
        write = runner.write
        runner.write = lambda segments: (rows.extend(len(each.trunk) for each in segments), write(segments))
        longest = []
        for salt in b"", b"", b"other":
            run(engine, job(prompt, 20, salt=salt))
            longest.append(max(rows))
            rows.clear()
    assert longest[0] > 200 and longest[1] <= 32 and longest[2] > 200


class Timed(Network):
    """It takes so many steps' time for a run, and believes what `belief` says of a text."""

    def __init__(self, seconds, belief, clock):
        self.seconds, self.belief, self.clock, self.runs = seconds, belief, clock, 0

    def predict(self, paths):
        self.runs += 1
        self.clock[0] += self.seconds
        return {sequence: [(self.belief([*sequence.tokens, *path]), 0.9)] for sequence, path in paths.items()}

    def lag(self, sequence):
        return 1

    def follow(self, reads):
        pass

    def release(self, sequence):
        pass


def never_repeating(text):
    return len(text)


@pytest.mark.parametrize(
    ("seconds", "belief", "row", "speedup"),
    [
        (0.1, never_repeating, 0.05, 3.0),
        (0.1, lambda text: 0, 0.05, 0.97),  # always wrong, and sure of itself
        (1.5, never_repeating, 0.05, 0.97),  # slower than the model
        (0.1, never_repeating, 1.0, 0.97),  # rows are as dear as steps, as with many experts
    ],
)
def test_drafting_goes_deep_where_it_pays_and_otherwise_costs_little(monkeypatch, seconds, belief, row, speedup):
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    network = Timed(seconds, belief, clock := [0.0])
    _, rows = play(Auto(JacobiSettings(), network), [1, 2], never_repeating, lambda rows: 1 + row * (rows - 1), 4000)
    total = clock[0] + sum(1 + row * (count - 1) for count in rows)
    assert 4000 / total > speedup


def test_the_option_takes_a_model_a_head_or_nothing():
    def network(model, **options):
        with canter.load(model, **options) as llm:
            assert llm.generate("Once", max_tokens=40, seed=1).tokens == expected[model]
            drafter = llm.engine._stepper.drafter
            return type(drafter and drafter._drafting and drafter._drafting.network).__name__

    plain, headed, expected = MODELS["llama"], HEADS / "qwen35", {}
    for model in plain, headed:
        with canter.load(model, lookahead="off") as llm:
            expected[model] = llm.generate("Once", max_tokens=40, seed=1).tokens
    assert network(plain) == network(headed, draft=None) == network(headed, draft="none") == "NoneType"
    assert network(headed) == network(headed, draft=HEADS / "mtp-qwen35.gguf") == "DraftHead"
    assert network(plain, draft=MODELS["qwen2"]) == "DraftModel"


def test_a_vocabulary_that_does_not_fit_is_refused_by_name(tmp_path):
    draft = shutil.copytree(MODELS["llama"], tmp_path / "other")
    saved = json.loads((draft / "tokenizer.json").read_text(encoding="utf-8"))
    ids = saved["model"]["vocab"]
    saved["model"]["vocab"] = {piece: 153 - id if 3 <= id <= 150 else id for piece, id in ids.items()}
    (draft / "tokenizer.json").write_text(json.dumps(saved), encoding="utf-8")
    with pytest.raises(
        canter.ModelError, match=r"vocabulary of the draft other does not fit that of llama: token \d+ is"
    ):
        canter.load(MODELS["llama"], draft=draft)
