"""The files of Ollama's own converter, put as llama.cpp's would have them."""

from collections.abc import Mapping
from dataclasses import replace

from canter.checkpoint.settings import Settings
from canter.quant import Weight

OTHER_PARTS = ("v.", "mm.", "mtp.")  # a vision tower, its projector and a draft head, kept in the model's file


def repaired(keys: Settings, stored: Mapping[str, Weight], has_tower: bool) -> tuple[Settings, dict[str, Weight]]:
    weights, changes = dict(stored), dict[str, object]()
    if keys.raw("rope.scaling.type") in ("", "default"):
        changes["rope.scaling.type"] = "none"
    renamed = {
        "rope.global.freq_base": "rope.freq_base",
        "rope.local.freq_base": "rope.freq_base_swa",
        "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
        "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
        "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
        "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
        "rope.scaling_beta": "attention.temperature_scale",
        "norm_top_k_prob": "expert_weights_norm",
    }
    changes |= {usual: keys.raw(own) for own, usual in renamed.items() if own in keys and usual not in keys}
    match keys.prefix:
        case "gemma3.":
            has_tower = has_tower or "mm.tokens_per_image" in keys
            eps = "attention.layer_norm_rms_epsilon"
            marked = "rope.global.freq_base" in keys or "rope.local.freq_base" in keys or eps not in keys
            if has_tower or marked or "tokenizer.ggml.add_padding_token" in keys.values:
                context = keys.integer("context_length")
                changes[eps] = keys.real(eps, 1e-6, least=0)
                if 0 < keys.integer("attention.sliding_window", 0, least=0) < context:
                    changes["final_logit_softcapping"] = None
                if (has_tower or context >= 131_072) and "rope.scaling.factor" not in keys:
                    changes["rope.scaling.factor"] = 8.0
        case "qwen35." | "qwen35moe.":
            weights = {name + ".bias" if name.endswith(".ssm_dt") else name: each for name, each in weights.items()}
        case "lfm2.":
            if "output_norm.weight" in weights and "token_embd_norm.weight" not in weights:
                weights["token_embd_norm.weight"] = weights.pop("output_norm.weight")
            if gate := weights.get("blk.0.ffn_gate.weight"):
                changes["feed_forward_length"] = gate.rows
        case "glm4moelite.":
            changes |= {"attention.key_length_mla": None, "attention.value_length_mla": None}
    return replace(keys, values={**keys.values, **{keys.prefix + key: each for key, each in changes.items()}}), weights
