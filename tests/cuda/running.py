"""Running graphs on the GPU."""

from contextlib import contextmanager

import numpy as np
import pytest

from canter.graph import ops
from tests.engine.driving import engine_of
from tests.kernels.running import given

BUDGET = 16 << 20


def gpu_engine(model, context, **options):
    """Without the check against the CPU, which has tests of its own."""
    return engine_of(model, context, **{"device": "cuda", "threads": 1, "cache_memory": BUDGET} | options)


@contextmanager
def backwards(emulation):
    """The emulated threads take their turns in the other order."""
    with pytest.MonkeyPatch.context() as patch:
        if emulation:
            patch.setattr(emulation, "backwards", True)
        yield


@contextmanager
def loaded(output, length):
    """A function from a number of tokens to `output` for them. It is padded, since no token may exceed its width."""
    padding = [given(np.zeros((length, length)))] if output.width < length else []
    with gpu_engine(ops.wanted(ops.join(output, *padding) if padding else output), context=length) as engine:
        yield lambda count: engine.logits(range(count))[:, : output.width]
