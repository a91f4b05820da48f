"""`canter perplexity`, by the method of llama.cpp's llama-perplexity, so that the figures compare."""

import json
import math
import re
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

from typer import Argument, Option

from canter.api.options import LoadOptions, Options
from canter.cli.inputs import reading
from canter.cli.options import AsJson, ModelArgument, load_adapted
from canter.cli.terminal import note, write
from canter.errors import RequestError

if TYPE_CHECKING:
    from canter.api.llm import LLM
    from canter.text.tokenizer import Tokenizer

WINDOW = 512
_LEAST_WINDOW = 3
_BLOCK = 1 << 16  # characters read at a time
_UP_TO_LAST_GAP = re.compile(r".*\w(?= \w)", re.DOTALL)


def perplexity(
    model: ModelArgument,
    file: Annotated[Path, Argument(help="A UTF-8 text file.")],
    *,
    chunks: Annotated[int | None, Option(min=1, help="Stop after this many windows.")] = None,
    as_json: AsJson = False,
    load: LoadOptions,
) -> None:
    """Measure the perplexity of a text file.

    The text is cut into windows of --context tokens (512 by default), and the second half of each is scored.
    """
    if (load.get("context") or WINDOW) < _LEAST_WINDOW:
        raise RequestError(f"--context must be at least {_LEAST_WINDOW}, or a window has no token to score", "context")
    with reading(file):
        stream = file.open(encoding="utf-8-sig")
    count, total, squares = 0, 0.0, 0.0
    with stream, load_adapted(model, load, context=WINDOW, prefix_cache=False) as llm:
        for done, window in enumerate(islice(windows(llm.tokenizer, stream, llm.info.context), chunks), start=1):
            losses = _losses(llm, window)
            count, total = count + len(losses), total + math.fsum(losses)
            squares += math.fsum(loss * loss for loss in losses)
            if sys.stderr.isatty():
                print(f"window {done}: {_exp(total / count):.4f}  ", end="\r", file=sys.stderr, flush=True)
    if not count:
        raise RequestError(f"{file} has too little text to score")
    if len(window) < llm.info.context:
        note(f"The text fills only {len(window)} of the window's {llm.info.context} tokens.")
    mean = total / count
    value = _exp(mean)
    error = value * math.sqrt(max(squares / count - mean * mean, 0) / max(count - 1, 1))
    if as_json:
        print(
            json.dumps({"perplexity": value, "error": error, "tokens": count, "windows": done, "window": len(window)})
        )
    else:
        write(sys.stdout, f"Perplexity {value:.4f} +/- {error:.4f} over {count:,} tokens ({done} x {len(window)})\n")


def windows(tokenizer: "Tokenizer", stream: TextIO, length: int) -> Iterator[list[int]]:
    """Whole windows, each with BOS in place of its first token. A text shorter than one gives a window of its own."""
    bos = tokenizer.with_bos([])
    tokens = _tokens(tokenizer, stream)
    window = [*bos, *islice(tokens, max(length - len(bos), 0))]
    while len(window) >= _LEAST_WINDOW:
        yield [*bos, *window[len(bos) :]]
        if len(window := list(islice(tokens, length))) < length:
            return


def _tokens(tokenizer: "Tokenizer", stream: TextIO) -> Iterator[int]:
    """Tokenize a block at a time, cutting between words. Names of control tokens, such as <unk>, are text."""
    pending, lead = "", ""
    while True:
        with reading(stream.name):
            block = stream.read(_BLOCK)
        pending += block
        gap = _UP_TO_LAST_GAP.match(pending) if block else None
        cut = gap.end() if gap else len(pending)
        text, pending = pending[:cut], pending[cut:]
        # A newline before each later block takes the space that SentencePiece puts at the start of a text.
        _, tokens = tokenizer.encode_quoted(lead + tokenizer.quote(text))
        yield from tokens[len(tokenizer.encode(lead)) :]
        lead = "\n"
        if not block:
            return


def _losses(llm: "LLM", window: list[int]) -> list[float]:
    """The engine scores a few rows at a time, so a window's logits are never held together."""
    from canter.api.protocol import Completion, Request

    request = Request(Completion(window, score_prompt=True), Options(max_tokens=0))
    [chunk] = llm.blocking_chunks(llm.prepare(request), stream=False)
    return [-token.logprob for token in chunk.prompt_tokens[len(window) // 2 + 1 :] if token.logprob is not None]


def _exp(loss: float) -> float:
    return math.exp(min(loss, 700))  # beyond which a float overflows
