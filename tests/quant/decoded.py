"""Save what llama.cpp's own copy of the `gguf` package makes of the formats that the released one cannot decode.

PYTHONPATH=path/to/llama.cpp/gguf-py python tests/quant/decoded.py
"""

from pathlib import Path

import gguf
import numpy as np

SAVED = ("F8_E4M3", "Q1_0", "Q2_0")
DECODED = Path(__file__).with_suffix(".npz")

if __name__ == "__main__":
    arrays = {}
    for name in SAVED:
        kind = gguf.GGMLQuantizationType[name]
        block_bytes = gguf.GGML_QUANT_SIZES[kind][1]
        data = np.random.default_rng(0).permutation(np.arange(256 * min(block_bytes, 9)).astype(np.uint8))
        arrays[f"{name} bytes"] = data = data.reshape(-1, 2 * block_bytes)
        arrays[name] = gguf.dequantize(data, kind)
    np.savez_compressed(DECODED, **arrays)
