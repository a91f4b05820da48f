"""Qwen3.5, dense or with experts: three gated delta nets for each layer of gated attention."""

from dataclasses import dataclass, replace
from functools import partial
from math import sqrt
from typing import cast

import numpy as np

from canter.checkpoint import Checkpoint, GgufCheckpoint, HubCheckpoint, Metadata
from canter.errors import ModelError
from canter.graph.ops import delta_rule, normalize, sigmoid, silu, softplus
from canter.graph.tensor import Tensor
from canter.models import gguf, hub
from canter.models.config import MOST_HEAD_SIZE, Config, Layer, all_but_every, read_taps, with_experts, with_recurrent
from canter.models.experts import feed_forward
from canter.models.family import AdapterTerm, Family, HeadFamily, Reader
from canter.models.heads import mtp
from canter.models.heads.head import Head
from canter.models.hub.weights import USUAL_NAMES
from canter.models.layers import (
    Outputs,
    embed_tokens,
    head_norm,
    language_head,
    log_decays,
    project,
    rms_norm,
    self_attention,
    short_convolution,
)
from canter.models.model import Model
from canter.models.rearranging import (
    NamedWeights,
    changed,
    rename,
    reshaped,
    unfuse,
    unfused,
    with_whole_norms,
)
from canter.models.scope import Scope

BY_VALUE_HEAD = ("attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta", "ssm_out")  # the matrices that have a part for each
LENGTH_EPS = 1e-6  # added to a query's or key's squared length
FULL_EVERY = 4
DENSE = ("qwen3_5", "qwen3_5_text", "qwen35")  # the architectures that have no experts
HUB_DEFAULTS = {
    "max_position_embeddings": 32_768,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "norm_topk_prob": True,
}
GGUF_DEFAULTS = {"rope.freq_base": 1e7, "expert_weights_norm": True}
NAMES = {
    "layers.{}.post_attention_layernorm": "blk.{}.post_attention_norm",
    "layers.{}.linear_attn.in_proj_qkv": "blk.{}.attn_qkv",
    "layers.{}.linear_attn.in_proj_z": "blk.{}.attn_gate",
    "layers.{}.linear_attn.in_proj_a": "blk.{}.ssm_alpha",
    "layers.{}.linear_attn.in_proj_b": "blk.{}.ssm_beta",
    "layers.{}.linear_attn.conv1d": "blk.{}.ssm_conv1d",
    "layers.{}.linear_attn.dt": "blk.{}.ssm_dt",
    "layers.{}.linear_attn.A_log": "blk.{}.ssm_a_log",
    "layers.{}.linear_attn.norm": "blk.{}.ssm_norm",
    "layers.{}.linear_attn.out_proj": "blk.{}.ssm_out",
    "layers.{}.mlp.shared_expert_gate": "blk.{}.ffn_gate_inp_shexp",
    "layers.{}.mlp.shared_expert.gate_proj": "blk.{}.ffn_gate_shexp",
    "layers.{}.mlp.shared_expert.up_proj": "blk.{}.ffn_up_shexp",
    "layers.{}.mlp.shared_expert.down_proj": "blk.{}.ffn_down_shexp",
}
HEAD_NAMES = {
    "mtp.fc": "blk.0.nextn.eh_proj",
    "mtp.pre_fc_norm_embedding": "blk.0.nextn.enorm",
    "mtp.pre_fc_norm_hidden": "blk.0.nextn.hnorm",
    "mtp.norm": "blk.0.nextn.shared_head_norm",
    "mtp.embed_tokens": "blk.0.nextn.embed_tokens",
    "mtp.shared_head.head": "blk.0.nextn.shared_head_head",
    "mtp.shared_head.norm": "blk.0.nextn.shared_head_norm",
} | {f"mtp.{stored}": name for stored, name in (USUAL_NAMES | NAMES).items() if stored.startswith("layers.")}
# Where a head has further layers, for later guesses, its first stands in for them.
ALL_BUT_THE_HEAD = r"^(?!(model\.)?mtp\.)|\blayers\.[1-9]"


@dataclass(frozen=True)
class DeltaNet:
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # of the convolution over queries, keys and values
    tiled: bool  # value heads take the key heads in turn, as in GGUF; otherwise neighbours share one
    sigmoid_gate: bool = False  # on its output; otherwise SiLU

    def __post_init__(self) -> None:
        if self.value_heads % self.key_heads:
            raise ModelError(f"the delta net's {self.value_heads} value heads cannot share {self.key_heads} key heads")

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_size

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_size

    @property
    def qkv_width(self) -> int:
        return 2 * self.key_width + self.value_width

    def key_head_of_each(self) -> list[int]:
        sharing = self.value_heads // self.key_heads
        return [head % self.key_heads if self.tiled else head // sharing for head in range(self.value_heads)]


@dataclass(frozen=True, kw_only=True)
class Qwen35Config(Config):
    delta_net: DeltaNet


def forward(weights: Scope, config: Qwen35Config) -> Outputs:
    x = embed_tokens(weights, config)
    for block, layer in weights.layers(config):
        x = decoder_layer(x, block, layer, config)
    return language_head(rms_norm(x, weights, "output_norm", config), weights, config)


def decoder_layer(x: Tensor, weights: Scope, layer: Layer, config: Qwen35Config) -> Tensor:
    normed = rms_norm(x, weights, "attn_norm", config)
    if layer.recurrent:
        x += gated_delta_net(normed, weights, config.delta_net, config)
    else:
        x += self_attention(normed, weights, layer, config, qk_norm=head_norm, gated=True)
    return x + feed_forward(rms_norm(x, weights, "post_attention_norm", config), weights, layer, config)


def gated_delta_net(x: Tensor, weights: Scope, net: DeltaNet, config: Config) -> Tensor:
    qkv = project(x, weights, "attn_qkv", net.qkv_width)
    qkv = silu(short_convolution(qkv, weights, "ssm_conv1d", net.taps))
    # These have a root mean square of 1, where the rule wants a length of 1. Queries are then scaled as in attention.
    queries, keys = (
        normalize(qkv.columns(start, start + net.key_width), LENGTH_EPS / net.key_size, group=net.key_size)
        for start in (0, net.key_width)
    )
    values = qkv.columns(2 * net.key_width, qkv.width)
    step = softplus(project(x, weights, "ssm_alpha", net.value_heads) + weights["ssm_dt.bias"])
    rate = sigmoid(project(x, weights, "ssm_beta", net.value_heads))
    queries, keys = queries * (1 / net.key_size), keys * (1 / sqrt(net.key_size))
    mixed = delta_rule(queries, keys, values, step * log_decays(weights, net.value_heads), rate, net.key_head_of_each())
    gate = (sigmoid if net.sigmoid_gate else silu)(project(x, weights, "attn_gate", net.value_width))
    normed = head_norm(mixed, weights, "ssm_norm", config, net.value_size)
    return project(normed * gate, weights, "ssm_out", x.width)


def hub_config(checkpoint: HubCheckpoint) -> Qwen35Config:
    keys = hub.text_keys(checkpoint, HUB_DEFAULTS)
    keys.choice("output_gate_type", *hub.SILU)
    return read_hub_config(keys, dense=checkpoint.architecture in DENSE)


def read_hub_config(keys: Metadata, *, dense: bool) -> Qwen35Config:
    keys.choice("attn_output_gate", True)
    usual = all_but_every(keys.integer("full_attention_interval", FULL_EVERY), hub.layer_count(keys))
    layers = hub.hybrid_layers(keys, hub.layers_of_type(keys, "linear_attention", usual))
    if not dense:
        shared_width = keys.integer("shared_expert_intermediate_size")
        layers = with_experts(layers, replace(hub.read_experts(keys), shared_width=shared_width))
    net = DeltaNet(
        key_heads=keys.integer("linear_num_key_heads", 16),
        value_heads=keys.integer("linear_num_value_heads", 32),
        key_size=keys.integer("linear_key_head_dim", 128, most=MOST_HEAD_SIZE),
        value_size=keys.integer("linear_value_head_dim", 128, most=MOST_HEAD_SIZE),
        taps=read_taps(keys, "linear_conv_kernel_dim", 4),
        tiled=False,
        sigmoid_gate=keys.choice("output_gate_type", *hub.SILU, "sigmoid") == "sigmoid",
    )
    return Qwen35Config(**vars(hub.read_config(keys, layers)), delta_net=net)


def hub_weights(checkpoint: HubCheckpoint, config: Qwen35Config) -> NamedWeights:
    return from_hub(hub.read_tensors(checkpoint, config, NAMES, skipped=[r"\bvisual\.", r"\bmtp\."]), config)


def from_hub(weights: NamedWeights, config: Qwen35Config) -> NamedWeights:
    already_whole = {name: weight for name, weight in weights.items() if name.endswith("ssm_norm.weight")}
    return _unfused(with_whole_norms(weights) | already_whole, config)


def gguf_config(checkpoint: GgufCheckpoint) -> Qwen35Config:
    # The sections of its rope turn by an image's axes, and for text they all take the same position.
    keys = gguf.model_keys(checkpoint, GGUF_DEFAULTS).updated({"rope.dimension_sections": None})
    layers = with_recurrent(gguf.attention_layers(checkpoint, keys), _gguf_recurrent_layers(keys))
    if checkpoint.architecture not in DENSE:
        shared_width = keys.integer("expert_shared_feed_forward_length")
        layers = with_experts(layers, replace(gguf.read_experts(checkpoint, keys), shared_width=shared_width))
    value_heads = keys.integer("ssm.time_step_rank")
    value_width = keys.integer("ssm.inner_size", least=value_heads, most=value_heads * MOST_HEAD_SIZE)
    net = DeltaNet(
        key_heads=keys.integer("ssm.group_count"),
        value_heads=value_heads,
        key_size=keys.integer("ssm.state_size", most=MOST_HEAD_SIZE),
        value_size=value_width // value_heads,
        taps=read_taps(keys, "ssm.conv_kernel"),
        tiled=keys.flag("ssm.v_head_reordered", True),  # only Ollama says
    )
    return Qwen35Config(**vars(gguf.read_config(checkpoint, keys, layers)), delta_net=net)


def gguf_weights(checkpoint: GgufCheckpoint, config: Qwen35Config) -> NamedWeights:
    return from_gguf(gguf.read_tensors(checkpoint, config), config)


def from_gguf(weights: NamedWeights, config: Qwen35Config) -> NamedWeights:
    for prefix, _ in config.prefixed_layers():
        rename(weights, f"{prefix}ssm_dt", f"{prefix}ssm_dt.bias")  # from Ollama's name
    return _unfused(weights, config)


def read_head(checkpoint: Checkpoint, target: Model) -> Head | None:
    config = cast(Qwen35Config, target.config)
    if isinstance(checkpoint, HubCheckpoint):
        config = mtp.layer_config(config, 0)
        weights = with_whole_norms(hub.read_tensors(checkpoint, config, HEAD_NAMES, skipped=[ALL_BUT_THE_HEAD]))
    elif "mtp.fc.weight" in checkpoint.shapes:
        config = mtp.layer_config(config, 0)
        weights = _ollama_head(checkpoint, config)
    else:
        config, weights = mtp.gguf_layer(checkpoint, config)
    head_forward = partial(mtp.forward, decoder_layer=decoder_layer)
    return mtp.head_of(checkpoint.name, target, config, _unfused(weights, config), head_forward)


def _ollama_head(checkpoint: GgufCheckpoint, config: Qwen35Config) -> NamedWeights:
    """Ollama's older converter left the head as safetensors have it, but for most names inside its layer."""
    weights = hub.read_tensors(checkpoint, config, HEAD_NAMES, skipped=[ALL_BUT_THE_HEAD])
    weights = {name.replace("mtp.layers.", "blk."): weight for name, weight in weights.items()}
    # That converter adds the 1 to the layer's own norms, and Ollama's loader takes it to be missing. A weight's mean,
    # near 1 or near 0, says which holds for this file.
    first = weights.get("blk.0.attn_norm.weight")
    whole = first is not None and first.values().mean() > 0.5
    return with_whole_norms(weights) | {name: each for name, each in weights.items() if whole and ".nextn." not in name}


def _gguf_recurrent_layers(keys: Metadata) -> list[bool]:
    key = "attention.recurrent_layers"
    if key in keys:
        return [each.flag(key, False) for each in gguf.each_layer(keys, key)]
    if any(keyless := gguf.keyless_layers(keys)):  # as Ollama marks them
        return keyless
    return all_but_every(keys.integer("full_attention_interval", FULL_EVERY), gguf.layer_count(keys))


def _unfused(weights: NamedWeights, config: Qwen35Config) -> NamedWeights:
    net, heads, size = config.delta_net, config.heads, config.head_size
    kv_width = config.kv_heads * size
    # The shared expert's gate has one output, and may be stored as a vector.
    weights = changed(weights, ("ffn_gate_inp_shexp.weight",), lambda gate: reshaped(gate, gate.rows, gate.columns))
    for prefix, layer in config.prefixed_layers():
        if layer.recurrent:
            unfuse(weights, prefix, "attn_qkv_gate", {"attn_qkv": net.qkv_width, "attn_gate": net.value_width})
            unfuse(weights, prefix, "ssm_beta_alpha", {"ssm_beta": net.value_heads, "ssm_alpha": net.value_heads})
        else:  # each head of the queries is followed by its gate
            unfuse(weights, prefix, "attn_qkv", {"attn_q": 2 * heads * size, "attn_k": kv_width, "attn_v": kv_width})
            unfuse(weights, prefix, "attn_q", {"attn_q": size, "attn_gate": size}, groups=heads)
    return unfused(weights, config)


def reorder_adapter(term: AdapterTerm, model: Model, converter_tiles: bool = True) -> AdapterTerm:
    """Put a delta net's value heads in the order that the model's file has."""
    if term.part not in BY_VALUE_HEAD or f"{term.prefix}.ssm_out.weight" not in model.weights:
        return term
    net = cast(Qwen35Config, model.config).delta_net
    if net.tiled == (term.from_gguf and converter_tiles):
        return term
    sharing = net.value_heads // net.key_heads
    grid = (net.key_heads, sharing) if net.tiled else (sharing, net.key_heads)
    count = net.value_heads if term.part in ("ssm_alpha", "ssm_beta") else net.value_width
    order = np.arange(count).reshape(*grid, -1).swapaxes(0, 1).ravel()
    if term.part == "ssm_out":
        return term._replace(down=term.down[:, order])
    queries_and_keys, values = term.up[:-count], term.up[-count:]
    return term._replace(up=np.concatenate([queries_and_keys, values[order]]))


HEAD = HeadFamily(claims=partial(mtp.is_sidecar, architectures=("qwen35", "qwen35moe")), read=read_head)
QWEN35 = Family(
    architecture="qwen35",
    forward=forward,
    hub=Reader(("qwen3_5", "qwen3_5_text"), hub_config, hub_weights),
    gguf=Reader(("qwen35",), gguf_config, gguf_weights),
    head=HEAD,
    reorder_adapter=reorder_adapter,
)
QWEN35_MOE = Family(
    architecture="qwen35moe",
    forward=forward,
    hub=Reader(("qwen3_5_moe", "qwen3_5_moe_text"), hub_config, hub_weights),
    gguf=Reader(("qwen35moe",), gguf_config, gguf_weights),
    head=HEAD,
    reorder_adapter=reorder_adapter,
)
