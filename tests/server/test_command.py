"""`canter serve`, and the manual's client example against it."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.tiny import MODELS

SERVE = [sys.executable, "-m", "canter.cli", "serve"]
_LOGGING_ELSEWHERE = r"""
import atexit, logging
from canter.cli import main

atexit.register(logging.getLogger("elsewhere").warning, "format: %s", "c\nd\x1b")
main()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send SIGTERM")
def test_the_command_serves_the_manuals_example_and_stops_cleanly(real_model, capsys):
    flags = ["--port", "0", "--quantize", "q8_0", "--temperature", "0", "--max-tokens", "8"]
    environment = os.environ | {"CANTER_API_KEY": "none", "PYTHONIOENCODING": "utf-8"}
    manual = (Path(__file__).parents[2] / "docs" / "server.md").read_text(encoding="utf-8")
    example = re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1]
    with subprocess.Popen([*SERVE, real_model, *flags], env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = next(line for line in process.stderr if "Serving" in line).split()[-1]
            assert httpx.get(f"{address}/v1/models").status_code == 401
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("OLLAMA_API_KEY", "none")
                exec(example.replace("http://127.0.0.1:8000", address), {})
            process.terminate()
            assert process.wait(30) == 0
            log = process.stderr.read()
        finally:
            process.kill()
    assert capsys.readouterr().out.count("Paris") == 3
    assert len(log.splitlines()) == 4 and "France" not in log


def test_an_open_host_without_a_key_is_refused_before_the_model_is_looked_for():
    environment = {name: value for name, value in os.environ.items() if name != "CANTER_API_KEY"}
    result = subprocess.run(
        [*SERVE, "missing.gguf", "--host", "0.0.0.0"], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 1
    assert "--api-key" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such file names")
@pytest.mark.parametrize(
    ("flags", "variable"), [(["--api-key", "a key", "--api-key", "b,c"], "unused"), ([], "a key\nb,c\n")]
)
def test_there_may_be_several_keys_and_the_log_is_plain_text(tmp_path, flags, variable):
    model = shutil.copytree(MODELS["llama"], tmp_path / "a\nb\x1b[2J")
    command = [sys.executable, "-c", _LOGGING_ELSEWHERE, "serve", model, "--port", "0", "--threads", "1", *flags]
    environment = os.environ | {"CANTER_API_KEY": variable}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            serving = next(line for line in process.stderr if "Serving" in line)
            assert "a\ufffdb\ufffd[2J" in serving
            for key, status in {"a key": 200, "b,c": 200, "a": 401, "b": 401, "unused": 401}.items():
                assert httpx.get(f"{serving.split()[-1]}/v1/models", headers={"x-api-key": key}).status_code == status
            process.terminate()
            assert process.stderr.read().endswith(" format: c\\nd\\x1b\n")
        finally:
            process.kill()
