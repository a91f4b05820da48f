"""A draft head's logits, from the meaning of its ops."""

import numpy as np

from canter.graph import reference
from canter.models import trace
from tests.tiny import CONTEXT


def head_logits(model, head, tokens, later):
    """A row for each token but the first. The last `later` rows read the head's own output."""
    features = trace(model, CONTEXT, head).outputs["features"]
    outputs = head.trace(CONTEXT).outputs
    hidden = reference.evaluate(features, tokens[: -1 - later])
    for _ in range(later):
        hidden = np.r_[hidden, reference.evaluate(outputs["hidden"], tokens[1 : 1 + len(hidden)], hidden=hidden)[-1:]]
    return reference.evaluate(outputs["logits"], tokens[1:], hidden=hidden)
