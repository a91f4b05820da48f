import gguf
import numpy as np
import pytest

from canter.graph import ops
from canter.graph.graph import Graph
from canter.kernels.matrices import quantize
from canter.quant import FORMATS, Float, Separate
from canter.quant.decode import ArrayBlock
from tests.kernels.guards import guarded
from tests.kernels.products import OUTPUTS, ROWS, SLOW_TO_COMPILE, product_of
from tests.kernels.running import EPSILON, TILINGS, assert_same_bits, assert_within, given, launch, loaded, run
from tests.marks import slow_but
from tests.quant.blocks import gguf_values, stored, uniform


def as_multiplied(inputs, format):
    """Activations as a kernel sees them: each block in 127 steps either side of 0."""
    if isinstance(format, Float):
        return inputs.astype(np.float64)
    blocks = inputs.reshape(len(inputs), -1, format.span)
    largest = abs(blocks).max(-1, keepdims=True)
    codes = np.rint(blocks * (np.float32(127) / np.where(largest > 0, largest, 1)))
    return (codes.astype(np.float64) * (largest * np.float32(1 / 127))).reshape(inputs.shape)


def summed_exactly(format):
    """How many products a kernel adds as integers."""
    return format.group if isinstance(format, Separate) else format.size


def largest_terms(weight):
    """For each weight, a bound on the parts that a kernel adds up to make it."""
    format = weight.format
    if isinstance(format, Float):
        return abs(gguf_values(weight))
    block = ArrayBlock(format, weight.read().reshape(-1, format.block_bytes))
    factors = [format.factors(block, group) for group in range(format.groups)]
    bounds = np.stack([abs(scale) * (format.highest + format.zero) + abs(offset) for scale, offset in factors], axis=1)
    return bounds.repeat(format.group, axis=1).reshape(weight.shape)


@pytest.mark.parametrize("name", slow_but(FORMATS, *FORMATS.keys() - SLOW_TO_COMPILE))
def test_a_product_is_exact_but_for_rounding_and_the_same_at_any_number_of_rows(name):
    inputs, weight, output = product_of(name)
    format = weight.format
    with loaded(output, ROWS) as read:
        result = read(ROWS)
        for rows in (*range(1, 10), 17):
            assert_same_bits(read(rows, rows, rows), result[: 3 * rows])
    multiplied = as_multiplied(inputs, format)
    roundings = 2 * weight.columns // summed_exactly(format) + getattr(format, "groups", 0) + 4
    tolerance = roundings * EPSILON * (abs(multiplied) @ largest_terms(weight).T)
    assert_within(result, multiplied @ gguf_values(weight).T, tolerance)


@pytest.mark.parametrize("name", FORMATS)
def test_an_embedding_is_the_stored_row(name):
    _, weight, _ = product_of(name)
    np.testing.assert_array_equal(run(ops.embed(weight, *weight.shape), OUTPUTS, edge="start"), gguf_values(weight))


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_an_embedding_that_is_also_a_matrix_is_the_stored_row(name):
    _, weight, _ = product_of(name)
    rows = ops.embed(weight, *weight.shape)
    graph = Graph({"logits": rows, "product": ops.linear(rows, weight)})
    np.testing.assert_array_equal(run(graph, OUTPUTS, edge="start"), gguf_values(weight))


@pytest.mark.parametrize(
    ("tiling", "name"),
    [("neon", "F16"), ("avx2", "IQ2_S"), ("avx512", "BF16")]
    + [
        pytest.param(*case, marks=pytest.mark.slow)
        for case in (("neon", "Q4_1"), ("avx512", "Q8_0"), ("neon", "NVFP4"), ("neon", "IQ1_S"))
    ],
)
def test_the_portable_lowering_in_other_tiles_gives_the_same_bits(tiling, name):
    _, _, output = product_of(name)
    with loaded(output, ROWS, target=TILINGS[tiling]) as read:
        assert_same_bits(read(*range(1, 10), ROWS - 45), run(output, ROWS))


@pytest.mark.parametrize("name", ["Q4_0", "Q4_K"])
@pytest.mark.parametrize("damage", [np.nan, np.inf])
def test_quantizing_activations_does_not_hide_damage(name, damage):
    inputs, weight, _ = product_of(name)
    inputs[4, 100] = damage
    finite = np.isfinite(run(ops.linear(given(inputs), weight), 6))
    assert not finite[4].any()
    assert finite[[3, 5]].all()


@pytest.mark.parametrize("source", ["F32", "F16", "BF16"])
@pytest.mark.parametrize("name", ["Q8_0", "Q4_0"])
def test_quantizing_weights_gives_the_bytes_of_the_gguf_package(source, name):
    rng = np.random.default_rng(0)
    values = np.ldexp(uniform(rng, 1100, 32), rng.integers(-12, 12, (1100, 1)))
    values[0] = 0
    values[1:100] = rng.integers(-16, 17, (99, 32)) / 2  # ties in rounding, and between the largest magnitudes
    values[100:200] = np.c_[np.full(100, 127), rng.integers(-254, 255, (100, 31)) / 2]
    weight = stored(source, gguf.quantize(values, gguf.GGMLQuantizationType[source]).view(np.uint8))
    expected = gguf.quantize(gguf_values(weight), gguf.GGMLQuantizationType[name]).ravel()
    data, result = guarded(weight.nbytes), guarded(expected.size)
    data[:] = weight.read().ravel()
    launch(quantize(stored=weight.format, format=FORMATS[name]), data, len(values), result)
    np.testing.assert_array_equal(result, expected)
