"""The device's use of the driver, its errors, and the check of a first use."""

import sys
from contextlib import closing

import numpy as np
import pytest

import canter
from canter.compiler.language import Ptr, Value, barrier, i32, kernel, member, parallel, when
from canter.devices import cuda
from canter.devices.device import Launch
from canter.engine.agreement import check_agreement
from canter.errors import ResourceError, UnsupportedError
from canter.graph import ops
from canter.quant import FORMATS
from canter.runtime import copy_bandwidth
from tests.cuda.running import gpu_engine
from tests.engine.driving import job, run
from tests.kernels.running import given
from tests.tiny import MODELS

GRAPH = ops.wanted(given(np.eye(288)))


def open_engine(**options):
    check_agreement([FORMATS["F32"]])
    return gpu_engine(GRAPH, 64, **options)


def test_only_the_first_use_is_checked_and_a_step_is_one_graph_launch(driver):
    before = driver.graph_launches
    with open_engine() as engine:
        assert engine.target == "cuda" and driver.graph_launches > before
    before = driver.graph_launches
    with open_engine(lookahead="off") as engine:
        assert run(engine, job([7], 5))[0].ids == [7] * 5
    assert driver.graph_launches == before + 5


def test_a_gpu_that_disagrees_with_the_cpu_is_refused_every_time(driver, monkeypatch):
    read = cuda.Device.read
    monkeypatch.setattr(cuda.Device, "read", lambda *where: (read(*where).view(np.float32) * 1.01).view(np.uint8))
    for _ in range(2):
        with pytest.raises(UnsupportedError, match=r"Emulated GPU, CUDA 12\.8\) disagrees with the CPU"):
            open_engine()


@pytest.mark.slow
def test_a_model_loads_and_answers(emulation):
    with canter.load(MODELS["llama"], device="cuda", cache_memory="16MB") as gpu, canter.load(MODELS["llama"]) as cpu:
        first, second = (llm.generate("Once", max_tokens=8, temperature=0).text for llm in (gpu, cpu))
    assert first == second


def test_without_the_bindings(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    with pytest.raises(UnsupportedError, match=r"pip install .*\[cuda\]"):
        open_engine()


def test_without_a_driver(fake_driver):
    if sys.modules[fake_driver.__module__].has_driver():
        pytest.skip("this machine has a driver")
    with pytest.raises(UnsupportedError, match="needs NVIDIA's driver"):
        open_engine()


@pytest.mark.parametrize(
    ("status", "message"), [("NO_DEVICE", "finds no GPU"), ("SYSTEM_DRIVER_MISMATCH", "could not start: .*MISMATCH")]
)
def test_a_driver_that_does_not_start(driver, monkeypatch, status, message):
    monkeypatch.setattr(driver, "status", getattr(type(driver.status), f"CUDA_ERROR_{status}"))
    with pytest.raises(UnsupportedError, match=message):
        open_engine()


def test_an_old_gpu(driver, monkeypatch):
    monkeypatch.setattr(driver, "capability", (7, 5))
    with pytest.raises(UnsupportedError, match=r"8\.0 or later, and Emulated GPU has 7\.5"):
        open_engine()


@pytest.mark.parametrize(("spare", "message"), [(-1, "ran out"), (1000, "the weights need"), (400_000, "ran out")])
def test_too_little_memory(driver, monkeypatch, spare, message):
    monkeypatch.setattr(driver, "memory", cuda.ALL_SCRATCH_BYTES + spare)
    with pytest.raises(ResourceError, match=message):
        gpu_engine(GRAPH, context=64)


def test_profiling_is_refused_and_the_engine_goes_on(driver):
    with gpu_engine(GRAPH, context=64) as engine:
        with pytest.raises(UnsupportedError, match="profiles on the CPU only"), engine.recording():
            pass
        assert run(engine, job([7], 1))[0].ids == [7]


def test_the_bandwidth_is_measured(driver, monkeypatch):
    monkeypatch.setattr(driver, "memory", cuda.ALL_SCRATCH_BYTES + (1 << 20))
    assert copy_bandwidth() > 0


@kernel
def faulty(words: Ptr[i32], waiting: Value) -> None:
    for _ in parallel(1, 64):
        words[0] = 1
        with when(member() < waiting):
            barrier()


@pytest.mark.parametrize(
    ("offset", "waiting", "fault"), [(64, 0, "illegal"), (2, 0, "misaligned"), (0, 32, "different places")]
)
def test_the_emulation_faults_where_a_gpu_would(driver, offset, waiting, fault):
    with closing(cuda.Device(1)) as device, pytest.raises(AssertionError, match=fault):
        device.bind([Launch(faulty(), [device.allocate(64) + offset, waiting])])()
