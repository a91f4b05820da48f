"""A draft head's logits, from the meaning of its ops, and copies of the tiny heads with one thing changed."""

import json
import re
import shutil

import numpy as np

from canter.checkpoint.gguf_file import read_gguf, read_weights
from canter.graph import reference
from canter.models import trace
from tests.checkpoint.editing import write_gguf
from tests.tiny import CONTEXT
from tests.tiny.heads import HEADS


def head_logits(model, head, tokens, later):
    """A row for each token but the first. The last `later` rows read the head's own output."""
    features = trace(model, CONTEXT, head).outputs["features"]
    outputs = head.trace(CONTEXT).outputs
    hidden = reference.evaluate(features, tokens[: -1 - later])
    for _ in range(later):
        hidden = np.r_[hidden, reference.evaluate(outputs["hidden"], tokens[1 : 1 + len(hidden)], hidden=hidden)[-1:]]
    return reference.evaluate(outputs["logits"], tokens[1:], hidden=hidden)


def changed_folder(tmp_path, name, **changes):
    folder = shutil.copytree(HEADS / name, tmp_path / name)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def stored_rows(weight):
    """As `write_gguf` takes a tensor."""
    return weight.read().reshape(*weight.shape[:-1], -1), weight.format.name


def changed_gguf(path, source, changes=None, without="$^", extra=None):
    """`without` is a pattern for the tensors to leave out."""
    file = read_gguf(source)
    kept = read_weights([file], lambda name: not re.search(without, name))
    tensors = {name: stored_rows(weight) for name, weight in kept.items()}
    return write_gguf(path, file.metadata | (changes or {}), tensors | (extra or {}))
