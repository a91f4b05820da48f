"""The layers that architectures share. Each adds its bias if the checkpoint has one."""

from collections.abc import Callable

import numpy as np

from canter.checkpoint import Config, Layer
from canter.graph.ops import attention, convolve, embed, linear, normalize, sigmoid, tanh, wanted
from canter.graph.tensor import Tensor, Vector
from canter.models.weights import Weights
from canter.quant import Weight

Norm = Callable[[Tensor, Weights, str, Config], Tensor]


def embed_tokens(weights: Weights, config: Config) -> Tensor:
    return embed(weights["token_embd.weight"], config.vocabulary, config.width)


def vector(weights: Weights, name: str, width: int) -> Tensor:
    return Tensor(Vector(weights.shaped(name, width)), (), width)


def project(x: Tensor, weights: Weights, name: str, outputs: int) -> Tensor:
    return linear(x, weights.shaped(f"{name}.weight", outputs, x.width), weights.get(f"{name}.bias"))


def short_convolution(x: Tensor, weights: Weights, name: str, config: Config) -> Tensor:
    mixed = convolve(x, weights.shaped(f"{name}.weight", x.width, config.taps))
    return mixed + bias if (bias := weights.get(f"{name}.bias")) else mixed


def rms_norm(x: Tensor, weights: Weights, name: str, config: Config) -> Tensor:
    return normalize(x, config.eps) * weights[f"{name}.weight"]


def head_norm(x: Tensor, weights: Weights, name: str, config: Config, size: int | None = None) -> Tensor:
    """Each head is normalized alone, and all share one weight."""
    size = size or config.head_size
    weight = weights.shaped(f"{name}.weight", size)
    repeated = Weight.of(weight.name, np.tile(weight.values(), x.width // size))
    return normalize(x, config.eps, group=size) * repeated


def self_attention(
    x: Tensor, weights: Weights, layer: Layer, config: Config, *, qk_norm: Norm | None = None, gated: bool = False
) -> Tensor:
    queries = project(x, weights, "attn_q", config.heads * config.head_size)
    keys = project(x, weights, "attn_k", config.kv_heads * config.head_size)
    values = project(x, weights, "attn_v", config.kv_heads * config.head_size)
    if qk_norm:
        queries = qk_norm(queries, weights, "attn_q_norm", config)
        keys = qk_norm(keys, weights, "attn_k_norm", config)
    mixed = attention(
        queries,
        keys,
        values,
        head_size=config.head_size,
        scale=config.attention_scale,
        rope=layer.rotary,
        window=layer.window if layer.window and layer.window < config.context else None,
        softcap=config.attention_softcap,
    )
    if gated:
        mixed *= sigmoid(project(x, weights, "attn_gate", mixed.width))
    return project(mixed, weights, "attn_output", config.width)


def gated_mlp(x: Tensor, weights: Weights, config: Config, activation: Callable[[Tensor], Tensor]) -> Tensor:
    gate = activation(project(x, weights, "ffn_gate", config.mlp_width))
    return project(gate * project(x, weights, "ffn_up", config.mlp_width), weights, "ffn_down", config.width)


def unembed(x: Tensor, weights: Weights, config: Config) -> Tensor:
    logits = project(wanted(x), weights, "token_embd" if config.tied else "output", config.vocabulary)
    cap = config.logit_softcap
    return tanh(logits * (1 / cap)) * cap if cap else logits
