"""Run the GPU's tests on the device, then time it on real shapes with random weights. Nothing is downloaded.

It needs the `dev` extra, and for the comparison a PyTorch with CUDA, which decodes in bfloat16 with one CUDA graph.
"""

import argparse
import importlib.util
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from statistics import median

import numpy as np
from common import print_table, times
from published import MODELS
from shapes import random_blocks

from canter.decoding.job import Collector, Job
from canter.decoding.sequence import Sequence
from canter.devices import cuda
from canter.engine import EngineSettings, open_engine
from canter.engine.agreement import check_agreement
from canter.errors import CanterError
from canter.graph import ops
from canter.graph.graph import Graph
from canter.quant import FORMATS, Weight
from canter.runtime import Plan, copy_bandwidth

PROMPT, ANSWER = 128, 128
LONG_PROMPT, STREAMS = 512, 16


def frequencies(model):
    return 500_000.0 ** -(np.arange(0, model.head_size, 2) / model.head_size)


def graph_of(model, name):
    """Llama's forward pass, and the bytes that a step reads: all the matrices, the embeddings aside."""
    format, matrices = FORMATS[name], []

    def matrix(rows, columns):
        shape = rows, format.row_bytes(columns)
        return Weight(name, format, (rows, columns), lambda: np.resize(random_blocks(name), shape))

    def linear(x, rows, weight=None):
        matrices.append(weight or matrix(rows, x.width))
        return ops.linear(x, matrices[-1])

    def norm(x):
        return ops.normalize(x, 1e-5) * Weight.of("norm", np.ones(x.width))

    x = ops.embed(table := matrix(model.vocabulary, model.width), model.vocabulary, model.width)
    rope = ops.Rope(tuple(frequencies(model).tolist()))
    for _ in range(model.layers):
        normalized = norm(x)
        parts = [linear(normalized, heads * model.head_size) for heads in (model.heads, *[model.kv_heads] * 2)]
        x += linear(ops.attention(*parts, head_size=model.head_size, rope=rope), model.width)
        normalized = norm(x)
        x += linear(ops.silu(linear(normalized, model.mlp_width)) * linear(normalized, model.mlp_width), model.width)
    logits = linear(norm(ops.wanted(x)), model.vocabulary, table if model.tied else None)
    return Graph({"logits": logits}), sum(weight.nbytes for weight in matrices)


class Timed(Collector):
    def __init__(self):
        super().__init__()
        self.moments = []

    def accept(self, token):
        self.moments.append(time.perf_counter())
        return True


def time_canter(graph, rounds):
    """Tokens a second: decoding one stream, decoding many, and reading a prompt."""

    def generate(streams, prompt, answer):
        jobs = [Job(range(stream, stream + prompt), max_tokens=answer) for stream in range(streams)]
        sequences = [Sequence(job, Timed(), engine.limits) for job in jobs]
        start = time.perf_counter()
        engine.submit(sequences)
        for sequence in sequences:
            sequence.listener.result()
        return np.array([sequence.listener.moments for sequence in sequences]) - start

    def decode(streams):
        moments = generate(streams, PROMPT, ANSWER)
        begin, end = moments[:, 0].max(), moments[:, -1].min()  # while all of them decode
        return float(((moments > begin) & (moments <= end)).sum() / (end - begin))

    tests = [lambda: decode(1), lambda: decode(STREAMS), lambda: LONG_PROMPT / generate(1, LONG_PROMPT, 1).item()]
    settings = EngineSettings(context=LONG_PROMPT + 1, device="cuda", prefix_cache=False, cache_memory=1 << 30)
    plan = Plan.of(graph)
    check_agreement(plan.formats.values())
    with closing(open_engine(plan, settings)) as engine:
        decode(1)
        return [median(test() for _ in range(rounds)) for test in tests]


def torch_step(model, device):
    """A function that decodes one token in place, over a static cache, with its matmuls merged as Canter's are."""
    import torch
    from torch.nn import functional

    def random(*shape):
        return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(std=0.02)

    width, size, length = model.width, model.head_size, PROMPT + ANSWER
    heads = [model.heads, model.kv_heads, model.kv_heads]
    hidden = model.mlp_width
    shapes = (sum(heads) * size, width), (width, heads[0] * size), (2 * hidden, width), (width, hidden)
    layers = [[random(*shape) for shape in (*shapes, (2, 1, heads[1], length, size))] for _ in range(model.layers)]
    table, gain = random(model.vocabulary, width), torch.ones_like(random(width))
    output = table if model.tied else random(model.vocabulary, width)
    angles = torch.tensor(np.tile(np.outer(np.arange(length), frequencies(model)), 2), device=device)
    cosines, sines = angles.cos().bfloat16(), angles.sin().bfloat16()
    sines[:, : size // 2] *= -1
    token, position = (torch.tensor([start], device=device) for start in (0, PROMPT))
    places = torch.arange(length, device=device)

    def project(x, weight):
        return functional.linear(functional.rms_norm(x, (width,), gain, 1e-5), weight)

    def step():
        x, cosine, sine, mask = table[token], cosines[position], sines[position], (places <= position)[None]
        for qkv, out, gate_up, down, cache in layers:
            turned, values = project(x, qkv).view(1, -1, 1, size).split([heads[0] + heads[1], heads[2]], 1)
            queries, keys = (turned * cosine + turned.roll(size // 2, -1) * sine).split(heads[:2], 1)
            cache.index_copy_(3, position, torch.stack([keys, values]))
            grouped = queries.reshape(1, heads[1], -1, size)  # a group's queries as the rows of one head
            mixed = functional.scaled_dot_product_attention(grouped, cache[0], cache[1], mask)
            x = x + functional.linear(mixed.reshape(1, -1), out)
            gate, up = project(x, gate_up).chunk(2, -1)
            x = x + functional.linear(functional.silu(gate) * up, down)
        token.copy_(project(x, output).argmax(-1))
        position.add_(1)

    return step, token, position


def time_torch(model, rounds):
    """Tokens a second. Like Canter, it brings each token to the host before the next step."""
    import torch

    step, token, position = torch_step(model, "cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):  # a warm-up, which capture needs
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    rates = []
    for _ in range(rounds):
        position.fill_(PROMPT)
        start = time.perf_counter()
        for _ in range(ANSWER):
            graph.replay()
            token.item()
        rates.append(ANSWER / (time.perf_counter() - start))
    return median(rates)


def torch_rate(model, rounds):
    if not importlib.util.find_spec("torch"):
        return None
    import torch

    if not torch.cuda.is_available():
        return None
    rate = time_torch(model, rounds)
    torch.cuda.empty_cache()
    return rate


def main():
    llamas = [name for name, model in MODELS.items() if model.architecture == "llama"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="+", choices=llamas, default=["llama-3.2-1b", "llama-3.1-8b"])
    parser.add_argument("--formats", nargs="+", choices=["Q4_0", "Q8_0", "Q4_K", "BF16"], default=["Q4_0", "BF16"])
    parser.add_argument("--rounds", type=int, default=3, help="the median is shown")
    parser.add_argument("--no-tests", action="store_true")
    arguments = parser.parse_args()
    try:
        with closing(cuda.Device(1)) as gpu:  # without one, the tests would pass on their emulation
            print(f"{gpu.name}.\n", flush=True)
    except CanterError as error:
        sys.exit(str(error))
    tests = [sys.executable, "-m", "pytest", "-q", "-m", "slow or not slow", "tests/cuda"]
    if not arguments.no_tests and subprocess.run(tests, cwd=Path(__file__).parents[1]).returncode:
        sys.exit("The tests failed, so nothing was timed.")

    bandwidth, rows = copy_bandwidth(), []
    for shape in arguments.shapes:
        peer = torch_rate(MODELS[shape], arguments.rounds)
        for name in arguments.formats:
            graph, size = graph_of(MODELS[shape], name)
            one, *others = time_canter(graph, arguments.rounds)
            compared = [peer, times(one / peer)] if peer else ["not installed with CUDA", ""]
            rows.append([shape, name, one, f"{one * size / bandwidth:.0%}", *compared, *others])
    heads = ["Shape", "Format", "Decode", "Of bandwidth", "PyTorch", "Ratio", f"{STREAMS} streams", "Prefill"]
    print_table(f"Tokens a second, with a copy bandwidth of {bandwidth / 1e9:,.0f} GB/s", heads, rows)


if __name__ == "__main__":
    main()
