"""Nemotron-H, and Nemotron 3 with its experts. A layer is just one of Mamba2, attention with no rope, or an MLP."""

from dataclasses import dataclass

from canter.checkpoint import GgufCheckpoint, HubCheckpoint, Metadata
from canter.errors import ModelError, UnsupportedError
from canter.graph.ops import expert_linear, mix_experts, squared_relu
from canter.graph.tensor import Tensor
from canter.models import gguf, hub
from canter.models.config import MOST_HEAD_SIZE, MOST_LAYERS, Config, Experts, Layer, read_taps
from canter.models.experts import choose, project_up
from canter.models.family import AdapterTerm, Family, Reader
from canter.models.layers import Outputs, embed_tokens, language_head, project, rms_norm, self_attention
from canter.models.mamba import Mamba, gguf_mamba, hub_names, mamba_layer, refuse_limited_steps, with_mamba_vectors
from canter.models.model import Model
from canter.models.rearranging import NamedWeights, rename
from canter.models.scope import Scope

HUB_DEFAULTS = {
    "max_position_embeddings": 4096,
    "num_key_value_heads": 8,
    "intermediate_size": 21_504,
    "layer_norm_epsilon": 1e-5,
}
# The older names that transformers still takes.
ALIASES = {"mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel", "mamba_dt_limit": "time_step_limit"}
# Each kind of layer, as its letter in a pattern and as its names in a list.
MAMBA, ATTENTION = ("M", "mamba", "linear_attention"), ("*", "attention", hub.FULL)
MLP, EXPERTS = ("-", "mlp"), ("E", "moe")
_NAMES = hub_names("layers.{}.mixer") | {
    "embeddings": "token_embd",
    "norm_f": "output_norm",
    "layers.{}.norm": "blk.{}.attn_norm",
    "layers.{}.mixer.q_proj": "blk.{}.attn_q",
    "layers.{}.mixer.k_proj": "blk.{}.attn_k",
    "layers.{}.mixer.v_proj": "blk.{}.attn_v",
    "layers.{}.mixer.o_proj": "blk.{}.attn_output",
    "layers.{}.mixer.up_proj": "blk.{}.ffn_up",
    "layers.{}.mixer.down_proj": "blk.{}.ffn_down",
    "layers.{}.mixer.gate": "blk.{}.ffn_gate_inp",
    "layers.{}.mixer.gate.e_score_correction": "blk.{}.exp_probs_b",
    "layers.{}.mixer.fc1_latent_proj": "blk.{}.ffn_latent_down",
    "layers.{}.mixer.fc2_latent_proj": "blk.{}.ffn_latent_up",
    "layers.{}.mixer.experts.up_proj": "blk.{}.ffn_up_exps",
    "layers.{}.mixer.experts.down_proj": "blk.{}.ffn_down_exps",
    "layers.{}.mixer.experts.{}.up_proj": "blk.{}.ffn_up_exps.{}",
    "layers.{}.mixer.experts.{}.down_proj": "blk.{}.ffn_down_exps.{}",
    "layers.{}.mixer.shared_experts.up_proj": "blk.{}.ffn_up_shexp",
    "layers.{}.mixer.shared_experts.down_proj": "blk.{}.ffn_down_shexp",
}
NAMES = _NAMES | {f"backbone.{own}": usual for own, usual in _NAMES.items()}
SIZES_BY_LAYER = "attention.head_count_kv", "feed_forward_length", "expert_used_count"
OLLAMA_NAMES = {"ffn_latent_in": "ffn_latent_down", "ffn_latent_out": "ffn_latent_up"}


@dataclass(frozen=True, kw_only=True)
class MlpLayer(Layer):
    width: int


@dataclass(frozen=True, kw_only=True)
class NemotronConfig(Config):
    mamba: Mamba
    latent_width: int  # that the experts read and write, or 0 if that is the model's own


def forward(weights: Scope, config: NemotronConfig) -> Outputs:
    x = embed_tokens(weights, config)
    for block, layer in weights.layers(config):
        normed = rms_norm(x, block, "attn_norm", config)
        if layer.recurrent:
            x += mamba_layer(normed, block, config.mamba, config)
        elif layer.experts:
            x += mixture(normed, block, layer.experts, config.latent_width)
        elif isinstance(layer, MlpLayer):
            x += mlp(normed, block, layer.width)
        else:
            x += self_attention(normed, block, layer, config)
    return language_head(rms_norm(x, weights, "output_norm", config), weights, config)


def mlp(x: Tensor, weights: Scope, width: int, suffix: str = "") -> Tensor:
    return project(squared_relu(project(x, weights, f"ffn_up{suffix}", width)), weights, f"ffn_down{suffix}", x.width)


def mixture(x: Tensor, weights: Scope, experts: Experts, latent_width: int) -> Tensor:
    """The router and the shared expert see all of `x`, even where the others see only its latent."""
    routes = choose(project(x, weights, "ffn_gate_inp", experts.count), weights, experts)
    latent = project(x, weights, "ffn_latent_down", latent_width) if latent_width else x
    down = weights.shaped("ffn_down_exps.weight", experts.count, latent.width, experts.width)
    hidden = squared_relu(project_up(latent, routes, weights, "ffn_up_exps", experts))
    routed = mix_experts(expert_linear(hidden, routes, down), routes) * experts.scale
    if latent_width:
        routed = project(routed, weights, "ffn_latent_up", x.width)
    return routed + mlp(x, weights, experts.shared_width, "_shexp")


def hub_config(checkpoint: HubCheckpoint) -> NemotronConfig:
    keys = hub.text_keys(checkpoint, HUB_DEFAULTS, ALIASES)
    keys = keys.with_defaults({"head_dim": keys.integer("attention_head_dim", 128)})
    keys = keys.updated({"rms_norm_eps": keys.raw("layer_norm_epsilon")})
    keys.choice("mlp_hidden_act", "relu2")
    keys.choice("mamba_hidden_act", *hub.SILU)
    refuse_limited_steps(keys, "time_step_limit")
    mamba = Mamba(
        heads=keys.integer("mamba_num_heads", 128),
        head_size=keys.integer("mamba_head_dim", 64, most=MOST_HEAD_SIZE),
        groups=keys.integer("n_groups", 8),
        key_size=keys.integer("ssm_state_size", 128, most=MOST_HEAD_SIZE),
        taps=read_taps(keys, "conv_kernel", 4),
    )
    config = hub.read_config(keys, [_hub_layer(keys, kind) for kind in _hub_kinds(keys)])
    return NemotronConfig(**vars(config), mamba=mamba, latent_width=keys.integer("moe_latent_size", 0, least=0))


def hub_weights(checkpoint: HubCheckpoint, config: NemotronConfig) -> NamedWeights:
    return hub.read_weights(checkpoint, config, NAMES, skipped=[r"\bmtp\."])


def gguf_config(checkpoint: GgufCheckpoint) -> NemotronConfig:
    keys = gguf.model_keys(checkpoint, {"expert_used_count": 0})
    keys = keys.with_defaults({"attention.layer_norm_rms_epsilon": keys.raw("attention.layer_norm_epsilon")})
    kv_heads, widths, chosen = (_sizes(keys, key) for key in SIZES_BY_LAYER)
    layers = [_gguf_layer(keys, *sizes) for sizes in zip(kv_heads, widths, chosen, strict=True)]
    # The lists have told the layers apart, and the usual reader wants one size of each.
    keys = keys.updated({"attention.head_count_kv": max(*kv_heads, 1), "feed_forward_length": max(*widths, 1)})
    latents = (shape[0] for name, shape in checkpoint.shapes.items() if shape and name.endswith("latent_in.weight"))
    return NemotronConfig(
        **vars(gguf.read_config(checkpoint, keys, layers)),
        mamba=gguf_mamba(keys),
        latent_width=keys.integer("moe_latent_size", next(latents, 0), least=0),  # Ollama leaves it out
    )


def gguf_weights(checkpoint: GgufCheckpoint, config: NemotronConfig) -> NamedWeights:
    """llama.cpp's converter reorders each head of the queries and keys alike. With no rope, that changes no score."""
    weights = with_mamba_vectors(gguf.read_weights(checkpoint, config), config)
    for prefix, _ in config.prefixed_layers():
        for own, usual in OLLAMA_NAMES.items():
            rename(weights, f"{prefix}{own}.weight", f"{prefix}{usual}.weight")
    return weights


def _hub_kinds(keys: Metadata) -> list[str]:
    key = next((key for key in ("layer_types", "layers_block_type") if key in keys), "hybrid_override_pattern")
    if isinstance(pattern := keys.raw(key), str):
        keys = keys.updated({key: list(pattern[: MOST_LAYERS + 1])})
    if not isinstance(listed := keys.raw(key), list) or not 0 < len(listed) <= MOST_LAYERS:
        raise ModelError(f"{key} in {keys.origin} must give the kinds of 1 to {MOST_LAYERS:,} layers")
    return [each.choice(key, *MAMBA, *ATTENTION, *MLP, *EXPERTS) for each in keys.each(key)]


def _hub_layer(keys: Metadata, kind: str) -> Layer:
    if kind in MLP:
        return MlpLayer(width=keys.integer("intermediate_size"))
    if kind not in EXPERTS:
        return Layer(recurrent=kind in MAMBA)
    keys.choice("n_group", 1)
    experts = Experts(
        count=keys.integer("n_routed_experts", 8),
        chosen=keys.integer("num_experts_per_tok", 2),
        width=keys.integer("moe_intermediate_size", 7688),
        normalized=keys.flag("norm_topk_prob", True),
        scale=keys.real("routed_scaling_factor", 1.0),
        softmax=False,
        shared_width=keys.integer("moe_shared_expert_intermediate_size", 7688),
    )
    return Layer(experts=experts)


def _sizes(keys: Metadata, key: str) -> list[int]:
    """Of each layer, or 0 where it has no such part."""
    return [each.integer(key, least=0) for each in gguf.each_layer(keys, key)]


def _gguf_layer(keys: Metadata, kv_heads: int, width: int, chosen: int) -> Layer:
    if not width:
        return Layer(recurrent=not kv_heads)
    if not (count := keys.integer("expert_count", 0, least=0)):
        return MlpLayer(width=width)
    experts = Experts(
        count=count,
        chosen=chosen,
        width=width,
        normalized=keys.flag("expert_weights_norm", False),
        scale=keys.real("expert_weights_scale", 0, least=0) or 1.0,
        softmax=False,
        shared_width=keys.integer("expert_shared_feed_forward_length"),
    )
    return Layer(experts=experts)


def reorder_adapter(term: AdapterTerm, model: Model) -> AdapterTerm:
    """The converter may interleave the queries and keys. No file says whether it has, so none is assumed to."""
    if term.part in ("attn_q", "attn_k") and term.from_gguf != isinstance(model.checkpoint, GgufCheckpoint):
        advice = "use a GGUF of the model" if term.from_gguf else "convert it with llama.cpp's convert_lora_to_gguf.py"
        matrix = f"{term.prefix}.{term.part}"
        raise UnsupportedError(f"an adapter changes {matrix}, whose heads a GGUF has in another order; {advice}")
    return term


NEMOTRON_H = Family(
    architecture="nemotron_h",
    forward=forward,
    hub=Reader(("nemotron_h",), hub_config, hub_weights),
    gguf=Reader(("nemotron_h", "nemotron_h_moe", "nemotron_h_omni"), gguf_config, gguf_weights),
    reorder_adapter=reorder_adapter,
)
