"""Random weights in any format, and what the `gguf` package says that they are."""

import gguf
import numpy as np

from canter.quant import FORMATS, Float, Quantized, Weight
from tests.quant.decoded import SAVED

QUANTIZED = [name for name, format in FORMATS.items() if isinstance(format, Quantized)]


def uniform(rng, *shape):
    """In ±1. They come from integers by exact steps, so every machine draws the same."""
    return rng.integers(-(2**23), 2**23, shape).astype(np.float32) / np.float32(2**23)


def stored(name, data):
    format = FORMATS[name]
    return Weight(name, format, (len(data), data.shape[1] // format.block_bytes * format.size), lambda: data)


def random_weight(rng, name, rows, columns):
    """Row i of the first 256 has i in every byte but its real factors, which gives runs of the extreme codes."""
    format = FORMATS[name]
    if name == "F8_E4M3":
        return stored(
            name, (rng.integers(0, 0x7F, (rows, columns)) | rng.integers(0, 2, (rows, columns)) << 7).astype(np.uint8)
        )
    if isinstance(format, Float):
        return stored(name, gguf.quantize(uniform(rng, rows, columns), gguf.GGMLQuantizationType[name]).view(np.uint8))
    blocks = rng.integers(0, 256, (rows, columns // format.size, format.block_bytes), np.uint8)
    blocks[:256] = np.arange(min(rows, 256))[:, None, None]
    for field in format.fields:
        start = format.locate(field.name)[1]
        if field.name in ("d", "dmin", "m"):
            blocks[..., start : start + 2] = uniform(rng, *blocks.shape[:2], 1).astype(np.float16).view(np.uint8)
        elif name == "MXFP4" and field.name == "e":
            blocks[..., start] = rng.integers(120, 130, blocks.shape[:2])
        elif name == "NVFP4" and field.name == "e":
            blocks[..., start : start + 4] = rng.integers(0, 0x80, (*blocks.shape[:2], 4))
    if name == "IQ1_M":
        blocks[..., -1] &= 0xBF  # the top bit of its float16's exponent
    return stored(name, blocks.reshape(rows, -1))


def gguf_values(weight):
    """For the formats that the package lacks they are our own, which test_formats.py holds to llama.cpp's."""
    if weight.format.name in SAVED:
        return weight.values()
    return gguf.dequantize(weight.read(), gguf.GGMLQuantizationType[weight.format.name])
