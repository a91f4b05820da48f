"""config.json, as transformers 4 and 5 each spell it, read into a `Config`."""

from dataclasses import replace
from pathlib import Path

from canter.checkpoint.config import (
    MOST_HEAD_SIZE,
    Config,
    DeltaNet,
    Experts,
    Latent,
    read_head_size,
    read_taps,
    with_experts,
)
from canter.checkpoint.families import Family, hub_family
from canter.checkpoint.files import read_json
from canter.checkpoint.hub_layers import read_layers
from canter.checkpoint.settings import Settings
from canter.errors import UnsupportedError

MULTIMODAL = ("gemma3", "mistral3", "qwen3_5", "qwen3_5_moe")  # their text models' types end in _text
# Options that change the arithmetic, and the one value of each that Canter runs.
FIXED_OPTIONS: dict[str, object] = {
    "is_causal": True,
    "use_bidirectional_attention": False,
    "add_cross_attention": False,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "clip_qkv": None,
    "attn_output_gate": True,
    "rope_interleave": True,
    "n_group": 1,
    "topk_method": "noaux_tc",
    "moe_layer_freq": 1,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
}


def read_settings(path: Path) -> tuple[Family, Settings]:
    """The text model's settings, under the usual keys and with transformers' defaults filled in."""
    stated = Settings(read_json(path), str(path))
    if "quantization_config" in stated:
        method = Settings(stated.section("quantization_config"), stated.origin).text("quant_method", "unnamed")
        raise UnsupportedError(
            f"{path} has a quantization_config ({method}), which is not supported; "
            "use a GGUF of the model, or its float weights with --quantize"
        )
    model_type, values = stated.text("model_type"), dict(stated.values)
    if model_type in MULTIMODAL:
        model_type, values = f"{model_type}_text", {**values, **stated.section("text_config")}
        if model_type == "mistral3_text":
            model_type, values = "mistral", {"tie_word_embeddings": True, **values}
            Settings(Settings(values, stated.origin).section("rope_parameters"), stated.origin).choice(
                "llama_4_scaling_beta", 0
            )
            Settings(stated.section("text_config"), stated.origin).choice("model_type", "mistral")
            values["model_type"] = model_type
        if "tie_word_embeddings" in stated:  # the output matrix belongs to the outer model
            values["tie_word_embeddings"] = stated.raw("tie_word_embeddings")
        values["eos_token_id"] = stated.raw("eos_token_id") or values.get("eos_token_id")  # the outer list is fuller
    family = hub_family(model_type)
    renamed = {usual: values[own] for own, usual in family.aliases.items() if own in values}
    return family, Settings({**family.defaults, **values, **renamed}, stated.origin)


def read_config(family: Family, settings: Settings) -> Config:
    settings.choice("hidden_act", *family.activations)
    for key, value in FIXED_OPTIONS.items():
        settings.choice(key, value)
    width, heads = settings.integer("hidden_size"), settings.integer("num_attention_heads")
    latent = _latent(settings) if family.latent else None
    head_size = latent.plain_size + latent.rotary_size if latent else read_head_size(settings, "head_dim", width, heads)
    layers = read_layers(family, settings, latent.rotary_size if latent else head_size)
    if family.experts:
        layers = with_experts(layers, _experts(family, settings), _dense_layers(settings, len(layers)))
    usual_mlp_width = 4 * width if family.architecture == "gpt2" else None
    config = Config(
        architecture=family.architecture,
        vocabulary=settings.integer("vocab_size"),
        context=settings.integer("max_position_embeddings"),
        width=width,
        mlp_width=0 if layers[0].experts else settings.integer("intermediate_size", usual_mlp_width),
        heads=heads,
        kv_heads=1 if latent else settings.integer("num_key_value_heads", heads),
        head_size=head_size,
        eps=settings.real("rms_norm_eps", 1e-6, least=0),
        tied=settings.flag("tie_word_embeddings", False),
        layers=layers,
        latent=latent,
    )
    match family.architecture:
        case "gemma2" | "gemma3":
            return replace(
                config,
                attention_scale=settings.real("query_pre_attn_scalar") ** -0.5,
                attention_softcap=settings.real("attn_logit_softcapping", 0) or None,
                logit_softcap=settings.real("final_logit_softcapping", 0) or None,
            )
        case "qwen35" | "qwen35moe":
            taps = read_taps(settings, "linear_conv_kernel_dim", 4)
            return replace(config, delta_net=_delta_net(settings), taps=taps)
        case "lfm2":
            return replace(config, mlp_width=_lfm2_mlp_width(settings), taps=read_taps(settings, "conv_L_cache", 3))
        case "recurrentgemma":
            return replace(
                config,
                mlp_width=config.mlp_width // 2,
                logit_softcap=settings.real("final_logit_softcapping"),
                recurrent_width=settings.integer("lru_width", width),
                taps=read_taps(settings, "conv1d_width", 4),
            )
    return config


def _experts(family: Family, settings: Settings) -> Experts:
    width = settings.integer("intermediate_size" if family.architecture == "olmoe" else "moe_intermediate_size")
    shared_width = width * settings.integer("n_shared_experts", 0, least=0)
    return Experts(
        count=settings.integer("num_experts"),
        chosen=settings.integer("num_experts_per_tok"),
        width=width,
        shared_width=settings.integer("shared_expert_intermediate_size") if family.delta_net else shared_width,
        softmax=settings.choice("scoring_func", family.defaults.get("scoring_func", "softmax")) == "softmax",
        normalized=settings.flag("norm_topk_prob", False),
        scale=settings.real("routed_scaling_factor", 1),
    )


def _dense_layers(settings: Settings, count: int) -> int:
    """How many layers come before the first that has experts."""
    if "mlp_layer_types" not in settings:
        return settings.integer("first_k_dense_replace", 0, least=0)
    dense = [each.raw("mlp_layer_types") for each in settings.each("mlp_layer_types", count)].count("dense")
    settings.choice("mlp_layer_types", ["dense"] * dense + ["sparse"] * (count - dense))
    return dense


def _delta_net(settings: Settings) -> DeltaNet:
    return DeltaNet(
        key_heads=settings.integer("linear_num_key_heads", 16),
        value_heads=settings.integer("linear_num_value_heads", 32),
        key_size=settings.integer("linear_key_head_dim", 128, most=MOST_HEAD_SIZE),
        value_size=settings.integer("linear_value_head_dim", 128, most=MOST_HEAD_SIZE),
        tiled=False,
    )


def _latent(settings: Settings) -> Latent:
    return Latent(
        rank=settings.integer("kv_lora_rank", most=MOST_HEAD_SIZE),
        query_rank=settings.integer("q_lora_rank", 0),
        plain_size=settings.integer("qk_nope_head_dim", most=MOST_HEAD_SIZE),
        rotary_size=settings.integer("qk_rope_head_dim", most=MOST_HEAD_SIZE),
        value_size=settings.integer("v_head_dim", most=MOST_HEAD_SIZE),
    )


def _lfm2_mlp_width(settings: Settings) -> int:
    width = settings.integer("intermediate_size")
    if not settings.flag("block_auto_adjust_ff_dim", True):
        return width
    width = 2 * width // 3
    if "block_ffn_dim_multiplier" not in settings:
        return width
    width = int(settings.real("block_ffn_dim_multiplier") * width)
    return width + -width % settings.integer("block_multiple_of", 256)
