"""Nothing that a model, a file or an error holds reaches a terminal as a control code."""

import io
import logging
import re
import shutil
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput
from rich.console import Console
from tqdm import tqdm

from canter.cli import markdown, terminal
from canter.cli.chat import TerminalChat
from canter.errors import ContextLengthError

MODEL = Path(__file__).parents[1] / "tiny" / "llama"
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
HOSTILE = "a\x1b]0;title\x07\x9b2J\rb"
SPELLINGS = [HOSTILE, "%1B]0;x%07", "%C2%9B2J%0D%08", "&#27;[2J", "&#x9b;2J&#13;&#12;", "&#37;1B"]
PLACES = [
    "{}",
    "<http://a.example/{}>",
    "<me{}@a.example>",
    "[{0}](http://a.example/{0} '{0}')",
    "![{0} <http://a.example/{0}>](http://a.example/{0})",
    "![](http://a.example/{})",
    "[a]\n\n[a]: http://a.example/{}",
    "# <http://a.example/{}>",
    "> - *<http://a.example/{}>*",
    "| a |\n|---|\n| <http://a.example/{0}> {0} |",
    "```{0}\n{0}\n```",
]


@pytest.mark.parametrize("place", PLACES)
def test_markdown_decodes_to_no_control_code_and_makes_no_link(place):
    for spelling in SPELLINGS:
        console = Console(file=io.StringIO(), width=200, force_terminal=True, legacy_windows=False)
        with markdown.StreamedMarkdown(console) as shown:
            shown.add(place.format(spelling))
        # Rich's own codes: styles, hiding the cursor, and erasing the lines that it redraws.
        text = re.sub(r"\x1b\[([\d;]*m|\?25[hl]|1A)|\r?\x1b\[2K|\r(?=\x1b|\Z)", "", console.file.getvalue())
        assert text.strip() and not CONTROL.search(text), spelling


def test_the_chats_notes_are_harmless(capsys):
    def refuse(messages):
        raise ContextLengthError(HOSTILE)

    with create_pipe_input() as keyboard, create_app_session(keyboard, DummyOutput()):
        keyboard.send_text("a\r\x04")
        TerminalChat(SimpleNamespace(info=SimpleNamespace(name=HOSTILE), stream=refuse), [], {}, quiet=False).run()
    notes = capsys.readouterr().err
    assert notes.count("title") == 2 and not CONTROL.search(notes)


@pytest.mark.skipif(sys.platform == "win32", reason="its file names cannot hold control codes")
@pytest.mark.parametrize(
    "arguments",
    [
        ["inspect", "{}"],
        ["inspect", "{}", "--json"],
        ["inspect", MODEL, "{}"],
        ["bench", "{}", "-p", 1, "-n", 0, "--repeats", 1],
        ["profile", MODEL, "-p", 0, "-n", 0, "--timeline", "{}.json"],
        ["perplexity", MODEL, "{}.txt"],
        ["run", MODEL, "Hi", "--chat-template", "{}.jinja"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_a_files_name_and_a_templates_error_stay_text(canter_command, tmp_path, monkeypatch, arguments):
    monkeypatch.setattr("canter.runtime.read_bandwidth", lambda threads: 4e10)
    monkeypatch.setattr("canter.runtime.ceilings.READ_BYTES", 1 << 22)
    monkeypatch.setattr("canter.runtime.ceilings.TURNS", 100)
    model = shutil.copytree(MODEL, tmp_path / HOSTILE)
    Path(f"{model}.jinja").write_text("{{ raise_exception('\\x1b]0;title\\x07') }}")
    result = canter_command(*(str(argument).replace("{}", str(model)) for argument in arguments))
    assert "title" in result.out + result.err
    assert not CONTROL.search(result.out + result.err)


def test_a_value_cannot_add_a_row_to_a_table(capsys):
    terminal.print_table({"Model": "a\nRuns here  yes"})
    assert capsys.readouterr().out == "Model  a Runs here  yes\n"


def test_logs_tracebacks_and_progress_bars_are_harmless_and_the_bars_still_move(capsys):
    terminal.prepare_streams()
    logging.lastResort.handle(logging.makeLogRecord({"msg": HOSTILE}))
    traceback.print_exception(ValueError(HOSTILE))
    logged = capsys.readouterr().err
    assert logged.count("title") == 2 and not CONTROL.search(logged)
    with tqdm(desc=HOSTILE, total=1, position=1):
        drawn = capsys.readouterr().err
    assert re.fullmatch(r"\n\ra\ufffd\]0;title[^\x00-\x1f\x7f-\x9f]+(\x1b\[A)?", drawn)


@pytest.mark.parametrize(("is_terminal", "shown"), [(False, "a\x1b[2J\r\x9b\n"), (True, "a\ufffd[2J\ufffd\n")])
def test_an_answer_is_exact_except_in_a_terminal(canter_command, monkeypatch, is_terminal, shown):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    assert canter_command("run", MODEL, "Hi", "--regex", r"a\x1b\[2J\r\x9b").out == shown
