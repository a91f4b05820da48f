"""`canter embed`: a vector for each line of a file, however long the file is."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, BinaryIO, TextIO

from typer import Argument, Option, progressbar

from canter.api.options import LoadOptions
from canter.cli.inputs import MAX_INPUT, reading
from canter.cli.options import ModelArgument, load_model
from canter.cli.terminal import note
from canter.errors import RequestError

_GROUP_CHARACTERS, _GROUP_LINES = 1 << 16, 512  # in memory at a time


def embed(
    model: ModelArgument,
    file: Annotated[Path, Argument(help="A UTF-8 file with one text a line.")],
    *,
    output: Annotated[Path, Option(metavar="FILE.npy", help="Where the vectors go, a row for each line.")],
    dimensions: Annotated[int | None, Option(min=1, help="Keep this many of each vector's numbers.")] = None,
    prompt: Annotated[str | None, Option(metavar="NAME", help="One of the model's stored prefixes.")] = None,
    truncate: Annotated[bool, Option("--truncate", help="Cut lines that are too long for the model.")] = False,
    load: LoadOptions,
) -> None:
    """Write a vector for each line of a file, as a NumPy array."""
    from canter.api.protocol import EmbedRequest

    with reading(file):
        stream = file.open(encoding="utf-8-sig")
        size = file.stat().st_size
    if output.is_dir() or (output.exists() and (output.samefile(file) or not output.is_file())):
        raise RequestError(f"--output must name a plain file other than the input, not {output}")
    with stream, _replacing(output) as saved, load_model(model, load) as llm:
        count, width = 0, llm.embed([], dimensions, prompt).shape[1]
        _write_header(saved, count, width)
        with progressbar(
            length=size, label="Embedding", file=sys.stderr, hidden=not (size and sys.stderr.isatty())
        ) as bar:
            for lines in _groups(stream):
                request = EmbedRequest(lines, dimensions, prompt, truncate, label="line {}", first=count + 1)
                saved.write(llm.blocking_encode(llm.prepare_texts(request)).astype("<f4").tobytes())
                count += len(lines)
                bar.update(sum(len(line.encode()) + 1 for line in lines))
            bar.update(size)
        _write_header(saved, count, width)
    note(f"Wrote {count:,} vectors of {width} numbers to {output}.")


def _groups(stream: TextIO) -> Iterator[list[str]]:
    """An empty line is a text too, so that row i is always line i."""
    lines, characters = [], 0
    while line := _read_line(stream):
        lines.append(line.removesuffix("\n"))
        characters += len(line)
        if characters >= _GROUP_CHARACTERS or len(lines) == _GROUP_LINES:
            yield lines
            lines, characters = [], 0
    yield lines


def _read_line(stream: TextIO) -> str:
    """Of a line that no model could read whole, only the start is kept."""
    with reading(stream.name):
        line = rest = stream.readline(MAX_INPUT)
        while len(rest) == MAX_INPUT and not rest.endswith("\n"):
            rest = stream.readline(MAX_INPUT)
    if "\0" in line:
        raise RequestError(f"{stream.name} has NUL characters, so it is not UTF-8 text: save it as UTF-8")
    return line


def _write_header(file: BinaryIO, count: int, width: int) -> None:
    """NumPy pads it, so that its length does not depend on the count."""
    from numpy.lib.format import write_array_header_1_0

    file.seek(0)
    write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (count, width)})


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """A failure leaves whatever was there before."""
    target = path.resolve()
    partial = target.with_name(f"{target.name}.{os.getpid()}.partial")
    try:
        with partial.open("xb") as file:
            yield file
        partial.replace(target)
    except OSError as error:
        raise RequestError(f"cannot write {path}: {error.strerror}") from None
    finally:
        partial.unlink(missing_ok=True)
