"""Each layer's kind, window and rotary embedding, from a GGUF's keys."""

import re
from collections.abc import Mapping
from dataclasses import replace

from canter.checkpoint import rotary
from canter.checkpoint.config import Layer
from canter.checkpoint.families import Family
from canter.checkpoint.settings import Settings
from canter.graph.ops import Rope
from canter.graph.tensor import expect
from canter.quant import Weight

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")


def read_layers(
    family: Family, settings: Settings, weights: Mapping[str, Weight], count: int, head_size: int
) -> tuple[Layer, ...]:
    architecture = family.architecture
    if architecture == "gpt2":
        return (Layer(),) * count
    size = settings.integer("rope.dimension_count", head_size, most=head_size)
    if family.gguf_permuted:
        settings.choice("rope.dimension_count", head_size)
    full = Layer(rotary=_rotary(family, settings, weights, size))
    window = settings.integer("attention.sliding_window", 4096 if architecture == "gemma2" else 0, least=0)
    if architecture == "llama" and not window and _is_first_mistral(settings):
        window = 4096
    sliding = replace(full, window=window or None)
    if architecture == "gemma3" and window:
        base = settings.real("rope.freq_base_swa", 10_000.0, least=rotary.LEAST_BASE)
        sliding = replace(sliding, rotary=rotary.plain(base, size))
    layers = [sliding if slides else full for slides in _sliding_pattern(family, settings, count)]
    for index, each in enumerate(settings.each("attention.rope_pattern", count)):
        if not each.flag("attention.rope_pattern", architecture != "smollm3" or index % 4 != 3):
            layers[index] = replace(layers[index], rotary=None)
    hybrid = family.delta_net or architecture == "lfm2"
    for index, each in enumerate(settings.each("attention.head_count_kv", count)):
        if each.integer("attention.head_count_kv", 1, least=0 if hybrid else 1) == 0:
            layers[index] = Layer(recurrent=True)
    if family.delta_net:
        period = settings.integer("full_attention_interval", 4)
        for index, each in enumerate(settings.each("attention.recurrent_layers", count)):
            if each.flag("attention.recurrent_layers", (index + 1) % period != 0):
                layers[index] = Layer(recurrent=True)
    return tuple(layers)


def _is_first_mistral(settings: Settings) -> bool:
    """The converter drops the window of Mistral 7B v0.1. Later models of its shape have another rotary base."""
    shape = [settings.raw(key) for key in ("embedding_length", "feed_forward_length", "attention.head_count_kv")]
    named = re.search(r"mistral.7b.{,20}v0\.1", str(settings.values.get("general.name")), re.IGNORECASE)
    unscaled = settings.raw("rope.freq_base") in (None, 10_000) and settings.raw("rope.scaling.factor") in (None, 0, 1)
    return unscaled and (shape == [4096, 14_336, 8] or bool(named))


def _sliding_pattern(family: Family, settings: Settings, count: int) -> list[bool]:
    key = "attention.sliding_window_pattern"
    if isinstance(settings.raw(key), list):
        return [each.flag(key, True) for each in settings.each(key, count)]
    period = settings.integer(key, family.full_every, least=0)
    return [period == 0 or (index + 1) % period != 0 for index in range(count)]


def _rotary(family: Family, settings: Settings, weights: Mapping[str, Weight], size: int) -> Rope:
    base = settings.real("rope.freq_base", family.gguf_base, least=rotary.LEAST_BASE)
    rope = rotary.plain(base, size)
    factor_key = "rope.scaling.factor" if "rope.scaling.factor" in settings else "rope.scale_linear"
    factor = 1.0 if settings.raw(factor_key) == 0 else settings.real(factor_key, 1.0)
    original = settings.integer("rope.scaling.original_context_length", settings.integer("context_length"))
    magnitude = 1.0
    match settings.choice("rope.scaling.type", "linear", "none", "yarn", "longrope"):
        case "linear":
            rope = rotary.linear(rope, factor)
        case "yarn":
            scaling = replace(settings, prefix=settings.prefix + "rope.scaling.yarn_")
            slow, fast = scaling.real("beta_slow", 1), scaling.real("beta_fast", 32)
            rope = rotary.yarn(rope, base, factor, original, slow, fast, scaling.flag("truncate", True))
            magnitude = rotary.yarn_magnitude(factor)  # neither llama.cpp nor transformers reads yarn_attn_factor
    rope = replace(rope, magnitude=magnitude * settings.real("rope.scaling.attn_factor", 1.0))
    divisors, short, long = (weights.get(name) for name in ROPE_TENSORS)
    rope = _slowed(rope, divisors)
    return rotary.longrope(_slowed(rope, short), _slowed(rope, long), original) if long else _slowed(rope, short)


def _slowed(rope: Rope, divisors: Weight | None) -> Rope:
    """The llama3 and LongRoPE scalings are stored as a divisor for each frequency."""
    if divisors is None:
        return rope
    count = len(rope.frequencies)
    expect(divisors, count)
    return rotary.slowed(rope, Settings({divisors.name: divisors.values()}, "the model").reals(divisors.name, count))
