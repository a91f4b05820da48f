"""Make the tiny models and the real models' references. It needs torch, transformers and llama.cpp's source.

python -m tests.tiny.make PATH_TO_LLAMA_CPP [NAME ...]
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import safetensors.torch
import tokenizers
import torch
import transformers

from tests.tiny import CONTEXT, HERE, TOKENS, VOCABULARY

TEXT = (
    "The lighthouse keeper climbed the 117 steps every evening at dusk. He trimmed the wick, wound the clockwork and "
    "wrote the weather in his log.\n\ndef average(values):\n    return sum(values) / len(values)\n\n"
    "The capital of France is Paris, and the capital of Italy is Rome. Water boils at 100 degrees Celsius."
)
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
REAL = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2": "openai-community/gpt2"}
TOKEN_IDS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 2}


def shape(model_type, layers, width, mlp_width, heads, kv_heads, **more):
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": CONTEXT,
        **TOKEN_IDS,
        **more,
    }


# These are spelled as transformers 4 spelled them, and leave out whatever has a default.
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = "original_max_position_embeddings"
LONGROPE = {"type": "longrope", "short_factor": [1, 1.1, 1.3, 1.5, 1.8, 2], "long_factor": [1.2, 2, 3, 5, 9, 17]}
SIGLIP = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 4}
QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "patch_size": 2}
QWEN_VISION |= {"out_hidden_size": 32, "num_position_embeddings": 4}
# fmt: off
QWEN35 = {"head_dim": 32, "linear_num_key_heads": 2, "linear_key_head_dim": 16, "mtp_num_hidden_layers": 1,
          "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.25,
                              "mrope_section": [2, 1, 1], "mrope_interleaved": True}}
# Sparse past 13 tokens. The n-grams' end token is one from the middle of TOKENS.
QWEN4 = QWEN35 | {"linear_num_value_heads": 4, "linear_value_head_dim": 16, "full_attention_interval": 2,
                  "hc_lowrank": 32, "indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 16,
                  "indexer_budget": 12, "indexer_compress_ratio": 4}
NGRAMS = {"ple_layer_ids": [1], "ple_embed_dim": 32, "heads_per_ngram": 2, "ngram_vocab_size_base": 50,
          "make_ngram_vocab_size_divisible_by": 12, "split_ngram_parts": 12, "eos_token_id": TOKENS[17]}
LATENT = {"kv_lora_rank": 32, "qk_rope_head_dim": 8, "moe_intermediate_size": 32, "n_group": 1, "topk_group": 1}
GEMMA4 = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 11, "final_logit_softcapping": 12.0}
GEMMA4_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1,
                 "num_key_value_heads": 1, "head_dim": 8, "patch_size": 2, "position_embedding_size": 4}
SLIDING, FULL = "sliding_attention", "full_attention"
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.7, "attention_multiplier": 0.4, "logits_scaling": 1.5,
           "tie_word_embeddings": True, "rms_norm_eps": 1e-5}
GRANITE_MAMBA = {"layer_types": ["mamba", "attention"], "position_embedding_type": "nope", "mamba_d_conv": 4,
                 "mamba_expand": 2, "mamba_d_state": 16, **GRANITE}
NEMOTRON = {"head_dim": 16, "mamba_head_dim": 16, "ssm_state_size": 8, "conv_kernel": 4, "layer_norm_epsilon": 1e-5,
            "tie_word_embeddings": True}
CONFIGS = {
    "llama": shape("llama", 2, 64, 32, 4, 2, tie_word_embeddings=True, rope_theta=500.0,
                   rope_scaling=LLAMA3 | {ORIGINAL: 64}),
    "llama-yarn": shape("llama", 2, 32, 96, 2, 2, attention_bias=True, mlp_bias=True, rms_norm_eps=0.01,
                        rope_scaling={"type": "yarn", "factor": 4.0, "beta_fast": 8.0, ORIGINAL: 128}),
    "mistral": shape("mistral", 2, 96, 32, 3, 1, sliding_window=11, tie_word_embeddings=True,
                     rope_scaling={"type": "linear", "factor": 2.0}),
    "mistral3": {"model_type": "mistral3", "vision_config": SIGLIP | {"model_type": "pixtral", "patch_size": 2},
                 "tie_word_embeddings": False,
                 "text_config": shape("mistral", 2, 32, 64, 4, 2, head_dim=16, sliding_window=None, rope_theta=1e3)},
    "ministral3": shape("ministral3", 2, 32, 32, 4, 2, head_dim=16, tie_word_embeddings=True,
                        rope_parameters={"rope_type": "yarn", "rope_theta": 100.0, "factor": 16.0, "beta_fast": 2.0,
                                         "beta_slow": 0.25, "mscale": 1.0, "mscale_all_dim": 0.7,
                                         "llama_4_scaling_beta": 0.4, ORIGINAL: 12}),
    "smollm3": shape("smollm3", 4, 32, 32, 4, 2),
    "qwen2": shape("qwen2", 2, 32, 160, 2, 1, rope_theta=1e6),
    "qwen3": shape("qwen3", 2, 32, 64, 4, 2, head_dim=24, rope_theta=1e6),
    "gemma2": shape("gemma2", 2, 32, 64, 2, 1, head_dim=48, query_pre_attn_scalar=48, sliding_window=9,
                    attn_logit_softcapping=3.0, final_logit_softcapping=12.0),
    "gemma3": {"model_type": "gemma3", "eos_token_id": 2, "mm_tokens_per_image": 1,
               "vision_config": SIGLIP | {"patch_size": 2},
               "text_config": shape("gemma3_text", 6, 32, 32, 2, 1, head_dim=16, query_pre_attn_scalar=16,
                                    sliding_window=13, rope_scaling={"rope_type": "linear", "factor": 8.0})},
    "gemma4": {"model_type": "gemma4", "vision_config": GEMMA4_VISION,
               "text_config": shape("gemma4_text", 5, 32, 32, 2, 1, num_kv_shared_layers=2, use_double_wide_mlp=True,
                                    layer_types=[SLIDING, SLIDING, FULL, SLIDING, FULL], hidden_size_per_layer_input=8,
                                    vocab_size_per_layer_input=VOCABULARY, **GEMMA4)},
    "gemma4-unified": {"model_type": "gemma4_unified",
                       "vision_config": {"patch_size": 1, "mm_embed_dim": 8, "mm_posemb_size": 4,
                                         "output_proj_dims": 8},
                       "audio_config": {"audio_embed_dim": 8},
                       "text_config": shape("gemma4_unified_text", 2, 32, 32, 4, 2, attention_k_eq_v=True,
                                            num_global_key_value_heads=1, **GEMMA4)},
    "gemma4-moe": shape("gemma4_text", 2, 32, 64, 2, 2, attention_k_eq_v=True, num_global_key_value_heads=1,
                        hidden_size_per_layer_input=0, enable_moe_block=True, num_experts=5, top_k_experts=2,
                        moe_intermediate_size=32, **GEMMA4),
    "phi3": shape("phi3", 2, 64, 32, 4, 2, tie_word_embeddings=True, partial_rotary_factor=0.75, sliding_window=29,
                  rope_scaling=LONGROPE, **{ORIGINAL: 16}),
    "lfm2": shape("lfm2", 3, 32, 130, 2, 1, full_attn_idxs=[1], block_multiple_of=32),
    "lfm2moe": shape("lfm2_moe", 2, 32, 64, 2, 1, layer_types=["full_attention", "conv"], num_dense_layers=1,
                     num_experts=5, num_experts_per_tok=2, moe_intermediate_size=32, rope_theta=1e3),
    "lfm3": shape("lfm3", 5, 32, 32, 4, 2, head_dim=8, sliding_window=12),
    "gpt2": {"model_type": "gpt2", "n_layer": 2, "n_embd": 32, "n_head": 2, "n_positions": CONTEXT, "n_ctx": CONTEXT,
             **TOKEN_IDS},
    "recurrentgemma": shape("recurrent_gemma", 4, 64, 64, 2, 1, lru_width=64, attention_window_size=10,
                            logits_soft_cap=12.0),
    "qwen3moe": shape("qwen3_moe", 2, 32, 96, 4, 2, head_dim=16, num_experts=6, num_experts_per_tok=3,
                      moe_intermediate_size=32, norm_topk_prob=True, rope_theta=1e6),
    "gpt-oss": shape("gpt_oss", 2, 32, 64, 4, 2, head_dim=16, sliding_window=10, num_local_experts=5,
                     num_experts_per_tok=3, rope_theta=100.0,
                     rope_scaling={"rope_type": "yarn", "factor": 8.0, "truncate": False, ORIGINAL: 64}),
    "muse-glimmer": {"model_type": "muse_glimmer", "out_hidden_size": 32, "projector_hidden_size": 8,
                     "vision_config": {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1,
                                       "num_attention_heads": 1, "patch_size": 2, "pos_emb_height": 2,
                                       "pos_emb_width": 2},
                     "text_config": shape("muse_glimmer_text", 3, 32, 32, 2, 1, head_dim=24, sliding_window=12,
                                          rope_theta=500.0, rms_norm_eps=0.01, qk_scale_factor=1.7,
                                          output_multiplier=0.8, final_logit_softcapping=9.0)},
    "olmoe": shape("olmoe", 2, 32, 64, 2, 2, num_experts=4, num_experts_per_tok=2),
    "qwen35": {"model_type": "qwen3_5", "tie_word_embeddings": True, "vision_config": QWEN_VISION,
               "text_config": shape("qwen3_5_text", 4, 32, 32, 2, 1, linear_num_value_heads=4,
                                    linear_value_head_dim=16, tie_word_embeddings=True, **QWEN35)},
    "qwen35moe": {"model_type": "qwen3_5_moe", "vision_config": QWEN_VISION,
                  "text_config": shape("qwen3_5_moe_text", 2, 32, 32, 2, 1, linear_num_value_heads=6,
                                       linear_value_head_dim=32, full_attention_interval=2, num_experts=5,
                                       num_experts_per_tok=2, moe_intermediate_size=32,
                                       shared_expert_intermediate_size=64, **QWEN35)},
    "qwen4moe": {"model_type": "qwen4_moe", "vision_config": QWEN_VISION, "eos_token_id": 2,
                 "text_config": shape("qwen4_moe_text", 2, 32, 32, 4, 2, num_experts=4, num_experts_per_tok=2,
                                      moe_intermediate_size=32, shared_expert_intermediate_size=32,
                                      output_gate_type="sigmoid", **QWEN4, **NGRAMS)},
    "qwen4": shape("qwen4_text", 2, 32, 32, 3, 1, hc_count=3, tie_word_embeddings=True,
                   **QWEN4 | {"indexer_budget": 15, "indexer_compress_ratio": 3, "indexer_n_heads": 6}),
    "granite": shape("granite", 2, 32, 32, 2, 1, rope_theta=500.0, **GRANITE),
    "granite4": shape("granitemoehybrid", 2, 32, 32, 2, 1, num_local_experts=0, num_experts_per_tok=0,
                      shared_intermediate_size=32, mamba_n_heads=4, mamba_n_groups=2, **GRANITE_MAMBA),
    "granite4-moe": shape("granitemoehybrid", 2, 32, 32, 2, 1, num_local_experts=3, num_experts_per_tok=2,
                          shared_intermediate_size=64, mamba_n_heads=2, mamba_n_groups=1, **GRANITE_MAMBA),
    "nemotron-h": shape("nemotron_h", 4, 32, 64, 4, 2, hybrid_override_pattern="M-*M", mamba_num_heads=4, n_groups=2,
                        **NEMOTRON),
    "nemotron3": shape("nemotron_h", 3, 64, 32, 2, 1, hybrid_override_pattern="ME*", mamba_num_heads=8, n_groups=2,
                       n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=32, moe_latent_size=32,
                       n_shared_experts=1, moe_shared_expert_intermediate_size=64, routed_scaling_factor=2.5,
                       norm_topk_prob=True, n_group=1, **NEMOTRON),
    "qwen3next": shape("qwen3_next", 2, 32, 32, 2, 1, head_dim=16, rope_theta=2.0, full_attention_interval=2,
                       linear_num_key_heads=2, linear_key_head_dim=8, linear_num_value_heads=4,
                       linear_value_head_dim=16, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32,
                       shared_expert_intermediate_size=32),
    "moonlight": shape("deepseek_v3", 3, 32, 64, 2, 2, q_lora_rank=None, qk_nope_head_dim=32, v_head_dim=16,
                       n_routed_experts=5, num_experts_per_tok=2, n_shared_experts=2, first_k_dense_replace=1,
                       routed_scaling_factor=2.446, scoring_func="sigmoid", rope_theta=500.0, **LATENT),
    "glm-flash": shape("glm4_moe_lite", 2, 32, 64, 4, 4, q_lora_rank=64, qk_nope_head_dim=24, v_head_dim=32,
                       n_routed_experts=6, num_experts_per_tok=3, first_k_dense_replace=1, attention_bias=True,
                       num_nextn_predict_layers=1, **LATENT),
}
# fmt: on
# The converter drops Mistral's window, and does not know RecurrentGemma or the dense Qwen4.
NO_GGUF = ("mistral", "qwen4", "recurrentgemma")
# The converter knows these only as transformers 4 spelled them, and would silently mistake their kinds of layer.
OLD_SPELLING = ("granite4", "granite4-moe", "nemotron-h", "nemotron3")
FLOAT16 = ("qwen2", "gpt2")  # the rest are bfloat16
FUSED_SAFETENSORS = ("qwen35moe",)  # the rest have a tensor for each expert
FUSED_GGUF = ("qwen35moe",)  # the experts' gate and up are one tensor
# transformers builds no layers for multi-token prediction. These stand for the ones in real checkpoints.
QWEN_MTP = ("mtp.norm.weight", "mtp.layers.0.input_layernorm.weight")
MTP = dict.fromkeys(("qwen35", "qwen35moe", "qwen3next"), QWEN_MTP)
MTP |= {"glm-flash": ("model.layers.2.enorm.weight",)}


def write_tokenizer(folder):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "chat_template": CHATML}
    write_json(folder / "tokenizer_config.json", settings)


def write_json(path, value):
    path.write_text(json.dumps(value, indent=2) + "\n")


@torch.no_grad()
def randomize(model):
    """No weight is trivial, and attention and logits are sharp, so that a wrong detail moves the answer."""
    torch.manual_seed(0)
    offset_norms = any(family in model.config.model_type for family in ("gemma", "qwen3_5", "qwen3_next", "qwen4"))
    offset_norms &= "gemma4" not in model.config.model_type
    for name, bias in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "expert_bias")):
            bias.normal_(0, 0.2)
        elif name.endswith("layer_scalar"):
            bias.uniform_(0.4, 0.9)
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            weight.normal_(0, 0.3)
        elif weight.ndim == 1 and "recurrent_param" in name:
            weight.normal_(-3, 1.5)
        elif name.endswith("router.scale"):
            weight.normal_(1, 0.3).mul_(len(weight) ** 0.5)
        elif "gemma4" in model.config.model_type and name.endswith(("q_norm.weight", "k_norm.weight")):
            weight.normal_(0.6, 0.2)  # nothing else scales its scores
        elif model.config.model_type == "gpt_oss" and name.endswith(("gate_up_proj", "down_proj")):
            weight.normal_(0, 0.8 if "gate" in name else 0.015)  # so that some activations are clamped
        elif name.endswith("A_log"):
            weight.normal_(-2, 1)
        elif weight.ndim == 1:
            weight.normal_(0 if offset_norms and "linear_attn" not in name else 1, 0.3)
        elif any(part in name for part in ("embed_tokens", "model.embeddings", "wte", "lm_head")):
            weight.normal_(0, 2 * weight.shape[-1] ** -0.5)
        else:
            weight.normal_(0, 1.3 * weight.shape[-1] ** -0.5)
        # A tied model would only echo its input unless the last norm mixes signs.
        if name.endswith(
            (
                "model.norm.weight",
                "final_norm.weight",
                "embedding_norm.weight",
                "ln_f.weight",
                "norm_f.weight",
                "mixer.hc_norm.weight",
            )
        ):
            weight.normal_(-1 if offset_norms else 0, 1.3)


def model_class(config):
    """AutoModelForCausalLM would leave out Qwen3.5's vision tower, and so name its tensors as no real file does."""
    return transformers.AutoModelForImageTextToText if "vision_config" in config else transformers.AutoModelForCausalLM


def add_vectors(path, names, width):
    tensors = safetensors.torch.load_file(path) | {name: torch.ones(width, dtype=torch.bfloat16) for name in names}
    safetensors.torch.save_file(tensors, path, {"format": "pt"})


@torch.no_grad()
def oracle_logits(model, tokens, **overrides):
    loaded = model_class(transformers.AutoConfig.from_pretrained(model).to_dict()).from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager", **overrides
    )
    return loaded(torch.tensor([tokens]), use_cache=False).logits[0]


def convert(folder, output, name):
    """llama.cpp's converter, told only that our tokenizer, which it has never seen, is a byte-level one."""
    import conversion
    import gguf

    architecture = json.loads((folder / "config.json").read_text())["architectures"][0]
    converter = conversion.get_model_class(architecture.replace("Qwen4Moe", "Qwen4Exp"))  # it knows only that name
    converter.no_mtp = name == "qwen4moe"  # it would insist on a whole head
    writer = getattr(converter, "Ministral3Model", converter)  # mistral3's converter hands its work to this class
    writer.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
    writer.set_vocab = writer._set_vocab_gpt2
    kind = gguf.LlamaFileType.MOSTLY_F16 if name in FLOAT16 else gguf.LlamaFileType.MOSTLY_BF16
    options = {"hparams": CONFIGS[name] | {"architectures": [architecture]}} if name in OLD_SPELLING else {}
    write(converter(folder, kind, output, model_name=name, fuse_gate_up_exps=name in FUSED_GGUF, **options))


def write(converting):
    """transformers renames Qwen4's attention layers, and the converter would then make them dense."""
    if types := converting.hparams.get("layer_types"):
        converting.hparams["layer_types"] = [each.replace("indexed_attention", "full_attention") for each in types]
    converting.write()


def make_tiny(name):
    config, folder = CONFIGS[name], HERE / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    write_json(folder / "config.json", config)
    write_tokenizer(folder)
    model = model_class(config).from_config(transformers.AutoConfig.from_pretrained(folder))
    randomize(model)
    with tempfile.TemporaryDirectory() as scratch:
        saved = Path(scratch) / "tiny"
        model.to(torch.float16 if name in FLOAT16 else torch.bfloat16)
        shard = "100KB" if name == "mistral" else "1GB"
        model.save_pretrained(saved, max_shard_size=shard, save_original_format=name not in FUSED_SAFETENSORS)
        if name in MTP:
            add_vectors(saved / "model.safetensors", MTP[name], model.config.get_text_config().hidden_size)
        shutil.copy(saved / "config.json", folder / "config.transformers5.json")
        for path in saved.glob("model*"):
            shutil.copy(path, folder)
        if name not in NO_GGUF:
            write_tokenizer(saved)
            convert(saved, folder / "model.gguf", name)
    # DeepMind's window holds one key more than that of transformers.
    overrides = {"attention_window_size": config["attention_window_size"] + 1} if name == "recurrentgemma" else {}
    np.save(folder / "logits.npy", oracle_logits(folder, TOKENS, **overrides).half().numpy())
    if ORIGINAL in config:
        np.save(folder / "logits.short.npy", oracle_logits(folder, TOKENS[: config[ORIGINAL]]).half().numpy())


def make_real(name):
    """The likeliest tokens at each position of TEXT; whole rows would take megabytes."""
    tokens = tokenizers.Tokenizer.from_pretrained(REAL[name]).encode(TEXT).ids
    top = oracle_logits(REAL[name], tokens).log_softmax(-1).topk(64)
    np.savez(
        HERE / f"real-{name}.npz", tokens=tokens, top=top.indices.numpy().astype(np.uint16), logprobs=top.values.numpy()
    )


if __name__ == "__main__":
    llama_cpp, *names = sys.argv[1:]
    sys.path[:0] = [llama_cpp, f"{llama_cpp}/gguf-py"]
    for name in CONFIGS:
        if name in names or not names:
            make_tiny(name)
    for name in REAL:
        if f"real-{name}" in names or not names:
            make_real(name)
