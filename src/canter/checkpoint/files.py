"""What both kinds of weight file share: opening untrusted bytes, and mapping one tensor of them."""

import json
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any

from canter.errors import ModelError
from canter.quant import Format, Weight
from canter.quant.extents import Extent, StoredRows, open_file, reading

MOST_TENSORS = 1 << 17  # the largest mixtures of experts have under 100,000, unmerged
MOST_JSON_BYTES = 100_000_000  # the safetensors format's own limit on a header


@contextmanager
def contents(path: Path) -> Iterator[mmap.mmap]:
    """A file's bytes, unless it is one of the things that a failed download leaves in a model file's place."""
    with open_file(path, 1) as file, reading(path):
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with data:
        start = data[:256].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
        if start.startswith(b"version https://git-lfs"):
            raise ModelError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull` in its folder")
        if start.startswith((b"<!doctype html", b"<html")):
            raise ModelError(f"{path} is an HTML page, not a model file: download it again from its direct link")
        yield data


def printable(text: str) -> str:
    """A file's name may hold control codes, or bytes that are no text at all."""
    return "".join(character if character.isprintable() else "\N{REPLACEMENT CHARACTER}" for character in text)


class CutOffError(ModelError):
    """A file ends before something that it announces."""


def cut_off(path: Path, needed: int, size: int) -> CutOffError:
    return CutOffError(f"{path} is cut off or damaged: it has {size:,} bytes and needs {needed:,}; download it again")


def parse_json(text: bytes, what: str) -> dict[str, Any]:
    if len(text) > MOST_JSON_BYTES:
        raise ModelError(f"{what} is larger than the limit of {MOST_JSON_BYTES:,} bytes")
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ModelError(f"{what} is not a JSON object")
    return value


def read_json(path: Path) -> dict[str, Any]:
    with contents(path) as data:
        return parse_json(data[: MOST_JSON_BYTES + 1], str(path))


def stored_weight(name: str, format: Format, shape: tuple[int, ...], path: Path, size: int, offset: int) -> Weight:
    """The tensor at `offset` in a file of `size` bytes. Each read maps it afresh, and unmaps it with the array."""
    shape = shape or (1,)
    if min(shape) < 1 or shape[-1] % format.size:
        raise ModelError(f"tensor {name} in {path} has shape {shape}, which {format.name} cannot store")
    rows, row_bytes = prod(shape[:-1]), format.row_bytes(shape[-1])
    if offset + rows * row_bytes > size:
        raise cut_off(path, offset + rows * row_bytes, size)
    extent = Extent(path.absolute(), offset, rows * row_bytes)  # the working directory may change before the read
    return Weight(name, format, shape, StoredRows((extent,), row_bytes))
