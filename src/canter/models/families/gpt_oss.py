"""gpt-oss: attention with sinks and a window in every other layer, and experts with biases and a clamped activation."""

from dataclasses import dataclass, replace

from canter.checkpoint import GgufCheckpoint, HubCheckpoint
from canter.graph.ops import at_least, at_most, expert_linear, mix_experts, route, silu
from canter.graph.tensor import Tensor, expect
from canter.models import gguf, hub
from canter.models.config import Config, Experts, all_but_every, with_experts
from canter.models.family import Family, Reader
from canter.models.layers import Outputs, embed_tokens, language_head, project, rms_norm, self_attention
from canter.models.rearranging import NamedWeights, changed, rename, transposed, unfused
from canter.models.scope import Scope
from canter.quant import Float, Weight

FULL_EVERY = 2
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}
HUB_DEFAULTS = {
    "vocab_size": 201_088,
    "max_position_embeddings": 131_072,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000.0,
    "rope_parameters": YARN,
}
NAMES = {
    "layers.{}.self_attn.sinks": "blk.{}.attn_sinks",
    "layers.{}.post_attention_layernorm": "blk.{}.post_attention_norm",
    "layers.{}.mlp.router": "blk.{}.ffn_gate_inp",
}
GGUF_DEFAULTS = {
    "attention.sliding_window_pattern": FULL_EVERY,
    "rope.scaling.type": "yarn",  # which Ollama's files leave out
    "rope.scaling.yarn_truncate": False,  # which every file does
}
OLLAMA_ARCHITECTURE = "gptoss"
OLLAMA_NAMES = {
    "attn_out.weight": "attn_output.weight",
    "attn_out.bias": "attn_output.bias",
    "attn_sinks": "attn_sinks.weight",
    "ffn_norm.weight": "post_attention_norm.weight",
}


@dataclass(frozen=True, kw_only=True)
class GptOssConfig(Config):
    gain: float = 1.702  # of the gate's sigmoid
    limit: float = 7.0


def forward(weights: Scope, config: GptOssConfig) -> Outputs:
    x = embed_tokens(weights, config)
    for block, layer in weights.layers(config):
        assert layer.experts
        sinks = block["attn_sinks.weight"]
        x += self_attention(rms_norm(x, block, "attn_norm", config), block, layer, config, sinks=sinks)
        x += clamped_experts(rms_norm(x, block, "post_attention_norm", config), block, layer.experts, config)
    return language_head(rms_norm(x, weights, "output_norm", config), weights, config)


def clamped_experts(x: Tensor, weights: Scope, experts: Experts, config: GptOssConfig) -> Tensor:
    routes = route(project(x, weights, "ffn_gate_inp", experts.count), experts.chosen, softmax=True, normalized=True)

    def each(x: Tensor, name: str, outputs: int, inputs: int) -> Tensor:
        matrices = weights.shaped(f"{name}.weight", experts.count, outputs, inputs)
        return expert_linear(x, routes, matrices, weights[f"{name}.bias"])

    gate = at_most(each(x, "ffn_gate_exps", experts.width, x.width), config.limit)
    up = at_most(each(x, "ffn_up_exps", experts.width, x.width), config.limit)
    # This is gate × sigmoid(gain × gate). Used only once, the gate need not be stored.
    hidden = silu(gate * config.gain) * (1 / config.gain) * (at_least(up, -config.limit) + 1)
    return mix_experts(each(hidden, "ffn_down_exps", x.width, experts.width), routes)


def hub_config(checkpoint: HubCheckpoint) -> GptOssConfig:
    keys = hub.text_keys(checkpoint, HUB_DEFAULTS, {"num_experts": "num_local_experts"})
    layers = hub.attention_layers(keys, all_but_every(FULL_EVERY, hub.layer_count(keys)))
    experts = replace(hub.read_experts(keys, "intermediate_size"), normalized=True)
    gain, limit = keys.real("swiglu_alpha", GptOssConfig.gain), keys.real("swiglu_limit", GptOssConfig.limit)
    return GptOssConfig(**vars(hub.read_config(keys, with_experts(layers, experts))), gain=gain, limit=limit)


def hub_weights(checkpoint: HubCheckpoint, config: Config) -> NamedWeights:
    """Experts in floats are stored as (inputs, outputs), and those in MXFP4 the usual way."""
    weights = hub.read_tensors(checkpoint, config, NAMES)
    turned = changed(weights, ("_exps.weight",), lambda one: transposed(one) if isinstance(one.format, Float) else one)
    return _with_gates_apart(turned, config)


def gguf_config(checkpoint: GgufCheckpoint) -> GptOssConfig:
    keys = gguf.model_keys(checkpoint, GGUF_DEFAULTS)
    experts = replace(gguf.read_experts(checkpoint, keys), normalized=True)
    layers = with_experts(gguf.attention_layers(checkpoint, keys), experts)
    return GptOssConfig(**vars(gguf.read_config(checkpoint, keys, layers)))


def gguf_weights(checkpoint: GgufCheckpoint, config: Config) -> NamedWeights:
    weights = gguf.read_tensors(checkpoint, config)
    if checkpoint.architecture == OLLAMA_ARCHITECTURE:
        weights = _with_gates_apart(weights, config)
        for prefix, _ in config.prefixed_layers():
            for own, usual in OLLAMA_NAMES.items():
                rename(weights, prefix + own, prefix + usual)
    return unfused(weights, config)


def _with_gates_apart(weights: NamedWeights, config: Config) -> NamedWeights:
    """Where gate and up are one tensor, their outputs alternate."""
    weights = dict(weights)
    for prefix, layer in config.prefixed_layers():
        assert layer.experts
        for kind, inputs in (("weight", [config.width]), ("bias", [])):
            if whole := weights.pop(f"{prefix}ffn_gate_up_exps.{kind}", None):
                expect(whole, layer.experts.count, 2 * layer.experts.width, *inputs)
                for first, part in enumerate(("gate", "up")):
                    weights[f"{prefix}ffn_{part}_exps.{kind}"] = _every_other_output(whole, first)
    return weights


def _every_other_output(whole: Weight, first: int) -> Weight:
    experts, outputs, *inputs = whole.shape
    if not inputs:
        return Weight.of(whole.name, whole.values()[:, first::2])
    return replace(whole, shape=(experts, outputs // 2, *inputs), read=lambda: whole.read()[first::2].copy())


GPT_OSS = Family(
    architecture="gpt-oss",
    forward=forward,
    hub=Reader(("gpt_oss",), hub_config, hub_weights),
    gguf=Reader(("gpt-oss", OLLAMA_ARCHITECTURE), gguf_config, gguf_weights),
)
