"""Markdown shown as it arrives. Finished blocks are printed once, and only the last one is redrawn."""

import time
from collections.abc import Iterator, Sequence
from typing import Self

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich.console import Console
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import Segment, SegmentLines

from canter.cli.terminal import harmless

_REDRAW_SECONDS = 0.08
_REST = 10  # wait at least this many times as long as a redraw took, for the engine's thread needs the interpreter


class StreamedMarkdown:
    def __init__(self, console: Console) -> None:
        self._console = console
        # Given standard error, rich would obey the escape codes in a warning.
        self._live = Live(
            console=console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
        )
        # Rich's own parser takes `List<int>` for HTML, and drops it.
        self._parser = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])
        self._pending, self._style = "", "none"
        self._printed = False
        self._next_redraw = 0.0

    def __enter__(self) -> Self:
        self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._live.update("")
        self._live.stop()
        self._print(len(self._pending))

    def add(self, text: str, style: str = "none") -> None:
        if not text:
            return
        if style != self._style:
            self._print(len(self._pending))
            self._style = style
        self._pending += harmless(text)
        if (start := time.monotonic()) < self._next_redraw:
            return
        self._print(self._finished())
        lines = [*self._lines(self._pending), []]  # the cursor rests where an echoed ^C cannot wrap
        self._live.update(SegmentLines(lines[-max(self._console.height - 2, 1) :], new_lines=True), refresh=True)
        end = time.monotonic()
        self._next_redraw = end + max(_REDRAW_SECONDS, _REST * (end - start))

    def _finished(self) -> int:
        """Where the last block starts. A line that is still growing may yet belong to the block before it."""
        lines = self._pending.split("\n")[:-1]
        starts = [token.map[0] for token in self._parser.parse("\n".join(lines)) if token.level == 0 and token.map]
        return sum(len(line) + 1 for line in lines[: max(starts, default=0)])

    def _print(self, length: int) -> None:
        text, self._pending = self._pending[:length], self._pending[length:]
        if lines := self._lines(text):
            self._live.update("")
            self._console.print(SegmentLines(lines, new_lines=True), end="")
            self._printed = True

    def _lines(self, text: str) -> list[list[Segment]]:
        markdown = Markdown("", style=self._style, hyperlinks=False, code_theme="ansi_dark")
        markdown.parsed = self._parser.parse(text)
        for token in _nested(markdown.parsed):
            token.content = harmless(token.content)  # again, for the parser has decoded entities and a link's %1B
            if token.type == "softbreak":  # a model means its line breaks, as in a poem
                token.type = "hardbreak"
        lines = self._console.render_lines(markdown, pad=False)
        while lines and not "".join(segment.text for segment in lines[0]).strip():
            del lines[0]
        return [[], *lines] if lines and self._printed else lines


def _nested(tokens: Sequence[Token]) -> Iterator[Token]:
    for token in tokens:
        yield token
        yield from _nested(token.children or ())
