"""Each op against its NumPy meaning, on odd sizes.

A tolerance counts the roundings on the way to a result, times the size of what is rounded. It is doubled where the
meaning, which is in float32 too, rounds as often.
"""

import numpy as np
import pytest

from canter.graph import ops, reference
from canter.quant import Weight
from tests.kernels.running import EPSILON, TILINGS, assert_same_bits, assert_within, given, loaded, run
from tests.quant.blocks import uniform

LENGTH = 300  # more than a step, and many pages
HALF_EPSILON = 2.0**-11


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def inputs(rng, *widths):
    """Tensors in ±1 that are views of one, and so start at odd addresses."""
    whole, ends = given(uniform(rng, LENGTH, sum(widths))), np.cumsum(widths).tolist()
    return [whole.columns(end - width, end) for width, end in zip(widths, ends, strict=True)]


def weight(rng, *shape):
    return Weight.of("random", uniform(rng, *shape))


def meaning(tensor):
    return reference.evaluate(tensor, range(LENGTH))


def check(output, tolerance, tiling=None):
    """Also that the bits are the same in small steps, with the guards at the other edge, and in another tiling."""
    result = run(output, LENGTH)
    assert_within(result, meaning(output), tolerance)
    with loaded(output, LENGTH, edge="start") as read:
        assert_same_bits(read(*range(1, 10), 33, 221, 1), result)
    if tiling:
        assert_same_bits(run(output, LENGTH, target=TILINGS[tiling]), result)


def test_embeddings_of_tokens_and_of_positions_add_exactly(rng):
    tables = [ops.embed(weight(rng, LENGTH, 13), LENGTH, 13, by_position=each) for each in (False, True)]
    check(tables[0] + tables[1], 0)


@pytest.mark.parametrize("width", [1, 37, 1280])
def test_sums_and_products_are_exact(rng, width):
    x, y = inputs(rng, width, width)
    check((x * y + weight(rng, width)) * 0.3 + x, 0)


@pytest.mark.parametrize("function", [ops.silu, ops.gelu, ops.sigmoid, ops.tanh, ops.softplus, ops.squared_relu])
def test_activation_functions(rng, function):
    [x] = inputs(rng, 21)
    check(function(x * 6.0), 2 * 12 * EPSILON * (1 + abs(meaning(x * 6.0))))


@pytest.mark.parametrize(("width", "group", "centred"), [(37, None, False), (96, None, True), (60, 12, False)])
def test_normalize(rng, width, group, centred):
    [x] = inputs(rng, width)
    output = ops.normalize(x + 0.5, 1e-2, group=group, centred=centred)
    check(output, 2 * ((group or width) / 2 + 4) * EPSILON * (abs(meaning(output)) + centred), "avx512")


def test_linear_maps_of_one_input_with_and_without_a_bias(rng):
    [x] = inputs(rng, 19)
    parts = ops.linear(x, weight(rng, 35, 19), weight(rng, 35)), ops.linear(x, weight(rng, 1, 19))
    check(ops.join(*parts), 2 * 20 * EPSILON * 20)


def test_two_products_in_one_stage(rng):
    [x] = inputs(rng, 11)
    output = ops.linear(x, weight(rng, 70, 11)) * ops.linear(x, weight(rng, 70, 11))
    check(output, 2 * 23 * EPSILON * 11**2)


def test_block_diagonal(rng):
    [x] = inputs(rng, 3 * 7)
    check(ops.block_diagonal(x, weight(rng, 3, 37, 7)), 2 * 7 * EPSILON * 7)


def test_joining_and_repeating_only_move_columns(rng):
    x, y = inputs(rng, 3 * 5, 3 * 18)
    check(ops.repeat(ops.join(x, y, heads=3), 2), 0)


@pytest.mark.parametrize(("softmax", "normalized"), [(True, False), (True, True), (False, True)])
def test_routes_take_the_highest_priorities_and_the_lower_expert_of_a_tie(rng, softmax, normalized):
    scores, priority = given(abs(uniform(rng, LENGTH, 11))), given(rng.integers(0, 4, (LENGTH, 11)))
    check(ops.route(scores, 3, softmax=softmax, normalized=normalized, priority=priority), 2 * 20 * EPSILON)


def test_a_mixture_of_experts(rng):
    x, scores = inputs(rng, 9, 5)
    routes = ops.route(scores, 3, softmax=True, normalized=True)
    hidden = ops.expert_linear(x, routes, weight(rng, 5, 35, 9))
    output = ops.mix_experts(ops.expert_linear(hidden, routes, weight(rng, 5, 13, 35)), routes)
    check(output, 2 * (9 + 35 + 20) * EPSILON * abs(meaning(hidden)).reshape(LENGTH, 3, 35).sum(-1).max())


def test_each_chosen_expert_adds_its_own_bias(rng):
    x, scores = inputs(rng, 9, 5)
    routes = ops.route(scores, 3, softmax=True, normalized=True)
    check(ops.expert_linear(x, routes, weight(rng, 5, 35, 9), weight(rng, 5, 35)), 2 * 10 * EPSILON * 10)


def test_limits_are_exact(rng):
    [x] = inputs(rng, 21)
    check(ops.at_least(ops.at_most(x, 0.5), -0.25), 0)


def attention_tolerance(scale, head_size):
    """Keys and values are rounded to float16, beside which float32's roundings are nothing.

    A score moves by at most its bound times that rounding, a weight by twice that share, and the values are in ±1.
    Scores are far below their bound, and errors cancel, so the root of the head's size stands for the size.
    """
    return HALF_EPSILON * (1 + 2 * scale * head_size**0.5)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "half", "window", "softcap", "tiling"),
    [(3, 3, 6, 0, None, None, None), (10, 2, 40, 7, 45, 1.5, "avx512"), (7, 1, 64, 32, None, None, "neon")],
)
def test_attention(rng, heads, kv_heads, size, half, window, softcap, tiling):
    rope = ops.Rope(tuple(0.7**index for index in range(half)), 1.1) if half else None
    parts = inputs(rng, heads * size, kv_heads * size, kv_heads * size)
    output = ops.attention(*parts, head_size=size, scale=0.9, rope=rope, window=window, softcap=softcap)
    check(output, attention_tolerance(0.9, size), tiling)


def test_latent_attention(rng):
    queries, keys = inputs(rng, 3 * 30, 30)
    output = ops.attention(queries, keys, 24, head_size=30, scale=0.9, rope=ops.Rope((1.0, 0.3, 0.01)))
    check(output, attention_tolerance(0.9, 30))


@pytest.mark.parametrize(("width", "taps"), [(7, 2), (100, 4)])
def test_convolution(rng, width, taps):
    [x] = inputs(rng, width)
    check(ops.convolve(x, weight(rng, width, taps)), 2 * taps * EPSILON * taps)


def test_rg_lru(rng):
    x, gate = inputs(rng, 45, 45)
    output, memory = ops.rg_lru(x, gate * 0.45 + -0.55), 1 / (1 - np.exp(-0.1))  # tokens that an error lasts for
    check(output, 2 * 12 * EPSILON * memory * abs(meaning(output)).max(), "neon")


@pytest.mark.parametrize(("rule", "size"), [(ops.delta_rule, 20), (ops.state_space, 80)])
def test_linear_attention(rng, rule, size):
    queries, keys, values, gate, rate = inputs(rng, 2 * 7, 2 * 7, 3 * size, 3, 3)
    # Keys shorter than 1 never make the state grow, so an error fades as the state does.
    output = rule(queries, keys * 7**-0.5, values, gate * 0.45 + -0.55, ops.sigmoid(rate), (1, 0, 1))
    check(output, 2 * (2 * 7 + 12) * EPSILON / (1 - np.exp(-0.1)) * 7**0.5, "avx512")
