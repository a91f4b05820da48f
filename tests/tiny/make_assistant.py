"""Make a tiny assistant for the tiny Gemma 4, and transformers' logits for its guesses. It needs what make.py does.

python -m tests.tiny.make_assistant PATH_TO_LLAMA_CPP
"""

import sys

import numpy as np
import torch
import transformers

from tests.tiny import MODELS
from tests.tiny.heads import FIRST_GUESSES, HEAD_TOKENS, HEADS
from tests.tiny.make import FULL, GEMMA4, SLIDING, randomize, shape
from tests.tiny.make_heads import convert, save, start, stored_tensors

FOLDER = HEADS / "gemma4-assistant"
LAYERS = {"layer_types": [SLIDING, FULL], "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
CONFIG = {
    "model_type": "gemma4_assistant",
    "backbone_hidden_size": 32,
    "text_config": shape("gemma4_text", 2, 16, 32, 4, 1, **LAYERS, **GEMMA4),
    # With every centroid searched, every token is scored.
    "use_ordered_embeddings": True,
    "num_centroids": 4,
    "centroid_intermediate_top_k": 4,
}


def guesses(target, head):
    """As transformers' candidate generator calls it: later guesses stay at the position of their chain's first."""
    rows = []
    for index, token in enumerate(HEAD_TOKENS[1:]):
        if index < FIRST_GUESSES:
            position = index + 1
            read = target(
                torch.tensor([HEAD_TOKENS[:position]]), output_hidden_states=True, return_shared_kv_states=True
            )
            hidden, keys = read.hidden_states[-1][:, -1:], dict(read.shared_kv_states)
            # The keys that a cache keeps for the next position. Given more, transformers takes two more.
            keys[SLIDING] = tuple(each[:, :, 1 - GEMMA4["sliding_window"] :] for each in keys[SLIDING])
        inputs = torch.cat([target.get_input_embeddings()(torch.tensor([[token]])), hidden], -1)
        guessed = head(inputs_embeds=inputs, position_ids=torch.tensor([[position]]), shared_kv_states=keys)
        hidden = guessed.last_hidden_state
        rows.append(guessed.logits[0, 0])
    return torch.stack(rows).half().numpy()


@torch.no_grad()
def make():
    model = start(FOLDER, CONFIG)
    randomize(model)
    model.masked_embedding.token_ordering.copy_(torch.randperm(model.vocab_size))
    save(stored_tensors(model), FOLDER)
    convert(FOLDER, HEADS / "mtp-gemma4.gguf")
    for path in FOLDER.glob("tokenizer*"):
        path.unlink()
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    target = transformers.AutoModelForImageTextToText.from_pretrained(MODELS["gemma4"], **options)
    np.save(FOLDER / "guesses.npy", guesses(target, type(model).from_pretrained(FOLDER, **options)))


if __name__ == "__main__":
    sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
    make()
