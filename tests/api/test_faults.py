"""What goes wrong around a model ends in the right result or one clear message, and leaks nothing."""

import gc
import os
import subprocess
import sys
import threading

import psutil
import pytest

import canter
from tests.tiny import MODELS

posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and resource limits")


def python(code, *arguments):
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, timeout=200)


def test_loading_and_closing_fifty_models_leaves_nothing_behind():
    process, kept = psutil.Process(), []

    def load_and_close(times):
        for _ in range(times):
            with canter.load(MODELS["llama"]) as llm:
                llm.generate("Hello", max_tokens=2)
            kept.append(llm)  # closing must be enough
        gc.collect()
        return process.memory_info(), threading.active_count(), len(process.open_files())

    (before, *handles), (after, *handles_after) = load_and_close(5), load_and_close(45)
    assert all(now <= then for now, then in zip(handles_after, handles, strict=True))
    assert after.rss - before.rss < 45 * 1e6  # a closed model still has its tokenizer
    assert after.vms - before.vms < 1e9  # Windows charges for addresses


def test_a_cap_above_the_machines_memory_is_no_obstacle():
    with canter.load(MODELS["gemma2"], cache_memory="900TB") as llm:
        assert llm.load().bytes_budget < psutil.virtual_memory().total


@posix
def test_a_fork_gets_a_message_and_the_parent_goes_on():
    code = """if True:
        import os, sys, canter
        llm = canter.load(sys.argv[1])
        before = llm.generate("a", max_tokens=4, seed=1).tokens
        if not os.fork():
            try:
                llm.generate("a")
            except canter.CanterError as error:
                print(error)
            print(canter.load(sys.argv[1]).generate("a", max_tokens=4, seed=1).tokens == before)
            sys.exit()
        print(os.wait()[1], llm.generate("a", max_tokens=4, seed=1).tokens == before)
    """
    message, child, parent = python(code, MODELS["llama"]).stdout.splitlines()
    assert "fork" in message and (child, parent) == ("True", "0 True")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce the limit")
def test_a_model_runs_and_refuses_huge_input_under_a_cap_on_memory_and_time():
    code = """if True:
        import resource, sys
        resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
        import canter
        llm, deep = canter.load(sys.argv[1], threads=2), {"type": "string"}
        for _ in range(5000):
            deep = {"type": "array", "items": deep}
        for prompt, options in ("a " * 20_000_000, {}), ("a", {"json_schema": deep}), ("a", {"regex": "a" * 10**8}):
            try:
                llm.generate(prompt, **options)
            except canter.RequestError as error:
                print(error.field)
        print(llm.generate("a", max_tokens=4, ignore_eos=True).usage.completion_tokens)
    """
    done = python(code, MODELS["recurrentgemma"])
    assert done.stdout.split() == ["prompt", "json_schema", "regex", "4"], done.stderr


def test_leaving_in_mid_answer_is_clean():
    done = python(
        "import sys, canter; next(s := canter.load(sys.argv[1]).stream('a', ignore_eos=True))", MODELS["llama"]
    )
    assert (done.returncode, done.stderr) == (0, "")


def test_an_overlong_prompt_among_many_is_named():
    with canter.load(MODELS["llama"]) as llm:
        with pytest.raises(canter.ContextLengthError, match=r"prompts\[2\]: prompt is too long: 600 tokens > 511"):
            llm.generate_many([[1], [2], [3] * 600])
        with pytest.raises(canter.RequestError, match=r"^temperature"):
            llm.generate_many([[1], [2]], temperature=-1)


def test_a_context_that_the_cache_cannot_hold_is_refused_only_if_it_was_asked_for(caplog):
    with pytest.raises(canter.ResourceError, match=r"8,192 tokens needs 2,097,152 bytes.*at most 864"):
        canter.load(MODELS["llama"], context=8192, cache_memory=864 * 256)
    with canter.load(MODELS["llama"], cache_memory=96 * 256) as llm:
        assert llm.info.context == 96 and "The context is 96 tokens" in caplog.text
