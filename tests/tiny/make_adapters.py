"""Make LoRA adapters of some tiny models, and PEFT's logits with them. It needs peft, and what `make` needs.

python -m tests.tiny.make_adapters PATH_TO_LLAMA_CPP
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import peft
import torch
import transformers

from tests.tiny import HERE, TOKENS
from tests.tiny.make import model_class

FOLDER = HERE.with_name("tiny-adapters")
LENGTH = 12  # of the text whose logits are kept
EVERY = {"target_modules": "all-linear", "r": 2, "lora_alpha": 3}
PATTERNS = {
    "target_modules": ["q_proj", "v_proj", "up_proj", "lm_head"],
    "r": 5,
    "lora_alpha": 2,
    "use_rslora": True,
    "rank_pattern": {"v_proj": 1, r"^model\.layers\.1\..*q_proj": 9},
    "alpha_pattern": {r"1\.mlp\.up_proj": 5, "up_proj": 1, "proj": 100},
}
# Each with its model, its settings, and whether it is also converted to a GGUF.
ADAPTERS = {
    "llama": ("llama", EVERY, True),
    "llama-patterns": ("llama", PATTERNS, False),
    "phi3": ("phi3", EVERY, True),
    "gpt2": ("gpt2", EVERY, False),
    "qwen35": ("qwen35", EVERY | {"exclude_modules": r".*visual.*"}, True),
}


@torch.no_grad()
def make_adapter(folder, name, settings, llama_cpp=None):
    torch.manual_seed(0)
    loader = model_class(transformers.AutoConfig.from_pretrained(HERE / name).to_dict())
    base = loader.from_pretrained(HERE / name, dtype=torch.float32, attn_implementation="eager")
    model = peft.get_peft_model(base, peft.LoraConfig(**settings)).eval()
    for key, weight in model.named_parameters():
        if "lora_" in key:
            weight.normal_(0, 0.3 * weight.shape[-1] ** -0.5)
    folder.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        saved = Path(scratch)
        model.save_pretrained(saved, save_embedding_layers=False)
        shutil.copy(saved / "adapter_model.safetensors", folder)
        config = json.loads((saved / "adapter_config.json").read_text()) | {"base_model_name_or_path": name}
        (folder / "adapter_config.json").write_text(json.dumps(config, indent=1) + "\n")
        if llama_cpp:
            (saved / "README.md").unlink()  # whose path to the base model the converter would copy
            shutil.copy(HERE / name / "config.transformers5.json", saved / "config.json")
            converter = [sys.executable, f"{llama_cpp}/convert_lora_to_gguf.py", "--base", saved, "--outtype", "f16"]
            subprocess.run([*converter, "--outfile", folder / "adapter.gguf", saved], check=True, capture_output=True)
    # PEFT sorts the patterns as it saves them, and goes by that order once it has loaded them.
    loaded = peft.PeftModel.from_pretrained(model.unload(), folder)
    logits = loaded(input_ids=torch.tensor([TOKENS[:LENGTH]]), use_cache=False).logits[0]
    np.save(folder / "logits.npy", logits.half().numpy())


if __name__ == "__main__":
    shutil.rmtree(FOLDER, ignore_errors=True)
    for adapter, (name, settings, converted) in ADAPTERS.items():
        make_adapter(FOLDER / adapter, name, settings, sys.argv[1] if converted else None)
