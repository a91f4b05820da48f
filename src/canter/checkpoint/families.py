"""How each architecture's files differ from Llama's. Its arithmetic is in `canter.models`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from canter.errors import UnsupportedError

# Hugging Face's name for a tensor, less any leading "model.", to GGUF's. "{}" is the layer's number.
LLAMA_TENSORS = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "layers.{}.input_layernorm": "blk.{}.attn_norm",
    "layers.{}.self_attn.q_proj": "blk.{}.attn_q",
    "layers.{}.self_attn.k_proj": "blk.{}.attn_k",
    "layers.{}.self_attn.v_proj": "blk.{}.attn_v",
    "layers.{}.self_attn.o_proj": "blk.{}.attn_output",
    "layers.{}.self_attn.q_norm": "blk.{}.attn_q_norm",
    "layers.{}.self_attn.k_norm": "blk.{}.attn_k_norm",
    "layers.{}.post_attention_layernorm": "blk.{}.ffn_norm",
    "layers.{}.mlp.gate_proj": "blk.{}.ffn_gate",
    "layers.{}.mlp.up_proj": "blk.{}.ffn_up",
    "layers.{}.mlp.down_proj": "blk.{}.ffn_down",
}
EXPERT_TENSORS = {
    "layers.{}.mlp.gate": "blk.{}.ffn_gate_inp",
    "layers.{}.mlp.gate.e_score_correction": "blk.{}.exp_probs_b",
    "layers.{}.mlp.experts.gate_up_proj": "blk.{}.ffn_gate_up_exps",
    "layers.{}.mlp.experts.down_proj": "blk.{}.ffn_down_exps",
    "layers.{}.mlp.shared_expert_gate": "blk.{}.ffn_gate_inp_shexp",
} | {
    f"layers.{{}}.mlp.{hub}.{part}_proj": f"blk.{{}}.ffn_{part}_{gguf}"
    for hub, gguf in {"experts.{}": "exps.{}", "shared_expert": "shexp", "shared_experts": "shexp"}.items()
    for part in ("gate", "up", "down")
}
TANH_GELU = ("gelu_pytorch_tanh", "gelu_new")


@dataclass(frozen=True)
class Family:
    architecture: str
    defaults: Mapping[str, Any] = field(default_factory=dict)  # transformers' own, for keys that config.json may omit
    aliases: Mapping[str, str] = field(default_factory=dict)  # its own config keys, to the usual ones
    tensors: Mapping[str, str] = field(default_factory=dict)  # on top of LLAMA_TENSORS
    activations: tuple[str, ...] = ("silu", "swish")  # spellings of the one that it runs
    offset_norms: bool = False  # safetensors store a norm's weight less one
    transposed: tuple[str, ...] = ()  # matrices that safetensors store as (inputs, outputs)
    gguf: bool = True  # llama.cpp has it
    gguf_base: float = 10_000.0  # the rotary base of a GGUF that states none
    gguf_permuted: bool = False  # the converter interleaves the halves of each head of Q and K
    full_every: int = 0  # unless the file lists them, every nth layer has full attention and the rest a window
    experts: bool = False
    delta_net: bool = False
    latent: bool = False


_QWEN = {"max_position_embeddings": 32_768, "sliding_window": 4096, "max_window_layers": 28}
_GEMMA = Family(
    "gemma2",
    defaults={
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
    },
    aliases={"hidden_activation": "hidden_act"},
    tensors={
        "layers.{}.post_attention_layernorm": "blk.{}.post_attention_norm",
        "layers.{}.pre_feedforward_layernorm": "blk.{}.ffn_norm",
        "layers.{}.post_feedforward_layernorm": "blk.{}.post_ffw_norm",
    },
    activations=TANH_GELU,
    offset_norms=True,
)
_QWEN35 = Family(
    "qwen35",
    defaults={"max_position_embeddings": 32_768, "head_dim": 256, "partial_rotary_factor": 0.25},
    tensors={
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
    },
    offset_norms=True,
    gguf_base=1e7,
    delta_net=True,
)
_EXPERT_COUNT = {"num_local_experts": "num_experts", "n_routed_experts": "num_experts"}
_DEEPSEEK = Family(
    "deepseek2",
    defaults={
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "num_nextn_predict_layers": 1,
        "scoring_func": "sigmoid",
    },
    aliases=_EXPERT_COUNT,
    tensors={
        "layers.{}.self_attn.q_a_proj": "blk.{}.attn_q_a",
        "layers.{}.self_attn.q_a_layernorm": "blk.{}.attn_q_a_norm",
        "layers.{}.self_attn.q_b_proj": "blk.{}.attn_q_b",
        "layers.{}.self_attn.kv_a_proj_with_mqa": "blk.{}.attn_kv_a_mqa",
        "layers.{}.self_attn.kv_a_layernorm": "blk.{}.attn_kv_a_norm",
        "layers.{}.self_attn.kv_b_proj": "blk.{}.attn_kv_b",
    },
    experts=True,
    latent=True,
)

# By config.json's model_type. A GGUF takes the first that has its architecture.
FAMILIES = {
    "llama": Family("llama", {"max_position_embeddings": 2048}, gguf_permuted=True),
    "mistral": Family("llama", {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096}),
    "mistral3_text": Family("mistral3", {"max_position_embeddings": 131_072}, gguf_permuted=True, gguf_base=1e9),
    "smollm3": Family("smollm3", {"rope_theta": 2e6, "tie_word_embeddings": True}, gguf_permuted=True),
    "qwen2": Family("qwen2", _QWEN, gguf_base=1e6),
    "qwen3": Family("qwen3", _QWEN | {"head_dim": 128}, gguf_base=1e6),
    "qwen3_moe": Family("qwen3moe", _QWEN, _EXPERT_COUNT, gguf_base=1e6, experts=True),
    "olmoe": Family("olmoe", {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}, _EXPERT_COUNT, experts=True),
    "qwen3_5_text": _QWEN35,
    "qwen3_5_moe_text": replace(
        _QWEN35, architecture="qwen35moe", defaults={**_QWEN35.defaults, "norm_topk_prob": True}, experts=True
    ),
    "deepseek_v3": replace(
        _DEEPSEEK,
        defaults={
            **_DEEPSEEK.defaults,
            "q_lora_rank": 1536,
            "first_k_dense_replace": 3,
            "routed_scaling_factor": 2.5,
            "n_group": 8,
        },
    ),
    "glm4_moe_lite": replace(
        _DEEPSEEK,
        defaults={
            **_DEEPSEEK.defaults,
            "q_lora_rank": 768,
            "first_k_dense_replace": 1,
            "routed_scaling_factor": 1.8,
            "rms_norm_eps": 1e-5,
        },
    ),
    "gemma2": replace(
        _GEMMA,
        defaults={
            **_GEMMA.defaults,
            "vocab_size": 256_000,
            "max_position_embeddings": 8192,
            "attn_logit_softcapping": 50.0,
            "final_logit_softcapping": 30.0,
        },
        full_every=2,
    ),
    "gemma3_text": replace(
        _GEMMA,
        architecture="gemma3",
        defaults={**_GEMMA.defaults, "vocab_size": 262_208, "max_position_embeddings": 131_072, "rope_theta": 1e6},
        gguf_base=1e6,
        full_every=6,
    ),
    "phi3": Family(
        "phi3",
        defaults={"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096},
        tensors={"layers.{}.self_attn.qkv_proj": "blk.{}.attn_qkv", "layers.{}.mlp.gate_up_proj": "blk.{}.ffn_up"},
    ),
    "lfm2": Family(
        "lfm2",
        defaults={"rope_theta": 1e6, "rms_norm_eps": 1e-5, "tie_word_embeddings": True, "block_ffn_dim_multiplier": 1},
        aliases={
            "norm_eps": "rms_norm_eps",
            "block_ff_dim": "intermediate_size",
            "tie_embedding": "tie_word_embeddings",
        },
        tensors={
            "embedding_norm": "token_embd_norm",
            "layers.{}.operator_norm": "blk.{}.attn_norm",
            "layers.{}.self_attn.out_proj": "blk.{}.attn_output",
            "layers.{}.self_attn.q_layernorm": "blk.{}.attn_q_norm",
            "layers.{}.self_attn.k_layernorm": "blk.{}.attn_k_norm",
            "layers.{}.conv.in_proj": "blk.{}.shortconv.in_proj",
            "layers.{}.conv.conv": "blk.{}.shortconv.conv",
            "layers.{}.conv.out_proj": "blk.{}.shortconv.out_proj",
            "layers.{}.ffn_norm": "blk.{}.ffn_norm",
            "layers.{}.feed_forward.w1": "blk.{}.ffn_gate",
            "layers.{}.feed_forward.w3": "blk.{}.ffn_up",
            "layers.{}.feed_forward.w2": "blk.{}.ffn_down",
        },
        gguf_base=1e6,
    ),
    "gpt2": Family(
        "gpt2",
        defaults={"rms_norm_eps": 1e-5, "tie_word_embeddings": True},
        aliases={
            "n_embd": "hidden_size",
            "n_inner": "intermediate_size",
            "n_layer": "num_hidden_layers",
            "n_head": "num_attention_heads",
            "n_positions": "max_position_embeddings",
            "layer_norm_epsilon": "rms_norm_eps",
            "activation_function": "hidden_act",
        },
        tensors={
            "wte": "token_embd",
            "wpe": "position_embd",
            "ln_f": "output_norm",
            "h.{}.ln_1": "blk.{}.attn_norm",
            "h.{}.attn.c_attn": "blk.{}.attn_qkv",
            "h.{}.attn.c_proj": "blk.{}.attn_output",
            "h.{}.ln_2": "blk.{}.ffn_norm",
            "h.{}.mlp.c_fc": "blk.{}.ffn_up",
            "h.{}.mlp.c_proj": "blk.{}.ffn_down",
        },
        activations=TANH_GELU,
        transposed=("attn_qkv.weight", "attn_output.weight", "ffn_up.weight", "ffn_down.weight"),
    ),
    "recurrent_gemma": Family(
        "recurrentgemma",
        # Its config states no context, so that is the length it was trained at.
        defaults={
            "max_position_embeddings": 8192,
            "partial_rotary_factor": 0.5,
            "final_logit_softcapping": 30.0,
            "block_types": ["recurrent", "recurrent", "attention"],
            "tie_word_embeddings": True,
        },
        aliases={"hidden_activation": "hidden_act", "logits_soft_cap": "final_logit_softcapping"},
        tensors={
            "final_norm": "output_norm",
            "layers.{}.temporal_pre_norm": "blk.{}.attn_norm",
            "layers.{}.temporal_block.q_proj": "blk.{}.attn_q",
            "layers.{}.temporal_block.k_proj": "blk.{}.attn_k",
            "layers.{}.temporal_block.v_proj": "blk.{}.attn_v",
            "layers.{}.temporal_block.o_proj": "blk.{}.attn_output",
            "layers.{}.temporal_block.linear_x": "blk.{}.lru_x",
            "layers.{}.temporal_block.linear_y": "blk.{}.lru_y",
            "layers.{}.temporal_block.linear_out": "blk.{}.lru_output",
            "layers.{}.temporal_block.conv_1d": "blk.{}.lru_conv",
            "layers.{}.temporal_block.rg_lru.input_gate": "blk.{}.lru_input_gate",
            "layers.{}.temporal_block.rg_lru.recurrent_gate": "blk.{}.lru_recurrence_gate",
            "layers.{}.temporal_block.rg_lru.recurrent_param": "blk.{}.lru_decay",
            "layers.{}.channel_pre_norm": "blk.{}.ffn_norm",
            "layers.{}.mlp_block.gate_proj": "blk.{}.ffn_gate",
            "layers.{}.mlp_block.up_proj": "blk.{}.ffn_up",
            "layers.{}.mlp_block.down_proj": "blk.{}.ffn_down",
        },
        activations=TANH_GELU,
        offset_norms=True,
        transposed=("lru_input_gate.weight", "lru_recurrence_gate.weight"),
        gguf=False,
    ),
}


def hub_family(model_type: str) -> Family:
    return _find(FAMILIES, model_type)


def gguf_family(architecture: str) -> Family:
    return _find({family.architecture: family for family in reversed(FAMILIES.values()) if family.gguf}, architecture)


def _find(families: Mapping[str, Family], name: str) -> Family:
    if name not in families:
        raise UnsupportedError(
            f"the architecture {name[:64]!r} is not supported; Canter runs {', '.join(sorted(families))}"
        )
    return families[name]
