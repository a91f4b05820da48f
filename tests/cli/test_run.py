import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import canter

MODEL = Path(__file__).parents[1] / "tiny" / "llama"
SHORT = ("--temperature", 0, "--max-tokens", 8, "--ignore-eos")


@pytest.fixture(scope="module")
def answer():
    with canter.load(MODEL) as llm:

        def text(prompt):
            chunks = llm.stream(prompt, temperature=0, max_tokens=8, ignore_eos=True)
            return "".join(chunk.text for chunk in chunks).removesuffix("\n") + "\n"

        yield text


def test_standard_output_has_the_answer_alone(canter_command, answer):
    result = canter_command("run", MODEL, "Hi", "--system", "Be brief", *SHORT)
    assert result.out == answer([{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}])
    assert result.status == 0
    assert "answer 8 tokens" in result.err
    assert "tokens per step" in result.err


def test_piped_input_is_appended_however_it_was_saved(canter_command, answer):
    result = canter_command("run", MODEL, "Say", "--raw", "-q", *SHORT, piped="é\r\nb".encode("utf-8-sig"))
    assert (result.out, result.err) == (answer("Say\n\né\nb"), "")


def test_the_end_of_a_file_is_dropped_from_a_message_and_kept_in_a_raw_text(canter_command, answer):
    message = canter_command("run", MODEL, *SHORT, piped=b"Hi \r\n\r\n")
    stripped, whole = (answer([{"role": "user", "content": text}]) for text in ("Hi", "Hi \n\n"))
    assert message.out == stripped != whole
    assert canter_command("run", MODEL, "--raw", *SHORT, piped=b"Hi\n").out == answer("Hi\n") != answer("Hi")


def test_logprobs_are_listed_on_standard_error(canter_command):
    rows = canter_command("run", MODEL, "Hi", "-q", "--logprobs", 2, *SHORT).err.splitlines()
    assert [len(row.split("\t")) for row in rows] == [3] * 8


def test_a_constraint_comes_from_a_file_or_the_flag_itself(canter_command, tmp_path):
    schema, path = json.dumps({"const": "é"}), tmp_path / "my schema.json"
    path.write_text(schema, encoding="utf-8-sig")
    for given in (path, schema):
        assert json.loads(canter_command("run", MODEL, "Hi", "--json-schema", given).out) == "é"
    assert canter_command("run", MODEL, "Hi", "--grammar", 'root ::= "yes"').out == "yes\n"
    assert canter_command("run", MODEL, "Hi", "--regex", "no").out == "no\n"


@pytest.mark.parametrize(
    ("arguments", "piped", "words"),
    [
        (["absent.gguf", "Hi"], b"", "absent.gguf"),
        ([MODEL], b"", "no prompt"),
        ([MODEL], "Hi".encode("utf-16"), "not UTF-8"),
        ([MODEL, "Hi", "--raw", "--system", "a"], b"", "--raw"),
        ([MODEL, "Hi", "--logit-bias", "cat"], b"", "--logit-bias"),
        ([MODEL, "Hi", "--json-schema", "absent.json"], b"", "cannot read absent.json"),
        ([MODEL, "Hi", "--json-schema", "{oops"], b"", "not valid JSON"),
        ([MODEL, "Hi", "--json-schema", "null.json"], b"", "not a schema"),
        (["absent.gguf", "Hi", "--chat-template", "absent.jinja"], b"", "absent.jinja"),
        (["\x1b[2J.gguf", "Hi"], b"", "\ufffd[2J.gguf"),
        ([MODEL, "Hi", "--lookahead", "far"], b"", "lookahead"),
        ([MODEL, "Hi", "--top-p", "7"], b"", "top_p"),
        ([MODEL, "Hi " * 600], b"", "512"),
    ],
)
def test_a_mistake_is_one_message(canter_command, arguments, piped, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("null.json").write_text("null")
    result = canter_command("run", *arguments, piped=piped)
    [message] = result.err.splitlines()
    assert words in message
    assert (result.status, result.out) == (1, "")


def test_an_answer_needs_no_standard_error(canter_command, answer, monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)  # as after 2>&-
    result = canter_command("run", MODEL, "Hi", "--raw", *SHORT)
    sys.stderr.close()
    assert (result.status, result.out) == (0, answer("Hi"))


@pytest.mark.skipif(sys.platform == "win32", reason="it needs POSIX signals")
@pytest.mark.parametrize("interrupt", [True, False], ids=["Ctrl-C", "closed pipe"])
def test_being_stopped_is_quiet(interrupt):
    command = [sys.executable, "-m", "canter.cli", "run", MODEL, "Hi", "--ignore-eos", "--seed=1", "--context=99999"]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    # A shell that runs the tests in the background has Ctrl-C ignored, and children inherit that.
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **pipes) as process:
        try:
            assert process.stdout.read(1)
            process.send_signal(signal.SIGINT) if interrupt else process.stdout.close()
            assert process.wait(30) == (130 if interrupt else 1)
            assert process.stderr.read() == b""
        finally:
            process.kill()


def test_a_short_result_for_a_closed_pipe_is_quiet_too(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([sys.executable, "-m", "canter.cli", "--version"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (1, b"")


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "canter.cli", "run", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "--max-tokens" in result.stdout
    assert not imported & {"numpy", "rich", "llvmlite", "tokenizers", "starlette", "prompt_toolkit"}
