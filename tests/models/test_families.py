"""A family is one module, which nothing else names."""

import re
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import numpy as np
import pytest

import canter
from canter.errors import UnsupportedError
from canter.graph import reference
from canter.models import families, open_model, trace
from tests.checkpoint.editing import edited_folder, renamed_gguf
from tests.tiny import CONTEXT, GGUFS, MODELS, TOKENS, expected_logits, mean_kl

MANUAL = Path(__file__).parents[2] / "docs" / "models.md"


@pytest.fixture
def toy_family(tmp_path, monkeypatch):
    """The module that the manual shows, as if it lay among the others."""
    recipe = MANUAL.read_text(encoding="utf-8").partition("## Adding a model")[2]
    (folder := tmp_path / "families").mkdir()
    (folder / "toy.py").write_text(dedent(re.search(r"```python\n(.*?) *```", recipe, re.DOTALL)[1]))
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(folder)])
    yield
    sys.modules.pop(f"{families.__name__}.toy", None)


def toy_files(tmp_path, damping):
    changes = {"general.architecture": "toy", "toy.damping": damping}
    gguf = renamed_gguf(tmp_path, "qwen2", key=lambda old: old.replace("qwen2.", "toy."), changes=changes)
    return edited_folder(tmp_path, "qwen2", model_type="toy", damping=damping), gguf


def test_the_manuals_family_is_unknown_without_its_module(tmp_path):
    for path in toy_files(tmp_path, 1.0):
        with pytest.raises(UnsupportedError, match=r"'toy' is not supported; Canter runs .*gemma3.*qwen2"):
            open_model(path)


@pytest.mark.parametrize("damping", [1.0, 0.5])
def test_the_manuals_family_reads_both_kinds_of_file(tmp_path, toy_family, damping):
    folder, gguf = (reference.logits(trace(open_model(path), CONTEXT), TOKENS) for path in toy_files(tmp_path, damping))
    assert np.array_equal(folder, gguf)
    assert (mean_kl(expected_logits("qwen2"), folder) < 1e-4) == (damping == 1)


def test_the_manuals_family_generates(tmp_path, toy_family):
    answers = {}
    for path in (MODELS["qwen2"], *toy_files(tmp_path, 1.0)):
        with canter.load(path, threads=1) as llm:
            answers[path] = llm.info.architecture, llm.generate("The", max_tokens=8, temperature=0).text
    text = answers[MODELS["qwen2"]][1]
    assert list(answers.values()) == [("qwen2", text), ("toy", text), ("toy", text)]


def test_no_shared_code_names_a_family():
    names = {path.stem.replace("_", "") for path in Path(families.__file__).parent.glob("[a-z]*.py")}
    quoted = re.compile(rf"""["']({"|".join(names)})(moe|text)?["'.]""")
    package = Path(canter.__file__).parent
    for path in [*(package / "checkpoint").rglob("*.py"), *(package / "models").rglob("*.py")]:
        if path.parent.name != "families":
            assert not quoted.search(path.read_text(encoding="utf-8").replace("_", "")), path


def test_opening_a_model_imports_only_its_own_family_and_no_compiler():
    code = "import sys, canter.models as models; models.open_model(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, GGUFS["lfm2"]], text=True).split()
    assert [name for name in modules if name.startswith(f"{families.__name__}.")] == [f"{families.__name__}.lfm2"]
    assert "llvmlite" not in modules
