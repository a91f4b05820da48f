"""Make the tiny models that have draft heads. It needs what make.py does, and llama.cpp built with shared libraries.

python -m tests.tiny.make_heads PATH_TO_LLAMA_CPP PATH_TO_ITS_BINARIES [NAME ...]
"""

import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import transformers

from tests.tiny import VOCABULARY
from tests.tiny.heads import HEADS
from tests.tiny.llama_cpp_heads import LlamaCpp
from tests.tiny.make import LATENT, QWEN35, randomize, shape, write_json, write_tokenizer

WIDTH = 32
# fmt: off
HYBRID = QWEN35 | {"linear_num_value_heads": 2, "linear_value_head_dim": 16, "full_attention_interval": 2}
MTP = {
    "qwen35": shape("qwen3_5_text", 2, WIDTH, 32, 2, 1, tie_word_embeddings=True, **HYBRID),
    "qwen35moe": shape("qwen3_5_moe_text", 2, WIDTH, 32, 2, 1, num_experts=3, num_experts_per_tok=2,
                       moe_intermediate_size=32, shared_expert_intermediate_size=32, **HYBRID),
    "glm-flash": shape("glm4_moe_lite", 2, WIDTH, 32, 2, 2, q_lora_rank=32, qk_nope_head_dim=24, v_head_dim=32,
                       n_routed_experts=3, num_experts_per_tok=2, first_k_dense_replace=1, rms_norm_eps=1e-6,
                       num_nextn_predict_layers=1, scoring_func="sigmoid", **LATENT),
}
EAGLE_TARGET = shape("qwen3", 8, WIDTH, 32, 2, 1, head_dim=16)
EAGLE_LAYER = shape("llama", 1, WIDTH, 64, 4, 2, head_dim=16, rope_theta=500.0, rms_norm_eps=1e-5)
GUESSED = 96
EAGLES = {
    "specforge": EAGLE_LAYER | {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": GUESSED},
    "speculators": {"architectures": ["Eagle3Speculator"], "speculators_model_type": "eagle3",
                    "draft_vocab_size": GUESSED, "eagle_aux_hidden_state_layer_ids": [0, 3, 7],
                    "norm_before_residual": True, "norm_before_fc": True, "target_hidden_size": None,
                    "transformer_layer_config": EAGLE_LAYER},
}
# fmt: on


def vector(mean, width=WIDTH):
    return torch.randn(width) * 0.3 + mean


def matrix(outputs, inputs):
    return torch.randn(outputs, inputs) * 1.3 * inputs**-0.5


def save(tensors, folder):
    tensors = {name: each.bfloat16() if each.is_floating_point() else each for name, each in tensors.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def start(folder, config):
    """A folder with this config and the usual tokenizer, and the model that it describes."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    write_json(folder / "config.json", config)
    write_tokenizer(folder)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    write_json(folder / "config.json", config | {"architectures": [type(model).__name__]})
    return model


def stored_tensors(model):
    """Under the names of published files."""
    with tempfile.TemporaryDirectory() as saved:
        model.save_pretrained(saved)
        return {name: each.clone() for name, each in safetensors.torch.load_file(f"{saved}/model.safetensors").items()}


def convert(folder, output, *, mtp_only=False, **options):
    """llama.cpp's converter, told only that our tokenizer, which it has never seen, is a byte-level one."""
    import conversion
    import gguf

    def set_vocab(self):
        self.dir_model = options.get("target_model_dir", folder)
        self._set_vocab_gpt2()

    converter = conversion.get_model_class(json.loads((folder / "config.json").read_text())["architectures"][0])
    converter.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
    converter.set_vocab, converter.mtp_only = set_vocab, mtp_only
    converter(folder, gguf.LlamaFileType.MOSTLY_BF16, output, model_name=output.stem, **options).write()


def make_mtp(name):
    """The head's layer has the tensors of the model's last, drawn afresh."""
    folder, number = HEADS / name, MTP[name]["num_hidden_layers"]
    model = start(folder, MTP[name])
    randomize(model)
    tensors = stored_tensors(model)
    last = re.compile(rf"model\.(language_model\.)?layers\.{number - 1}\.")
    prefix = "mtp.layers.0." if "qwen" in name else f"model.layers.{number}."
    for stored, like in list(tensors.items()):
        if last.match(stored):
            drawn = matrix(*like.shape) if like.ndim == 2 else vector(like.mean().round(), len(like))
            tensors[last.sub(prefix, stored)] = drawn
    if "qwen" in name:
        tensors |= {f"mtp.{each}.weight": vector(0) for each in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
        tensors["mtp.fc.weight"] = matrix(WIDTH, 2 * WIDTH)
    else:  # as published, it has copies of the model's two large matrices
        tensors |= {f"{prefix}{each}.weight": vector(1) for each in ("enorm", "hnorm", "shared_head.norm")}
        tensors[f"{prefix}eh_proj.weight"] = matrix(WIDTH, 2 * WIDTH)
        tensors[f"{prefix}embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
        tensors[f"{prefix}shared_head.head.weight"] = tensors["lm_head.weight"]
    save(tensors, folder)
    convert(folder, folder / "model.gguf")
    if name == "qwen35":
        convert(folder, HEADS / "mtp-qwen35.gguf", mtp_only=True)
    np.save(folder / "guesses.npy", ORACLE.guesses(folder / "model.gguf", folder / "model.gguf"))


def eagle_tensors(layer):
    """`layer` is the prefix of its one layer's names."""
    attention = {"q": (64, 2 * WIDTH), "k": (32, 2 * WIDTH), "v": (32, 2 * WIDTH), "o": (WIDTH, 64)}
    mlp = {"gate": (64, WIDTH), "up": (64, WIDTH), "down": (WIDTH, 64)}
    norms = ("input_layernorm", "hidden_norm", "post_attention_layernorm")
    tokens = torch.randperm(VOCABULARY)[:GUESSED].sort().values
    return {
        **{f"{layer}.self_attn.{name}_proj.weight": matrix(*sizes) for name, sizes in attention.items()},
        **{f"{layer}.mlp.{name}_proj.weight": matrix(*sizes) for name, sizes in mlp.items()},
        **{f"{layer}.{name}.weight": vector(1) for name in norms},
        "fc.weight": matrix(WIDTH, 3 * WIDTH) / 3,
        "norm.weight": vector(1),
        "lm_head.weight": matrix(GUESSED, WIDTH) * 2,
        "d2t": tokens - torch.arange(GUESSED),
        "t2d": torch.isin(torch.arange(VOCABULARY), tokens),
    }


def make_eagles(scratch):
    """Of their target, only the GGUF is kept."""
    model = start(target := scratch / "target", EAGLE_TARGET)
    randomize(model)
    save(target_tensors := stored_tensors(model), target)
    convert(target, HEADS / "qwen3.gguf")
    for name, config in EAGLES.items():
        (folder := HEADS / name).mkdir(exist_ok=True)
        write_json(folder / "config.json", config)
        tensors = eagle_tensors("midlayer" if name == "specforge" else "layers.0")
        if name == "speculators":
            tensors["embed_tokens.weight"] = target_tensors["model.embed_tokens.weight"]
            tensors["input_norm.weight"] = vector(1, 3 * WIDTH)
        save(tensors, folder)
        convert(folder, folder / "model.gguf", target_model_dir=target)
        np.save(folder / "guesses.npy", ORACLE.guesses(HEADS / "qwen3.gguf", folder / "model.gguf"))


if __name__ == "__main__":
    LLAMA_CPP, BINARIES, *names = sys.argv[1:]
    sys.path[:0] = [LLAMA_CPP, f"{LLAMA_CPP}/gguf-py"]
    ORACLE = LlamaCpp(LLAMA_CPP, BINARIES)
    for name in MTP:
        if name in names or not names:
            make_mtp(name)
    if "eagle3" in names or not names:
        with tempfile.TemporaryDirectory() as scratch:
            make_eagles(Path(scratch))
