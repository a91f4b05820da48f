"""MXFP4 as transformers stores it: `NAME_blocks` has 16 bytes for each 32 weights, and `NAME_scales` their exponent."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from canter.checkpoint import safetensors_file
from canter.errors import ModelError
from canter.quant import FORMATS, Format, Weight
from canter.quant.format import Field

_PART = re.compile(r"(?P<name>.+?)(_blocks)?_(?P<part>blocks|scales)")  # some tools repeat "_blocks"
_BLOCK = np.dtype([("exponent", "u1"), ("first", "<u8"), ("second", "<u8")])
_RUN = 4096  # blocks at a time, which stay in the CPU's cache


class U8(Format):
    """The bytes of a part, which mean nothing alone."""

    size = 1
    fields = (Field("byte", 1),)


def read_folder(folder: Path, wanted: Callable[[str], bool]) -> dict[str, Weight]:
    """Its tensors, with one in GGUF's MXFP4 in place of each two parts."""
    weights = safetensors_file.read_folder(folder, wanted, {**safetensors_file.FLOATS, "U8": U8()})
    whole = {name: weight for name, weight in weights.items() if not isinstance(weight.format, U8)}
    parts: dict[str, dict[str, Weight]] = {}
    for name in weights.keys() - whole.keys():
        if not (match := _PART.fullmatch(name)):
            raise ModelError(f"tensor {name[:256]} holds bytes, but is neither blocks nor scales")
        parts.setdefault(match["name"], {})[match["part"]] = weights[name]
    for name, pair in sorted(parts.items()):
        if name in whole or len(pair) != 2 or pair["blocks"].shape != (*pair["scales"].shape, 16):
            raise ModelError(f"tensor {name[:256]} must have blocks and scales that fit each other, and nothing else")
        whole[name] = _weight(name, pair["blocks"], pair["scales"])
    return whole


def _weight(name: str, blocks: Weight, scales: Weight) -> Weight:
    def read() -> NDArray[np.uint8]:
        codes, exponents = blocks.read(), scales.read().ravel()
        result = np.empty(len(codes), _BLOCK)
        for start in range(0, len(codes), _RUN):
            run = slice(start, start + _RUN)
            _rearrange(codes[run], exponents[run], result[run])
        return result.view(np.uint8).reshape(scales.rows, -1)

    format = FORMATS["MXFP4"]
    return Weight(name, format, (*scales.shape[:-1], scales.columns * format.size), read)


def _rearrange(codes: NDArray[np.uint8], exponents: NDArray[np.uint8], result: NDArray[np.void]) -> None:
    """Byte i holds weights 2i and 2i + 1 here, and weights i and i + 16 in a GGUF."""
    pairs = codes.astype("<u2")
    eights = ((pairs | pairs << 4) & 0x0F0F).view("<u8")  # a byte for each weight
    result["exponent"] = exponents
    result["first"] = eights[:, 0] | eights[:, 2] << 4
    result["second"] = eights[:, 1] | eights[:, 3] << 4
