"""Gemma 4: Gemma 3 with wider heads in its full layers, and norms on the values too.

In the small models, the last layers read the keys of earlier ones, and each layer has an embedding of its own. In
26B-A4B, experts run beside each MLP. Its draft head, the assistant, is a few narrow layers that read the model's keys.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import sqrt

import numpy as np

from canter.checkpoint import Checkpoint, GgufCheckpoint, HubCheckpoint, Metadata
from canter.errors import ModelError, UnsupportedError
from canter.graph.ops import attention, embed, gelu, join, normalize, route, shared_attention, supplied, wanted
from canter.graph.tensor import Tensor
from canter.models import gguf, hub, rotary
from canter.models.config import MOST_HEAD_SIZE, Config, Experts, Layer, all_but_every
from canter.models.experts import routed_mlp
from canter.models.families import gemma2
from canter.models.family import Family, HeadFamily, Reader
from canter.models.gguf.rope import ROPE_TENSORS
from canter.models.gguf.rope import read_rope as read_gguf_rope
from canter.models.heads.head import Head
from canter.models.hub.rope import read_rope as read_hub_rope
from canter.models.layers import Outputs, embed_tokens, gated_mlp, head_norm, language_head, project, rms_norm
from canter.models.model import Model
from canter.models.rearranging import NamedWeights, rename, unfuse, unfused
from canter.models.scope import Scope
from canter.quant import Weight

HUB_DEFAULTS = {
    "vocab_size": 262_144,
    "max_position_embeddings": 131_072,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "tie_word_embeddings": True,
}
UNIFIED_DEFAULTS = HUB_DEFAULTS | {"max_position_embeddings": 262_144, "sliding_window": 1024}
ROPES = {
    hub.SLIDING: {"rope_theta": 1e4},
    hub.FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
NAMES = gemma2.NAMES | {
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    "pre_projection": "nextn.pre_projection",
    "post_projection": "nextn.post_projection",
    "layers.{}.per_layer_input_gate": "blk.{}.inp_gate",
    "layers.{}.per_layer_projection": "blk.{}.proj",
    "layers.{}.post_per_layer_input_norm": "blk.{}.post_norm",
    "layers.{}.layer_scalar": "blk.{}.layer_output_scale",
    "layers.{}.post_feedforward_layernorm_1": "blk.{}.post_ffw_norm_1",
    "layers.{}.pre_feedforward_layernorm_2": "blk.{}.pre_ffw_norm_2",
    "layers.{}.post_feedforward_layernorm_2": "blk.{}.post_ffw_norm_2",
    "layers.{}.router.proj": "blk.{}.ffn_gate_inp",
    "layers.{}.router.scale": "blk.{}.ffn_gate_inp.scale",
    "layers.{}.router.per_expert_scale": "blk.{}.ffn_down_exps.scale",
    "layers.{}.experts.gate_up_proj": "blk.{}.ffn_gate_up_exps",
    "layers.{}.experts.down_proj": "blk.{}.ffn_down_exps",
    "layers.{}.experts.{}.gate_proj": "blk.{}.ffn_gate_exps.{}",
    "layers.{}.experts.{}.up_proj": "blk.{}.ffn_up_exps.{}",
    "layers.{}.experts.{}.down_proj": "blk.{}.ffn_down_exps.{}",
}
TOWERS = [r"\b(vision_tower|audio_tower|vision_embedder|embed_vision|embed_audio)\."]
ASSISTANTS = ("gemma4_assistant", "gemma4_unified_assistant", "gemma4-assistant")
SCALES = {  # other names for them: as `NAMES` makes them, and in Ollama's first files
    "ffn_gate_inp.scale.weight": "ffn_gate_inp.scale",
    "ffn_down_exps.scale.weight": "ffn_down_exps.scale",
    "ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale",
}


@dataclass(frozen=True, kw_only=True)
class Gemma4Layer(Layer):
    head_size: int
    kv_heads: int
    mlp_width: int
    has_values: bool  # or else they come from the keys' matrix
    borrows: bool  # it has only queries, and reads the keys and values of the last layer of its type that has any

    @property
    def type(self) -> str:
        return hub.SLIDING if self.window else hub.FULL


@dataclass(frozen=True, kw_only=True)
class Gemma4Config(Config):
    layers: tuple[Gemma4Layer, ...]
    layer_input_width: int  # of each layer's own embedding; 0 if there are none


@dataclass(frozen=True, kw_only=True)
class AssistantConfig(Gemma4Config):
    target_width: int


def forward(weights: Scope, config: Gemma4Config) -> Outputs:
    x = embed_tokens(weights, config) * sqrt(config.width)
    return language_head(decoder(x, weights, config), weights, config)


def decoder(x: Tensor, weights: Scope, config: Gemma4Config) -> Tensor:
    """All the layers, and the last norm."""
    lenders = {layer.type: index for index, layer in enumerate(config.layers) if not layer.borrows}
    own_inputs = layer_inputs(x, weights, config) if config.layer_input_width else []
    for index, layer in enumerate(config.layers):
        block = weights.under(config.layer_prefix.format(index))
        lends = lenders.get(layer.type) == index
        update = self_attention(rms_norm(x, block, "attn_norm", config), block, layer, config, lends=lends)
        x += rms_norm(update, block, "post_attention_norm", config)
        x += rms_norm(feed_forward(x, block, layer, config), block, "post_ffw_norm", config)
        if own_inputs:
            gated = gelu(project(x, block, "inp_gate", config.layer_input_width)) * own_inputs[index]
            x += rms_norm(project(gated, block, "proj", config.width), block, "post_norm", config)
        # As a vector, since a constant would give each layer a kernel of its own.
        scale = block.shaped("layer_output_scale.weight", 1)
        x *= Weight.of(scale.name, np.repeat(scale.values(), config.width))
    return rms_norm(x, weights, "output_norm", config)


def layer_inputs(x: Tensor, weights: Scope, config: Gemma4Config) -> list[Tensor]:
    """Each layer's own embedding of the token: one part is looked up, and one is made from the main embedding."""
    size = config.layer_input_width
    width = size * len(config.layers)
    looked_up = embed(weights["per_layer_token_embd.weight"], config.vocabulary, width) * sqrt(size)
    projected = project(x, weights, "per_layer_model_proj", width) * (1 / sqrt(config.width))
    both = (head_norm(projected, weights, "per_layer_proj_norm", config, size) + looked_up) * sqrt(0.5)
    return [both.columns(start, start + size) for start in range(0, width, size)]


def self_attention(x: Tensor, weights: Scope, layer: Gemma4Layer, config: Config, *, lends: bool) -> Tensor:
    size, rope = layer.head_size, layer.rotary
    window = layer.window if layer.window and layer.window < config.context else None
    queries = head_norm(project(x, weights, "attn_q", config.heads * size), weights, "attn_q_norm", config, size)
    if layer.borrows:
        ahead = isinstance(config, AssistantConfig)
        mixed = shared_attention(
            queries,
            layer.type,
            kv_heads=layer.kv_heads,
            head_size=size,
            scale=1.0,
            rope=rope,
            window=window,
            ahead=ahead,
        )
    else:
        keys = project(x, weights, "attn_k", layer.kv_heads * size)
        values = project(x, weights, "attn_v", keys.width) if layer.has_values else keys
        keys, values = head_norm(keys, weights, "attn_k_norm", config, size), normalize(values, config.eps, group=size)
        name = layer.type if lends else None
        mixed = attention(queries, keys, values, head_size=size, scale=1.0, rope=rope, window=window, name=name)
    return project(mixed, weights, "attn_output", config.width)


def feed_forward(x: Tensor, weights: Scope, layer: Gemma4Layer, config: Config) -> Tensor:
    normed = rms_norm(x, weights, "ffn_norm", config)
    dense = gated_mlp(normed, weights, replace(config, mlp_width=layer.mlp_width), gelu)
    if (experts := layer.experts) is None:
        return dense
    seen = normalize(x, config.eps) * weights["ffn_gate_inp.scale"] * (1 / sqrt(config.width))
    scores, scales = project(seen, weights, "ffn_gate_inp", experts.count), weights["ffn_down_exps.scale"]
    routes = route(scores, experts.chosen, softmax=True, normalized=True, scales=scales)
    routed = routed_mlp(rms_norm(x, weights, "pre_ffw_norm_2", config), routes, weights, experts, gelu)
    return rms_norm(dense, weights, "post_ffw_norm_1", config) + rms_norm(routed, weights, "post_ffw_norm_2", config)


def hub_config(checkpoint: HubCheckpoint) -> Gemma4Config:
    config = read_hub_keys(hub_keys(checkpoint))
    _check_lenders(config.layers, config.layers, checkpoint.keys)
    return config


def hub_keys(checkpoint: HubCheckpoint) -> Metadata:
    if "unified" not in checkpoint.architecture:
        return hub.text_keys(checkpoint, HUB_DEFAULTS, gemma2.ALIASES)
    keys = hub.text_keys(checkpoint, UNIFIED_DEFAULTS, gemma2.ALIASES)
    return keys.updated({"hidden_size_per_layer_input": 0, "enable_moe_block": False})


def read_hub_keys(keys: Metadata) -> Gemma4Config:
    keys.choice("use_bidirectional_attention", None, False, "vision")  # the last is only among a picture's tokens
    keys = keys.with_defaults({"rope_parameters": ROPES}).updated({"use_bidirectional_attention": None})
    count = hub.layer_count(keys)
    # As in transformers, the last layer has no window, whatever the file says.
    sliding = [*hub.layers_of_type(keys, hub.SLIDING, all_but_every(6, count))[:-1], False]
    first_borrower = count - keys.integer("num_kv_shared_layers", 0, least=0, most=count)
    experts = None
    if keys.flag("enable_moe_block", False):
        total, chosen, width = map(keys.integer, ("num_experts", "top_k_experts", "moe_intermediate_size"))
        experts = Experts(count=total, chosen=chosen, width=width, normalized=True)
    layers = []
    for index, (slides, own) in enumerate(zip(sliding, _keys_by_layer(keys, sliding), strict=True)):
        size, borrows = own.integer("head_dim", most=MOST_HEAD_SIZE), index >= first_borrower
        doubled = borrows and keys.flag("use_double_wide_mlp", False)
        layer = Gemma4Layer(
            window=keys.integer("sliding_window") if slides else None,
            rotary=read_hub_rope(keys, hub.SLIDING if slides else hub.FULL, size),
            experts=experts,
            head_size=size,
            kv_heads=own.integer("num_key_value_heads"),
            mlp_width=keys.integer("intermediate_size") * (2 if doubled else 1),
            has_values=not borrows and (slides or not keys.flag("attention_k_eq_v", False)),
            borrows=borrows,
        )
        layers.append(layer)
    config = hub.read_config(keys, layers, hub.TANH_GELU)
    config = replace(config, logit_softcap=keys.real("final_logit_softcapping", 0, least=0) or None)
    return Gemma4Config(**vars(config), layer_input_width=keys.integer("hidden_size_per_layer_input", 0, least=0))


def _keys_by_layer(keys: Metadata, sliding: Sequence[bool]) -> list[Metadata]:
    """The first files give the sizes of full layers' heads under keys of their own. Later ones list them by layer."""
    if "per_layer_config" not in keys.values:
        full = {"head_dim": keys.integer("global_head_dim", most=MOST_HEAD_SIZE)}
        if keys.flag("attention_k_eq_v", False) and "num_global_key_value_heads" in keys:
            full["num_key_value_heads"] = keys.integer("num_global_key_value_heads")
        return [keys if slides else keys.updated(full) for slides in sliding]
    listed = keys.nested("per_layer_config")
    changes = {number.lstrip("0") or "0": listed.section(number) for number in listed.values}
    if others := {key for each in changes.values() for key in each} - {"head_dim", "num_key_value_heads"}:
        raise UnsupportedError(f"per_layer_config in {keys.origin} sets {min(others)[:64]!r}, which is not supported")
    return [keys.updated(changes.get(str(index), {})) for index in range(len(sliding))]


def hub_weights(checkpoint: HubCheckpoint, config: Gemma4Config) -> NamedWeights:
    return _arranged(hub.read_tensors(checkpoint, config, NAMES, TOWERS), config)


def gguf_config(checkpoint: GgufCheckpoint) -> Gemma4Config:
    config = read_gguf_keys(checkpoint, gguf.model_keys(checkpoint))
    _check_lenders(config.layers, config.layers, checkpoint.keys)
    return config


def read_gguf_keys(checkpoint: GgufCheckpoint, keys: Metadata) -> Gemma4Config:
    keys.choice("attention.scale", 1, 0)
    keys.choice("attn_logit_softcapping", 0)
    full, narrow = (keys.integer(f"attention.key_length{end}", most=MOST_HEAD_SIZE) for end in ("", "_swa"))
    keys.choice("attention.value_length_swa", narrow)
    base = keys.real("rope.freq_base_swa", 1e4, least=rotary.LEAST_BASE)
    sliding_rope = rotary.plain(base, keys.integer("rope.dimension_count_swa", narrow, most=narrow))
    full_rope = read_gguf_rope(checkpoint, keys, full)
    count = gguf.layer_count(keys)
    first_borrower = count - keys.integer("attention.shared_kv_layers", 0, least=0, most=count)
    experts = None
    if keys.integer("expert_count", 0, least=0):
        experts = replace(gguf.read_experts(checkpoint, keys), normalized=True)

    def by_layer(key: str) -> list[int]:
        return [each.integer(key) for each in gguf.each_layer(keys, key)]

    pattern = "attention.sliding_window_pattern"
    if not isinstance(keys.raw(pattern), list):
        raise ModelError(f"{keys.prefix}{pattern} in {keys.origin} must say which layers have a window")
    kv_heads, mlp_widths, layers = by_layer("attention.head_count_kv"), by_layer("feed_forward_length"), []
    for index, each in enumerate(gguf.each_layer(keys, pattern)):
        slides, borrows = each.flag(pattern, True), index >= first_borrower
        stored = any(f"blk.{index}.{name}.weight" in checkpoint.shapes for name in ("attn_v", "attn_qkv"))
        layer = Gemma4Layer(
            window=keys.integer("attention.sliding_window") if slides else None,
            rotary=sliding_rope if slides else full_rope,
            experts=experts,
            head_size=narrow if slides else full,
            kv_heads=kv_heads[index],
            mlp_width=mlp_widths[index],
            has_values=not borrows and (slides or stored),
            borrows=borrows,
        )
        layers.append(layer)
    # The usual reader takes one size for all layers, and the forward function takes none of these from it.
    uniform = {"attention.head_count_kv": kv_heads[0], "feed_forward_length": mlp_widths[0]}
    uniform |= {"attention.key_length_swa": full, "attention.value_length_swa": full}
    config = gguf.read_config(checkpoint, keys.updated(uniform), layers)
    return Gemma4Config(**vars(config), layer_input_width=keys.integer("embedding_length_per_layer_input", 0, least=0))


def gguf_weights(checkpoint: GgufCheckpoint, config: Gemma4Config) -> NamedWeights:
    return _arranged(gguf.read_tensors(checkpoint, config), config)


def _check_lenders(layers: Sequence[Gemma4Layer], lenders: Sequence[Gemma4Layer], keys: Metadata) -> None:
    lent = {layer.window: (layer.kv_heads, layer.head_size) for layer in lenders if not layer.borrows}
    if any(layer.borrows and lent.get(layer.window) != (layer.kv_heads, layer.head_size) for layer in layers):
        raise ModelError(f"{keys.origin} has a layer that shares keys, and the model has none like it that keeps them")


def _arranged(weights: NamedWeights, config: Gemma4Config) -> NamedWeights:
    for index, layer in enumerate(config.layers):
        prefix, keys = config.layer_prefix.format(index), layer.kv_heads * layer.head_size
        unfuse(weights, prefix, "attn_qkv", {"attn_q": config.heads * layer.head_size, "attn_k": keys, "attn_v": keys})
        for other, usual in SCALES.items():
            rename(weights, prefix + other, prefix + usual)
        for unused in ("attn_k", "attn_v", "attn_k_norm") if layer.borrows else ():  # many files have them
            weights.pop(f"{prefix}{unused}.weight", None)
    return unfused(weights, config)


def assistant_forward(weights: Scope, config: AssistantConfig) -> Outputs:
    """It scores every token. The small ones' centroids, which only narrow that search, are not used."""
    width = config.target_width
    token = embed(weights["token_embd.weight"], config.vocabulary, width) * sqrt(width)
    x = project(join(token, supplied("hidden", width)), weights, "nextn.pre_projection", config.width)
    x = decoder(x, weights, config)
    return {**language_head(x, weights, config), "hidden": project(x, weights, "nextn.post_projection", width)}


def read_assistant(checkpoint: Checkpoint, target: Model) -> Head | None:
    if checkpoint.architecture not in ASSISTANTS:
        return None
    if isinstance(checkpoint, HubCheckpoint):
        keys = hub_keys(checkpoint).updated({"hidden_size_per_layer_input": 0})
        own = read_hub_keys(keys.updated({"num_kv_shared_layers": hub.layer_count(keys)}))
        weights = hub.read_tensors(checkpoint, own, NAMES, [r"^masked_embedding\."])
    else:
        keys = gguf.model_keys(checkpoint).updated({"nextn_predict_layers": None})  # all its layers count as those
        own = read_gguf_keys(checkpoint, keys.updated({"attention.shared_kv_layers": gguf.layer_count(keys)}))
        weights = checkpoint.weights(lambda name: not name.startswith(("masked_embd", *ROPE_TENSORS)))
    assert isinstance(target.config, Gemma4Config)
    _check_lenders(own.layers, target.config.layers, checkpoint.keys)
    rename(weights, "token_embd.weight", "output.weight")
    own = replace(own, tied=False, logit_softcap=None, vocabulary=target.config.vocabulary)
    return Head(
        name=checkpoint.name,
        config=AssistantConfig(**vars(own), target_width=target.config.width),
        weights=weights | {"token_embd.weight": target.weights["token_embd.weight"]},
        forward=assistant_forward,
        features=lambda outputs: wanted(outputs["hidden"]),
    )


ASSISTANT = HeadFamily(claims=lambda checkpoint: checkpoint.architecture in ASSISTANTS, read=read_assistant)
GEMMA4 = Family(
    architecture="gemma4",
    forward=forward,
    hub=Reader(("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"), hub_config, hub_weights),
    gguf=Reader(("gemma4",), gguf_config, gguf_weights),
    head=ASSISTANT,
)
