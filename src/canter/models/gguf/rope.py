"""A rotary embedding, from a GGUF's keys and tensors."""

from dataclasses import replace
from math import inf

from canter.checkpoint import GgufCheckpoint, Metadata
from canter.graph.ops import Rope
from canter.graph.tensor import expect
from canter.models import rotary
from canter.quant import Weight

# The llama3 and LongRoPE scalings are stored as a divisor for each frequency.
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_UNSCALED = ("none", "default", "")  # the last two are Ollama's
_STILL = 1e30  # the divisor of a pair that does not turn at all


def read_rope(checkpoint: GgufCheckpoint, keys: Metadata, head_size: int) -> Rope:
    base = keys.real("rope.freq_base", 10_000.0, least=rotary.LEAST_BASE)
    rope = rotary.plain(base, keys.integer("rope.dimension_count", head_size, most=head_size))
    factor_key = "rope.scaling.factor" if "rope.scaling.factor" in keys else "rope.scale_linear"
    factor = 1.0 if keys.raw(factor_key) == 0 else keys.real(factor_key, 1.0)
    original = keys.integer("rope.scaling.original_context_length", keys.integer("context_length"))
    magnitude = keys.real("rope.scaling.attn_factor", 1.0)
    match keys.choice("rope.scaling.type", "linear", "yarn", "longrope", *_UNSCALED):
        case "linear":
            rope = rotary.linear(rope, factor)
        case "yarn":
            rope = rotary.read_yarn(keys.under("rope.scaling.yarn_"), rope, base, factor, original)
            magnitude *= rotary.yarn_magnitude(factor)  # as in llama.cpp, yarn_attn_factor has no part in it

    stored = checkpoint.weights(lambda name: name in ROPE_TENSORS and checkpoint.on_disk)
    divisors, short, long = (stored.get(name) for name in ROPE_TENSORS)
    rope = _slowed(replace(rope, magnitude=magnitude), divisors)
    if long:
        return rotary.longrope(_slowed(rope, short), _slowed(rope, long), original)
    return _slowed(rope, short)


def read_sliding_rope(keys: Metadata, full: Rope) -> Rope:
    """Layers with a window may have a base of their own, and are then never stretched."""
    size = keys.choice("rope.dimension_count_swa", 2 * len(full.frequencies))
    if "rope.freq_base_swa" not in keys:
        return full
    return rotary.plain(keys.real("rope.freq_base_swa", least=rotary.LEAST_BASE), size)


def _slowed(rope: Rope, divisors: Weight | None) -> Rope:
    if divisors is None:
        return rope
    count = len(rope.frequencies)
    expect(divisors, count)
    stored = Metadata({divisors.name: divisors.values()}, "the model").each(divisors.name, count)
    checked = [each.real(divisors.name, most=inf) for each in stored]
    return rotary.slowed(rope, [inf if divisor >= _STILL else divisor for divisor in checked])
