"""The usual keys of config.json, as transformers 4 and 5 each spell them."""

from collections.abc import Mapping, Sequence
from typing import Any

from canter.checkpoint import HubCheckpoint, Metadata
from canter.models.config import MOST_LAYERS, Config, Experts, Layer, read_head_size, with_recurrent
from canter.models.hub.rope import FULL, SLIDING, read_rope

# Spellings of one activation.
SILU = ("silu", "swish")
TANH_GELU = ("gelu_pytorch_tanh", "gelu_new")


def text_keys(
    checkpoint: HubCheckpoint, defaults: Mapping[str, Any], aliases: Mapping[str, str] | None = None
) -> Metadata:
    """The text model's keys. `defaults` are transformers' own, and `aliases` maps its names to the usual ones."""
    stated = checkpoint.keys
    values = dict(stated.values)
    if not checkpoint.architecture.endswith("_text"):  # a multimodal model nests them
        values |= stated.section("text_config")
    if "tie_word_embeddings" in stated:  # the output matrix belongs to the outer model
        values["tie_word_embeddings"] = stated.raw("tie_word_embeddings")
    renamed = {usual: values[own] for own, usual in (aliases or {}).items() if own in values}
    return Metadata({**defaults, **values, **renamed}, stated.origin)


def read_config(keys: Metadata, layers: Sequence[Layer], activations: Sequence[str] = SILU) -> Config:
    keys.choice("hidden_act", *activations)
    keys.require({"is_causal": True, "use_bidirectional_attention": False})
    heads = keys.integer("num_attention_heads")
    return Config(
        vocabulary=keys.integer("vocab_size"),
        context=keys.integer("max_position_embeddings"),
        width=keys.integer("hidden_size"),
        mlp_width=0 if layers[0].experts else keys.integer("intermediate_size"),
        heads=heads,
        kv_heads=keys.integer("num_key_value_heads", heads),
        head_size=_head_size(keys),
        eps=keys.real("rms_norm_eps", 1e-6, least=0),
        tied=keys.flag("tie_word_embeddings", False),
        layers=tuple(layers),
    )


def layer_count(keys: Metadata) -> int:
    return keys.integer("num_hidden_layers", most=MOST_LAYERS)


def layers_of_type(keys: Metadata, other: str, usual: Sequence[bool]) -> list[bool]:
    """Which layers are of the `other` type, and not of full attention.

    transformers 5 lists each layer's type. Before that each family had its own rule, whose answer is `usual`.
    """
    if "layer_types" not in keys:
        return list(usual)
    return [each.choice("layer_types", FULL, other) == other for each in keys.each("layer_types", layer_count(keys))]


def attention_layers(keys: Metadata, sliding: Sequence[bool] | bool = False) -> list[Layer]:
    """Layers of rotary attention. `sliding` says which have a window, unless the file lists their types."""
    usual = [sliding] * layer_count(keys) if isinstance(sliding, bool) else sliding
    types = [SLIDING if slides else FULL for slides in layers_of_type(keys, SLIDING, usual)]
    windows = {FULL: None, SLIDING: keys.integer("sliding_window", 0, least=0) or None}
    ropes = {layer_type: read_rope(keys, layer_type, _head_size(keys)) for layer_type in dict.fromkeys(types)}
    return [Layer(window=windows[layer_type], rotary=ropes[layer_type]) for layer_type in types]


def hybrid_layers(keys: Metadata, recurrent: Sequence[bool], sliding: bool = False) -> list[Layer]:
    """Layers of rotary attention, but for the `recurrent` ones."""
    return with_recurrent(attention_layers(keys.updated({"layer_types": None}), sliding), recurrent)


def read_experts(keys: Metadata, width_key: str = "moe_intermediate_size") -> Experts:
    """Experts that a softmax chooses, with none shared."""
    keys.require({"decoder_sparse_step": 1, "mlp_only_layers": []})
    return Experts(
        count=keys.integer("num_local_experts" if "num_local_experts" in keys else "num_experts"),
        chosen=keys.integer("num_experts_per_tok"),
        width=keys.integer(width_key),
        normalized=keys.flag("norm_topk_prob", False),
    )


def _head_size(keys: Metadata) -> int:
    return read_head_size(keys, "head_dim", keys.integer("hidden_size"), keys.integer("num_attention_heads"))
