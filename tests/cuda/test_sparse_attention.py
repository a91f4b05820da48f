"""Sparse attention on the GPU, over lists of several chunks."""

import numpy as np
import pytest

from canter.graph import reference
from canter.graph.graph import Graph
from canter.graph.ops import wanted
from tests.cuda.running import backwards, gpu_engine
from tests.kernels.test_sparse import attending, choice


@pytest.mark.slow
def test_it_has_its_meaning_in_any_order_of_threads(emulation):
    mixed, tokens = wanted(attending(choice(33, 4), heads=4, size=40)), list(range(150))
    with gpu_engine(Graph({"logits": mixed}), context=160) as engine:
        actual = engine.logits(tokens)
        with backwards(emulation):
            assert np.array_equal(engine.logits(tokens), actual)
    np.testing.assert_allclose(actual, reference.evaluate(mixed, tokens), atol=1e-5)
