"""Make the tiny Qwen4 that has a draft head, and that head's logits in transformers. It needs what make.py does.

python -m tests.tiny.make_qwen4_head PATH_TO_LLAMA_CPP
"""

import re
import sys

import numpy as np
import torch
import transformers
from transformers.generation.candidate_generator import MTPCandidateGenerator

from tests.tiny.heads import FIRST_GUESSES, HEAD_TOKENS, HEADS, LATER_GUESSES
from tests.tiny.make import QWEN4, randomize, shape, write
from tests.tiny.make_heads import WIDTH, matrix, save, start, stored_tensors, vector

# fmt: off
CONFIG = shape("qwen4_moe_text", 2, WIDTH, 32, 2, 1, num_experts=2, num_experts_per_tok=1, moe_intermediate_size=32,
               shared_expert_intermediate_size=32, output_gate_type="sigmoid", hc_count=2, tie_word_embeddings=True,
               **QWEN4 | {"linear_num_value_heads": 2})
# fmt: on


def head_tensors(tensors):
    """The head's layer and mixer have the tensors of the model's last, drawn afresh."""
    head = {f"mtp.fc_{name}.weight": matrix(WIDTH, WIDTH) for name in ("embedding", "hidden")}
    head["mtp.pre_fc_norm_embedding.weight"] = vector(0)
    head["mtp.pre_fc_norm_hidden.weight"] = vector(0, CONFIG["hc_count"] * WIDTH)
    for stored, like in tensors.items():
        if found := re.search(r"layers\.1\..*|hyper_connection_mixer\..*", stored):
            name = "mtp." + found[0].replace("layers.1.", "layers.0.")
            head[name] = matrix(*like.shape) if like.ndim == 2 else vector(0, len(like))
    return head


def convert(folder, output, *, mtp_only):
    import gguf
    from conversion.qwen4exp import Qwen4ExpTextModel as converter

    converter.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
    converter.set_vocab, converter.mtp_only = converter._set_vocab_gpt2, mtp_only
    write(converter(folder, gguf.LlamaFileType.MOSTLY_BF16, output, model_name=output.stem))


@torch.no_grad()
def guesses(folder):
    """The head and its features are those that `generate(use_mtp=True)` has when it first asks for a guess."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    asked, ask = [], MTPCandidateGenerator.get_candidates

    def noting(self, *arguments, **options):
        if options["model_outputs"]:
            asked.append((self.mtp_model, options["model_outputs"].hidden_states[-1]))
        return ask(self, *arguments, **options)

    MTPCandidateGenerator.get_candidates = noting
    tokens = torch.tensor([HEAD_TOKENS])
    model.generate(tokens[:, :FIRST_GUESSES], use_mtp=True, do_sample=False, max_new_tokens=3)
    (head, hidden), streams = asked[0], []
    head.layers[0].mtp_block.register_forward_hook(lambda _, inputs, output: streams.append(output))
    for _ in range(LATER_GUESSES + 1):
        positions = torch.arange(1, hidden.shape[1] + 1)[None]
        mixed = head.forward_layer(0, hidden, positions, None, input_ids=tokens[:, positions[0]])
        hidden = torch.cat([hidden, streams[-1][:, -1:]], dim=1)
    return head.shared_head(mixed)[0].half().numpy()


if __name__ == "__main__":
    sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
    folder = HEADS / "qwen4moe"
    model = start(folder, CONFIG)
    randomize(model)
    tensors = stored_tensors(model)
    save(tensors | head_tensors(tensors), folder)
    convert(folder, folder / "model.gguf", mtp_only=False)
    convert(folder, HEADS / "mtp-qwen4moe.gguf", mtp_only=True)
    np.save(folder / "guesses.npy", guesses(folder))
