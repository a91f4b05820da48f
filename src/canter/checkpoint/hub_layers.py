"""Each layer's kind, window and rotary embedding, from config.json."""

import math
from dataclasses import replace

from canter.checkpoint import rotary
from canter.checkpoint.config import MOST_LAYERS, Layer
from canter.checkpoint.families import Family
from canter.checkpoint.settings import Settings
from canter.errors import ModelError
from canter.graph.ops import Rope

FULL, SLIDING, RECURRENT = "full_attention", "sliding_attention", "conv"


def read_layers(family: Family, settings: Settings, head_size: int) -> tuple[Layer, ...]:
    count = settings.integer("num_hidden_layers", most=MOST_LAYERS)
    if family.architecture == "gpt2":
        return (Layer(),) * count
    if family.architecture == "recurrentgemma":
        # DeepMind's window, which the model was trained with, does not count the token's own key.
        window = settings.integer("attention_window_size", 2048) + 1
    else:
        window = settings.integer("sliding_window", 0, least=0)
    kinds = _kinds(family, settings, count)
    layer_of = {RECURRENT: Layer(recurrent=True)}
    if FULL in kinds:
        layer_of[FULL] = Layer(rotary=_rotary(family, settings, FULL, head_size))
    if SLIDING in kinds:
        layer_of[SLIDING] = Layer(window=window or None, rotary=_rotary(family, settings, SLIDING, head_size))
    layers = [layer_of[kind] for kind in kinds]
    if family.architecture == "smollm3":
        interval = settings.integer("no_rope_layer_interval", 4)
        for index, each in enumerate(settings.each("no_rope_layers", count)):  # despite its name, 1 means rope
            if not each.flag("no_rope_layers", (index + 1) % interval != 0):
                layers[index] = replace(layers[index], rotary=None)
    return tuple(layers)


def _kinds(family: Family, settings: Settings, count: int) -> list[str]:
    """transformers 5 lists each layer's kind; before that, each family had its own rule."""
    architecture = family.architecture
    if architecture == "recurrentgemma":
        cycle = [each.choice("block_types", "recurrent", "attention") for each in settings.each("block_types")]
        if not cycle:
            raise ModelError(f"block_types in {settings.origin} is empty")
        return [RECURRENT if cycle[index % len(cycle)] == "recurrent" else SLIDING for index in range(count)]
    if "layer_types" in settings:
        other = "linear_attention" if family.delta_net else RECURRENT if architecture == "lfm2" else SLIDING
        kinds = [each.choice("layer_types", FULL, other) for each in settings.each("layer_types", count)]
        return [kind if kind in (FULL, SLIDING) else RECURRENT for kind in kinds]
    if family.delta_net:
        period = settings.integer("full_attention_interval", 4)
        return [RECURRENT if (index + 1) % period else FULL for index in range(count)]
    if architecture == "lfm2" and "full_attn_idxs" in settings:
        full = {each.integer("full_attn_idxs", least=0) for each in settings.each("full_attn_idxs")}
        return [FULL if index in full else RECURRENT for index in range(count)]
    if architecture in ("qwen2", "qwen3") and settings.flag("use_sliding_window", False):
        first = settings.integer("max_window_layers", least=0)
        return [FULL if index < first else SLIDING for index in range(count)]
    if family.full_every:
        period = settings.integer("sliding_window_pattern", family.full_every)
        return [SLIDING if (index + 1) % period else FULL for index in range(count)]
    if settings.raw("model_type") in ("mistral", "phi3"):
        return [SLIDING] * count
    settings.choice("use_sliding_window", False)
    return [FULL] * count


def _rope_settings(family: Family, settings: Settings, kind: str) -> Settings:
    """One kind of layer's keys, gathered from where each version of transformers puts them."""
    parameters = Settings(settings.section("rope_scaling") or settings.section("rope_parameters"), settings.origin)
    outer = {key: settings.raw(key) for key in ("rope_theta", "partial_rotary_factor")}
    local = family.architecture == "gemma3" and kind == SLIDING  # these have their own base, and are never stretched
    if local:
        outer["rope_theta"] = settings.raw("rope_local_base_freq")
    if FULL in parameters or SLIDING in parameters:
        inner = parameters.section(kind)
    else:
        inner = {} if local else dict(parameters.values)
    values = outer | {"rope_type": inner.get("type")} | inner
    if "original_max_position_embeddings" in settings:
        values["original_max_position_embeddings"] = settings.raw("original_max_position_embeddings")
    if family.architecture == "phi3" and values["rope_type"] in ("su", "yarn"):  # its first names for LongRoPE
        values["rope_type"] = "longrope"
    return Settings(values, settings.origin)


def _rotary(family: Family, model: Settings, kind: str, head_size: int) -> Rope:
    settings = _rope_settings(family, model, kind)
    base = settings.real("rope_theta", 10_000.0, least=rotary.LEAST_BASE)
    rope = rotary.plain(base, int(head_size * settings.real("partial_rotary_factor", 1.0, most=1)))
    context = model.integer("max_position_embeddings")
    original = settings.integer("original_max_position_embeddings", max(context, 2), least=2)
    if not family.delta_net:  # for text, Qwen3.5's sections all take the same position
        settings.choice("mrope_section", None)
    if family.latent:  # there, a scaling may change the attention's scale too
        settings.choice("rope_type", "default")
        settings.choice("partial_rotary_factor", 1)
    match settings.choice("rope_type", "default", "linear", "llama3", "yarn", "longrope"):
        case "linear":
            rope = rotary.linear(rope, settings.real("factor"))
        case "llama3":
            low, high = settings.real("low_freq_factor"), settings.real("high_freq_factor")
            rope = rotary.llama3(rope, settings.real("factor"), original, low, high)
        case "yarn":
            factor = settings.real("factor", context / original)
            slow, fast = settings.real("beta_slow", 1), settings.real("beta_fast", 32)
            rope = rotary.yarn(rope, base, factor, original, slow, fast, settings.flag("truncate", True))
            over, under = (settings.real(key, 0, least=0) for key in ("mscale", "mscale_all_dim"))
            over, under = (over, under) if over and under else (1, 0)
            magnitude = rotary.yarn_magnitude(factor, over) / rotary.yarn_magnitude(factor, under)
            rope = replace(rope, magnitude=settings.real("attention_factor", magnitude))
        case "longrope":
            magnitude = math.sqrt(1 + math.log(max(settings.real("factor", context / original), 1), original))
            rope = replace(rope, magnitude=settings.real("attention_factor", magnitude))
            short, long = (settings.reals(key, len(rope.frequencies)) for key in ("short_factor", "long_factor"))
            return rotary.longrope(rotary.slowed(rope, short), rotary.slowed(rope, long), original)
    return rope
