"""`canter embed`, and the manual's search example."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import canter
from canter.cli.app import app
from tests.conftest import fetched
from tests.tiny.encoders import TEXTS, model


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def embed(tmp_path, data, *flags):
    (tmp_path / "in.txt").write_bytes(data)
    command("embed", model("bert"), tmp_path / "in.txt", "--output", tmp_path / "out.npy", *flags)
    return np.load(tmp_path / "out.npy")


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_each_line_gets_a_row_even_an_empty_one(tmp_path, encoding, newline):
    lines = [*TEXTS[:2], "", "a\u2028b"] * 200
    with canter.load(model("bert")) as llm:
        expected = llm.embed(lines, dimensions=7, prompt="query")
    saved = embed(tmp_path, newline.join(lines).encode(encoding), "--dimensions", 7, "--prompt", "query")
    assert np.array_equal(saved, expected)


def test_an_empty_file_has_no_rows(tmp_path):
    assert embed(tmp_path, b"").shape == (0, 32)


def test_a_refused_line_is_named_and_the_last_output_is_kept(tmp_path):
    data = b"a\n" * 600 + b"a " * 300
    assert embed(tmp_path, data, "--truncate").shape == (601, 32)
    for given, message in (data, r"line 601 has 302 tokens.*256.*--truncate"), ("a".encode("utf-16-le"), "not UTF-8"):
        with pytest.raises(canter.RequestError, match=message):
            embed(tmp_path, given)
    assert len(np.load(tmp_path / "out.npy")) == 601 and len(list(tmp_path.iterdir())) == 2


def test_inspect_reads_an_embedder():
    facts = json.loads(command("inspect", model("bert"), "--json").stdout)
    assert (facts["runs"], facts["architecture"], facts["context"]) == (True, "bert", 256)


def search_example():
    page = (Path(__file__).parents[2] / "docs" / "embeddings.md").read_text(encoding="utf-8")
    return re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]


def test_the_manuals_search_example_runs(capsys):
    example = re.sub(r"sentence-transformers/[\w-]+", model("bert").as_posix(), search_example())
    exec(re.sub(r"cross-encoder/[\w-]+", model("bert-reranker").as_posix(), example), names := {})
    assert capsys.readouterr().out.strip() in names["notes"]


@pytest.mark.slow
def test_the_manuals_search_example_finds_the_note_with_its_real_models(capsys):
    for name in re.findall(r'load\("(.*?)"', search_example()):
        fetched(name)
    exec(search_example(), {})
    assert "spare key" in capsys.readouterr().out
