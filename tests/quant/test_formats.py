import subprocess
import sys

import gguf
import numpy as np
import pytest

from canter.quant import FORMATS, Separate
from canter.quant.decode import ArrayBlock
from tests.quant.blocks import QUANTIZED, gguf_values, stored
from tests.quant.decoded import DECODED, SAVED


def any_bytes(name):
    """Enough to meet every entry of a codebook, and scales that are subnormal, infinite and NaN."""
    return np.random.default_rng(0).integers(0, 256, (1000, 3 * FORMATS[name].block_bytes), np.uint8)


@pytest.mark.parametrize("name", SAVED)
def test_values_equal_those_of_llama_cpp(name):
    saved = np.load(DECODED)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(stored(name, saved[f"{name} bytes"]).values(), saved[name])


@pytest.mark.parametrize("name", [name for name in FORMATS if name not in SAVED])
def test_values_equal_those_of_the_gguf_package(name):
    format, weight = FORMATS[name], stored(name, any_bytes(name))
    assert (format.size, format.block_bytes) == gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(weight.values(), gguf_values(weight))


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_format_keeps_the_bounds_that_kernels_rely_on(name):
    format = FORMATS[name]
    block = ArrayBlock(format, any_bytes(name).reshape(-1, format.block_bytes))
    codes = np.array([format.codes(block, quad) for quad in range(format.size // 4)])
    assert codes.view(np.uint8).max() == format.highest
    assert np.array_equal(codes, [quad for group in range(format.groups) for quad in format.group_codes(block, group)])
    if format.groups > 1 and not isinstance(format, Separate):
        scales = np.array([format.group_scale(block, group) for group in range(format.groups)]).view(np.int32)
        assert -128 <= scales.min() <= scales.max() <= 127
        assert int(abs(scales).max()) * format.highest * 127 * format.size < 2**31


def test_codebooks_are_imported_only_when_they_are_used():
    script = "import sys, canter.quant; sys.exit('gguf' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
