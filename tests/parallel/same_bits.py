"""Run under mpiexec with cases such as llama:q4_0. It prints a line for each that matched one process bit for bit."""

import sys
from contextlib import closing
from functools import partial

import numpy as np

from canter.api.loading import lead_ranks
from canter.cache import pool
from canter.engine import EngineSettings
from canter.parallel.leader import open_split_engine
from tests.engine.driving import Scripted, engine_of, graph_of, job, random_tokens, run
from tests.tiny import CONTEXT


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


if __name__ == "__main__":
    ranks = lead_ranks()
    pool.SPARE_BYTES = 0  # so that the other ranks are told to give pages back, as they are with a large model
    for case in sys.argv[1:]:
        compare(ranks, *case.split(":"))
        print(case, flush=True)
