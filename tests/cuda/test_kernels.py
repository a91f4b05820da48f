"""Each op and format on the GPU against its NumPy meaning, on odd sizes."""

import numpy as np
import pytest

from canter.graph import ops, reference
from canter.quant import FORMATS, Weight
from tests.cuda.running import backwards, loaded
from tests.kernels.running import given
from tests.marks import slow_but
from tests.quant.blocks import random_weight, uniform

LENGTH = 150  # more than a chunk of attention
SINGLE, HALF = 2.0**-24 * 64, 2.0**-11 * 4  # some roundings, to float32 and to the keys' float16, of the largest result


def check(emulation, output, tolerance, length=LENGTH):
    """Also that a row has the same bits with fewer rows beside it, and with the threads in another order."""
    expected = reference.evaluate(output, range(length))
    with loaded(output, length) as rows:
        result = rows(length)
        assert (abs(result - expected) <= tolerance * abs(expected).max()).all()
        with backwards(emulation):
            for count in (1, 2, 3, length):
                assert np.array_equal(rows(count), result[:count]), count


def whole_numbers(rng, rows, columns):
    """Inputs that are quantized with no loss, and whose blocks have different scales. The first rows are extreme."""
    codes = rng.integers(-127, 128, (rows, columns))
    codes[:, ::32], codes[:3] = 127, [[127], [-127], [0]]
    return np.ldexp(codes, rng.integers(-2, 1, (rows, -(-columns // 256))).repeat(256, axis=1)[:, :columns])


@pytest.mark.parametrize("name", slow_but(FORMATS, "BF16", "Q4_1", "IQ4_NL", "Q6_K", "NVFP4"))
def test_a_product_in_each_format(emulation, name):
    rng, columns = (
        np.random.default_rng(0),
        {1: 277, 32: 19 * 32, 64: 19 * 64, 128: 9 * 128, 256: 5 * 256}[FORMATS[name].size],
    )
    output = ops.linear(given(whole_numbers(rng, 11, columns)), random_weight(rng, name, 301, columns))
    check(emulation, output, SINGLE, 11)


@pytest.mark.parametrize("name", slow_but(FORMATS, "F16", "Q5_0"))
def test_an_embedding_is_the_stored_row(emulation, name):
    weight = random_weight(np.random.default_rng(0), name, 300, 512)
    with loaded(ops.embed(weight, 300, 512), 300) as rows:
        assert np.array_equal(rows(300), weight.values())


@pytest.mark.parametrize("name", slow_but(["Q4_0", "Q4_K", "BF16"], "Q4_0"))
def test_two_products_with_rows_as_long_as_a_real_models(emulation, name):
    """Their loops are unrolled, and an embedding's row is too long for shared memory."""
    rng, columns = np.random.default_rng(0), 14336
    x = given(whole_numbers(rng, 5, columns)) + 0.0
    gate, up = (ops.linear(x, random_weight(rng, name, 64, columns)) for _ in range(2))
    check(emulation, gate * up, 2 * SINGLE, 5)


class Parts:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def inputs(self, *widths):
        """Views of one tensor, which so start at odd addresses."""
        whole, ends = given(uniform(self.rng, LENGTH, 1 + sum(widths))), (1 + np.cumsum(widths)).tolist()
        return [whole.columns(end - width, end) for width, end in zip(widths, ends, strict=True)]

    def weight(self, *shape):
        return Weight.of("random", uniform(self.rng, *shape))

    def elementwise(self):
        x, y = self.inputs(1280, 1280)
        return ops.silu(x) * ops.gelu(y) + ops.softplus(x) * ops.tanh(y) + self.weight(1280)

    def normalize(self):
        x, y = self.inputs(1100, 60)
        return ops.join(ops.normalize(x + 0.5, 1e-2, centred=True), ops.normalize(y, 1e-2, group=12))

    def block_diagonal(self):
        return ops.block_diagonal(*self.inputs(3 * 7), self.weight(3, 37, 7))

    def experts(self):
        x, scores = self.inputs(12, 5)
        routes = ops.route(scores, 3, softmax=True, normalized=False)
        hidden = ops.expert_linear(x, routes, self.weight(5, 35, 12))
        return ops.mix_experts(ops.expert_linear(hidden, routes, self.weight(5, 13, 35)), routes)

    def clamped_experts_with_biases(self):
        x, scores = self.inputs(12, 5)
        routes = ops.route(scores, 3, softmax=True, normalized=True)
        return ops.at_least(
            ops.at_most(ops.expert_linear(x, routes, self.weight(5, 35, 12), self.weight(5, 35)), 1), -1
        )

    def recurrences(self):
        x, gate = self.inputs(45, 45)
        return ops.rg_lru(ops.convolve(x, self.weight(45, 4)), gate * 0.45 + -0.55)

    def delta_rule(self):
        queries, keys, values, gate, rate = self.inputs(2 * 7, 2 * 7, 3 * 20, 3, 3)
        return ops.delta_rule(queries, keys * 7**-0.5, values, gate * 0.45 + -0.55, ops.sigmoid(rate), (1, 0, 1))

    def state_space(self):
        queries, keys, values, gate, rate = self.inputs(7, 7, 2 * 64, 2, 2)
        return ops.squared_relu(ops.state_space(queries, keys * 0.1, values, gate * 0.45 + -0.55, rate, (0, 0)))

    def attention_in_a_window(self):
        rope = ops.Rope(tuple(0.7**index for index in range(7)), 1.1)
        return ops.attention(*self.inputs(10 * 40, 80, 80), head_size=40, rope=rope, window=45, softcap=1.5)

    def attention_with_wide_heads(self):
        return ops.attention(*self.inputs(10 * 256, 256, 256), head_size=256)

    def attention_with_sinks_and_shared_keys(self):
        rope, parts = ops.Rope((1.0, 0.3, 0.01)), self.inputs(4 * 16, 32, 32)
        x = ops.attention(*parts, head_size=16, rope=rope, sinks=Weight.of("sinks", [-2, 0, 3, 6]), name="first")
        for ahead in (False, True):
            x += ops.shared_attention(x, "first", kv_heads=2, head_size=16, scale=2.0, rope=rope, ahead=ahead)
        return x

    def attention_to_latents(self):
        return ops.attention(*self.inputs(3 * 30, 30), 24, head_size=30, rope=ops.Rope((1.0, 0.3, 0.01)))


OPS = [name for name in vars(Parts) if name not in ("inputs", "weight") and not name.startswith("_")]


@pytest.mark.parametrize("name", slow_but(OPS, "attention_in_a_window"))
def test_an_op(emulation, name):
    check(emulation, getattr(Parts(), name)(), HALF if name.startswith("attention") else SINGLE)
