"""A rotary embedding, from config.json."""

import math
from dataclasses import replace
from typing import Any

from canter.checkpoint import Metadata
from canter.graph.ops import Rope
from canter.models import rotary

FULL, SLIDING = "full_attention", "sliding_attention"  # the types of layer, which may each have their own
_OUTER_KEYS = ("rope_theta", "partial_rotary_factor")  # transformers 4 keeps these beside the parameters
_ORIGINAL = "original_max_position_embeddings"


def rope_parameters(keys: Metadata) -> dict[str, Any]:
    """Either one set of parameters, or a set for each type of layer. A family that edits them sets "rope_scaling"."""
    return keys.section("rope_scaling") or keys.section("rope_parameters")


def rope_keys(keys: Metadata, layer_type: str = FULL) -> Metadata:
    """One type of layer's parameters, gathered from where each version of transformers puts them."""
    parameters = Metadata(rope_parameters(keys), keys.origin)
    if FULL in parameters or SLIDING in parameters:
        parameters = parameters.nested(layer_type)
    values = {key: keys.raw(key) for key in _OUTER_KEYS} | {"rope_type": parameters.raw("type"), **parameters.values}
    if _ORIGINAL in keys:
        values[_ORIGINAL] = keys.raw(_ORIGINAL)
    gathered = Metadata(values, keys.origin)
    gathered.choice("llama_4_scaling_beta", 0)  # it scales queries by their position
    return gathered


def read_rope(model: Metadata, layer_type: str, head_size: int) -> Rope:
    keys = rope_keys(model, layer_type)
    base = keys.real("rope_theta", 10_000.0, least=rotary.LEAST_BASE)
    rope = rotary.plain(base, int(head_size * keys.real("partial_rotary_factor", 1.0, most=1)))
    context = model.integer("max_position_embeddings")
    original = keys.integer(_ORIGINAL, max(context, 2), least=2)
    match keys.choice("rope_type", "default", "linear", "llama3", "yarn", "longrope", "proportional"):
        case "proportional":  # the pairs span the whole head, and only the first of them turn
            turning = int(head_size * keys.real("partial_rotary_factor", 1.0, most=1) // 2)
            divisors = [keys.real("factor", 1.0) if pair < turning else math.inf for pair in range(head_size // 2)]
            return rotary.slowed(rotary.plain(base, head_size), divisors)
        case "linear":
            return rotary.linear(rope, keys.real("factor"))
        case "llama3":
            low, high = keys.real("low_freq_factor"), keys.real("high_freq_factor")
            return rotary.llama3(rope, keys.real("factor"), original, low, high)
        case "yarn":
            factor = keys.real("factor", context / original)
            rope = rotary.read_yarn(keys, rope, base, factor, original)
            return replace(rope, magnitude=keys.real("attention_factor", _yarn_magnitude(keys, factor)))
        case "longrope":
            return _longrope(keys, rope, keys.real("factor", context / original), original)
    return rope


def _yarn_magnitude(keys: Metadata, factor: float) -> float:
    over, under = keys.real("mscale", 0, least=0), keys.real("mscale_all_dim", 0, least=0)
    if over and under:
        return rotary.yarn_magnitude(factor, over) / rotary.yarn_magnitude(factor, under)
    return rotary.yarn_magnitude(factor)


def _longrope(keys: Metadata, rope: Rope, factor: float, original: int) -> Rope:
    magnitude = math.sqrt(1 + math.log(max(factor, 1), original))
    rope = replace(rope, magnitude=keys.real("attention_factor", magnitude))
    short = rotary.slowed(rope, keys.reals("short_factor", len(rope.frequencies)))
    long = rotary.slowed(rope, keys.reals("long_factor", len(rope.frequencies)))
    return rotary.longrope(short, long, original)
