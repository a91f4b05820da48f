"""The tokenizer loads while the compiler is imported, so nothing before its thread may import the compiler."""

import subprocess
import sys
from pathlib import Path

import pytest

MODEL = str(Path(__file__).parents[1] / "tiny" / "llama")

REPORT = """
import os, sys, threading

def report(*thread):
    print([name for name in ("canter.compiler", "llvmlite") if name in sys.modules], flush=True)
    os._exit(0)
"""
AS_A_THREAD_STARTS = (
    "start = threading.Thread.start\n"
    "threading.Thread.start = lambda self: report() if self.name.startswith('canter-text') else start(self)\n"
)


@pytest.mark.parametrize(
    "code",
    [
        f"import canter; canter.load_tokenizer({MODEL!r}); report()",
        f"{AS_A_THREAD_STARTS}import canter; canter.load({MODEL!r})",
        f"{AS_A_THREAD_STARTS}from canter.cli import main; sys.argv[1:] = ['run', {MODEL!r}, 'Hi']; main()",
    ],
    ids=["load_tokenizer", "load", "run"],
)
def test_the_tokenizer_does_not_wait_for_the_compiler(code):
    assert subprocess.check_output([sys.executable, "-c", REPORT + code], stdin=subprocess.DEVNULL, text=True) == "[]\n"


def test_a_plain_answer_imports_nothing_that_only_grammars_or_event_loops_need():
    answer = f"import canter, sys; canter.load({MODEL!r}).generate('Hi', max_tokens=1)"
    code = f"{answer}; print([name for name in ('asyncio', 'llguidance', 'pydantic') if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
