"""The GGUF container. Every count, size and offset is checked against the file before it is used."""

import mmap
import re
import struct
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from canter.checkpoint.files import MOST_TENSORS, CutOffError, contents, cut_off, stored_weight
from canter.checkpoint.foreign_types import foreign_name
from canter.errors import ModelError, UnsupportedError
from canter.quant import FORMATS, Format, Weight

MOST_KEYS = 1 << 16
MOST_STRINGS = 1 << 21  # in all of a header's arrays; the largest vocabularies and their merges have under a million
MOST_HEADER_BYTES = 1 << 28

_SPLIT_NAME = re.compile(r"(?P<model>.*)-\d{5}-of-(?P<count>(?!00000)\d{5})\.gguf")
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
# ggml's tensor types by number. Importing the gguf package for them would slow every launch.
TYPE_NAMES = {
    0: "F32",
    1: "F16",
    2: "Q4_0",
    3: "Q4_1",
    6: "Q5_0",
    7: "Q5_1",
    8: "Q8_0",
    9: "Q8_1",
    10: "Q2_K",
    11: "Q3_K",
    12: "Q4_K",
    13: "Q5_K",
    14: "Q6_K",
    15: "Q8_K",
    16: "IQ2_XXS",
    17: "IQ2_XS",
    18: "IQ3_XXS",
    19: "IQ1_S",
    20: "IQ4_NL",
    21: "IQ3_S",
    22: "IQ2_S",
    23: "IQ4_XS",
    24: "I8",
    25: "I16",
    26: "I32",
    27: "I64",
    28: "F64",
    29: "IQ1_M",
    30: "BF16",
    34: "TQ1_0",
    35: "TQ2_0",
    39: "MXFP4",
    40: "NVFP4",
    41: "Q1_0",
    42: "Q2_0",
    43: "F8_E4M3",
}


@dataclass(frozen=True)
class StoredTensor:
    name: str
    shape: tuple[int, ...]  # outermost first
    type: int
    offset: int  # from the start of the file's data


@dataclass(frozen=True)
class GgufFile:
    path: Path
    size: int
    metadata: dict[str, Any]
    tensors: tuple[StoredTensor, ...]
    data_start: int

    def weights(self) -> dict[str, Weight]:
        """The tensors under the file's own names. From the first part of a split file, those of every part."""
        return read_weights(self.parts(), lambda name: True)

    def weight(self, tensor: StoredTensor, formats: Mapping[str, Format] = FORMATS) -> Weight:
        kind = TYPE_NAMES.get(tensor.type) or foreign_name(tensor.type)
        if kind not in formats:
            raise UnsupportedError(
                f"tensor {tensor.name} has the weight format {kind}, which is not supported; "
                f"Canter runs {', '.join(formats)}"
            )
        offset = self.data_start + tensor.offset
        return stored_weight(tensor.name, formats[kind], tensor.shape, self.path, self.size, offset)

    def parts(self) -> list["GgufFile"]:
        """This file, and the rest of a split model if it is the first part of one."""
        count, index = self.metadata.get("split.count", 0), self.metadata.get("split.no", 0)
        if not isinstance(count, int) or not isinstance(index, int):
            raise ModelError(f"{self.path} is damaged: split.count and split.no must be integers")
        if count <= 1:
            return [self]
        paths = [self.path.with_name(name) for name in part_names(self.path.name)]
        if len(paths) != count:
            raise ModelError(f"{self.path} is one of {count} parts, which must be named NAME-00001-of-{count:05}.gguf")
        if index != 0:
            raise ModelError(f"{self.path} is part {index + 1} of a split model: open {paths[0].name}")
        return [self, *map(read_gguf, paths[1:])]


def read_weights(
    parts: Sequence[GgufFile], wanted: Callable[[str], bool], formats: Mapping[str, Format] = FORMATS
) -> dict[str, Weight]:
    found = [part.weight(tensor, formats) for part in parts for tensor in part.tensors if wanted(tensor.name)]
    weights = {weight.name: weight for weight in found}
    if len(weights) != len(found):
        raise ModelError(f"{parts[0].path} is damaged: two tensors have the same name")
    if sum(weight.nbytes for weight in found) > sum(part.size for part in parts):
        raise ModelError(f"{parts[0].path} is damaged: its tensors overlap")
    return weights


def model_name(file_name: str) -> str:
    split = _SPLIT_NAME.fullmatch(file_name)
    return split["model"] if split else file_name.removesuffix(".gguf")


def part_names(file_name: str) -> list[str]:
    """The names of all the parts that this file is one of, in order."""
    split = _SPLIT_NAME.fullmatch(file_name)
    if not split:
        return [file_name]
    return [f"{split['model']}-{part + 1:05}-of-{split['count']}.gguf" for part in range(int(split["count"]))]


def read_gguf(path: Path) -> GgufFile:
    with contents(path) as data:
        return _parse(path, data)


def parse_start(path: Path, data: bytes, *, whole: bool) -> GgufFile | None:
    """The header in the first bytes of a file that is not on disk, or `None` if it goes on beyond them."""
    try:
        header = _parse(path, data)
    except CutOffError:
        if whole or len(data) >= MOST_HEADER_BYTES:
            raise
        return None
    return header if whole else replace(header, size=sys.maxsize)


def _parse(path: Path, data: mmap.mmap | bytes) -> GgufFile:
    if data[:4] != b"GGUF"[: len(data)]:
        raise ModelError(f"{path} is not a GGUF file; for safetensors, give the folder that holds config.json")
    cursor = _Cursor(path, data)
    _, version, tensor_count, key_count = cursor.unpack("4sIQQ")
    if version not in (2, 3):
        kind = "big-endian" if version & 0xFFFF == 0 else f"version {version}"
        raise UnsupportedError(f"{path} is a {kind} GGUF file; Canter reads little-endian versions 2 and 3")
    if tensor_count > MOST_TENSORS or key_count > MOST_KEYS:
        raise ModelError(f"{path} is damaged: it claims {tensor_count:,} tensors and {key_count:,} keys")
    metadata = {cursor.string(): cursor.value() for _ in range(key_count)}
    tensors = tuple(cursor.tensor() for _ in range(tensor_count))
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
        raise ModelError(f"{path} is damaged: general.alignment is not a power of two")
    return GgufFile(path, len(data), metadata, tensors, cursor.at + -cursor.at % alignment)


class _Cursor:
    def __init__(self, path: Path, data: mmap.mmap | bytes) -> None:
        self.path, self.data, self.at = path, data, 0
        self.end = min(len(data), MOST_HEADER_BYTES)
        self.strings_left = MOST_STRINGS

    def take(self, size: int) -> bytes:
        if self.at + size > self.end:
            raise self._overrun(self.at + size)
        self.at += size
        return self.data[self.at - size : self.at]

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack("<" + layout, self.take(struct.calcsize("<" + layout)))

    def string(self) -> str:
        return self.take(*self.unpack("Q")).decode(errors="replace")

    def strings(self, count: int) -> list[str]:
        self.strings_left -= count
        if self.strings_left < 0:
            raise ModelError(f"{self.path} is damaged: its header claims more than {MOST_STRINGS:,} strings")
        found: list[str] = []
        while len(found) < count:
            found += self._short_strings(count - len(found))
            # Step over whatever ended the run; by several, so that a file of such strings is not slow.
            found += [self.string() for _ in range(min(count - len(found), 128))]
        return found

    def _short_strings(self, most: int) -> list[str]:
        """A run of strings of 1 to 255 bytes, found in bulk: a vocabulary is nearly all of a header's time.

        Such a string's length is a byte and seven zeros. Text may look like that too, so the run lasts only while each
        string ends exactly where the next seems to begin.
        """
        chunk = bytearray(self.data[self.at : min(self.at + min(264 * most, 1 << 17), self.end)])
        words = np.ndarray(max(len(chunk) - 7, 0), "<i8", chunk, strides=(1,))  # one at every byte
        starts = np.flatnonzero((words > 0) & (words < 256))[: most + 1]
        chained = starts == np.r_[0, starts + 8 + words[starts]][:-1]
        count = int(np.argmin(np.r_[chained, False])) - 1
        if count < 1:
            return []
        np.frombuffer(chunk, np.uint8)[starts] = 1  # every length becomes the same separator
        self.at += int(starts[count])
        return chunk[: starts[count]].decode(errors="replace").split("\1" + "\0" * 7)[1:]

    def value(self) -> Any:
        (kind,) = self.unpack("I")
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            (number,) = self.unpack(self._number(kind))
            # The shortest decimal with a float32's bits is what its writer meant: 0.7, not 0.699999988.
            return float(str(np.float32(number))) if _NUMBERS[kind] == "f" else number
        kind, count = self.unpack("IQ")
        if kind == _STRING:
            return self.strings(count)
        element = np.dtype("<" + self._number(kind))
        return np.frombuffer(self.take(count * element.itemsize), element)

    def tensor(self) -> StoredTensor:
        name, (axes,) = self.string(), self.unpack("I")
        if axes > 4 or len(name) > 256:
            raise ModelError(f"{self.path} is damaged: tensor {name[:64]!r} has too many axes or too long a name")
        *shape, kind, offset = self.unpack(f"{axes}QIQ")
        return StoredTensor(name, tuple(reversed(shape)), kind, offset)

    def _number(self, kind: int) -> str:
        if kind not in _NUMBERS:  # arrays of arrays too, which llama.cpp neither writes nor reads
            raise ModelError(f"{self.path} is damaged: its header has a value of type {kind}")
        return _NUMBERS[kind]

    def _overrun(self, needed: int) -> ModelError:
        if needed > len(self.data):
            return cut_off(self.path, needed, len(self.data))
        return ModelError(f"{self.path} is damaged: its header is larger than {MOST_HEADER_BYTES:,} bytes")
