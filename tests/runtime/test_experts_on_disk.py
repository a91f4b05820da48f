import json
import os
import shutil
import sys
import threading
from unittest import mock

import numpy as np
import psutil
import pytest

from canter.cache import bytes_for
from canter.checkpoint.files import stored_weight
from canter.cli.inspect import inspect
from canter.compiler import host_target
from canter.compiler.language import Routine, Value, kernel, parallel
from canter.devices.disk import DiskReader
from canter.devices.ledger import WORKING_BYTES, Demand, Ledger
from canter.errors import ModelError, ResourceError
from canter.graph import ops
from canter.graph.batch import MAX_ROWS
from canter.graph.graph import Graph
from canter.kernels.cpu.streaming import pack_strip
from canter.kernels.matrices import pack
from canter.kernels.panels import STRIP, Packed, Streams
from canter.models import open_model, trace
from canter.quant import FORMATS, Weight
from canter.runtime import Plan
from canter.runtime.experts import ExpertSlots, expert_bytes, expert_stages
from tests.decoding.test_draft_networks import HEADS, with_head
from tests.engine.driving import engine_of, graph_of, job, run
from tests.kernels.guards import guarded
from tests.kernels.running import TILINGS, assert_same_bits, given, launch
from tests.marks import slow_but
from tests.quant.blocks import random_weight, uniform
from tests.tiny import CONTEXT, MODELS, TOKENS

GB = 10**9
EXPERTS, WIDTH, LENGTH = 64, 128, 700
MIXTURES = [name for name in MODELS if any(layer.experts for layer in open_model(MODELS[name]).config.layers)]


def too_little_for(graph, context, quantize=None):
    """Settings with memory for all but a quarter of the experts."""
    plan = Plan.of(graph, quantize)
    weights = plan.footprint.weight_bytes - expert_bytes(expert_stages(plan)) // 4
    return {"quantize": quantize, "memory": weights + bytes_for(plan.state, context) * 3 // 2}


def mixture(path, format="Q8_0"):
    """Two layers with a sliding window, whose experts lie at odd offsets in a file, the last at its very end."""
    rng = np.random.default_rng(0)

    def stacked(outputs, inputs):
        data = random_weight(rng, format, 256 + EXPERTS * outputs, inputs).read()[256:]
        with path.open("ab") as file:
            file.write(b"gap" + data.tobytes())
            size = file.tell()
        return stored_weight("experts", FORMATS[format], (EXPERTS, outputs, inputs), path, size, size - data.nbytes)

    x = given(uniform(rng, WIDTH, WIDTH))
    for _ in range(2):
        x = ops.normalize(x + ops.attention(x, x, x, head_size=32, window=40), 1e-5)
        scores = ops.linear(x, Weight.of("router", uniform(rng, EXPERTS, WIDTH)))
        routes = ops.route(scores, 2, softmax=True, normalized=True)
        gate, up = (ops.expert_linear(x, routes, stacked(96, WIDTH)) for _ in range(2))
        down = ops.expert_linear(ops.tanh(gate) * up, routes, stacked(WIDTH, 96))
        x = ops.normalize(ops.mix_experts(down, routes), 1e-5)
    os.utime(path, (0, 0))  # a file system's clock may be too coarse to tell two writes apart
    return Graph({"logits": ops.wanted(x)})


@pytest.fixture
def reads():
    """The offset of every read."""
    offsets, read = [], DiskReader._read
    with mock.patch.object(DiskReader, "_read", lambda self, each: offsets.append(each.offset) or read(self, each)):
        yield offsets


def prompt(length):
    return np.random.default_rng(length).integers(0, WIDTH, length).tolist()


def results(engine, tokens):
    [heard] = run(engine, job(tokens, temperature=1.5, seed=1))
    return engine.logits(tokens[:300]).tobytes(), [(token.id, token.logprob) for token in heard.tokens]


@pytest.mark.parametrize("name", slow_but(MIXTURES, "qwen35moe"))
def test_every_family_gives_the_same_bits(name, reads, monkeypatch):
    monkeypatch.setattr("canter.engine.residency.transit_bytes", lambda stages: 1)  # margins outweigh tiny experts
    with engine_of(name) as engine:
        expected = results(engine, TOKENS)
    assert not reads
    with engine_of(name, lookahead="jacobi", **too_little_for(graph_of(name), CONTEXT)) as engine:
        assert results(engine, TOKENS) == expected
    assert reads


@pytest.mark.slow
def test_a_draft_head_follows_long_steps(reads):
    graph, draft = with_head(HEADS / "qwen35moe")
    tokens = np.resize(TOKENS, MAX_ROWS + 100).tolist()
    with engine_of(graph) as engine:
        expected = results(engine, tokens)
    joined = draft.joined(Plan.of(graph))
    memory = joined.footprint.weight_bytes + bytes_for(joined.state, CONTEXT) * 3 // 2 - 1000
    with (
        mock.patch("canter.engine.residency.bytes_per_row", return_value=1),
        engine_of(graph, lookahead=draft, memory=memory) as engine,
    ):
        assert engine._stepper.runner.max_rows > MAX_ROWS
        assert results(engine, tokens) == expected
    assert reads


@pytest.mark.parametrize("threads", [1, 3])
def test_a_long_prompt_reads_each_expert_once_and_gives_the_same_bits(tmp_path, reads, threads):
    graph = mixture(tmp_path / "file")
    with engine_of(graph, 2 * LENGTH) as engine:
        expected = results(engine, prompt(LENGTH))
    with (
        mock.patch("canter.engine.residency.bytes_per_row", return_value=1),  # as nothing beside real experts
        engine_of(graph, 2 * LENGTH, threads=threads, memory=4_500_000, cache_memory=1 << 20) as engine,
    ):
        run(engine, job(prompt(LENGTH + 1), max_tokens=1))
        assert 2 * EXPERTS < len(reads) == len(set(reads))
        assert results(engine, prompt(LENGTH)) == expected


def test_a_long_step_that_the_cache_cannot_hold_is_cut_short(tmp_path):
    graph = mixture(tmp_path / "file")
    least = bytes_for(Plan.of(graph).state, 2 * LENGTH)
    with (
        mock.patch("canter.engine.residency.bytes_per_row", return_value=1),
        engine_of(graph, 2 * LENGTH, memory=3_000_000, cache_memory=least) as engine,
    ):
        assert engine._stepper.runner.max_rows > LENGTH > MAX_ROWS
        [heard] = run(engine, job(prompt(LENGTH), max_tokens=1))
        assert heard.ending == "length"


@kernel
def call(routine: Routine, source: Value, rows: Value, start: Value, stream_bytes: Value):
    for _ in parallel(1):
        routine(source, rows, start, stream_bytes)


@pytest.mark.parametrize("name", slow_but(FORMATS, "Q5_0", "BF16"))
@pytest.mark.parametrize("tiling", slow_but([None, *TILINGS], None))
def test_a_strip_is_packed_as_a_whole_matrix_is(name, tiling):
    format, target = FORMATS[name], TILINGS.get(tiling, host_target())
    rows, columns = STRIP - 3, 11 * format.size
    source = guarded(rows * format.row_bytes(columns))
    source[:] = np.random.default_rng(0).integers(0, 256, len(source))
    padded = np.pad(source.reshape(rows, -1), ((0, 3), (0, 0)), "edge")
    streams = Streams.of(format, 1, columns, target)
    expected, actual = (guarded(streams.count * streams.stream_bytes) for _ in range(2))
    launch(pack(format=format, packing=Packed), padded, STRIP, 11, expected, streams.stream_bytes, 0, 1, target=target)
    routine = pack_strip(format=format, columns=columns, ragged=True)
    launch(call(), routine, source, rows, actual, streams.stream_bytes, target=target)
    np.testing.assert_array_equal(actual, expected)


def test_popular_experts_are_kept_and_a_prompt_pushes_none_out():
    slots = ExpertSlots(experts=8, slots=2, chosen=1)

    def is_read(*experts):
        return slots.assign(np.array(experts), np.ones(len(experts), np.int64))[1]

    assert [is_read(expert) for expert in (5, 6, 5, 6)] == [[True], [True], [False], [False]]
    assert is_read(*range(8)) == [expert not in (5, 6) for expert in range(8)]
    assert is_read(5, 6) == [False, False]
    assert [is_read(1) for _ in range(6)][-1] == [False]


def test_experts_stay_on_disk_only_if_they_do_not_fit():
    def room(free, **options):
        demand = Demand(20 * GB, expert_bytes=18 * GB, least_expert_bytes=GB // 20, **options)
        account = Ledger().open(demand, int(free * GB))
        assert demand.least_cache_bytes <= account.budget <= free * GB - account.weight_bytes
        if account.expert_room and "device_bytes" not in options:
            assert account.weight_bytes + account.ceiling() + WORKING_BYTES <= free * GB
        return account.expert_room

    assert room(22) is room(22, cache_bytes=99 * GB) is None
    assert room(99, device_bytes=16 * GB) > room(16)
    assert 11 * GB < room(16) == room(16, least_cache_bytes=GB) < 12 * GB
    assert 13 * GB < room(22, least_cache_bytes=4 * GB) < 14 * GB
    assert room(2.39) == GB // 20
    assert Ledger().open(Demand(GB // 5, expert_bytes=GB // 6, least_expert_bytes=1), GB // 4).expert_room is None


@pytest.mark.parametrize(("least", "reason"), [(1, "even with the experts on disk"), (None, "tensor parallelism")])
def test_a_refusal_says_why_the_disk_is_no_help(least, reason):
    with pytest.raises(ResourceError, match=reason):
        Ledger().open(Demand(20 * GB, expert_bytes=18 * GB, least_expert_bytes=least), GB)


def test_converted_experts_are_copied_to_a_file_with_no_name(tmp_path, monkeypatch, caplog, reads):
    graph = mixture(tmp_path / "file", "BF16")
    with engine_of(graph, quantize="q8_0") as engine:
        expected = engine.logits(range(50))
    monkeypatch.setattr("canter.runtime.files.cache_folder", lambda: tmp_path / "cache" / "code")
    with engine_of(graph, **too_little_for(graph, CONTEXT, "q8_0")) as engine:
        assert_same_bits(engine.logits(range(50)), expected)
        assert sys.platform == "win32" or not list((tmp_path / "cache").iterdir())
    assert reads
    assert "GB of converted experts" in caplog.text
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: mock.Mock(free=10**6))
    with pytest.raises(ResourceError, match=r"needs 1\.1 GB free, and there is 0\.0 GB; set CANTER_CACHE"):
        engine_of(graph, **too_little_for(graph, CONTEXT, "q8_0"))


def test_a_failed_read_fails_its_step_and_leaves_nothing_wrong_behind(tmp_path):
    graph = mixture(tmp_path / "file")
    with engine_of(graph) as engine:
        expected = engine.logits(range(50))
    with engine_of(graph, **too_little_for(graph, CONTEXT)) as engine:
        with (
            mock.patch.object(DiskReader, "_read", side_effect=OSError("a bad sector")),
            pytest.raises(ModelError, match="a bad sector"),
        ):
            engine.logits(range(50))
        assert_same_bits(engine.logits(range(50)), expected)
        os.truncate(tmp_path / "file", 100)
        with pytest.raises(ModelError, match="was written to"):
            engine.logits(range(50))


def test_closing_leaves_no_thread_and_no_open_file(tmp_path):
    graph = mixture(tmp_path / "file")
    with engine_of(graph, **too_little_for(graph, CONTEXT)) as engine:
        engine.logits([1])
    assert "canter-disk" not in [thread.name for thread in threading.enumerate()]
    assert not [file for file in psutil.Process().open_files() if str(tmp_path) in file.path]


def test_inspect_says_what_a_load_then_does(capsys):
    graph = trace(open_model(MODELS["qwen35moe"]), CONTEXT)
    memory = too_little_for(graph, CONTEXT)["memory"]
    inspect(str(MODELS["qwen35moe"]), {"memory": memory, "context": CONTEXT}, as_json=True)
    facts = json.loads(capsys.readouterr().out)
    with engine_of(graph, memory=memory) as engine:
        assert facts["resident_bytes"] == engine.weight_bytes
    on_disk = facts["table_bytes"] + facts["disk_expert_bytes"]
    assert facts["weight_bytes"] == facts["resident_bytes"] - facts["expert_room"] + on_disk
    assert facts["runs"]
