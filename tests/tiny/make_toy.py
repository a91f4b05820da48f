"""Train the model of toy.py, and its head, in under a minute. It needs what make.py does.

python -m tests.tiny.make_toy PATH_TO_LLAMA_CPP
"""

import sys

import torch
from torch import nn
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from tests.tiny.make import shape
from tests.tiny.make_heads import HYBRID, convert, save, start, stored_tensors
from tests.tiny.toy import TOY, TRAINED_LENGTH, prompts, token_ids

WIDTH = 64
CONFIG = shape("qwen3_5_text", 2, WIDTH, 128, 2, 1, **HYBRID)
STEPS, TOKENS_PER_STEP, GUESSES = 1000, 512, 3


class Head(nn.Module):
    """Its parts have the names that Qwen's files give them."""

    def __init__(self, config):
        super().__init__()
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (qwen.Qwen3_5RMSNorm(WIDTH) for _ in range(3))
        self.fc = nn.Linear(2 * WIDTH, WIDTH, bias=False)
        self.layers = nn.ModuleList([qwen.Qwen3_5DecoderLayer(config, 1)])

    def forward(self, model, tokens, hidden):
        x = self.fc(
            torch.cat([self.pre_fc_norm_embedding(model.embed_tokens(tokens)), self.pre_fc_norm_hidden(hidden)], -1)
        )
        rope = model.rotary_emb(x, torch.arange(x.shape[1]).expand(3, len(x), -1))
        return self.norm(self.layers[0](x, position_embeddings=rope))


def losses(model, head, tokens):
    """The model's, and then that of each guess. The first row of each has too few words to go by."""
    hidden = model.model(tokens[:, :-1], use_cache=False).last_hidden_state
    for shift in range(1 + GUESSES):
        if shift:
            hidden = head(model.model, tokens[:, shift:-1], hidden[:, :-1])
        yield nn.functional.cross_entropy(model.lm_head(hidden[:, 1:]).flatten(0, 1), tokens[:, shift + 2 :].flatten())


def train(model, head):
    optimizer = torch.optim.AdamW([*model.parameters(), *head.parameters()], betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=STEPS, pct_start=0.1)
    for step in range(STEPS):
        texts = prompts(TOKENS_PER_STEP // TRAINED_LENGTH, TRAINED_LENGTH, seed=step)
        each = list(losses(model, head, torch.tensor([token_ids(text) for text in texts])))
        optimizer.zero_grad()
        sum(each).backward()
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
        optimizer.step()
        schedule.step()
        if step % 50 == 49:
            print(step + 1, *(f"{loss.item():.3f}" for loss in each), flush=True)


if __name__ == "__main__":
    sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = start(TOY, CONFIG)
    head = Head(model.config)
    train(model, head)
    save(stored_tensors(model) | {f"mtp.{name}": tensor for name, tensor in head.state_dict().items()}, TOY)
    convert(TOY, TOY / "model.gguf")
