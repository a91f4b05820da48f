"""The standard streams, and the plain text that commands write."""

import io
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from canter.errors import RequestError

if TYPE_CHECKING:
    from canter.api.llm import LLM
    from canter.api.protocol import Chunk
    from canter.decoding.job import Token

# A model, or the text it was given, could otherwise move the cursor or write to the clipboard.
_CONTROLS = {code: "\ufffd" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"} | {0x0D: ""}
# A progress bar starts a write with a return, and goes up to another bar in a write of its own.
_BAR_MOVEMENT = re.compile(r"\r|(\x1b\[A)+\Z")


class _HarmlessStream:
    """Stands in for standard error, where logs, warnings, tracebacks and progress bars quote whatever they met."""

    def __init__(self, stream: TextIO) -> None:
        self.unfiltered = stream

    def write(self, text: str) -> int:
        movement = _BAR_MOVEMENT.match(text)
        start = movement.end() if movement else 0
        self.unfiltered.write(text[:start] + harmless(text[start:]))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unfiltered, name)


def unfiltered_stderr() -> TextIO:
    """For a writer that has control codes of its own, and makes the rest of its text harmless itself."""
    return getattr(sys.stderr, "unfiltered", sys.stderr)


def prepare_streams() -> None:
    """Text is UTF-8 in pipes and files too, whatever the locale. A stream that was closed before the start is empty."""
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode, encoding="utf-8"))  # noqa: SIM115
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # By line, so that a closed pipe or a full disk shows while it can be handled, and not as Python exits.
        sys.stdout.reconfigure(encoding="utf-8", errors="replace", line_buffering=True)
    sys.stderr = _HarmlessStream(unfiltered_stderr())


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RequestError(f"cannot write {path}: {error.strerror}") from None


def harmless(text: str) -> str:
    return text.translate(_CONTROLS)


def write(stream: TextIO, text: str) -> None:
    """A model's words: exact in a pipe or a file, and harmless in a terminal."""
    if text:
        stream.write(harmless(text) if stream.isatty() else text)
        stream.flush()


def note(text: str) -> None:
    print(harmless(text), file=sys.stderr, flush=True)


def print_table(rows: Mapping[str, object]) -> None:
    """A value stays on its line, and is harmless in a pipe too, since that often ends in a terminal."""
    width = max(map(len, rows))
    for name, value in rows.items():
        print(f"{name:<{width}}  {harmless(str(value))}".replace("\n", " "))


def size(count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


def statistics(last: "Chunk") -> str:
    usage = last.usage
    assert usage is not None
    prompt = f"prompt {usage.prompt_tokens:,} tokens"
    if usage.cached_tokens:
        prompt += f" ({usage.cached_tokens:,} cached)"
    if usage.prompt_seconds:
        prompt += f", {(usage.prompt_tokens - usage.cached_tokens) / usage.prompt_seconds:,.0f}/s"
    answer = f"answer {usage.completion_tokens:,} tokens"
    if usage.completion_tokens > 1 and usage.completion_seconds:
        answer += f", {(usage.completion_tokens - 1) / usage.completion_seconds:,.1f}/s"
    ending = " | cut off at the length limit" if last.finish_reason == "length" else ""
    return f"{prompt} | {answer}, {usage.tokens_per_step:.2f} tokens per step{ending}"


def logprob_table(llm: "LLM", tokens: Sequence["Token"]) -> str:
    def entry(token: int, logprob: float | None) -> str:
        return f"{llm.token_bytes(token).decode(errors='backslashreplace')!r} {logprob:.4f}"

    rows = [[(token.id, token.logprob), *token.alternatives] for token in tokens]
    return "\n".join("\t".join(entry(*pair) for pair in row) for row in rows)
