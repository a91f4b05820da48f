"""Tiny models on the GPU: their meaning, the same bits, and the sampler."""

from contextlib import closing

import numpy as np
import pytest

from canter.devices import cuda
from canter.graph import ops, reference
from canter.graph.batch import Tree
from canter.lookahead.trees import paths_of, tree_of
from tests.cuda.running import BUDGET, backwards, gpu_engine
from tests.decoding import test_sampling
from tests.engine import test_same_bits
from tests.engine.driving import Scripted, Stepping, graph_of, job, random_tokens, run
from tests.kernels.running import given
from tests.marks import slow_but
from tests.tiny import CONTEXT, MODELS, TOKENS, mean_kl

CASES = [(name, quantize) for name in MODELS for quantize in (None, "q4_0")]


def on_gpu(name, quantize):
    return closing(Stepping(name, quantize, device=cuda.Device(1), budget=BUDGET))


@pytest.mark.parametrize("case", slow_but(CASES, ("qwen35moe", "q4_0"), ("recurrentgemma", None)))
def test_a_model_has_its_meaning_and_the_same_bits_in_a_batch_with_a_tree(emulation, case):
    name, quantize = case
    with on_gpu(name, quantize) as model:
        logits = model.cold(TOKENS)
        if quantize:  # NumPy's meaning has the float weights, so the CPU is the oracle
            with closing(Stepping(name, quantize, threads=1)) as cpu:
                assert mean_kl(cpu.cold(TOKENS), logits) < 1e-3
        else:
            assert mean_kl(reference.logits(graph_of(name), TOKENS), logits) < 1e-5

        with backwards(emulation):
            guessing, other = model.open(TOKENS), model.open(TOKENS)
            assert np.array_equal(model.read(guessing, TOKENS[:30], chunk=13), logits[:30])
            first, second = TOKENS[31:33]
            tree = tree_of([(1,), (1, 2), (first,), (first, 3), (first, second)])
            path = [paths_of(tree).index(each) - 1 for each in ((first,), (first, second))]
            beside, guessed = model.step((other, TOKENS, 5, Tree(), ()), (guessing, TOKENS, 1, tree, path))
            assert np.array_equal(beside, logits[:5])
            assert np.array_equal(guessed[[0, *(1 + node for node in path)]], logits[30:33])
            assert np.array_equal(model.read(guessing, TOKENS[:35], chunk=1), logits[33:35])


@pytest.mark.slow
@pytest.mark.parametrize("case", [("gemma3", "q4_0"), ("moonlight", None)], ids=str)
def test_the_same_bits_across_chunks_of_attention(emulation, case):
    rng = np.random.default_rng(0)
    with on_gpu(*case) as model:
        test_same_bits.test_batched_and_alone(model, rng)
        test_same_bits.test_a_tree_and_each_of_its_paths(model, rng, 126)


@pytest.mark.parametrize("name", slow_but(["recurrentgemma", "llama"], "recurrentgemma"))
def test_lookahead_and_batching_change_no_token(emulation, name):
    rng = np.random.default_rng(0)
    prompts = [random_tokens(rng, 9), random_tokens(rng, 28)]

    def jobs():
        return [job(prompt, 10, temperature=1.0, top_p=0.9, frequency_penalty=0.5, seed=3) for prompt in prompts]

    with gpu_engine(graph_of(name), context=CONTEXT) as engine:
        plain = [run(engine, each)[0] for each in jobs()]
    drafter = Scripted([prompt + heard.ids for prompt, heard in zip(prompts, plain, strict=True)], rng)
    with gpu_engine(graph_of(name), context=CONTEXT, lookahead=drafter) as engine, backwards(emulation):
        assert [heard.output for heard in run(engine, *jobs())] == [heard.output for heard in plain]
    assert drafter.accepted


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_each_token_is_the_one_that_a_full_sort_gives(emulation, monkeypatch, seed):
    monkeypatch.setattr(test_sampling, "engine_of", gpu_engine)
    test_sampling.test_each_token_is_the_one_that_a_full_sort_gives(seed)


def test_sampling_from_a_vocabulary_of_a_real_size(emulation):
    """Each thread then has many tokens, and the weights are too many for shared memory."""
    rng = np.random.default_rng(0)
    logits = (rng.normal(size=(1, 50_257)) * 3).round(1)
    graph = ops.wanted(given(logits))
    settings = [{"temperature": 1.0}, {"temperature": 0.7, "top_p": 0.9}, {"temperature": 2.0, "top_k": 900}]
    jobs = [job([0], 1, seed=seed, **each) for seed in range(2) for each in settings]
    with gpu_engine(graph, context=32) as engine:
        run(engine, *jobs)
    for each in jobs:
        test_sampling.assert_wins_its_race(each.listener.ids[0], logits[0], each.job, 1)
