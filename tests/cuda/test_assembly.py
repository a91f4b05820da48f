"""NVIDIA's own assembler takes the PTX of every kernel, and keeps it in registers. No GPU or bindings are needed."""

import re
import shutil
import subprocess
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from canter.compiler.codegen import object_code
from canter.compiler.target import CUDA
from canter.decoding.sampler import Sampler
from canter.devices.memory import Buffer
from canter.graph import ops
from canter.graph.graph import Graph
from canter.quant import FORMATS, Weight
from canter.runtime import Plan, Program, State, WeightStore
from tests.engine.driving import graph_of
from tests.tiny import MODELS


@pytest.fixture(scope="module")
def assemble(tmp_path_factory):
    folders = [*Path("/usr/local").glob("cuda*/bin"), *Path(np.__file__).parents[1].glob("nvidia/*/bin")]
    ptxas = next(filter(None, (shutil.which("ptxas", path=folder) for folder in (None, *folders))), None)
    if not ptxas:
        pytest.skip("ptxas is not installed")
    folder, codes = tmp_path_factory.mktemp("ptx"), {}

    def assemble(kernels):
        for kernel in set(kernels) - set(codes):
            codes[kernel] = code = object_code(kernel, kernel.name, CUDA).decode()
            (folder / "kernel.ptx").write_text(code)
            # The assembler may fuse a product and a sum that do not name their rounding, and not in every copy alike.
            assert not re.search(r"\b(add|sub|mul)\.f32|\.approx|\.local", code), kernel
            for architecture in ("sm_80", "sm_90"):
                command = [ptxas, "--verbose", f"--gpu-name={architecture}", "kernel.ptx"]
                done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
                assert done.returncode == 0, done.stderr
                assert set(re.findall(r"(\d+) bytes spill", done.stderr)) == {"0"}, (kernel, done.stderr)
        return "".join(codes[kernel] for kernel in kernels)

    return assemble


def kernels_of(graph, quantize=None):
    """On a device that has no memory and runs nothing."""
    device = mock.Mock(target=CUDA, workers=100, share=Buffer, reserve=Buffer)
    device.allocate.return_value, device.staging.return_value = 0, nullcontext(0)
    plan, store = (
        Plan.of(graph if isinstance(graph, Graph) else Graph({"logits": graph}), quantize),
        WeightStore(device),
    )
    program = Program(plan, store, State(plan.state, [0] * len(plan.state.unit_bytes), store), 32)
    return [launch.kernel for launch in (*program.launches, *Sampler(program).launches)]


def real_layer(name):
    """With the sizes of Llama 3.1 8B."""

    def weight(rows, columns):
        format = FORMATS[name]
        return Weight(name, format, (rows, columns), lambda: np.zeros((rows, format.row_bytes(columns)), np.uint8))

    def norm(x):
        return ops.normalize(x, 1e-5) * Weight.of("norm", np.ones(4096))

    x = ops.embed(table := weight(128_256, 4096), 128_256, 4096)
    normalized, rope = norm(x), ops.Rope((1.0,) * 64)
    parts = (ops.linear(normalized, weight(rows, 4096)) for rows in (4096, 1024, 1024))
    x += ops.linear(ops.attention(*parts, head_size=128, rope=rope), weight(4096, 4096))
    normalized = norm(x)
    gate, up = (ops.linear(normalized, weight(14_336, 4096)) for _ in range(2))
    x += ops.linear(ops.silu(gate) * up, weight(4096, 14_336))
    return ops.linear(norm(ops.wanted(x)), table)


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_a_real_layer_in_each_format(assemble, name):
    code = assemble(kernels_of(real_layer(name)))
    assert re.search(r"ld\.global\.nc\.(v4\.[bu]32|v2\.[bu]64)", code)
    assert ("mma.sync.aligned.m16n8k32" in code) == (FORMATS[name].size > 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_tiny_model_of_each_architecture(assemble, name):
    assert assemble(kernels_of(graph_of(name), "q4_0"))
