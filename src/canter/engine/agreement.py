"""The first use of a GPU, or of a weight format on it, runs a small graph there and on the CPU, and compares."""

import hashlib
from collections.abc import Iterable
from contextlib import closing, suppress

import numpy as np
from numpy.typing import NDArray

from canter.compiler.cache import cache_folder, symbol_of
from canter.decoding.job import Collector, Job
from canter.decoding.sequence import Sequence
from canter.devices import cuda
from canter.engine.opening import open_engine
from canter.engine.settings import EngineSettings
from canter.errors import UnsupportedError
from canter.graph import ops
from canter.graph.graph import Graph
from canter.graph.tensor import Tensor
from canter.kernels.logits import Sampling, apply_bias
from canter.quant import Format, Weight
from canter.runtime import Plan

LENGTH, VOCABULARY = 140, 256  # more than a chunk of attention; the width of `_every_op`
TOLERANCE = 1e-3  # of a column's largest value; the devices differ only in the order of their sums
_SAMPLING = Sampling(temperature=0.9, top_k=50, top_p=0.9, frequency_penalty=0.5)


def check_agreement(formats: Iterable[Format]) -> None:
    """A pass is remembered beside the code, for this GPU, driver and version of the kernels."""
    with closing(cuda.Device(1)) as gpu:  # which keeps the driver's context for all the checks
        _check(gpu, formats)


def _check(gpu: cuda.Device, formats: Iterable[Format]) -> None:
    for format in [None, *dict.fromkeys(formats)]:
        identity = repr((gpu.name, symbol_of(apply_bias(), gpu.target), format))
        stamp = cache_folder() / f"agreed_{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
        with suppress(OSError):
            if stamp.exists():
                continue
        graph, answer = (_product(format), 0) if format else (_every_op(), 6)
        (expected, tokens), (actual, own_tokens) = (_run(graph, answer, device) for device in ("cpu", "cuda"))
        if tokens != own_tokens or not (abs(actual - expected) <= TOLERANCE * abs(expected).max(axis=0)).all():
            what = f"{format} weights" if format else "a small model"
            raise UnsupportedError(f"the GPU ({gpu.name}) disagrees with the CPU on {what}, so Canter will not use it")
        with suppress(OSError):
            stamp.touch()


def _random(seed: int, *shape: int) -> Weight:
    return Weight.of("check", np.random.default_rng(seed).uniform(-1, 1, shape))


def _product(format: Format) -> Tensor:
    """Without the highest bit of any exponent, random bytes are finite in every format."""
    outputs, columns = 160, 768
    data = np.random.default_rng(0).integers(0, 256, (outputs, format.row_bytes(columns)), np.uint8) & 0xBF
    inputs = ops.embed(_random(0, LENGTH, columns), LENGTH, columns)
    return ops.linear(inputs, Weight("check", format, (outputs, columns), lambda: data))


def _every_op() -> Tensor:
    whole = ops.embed(_random(1, VOCABULARY, 128), VOCABULARY, 128)
    x, y, z, gates = whole.columns(0, 64), whole.columns(64, 96), whole.columns(96, 128), whole.columns(0, 1)
    routes = ops.route(whole.columns(0, 4), 2, softmax=True, normalized=True)
    return ops.join(
        ops.gelu(ops.normalize(x, 1e-5)),
        ops.attention(x, y, z, head_size=32, rope=ops.Rope((1.0, 0.1))),
        ops.convolve(y, _random(2, 32, 3)),
        ops.rg_lru(y, z + -1.0),
        ops.delta_rule(y, z * 0.2, y, gates + -1.0, gates * 0.5, (0,)),
        ops.mix_experts(ops.expert_linear(y, routes, _random(3, 4, 32, 32)), routes),
    )


def _run(logits: Tensor, answer: int, device: str) -> tuple[NDArray[np.float32], list[int]]:
    """The rows of `logits` for each token, and an answer of so many tokens sampled from them."""
    plan, collector = Plan.of(Graph({"logits": ops.wanted(logits)})), Collector()
    settings = EngineSettings(context=LENGTH, device=device, threads=1, cache_memory=1 << 22)
    with closing(open_engine(plan, settings)) as engine:
        job = Job([1, 2, 3], max_tokens=answer, sampling=_SAMPLING, logit_bias={3: 1.0}, logprobs=2)
        engine.submit([Sequence(job, collector, engine.limits)])
        return engine.logits(range(LENGTH)), collector.result()
