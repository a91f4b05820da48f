"""Run under mpiexec with cases such as llama:q4_0. It prints a line for each that matched one process bit for bit."""

import sys
from contextlib import closing
from functools import partial

import numpy as np
import pytest

import canter
from canter.api.loading import lead_ranks
from canter.cache import pool
from canter.engine import EngineSettings
from canter.parallel.leader import open_split_engine
from tests.engine.driving import Scripted, draft_eagerly, engine_of, graph_of, job, random_tokens, run
from tests.models.test_adapters import BOTH, answers, scores
from tests.tiny import CONTEXT, MODELS, toy


def compare(ranks, name, quantize=None, threads="1"):
    rng = np.random.default_rng(0)
    prompts = [random_tokens(rng, length) for length in (300, 3, 41)]  # the first has a step with no logits
    with engine_of(name, quantize=quantize or None, threads=1) as alone:
        logits = alone.logits(prompts[0])
        expected = run(alone, *map(job, prompts))
    drafter = Scripted([prompt + heard.ids for prompt, heard in zip(prompts, expected, strict=True)], rng)
    settings = EngineSettings(context=CONTEXT, threads=int(threads))
    split, shares = open_split_engine(partial(graph_of, name), quantize or None, ranks, settings, drafter)
    with closing(split):
        for _ in "cold", "cached":
            actual = run(split, *map(job, prompts))
            assert [heard.output for heard in actual] == [heard.output for heard in expected]
        assert actual[0].usage.cached_tokens
        assert split.logits(prompts[0]).tobytes() == logits.tobytes()
    assert drafter.off_first_branch  # so keys were moved
    assert max(shares.weight_bytes) < alone.weight_bytes


def compare_drafting(draft):
    """With the toy model's own head, or with the toy itself as its draft."""
    prompts, options = toy.prompts(3), {"max_tokens": 60, "temperature": 0.5, "seed": 1, "logprobs": 2}
    with canter.load(toy.TOY, lookahead="off", threads=1) as alone:
        expected = alone.generate_many(prompts, **options)
    with pytest.MonkeyPatch.context() as patch:
        draft_eagerly(patch)
        with canter.load(
            toy.TOY, draft=toy.TOY if draft == "model" else "auto", tensor_parallel=True, threads=1
        ) as llm:
            actual = llm.generate_many(prompts, **options)
    assert [(each.tokens, each.top_logprobs) for each in actual] == [
        (each.tokens, each.top_logprobs) for each in expected
    ]
    assert min(each.usage.tokens_per_step for each in actual) > 2


def compare_adapters(quantize=None):
    """In a batch of rows with either of two adapters and with none."""

    def outputs(**options):
        with canter.load(MODELS["llama"], adapters=BOTH, quantize=quantize, threads=1, **options) as llm:
            return list(map(scores, answers(llm, [*BOTH, None])))

    assert outputs(tensor_parallel=True) == outputs()


if __name__ == "__main__":
    ranks = lead_ranks()
    pool.SPARE_BYTES = 0  # so that the other ranks are told to give pages back, as they are with a large model
    for case in sys.argv[1:]:
        name, *details = case.split(":")
        if name == "draft":
            compare_drafting(*details)
        elif name == "adapters":
            compare_adapters(*details)
        else:
            compare(ranks, name, *details)
        print(case, flush=True)
