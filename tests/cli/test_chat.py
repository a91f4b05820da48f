import io
from types import SimpleNamespace

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput
from rich.console import Console

from canter.api.protocol import Chunk
from canter.cli import markdown
from canter.cli.chat import TerminalChat
from canter.decoding.job import Usage
from canter.errors import ContextLengthError

ANSWER = "# Title\n\n**Bold** List<int> [red]\x1b[2J\nline\n\n1. a\n\n   b\n2. c\n\n```\nx\n\ny\n```\n\nEnd"


class Echo:
    """Answers in capitals. "stop" is interrupted halfway, and "long" does not fit."""

    info = SimpleNamespace(name="echo")

    def __init__(self):
        self.conversations = []

    def stream(self, messages):
        self.conversations.append([message["content"] for message in messages])
        question = messages[-1]["content"]
        if question == "long":
            raise ContextLengthError("too long")
        yield Chunk(text=question.upper())
        if question == "stop":
            raise KeyboardInterrupt
        yield Chunk(text="!", finish_reason="stop", usage=Usage(1, 0, 2, 2, 0, 0, 1, 1))


@pytest.mark.parametrize(
    ("keys", "last"),
    [
        ("a\rb\r", ["system", "a", "A!", "b"]),
        ("stop\rb\r", ["system", "stop", "STOP", "b"]),
        ("long\rb\r", ["system", "b"]),
        ("a\r/clear\r/help\r\rb\r", ["system", "b"]),
        ("a\rb\r/retry\r", ["system", "a", "A!", "b"]),
        ("a\x1b\rb\r", ["system", "a\nb"]),
        ("x\x03bc\x01a\r/exit\rd\r", ["system", "abc"]),
    ],
)
def test_the_chat_keeps_the_conversation(keys, last):
    llm = Echo()
    with create_pipe_input() as keyboard, create_app_session(keyboard, DummyOutput()):
        keyboard.send_text(keys + "\x04")
        TerminalChat(llm, [{"role": "system", "content": "system"}], {}, quiet=False).run()
    assert llm.conversations[-1] == last


@pytest.mark.parametrize("pieces", [[ANSWER], ANSWER], ids=["whole", "by character"])
def test_markdown_looks_the_same_however_it_arrives(monkeypatch, pieces):
    monkeypatch.setattr(markdown, "_REDRAW_SECONDS", 0)
    monkeypatch.setattr(markdown, "_REST", 0)
    console = Console(file=io.StringIO(), width=40, force_terminal=False)
    with markdown.StreamedMarkdown(console) as shown:
        for piece in pieces:
            shown.add(piece)
    lines = [line.strip() for line in console.file.getvalue().splitlines() if line.strip()]
    assert lines == ["Title", "Bold List<int> [red]\ufffd[2J", "line", "1 a", "b", "2 c", "x", "y", "End"]
