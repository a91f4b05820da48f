"""The benchmarks that need no peer, at a tiny size."""

import json
import subprocess
import sys
from pathlib import Path

import canter

ROOT = Path(__file__).parents[2]
MODEL = ROOT / "tests" / "tiny" / "llama"


def table(script, *arguments):
    command = [sys.executable, ROOT / "benchmarks" / script, MODEL, *arguments]
    lines = subprocess.run(command, capture_output=True, errors="replace", check=True).stdout.splitlines()
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines if line.startswith("|")]
    return {name: cells for name, *cells in rows[2:]}


def test_accuracy_finds_float_weights_close_to_the_reference(tmp_path):
    (tmp_path / "text").write_text("The café opens at nine. " * 9, encoding="utf-8")
    divergence, _ = table("accuracy.py", "--text", tmp_path / "text", "--context", "32", "--chunks", "2")["llama"]
    assert abs(float(divergence)) < 1e-4


def test_lookahead_reports_each_category(tmp_path):
    (tmp_path / "questions").write_text(json.dumps({"category": "stem", "turns": ["Why?"]}))
    (tmp_path / "problems").write_text(json.dumps({"prompt": "def f():", "entry_point": "f"}))
    files = ("--spec-bench", tmp_path / "questions", "--humaneval", tmp_path / "problems")
    rows = table("lookahead.py", *files, "--max-tokens", "200", "--temperatures", "0", "--modes", "jacobi")
    assert list(rows) == ["chat", "All of Spec-Bench", "editing"]
    with canter.load(MODEL, lookahead="jacobi") as llm:
        usage = llm.chat([{"role": "user", "content": "Why?"}], temperature=0, max_tokens=200).usage
    tokens_a_step = (usage.completion_tokens - 1) / (usage.steps - 1)  # the prefill gives the first token
    assert tokens_a_step > 1.02  # or a table of plain decoding would pass
    assert rows["chat"][-1] == rows["All of Spec-Bench"][-1] == f"{tokens_a_step:.2f}"
