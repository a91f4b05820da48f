"""What a LoRA adapter on every matrix of a Llama costs, as a ratio to the same model loaded without it.

python benchmarks/adapters.py MODEL [RANK]
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import canter
from canter.models import open_model
from canter.models.hub.weights import USUAL_NAMES

ROUNDS, DECODED, PROMPT = 15, 24, 128


def write_random_adapter(folder, model, rank):
    opened, rng = open_model(model), np.random.default_rng(0)
    header, data = {}, bytearray()
    for layer in range(len(opened.config.layers)):
        for module, name in USUAL_NAMES.items():
            if not module.endswith("_proj") or "experts" in module:
                continue
            outputs, inputs = opened.weights[f"{name.format(layer)}.weight"].shape
            for half, shape in ("A", (rank, inputs)), ("B", (outputs, rank)):
                values = rng.normal(0, 0.01, shape).astype("<f2").tobytes()
                entry = {"dtype": "F16", "shape": shape, "data_offsets": [len(data), len(data) + len(values)]}
                header[f"base_model.model.model.{module.format(layer)}.lora_{half}.weight"] = entry
                data += values
    text = json.dumps(header).encode()
    (folder / "adapter_model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))


def rates(llm, adapter):
    """Of prefill and of decode, in tokens a second."""
    start = time.perf_counter()
    llm.generate(list(range(PROMPT)), max_tokens=1, adapter=adapter)
    prefill = PROMPT / (time.perf_counter() - start)
    usage = llm.generate([1], max_tokens=DECODED + 1, temperature=0, ignore_eos=True, adapter=adapter).usage
    return prefill, DECODED / usage.completion_seconds


def main(model, rank="16"):
    options = {"lookahead": "off", "prefix_cache": False, "context": 512}
    with tempfile.TemporaryDirectory() as folder:
        write_random_adapter(Path(folder), model, int(rank))
        plain, adapted = canter.load(model, **options), canter.load(model, adapters={"random": folder}, **options)
    cases = {"Without": (plain, None), "Loaded, not chosen": (adapted, None), "Chosen": (adapted, "random")}
    rounds = np.array([[rates(*case) for case in cases.values()] for _ in range(ROUNDS + 1)])[1:]
    for index, name in enumerate(cases):
        (prefill, decode), ratios = np.median(rounds[:, index], 0), np.median(rounds[:, index] / rounds[:, 0], 0)
        print(f"{name:20} prefill {prefill:7.1f} ({ratios[0]:.1%})   decode {decode:6.1f} ({ratios[1]:.1%})")


if __name__ == "__main__":
    main(*sys.argv[1:])
