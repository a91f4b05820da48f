"""Real MPI, with every rank on this machine."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path

import httpx
import psutil
import pytest

import canter
from canter.devices.machine import usable_cores
from tests.tiny import GGUFS, MODELS

MPIEXEC = Path(sys.executable).with_name("mpiexec")
CANTER = [sys.executable, "-m", "canter.cli"]
SPLIT = ["--tensor-parallel", "--threads", "1"]
needs_mpi = pytest.mark.skipif(not (find_spec("mpi4py") and MPIEXEC.exists()), reason="needs the mpi extra")


@contextmanager
def launched(*command, ranks=2):
    """Its standard input stays open, as a terminal's does."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    arguments = [MPIEXEC, "-n", str(ranks), *map(str, command)]
    with subprocess.Popen(arguments, cwd=Path(__file__).parents[2], encoding="utf-8", **pipes) as launcher:
        try:
            yield launcher
        finally:
            with suppress(psutil.NoSuchProcess):
                for process in psutil.Process(launcher.pid).children(recursive=True):
                    process.kill()
            launcher.kill()


def finished(*command, ranks=2):
    with launched(*command, ranks=ranks) as launcher:
        return launcher.wait(600), launcher.stdout.read(), launcher.stderr.read()


@contextmanager
def serving():
    """The launcher, the ranks' processes in order, and a function that completes a prompt."""
    with launched(*CANTER, "serve", MODELS["llama"], "--port", 0, *SPLIT) as launcher:
        url = re.search(r"http://\S+", launcher.stderr.readline())[0]
        family = psutil.Process(launcher.pid).children(recursive=True)
        ranks = {each.environ().get("PMI_RANK"): each for each in family if not each.children()}

        def complete(**options):
            body = {"prompt": "Once", "temperature": 0, "ignore_eos": True} | options
            return httpx.stream("POST", f"{url}/v1/completions", json=body, timeout=120, trust_env=False)

        yield launcher, [ranks["0"], ranks["1"]], complete


def assert_gone(processes):
    _, alive = psutil.wait_procs(processes, timeout=2)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


def assert_same_bits(cases, ranks):
    status, out, err = finished(sys.executable, "-m", "tests.parallel.same_bits", *cases, ranks=ranks)
    assert (status, out.split()) == (0, cases), err


def alone(prompt, **options):
    with canter.load(MODELS["llama"], threads=1) as llm:
        return llm.generate(prompt, temperature=0, ignore_eos=True, **options).text


@needs_mpi
def test_two_ranks_give_one_process_s_bits():
    assert_same_bits(["llama", "qwen3moe:q4_0", "recurrentgemma::2", "draft:head", "draft:model"], ranks=2)


@needs_mpi
@pytest.mark.slow
def test_ranks_give_one_process_s_bits_with_adapters():
    assert_same_bits(["adapters", "adapters:q4_0"], ranks=2)


@needs_mpi
@pytest.mark.slow
def test_every_architecture_gives_one_process_s_bits():
    assert_same_bits([f"{name}:{how}" for name, how in zip(MODELS, cycle(["q8_0", "", "q4_0"]))], ranks=3)


@needs_mpi
@pytest.mark.slow
def test_more_ranks_than_heads_give_one_process_s_bits():
    assert_same_bits(["recurrentgemma:q4_0", "llama:q4_0", "qwen3moe"], ranks=5)


@needs_mpi
def test_a_server_answers_rests_and_ends_with_a_rank_that_dies():
    with serving() as (launcher, ranks, complete):
        with complete(max_tokens=12) as response:
            assert json.loads(response.read())["choices"][0]["text"] == alone("Once", max_tokens=12)
        time.sleep(0.1)
        assert ranks[1].cpu_percent(0.5) < 20
        ranks[1].kill()
        assert launcher.wait(60) != 0
        assert "signal 9" in launcher.stdout.read()  # the launcher's own report
        assert_gone(ranks)


@needs_mpi
@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_all_ranks_once_answers_have_finished(number):
    with serving() as (launcher, ranks, complete):
        with complete(max_tokens=500, stream=True) as response:
            lines = response.iter_lines()
            next(lines)
            launcher.send_signal(number)
            rest = "".join(lines)
        assert '"length"' in rest and rest.endswith("[DONE]")
        assert launcher.wait(60) == 0
        assert_gone(ranks)


@needs_mpi
@pytest.mark.slow
def test_run_prints_one_answer_and_waits_for_no_terminal():
    flags = ["--raw", "--max-tokens", 12, "--temperature", 0, "--ignore-eos", "--quiet", *SPLIT]
    assert finished(*CANTER, "run", MODELS["llama"], "Once", *flags) == (0, alone("Once", max_tokens=12) + "\n", "")
    with launched(*CANTER, "run", MODELS["llama"], "Once", *flags) as launcher:
        assert launcher.communicate("upon", 120)[0] == alone("Once\n\nupon", max_tokens=12) + "\n"


@needs_mpi
@pytest.mark.slow
def test_bench_reports_shares_and_exchanges_and_the_ranks_divide_the_cores():
    _, out, _ = finished(*CANTER, "bench", MODELS["llama"], "-p", 0, "-n", 2, "--json", "--tensor-parallel")
    facts = json.loads(out)
    assert (len(facts["rank_weight_bytes"]), facts["exchanges"], facts["gathered_bytes"]) == (2, 8, 4 * (8 * 64 + 288))
    assert facts["threads"] == max(usable_cores() // 2, 1)


@needs_mpi
@pytest.mark.parametrize(
    ("files", "message"),
    [
        ((GGUFS["llama"], None), "on rank 1, .*model.gguf"),
        pytest.param((None, GGUFS["llama"]), "model.gguf", marks=pytest.mark.slow),
        pytest.param((GGUFS["llama"], GGUFS["qwen3"]), "rank 1 has another model", marks=pytest.mark.slow),
    ],
)
def test_a_rank_that_cannot_load_ends_all_with_one_message(tmp_path, files, message):
    commands = []
    for rank, file in enumerate(files):  # a folder each, as if they were on different hosts
        (folder := tmp_path / str(rank)).mkdir()
        if file:
            os.symlink(file, folder / "model.gguf")
        commands += [["-wdir", folder, *CANTER, "run", "./model.gguf", "Once", "--raw", *SPLIT]]
    status, out, err = finished(*commands[0], ":", "-n", 1, *commands[1], ranks=1)
    assert (status, out) == (1, "")
    assert re.fullmatch(f"canter: .*{message}.*\n", err)


@needs_mpi
@pytest.mark.slow
def test_a_fault_within_a_step_ends_all_ranks():
    script = (
        "import canter, canter.parallel.ranks as ranks\n"
        "if ranks.world().rank: ranks.Ranks.gather = lambda *_: 1 / 0\n"
        f"canter.load({str(MODELS['llama'])!r}, tensor_parallel=True).generate('Once')"
    )
    status, _, err = finished(sys.executable, "-c", script)
    assert status != 0 and "canter: rank 1 failed: division by zero" in err


def test_without_the_extra_the_error_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(canter.UnsupportedError, match=r"pip install .*\[mpi\]"):
        canter.load(MODELS["llama"], tensor_parallel=True)
