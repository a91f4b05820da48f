"""From the `draft` option to a network that fits the model."""

import logging
from functools import partial
from pathlib import Path

from canter.engine import Draft
from canter.errors import CanterError, ModelError
from canter.lookahead.auto import Auto
from canter.lookahead.jacobi import JacobiSettings
from canter.models import Head, Model, open_draft, own_head, trace
from canter.runtime import Plan
from canter.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

MOST_EXTRA_TOKENS = 128  # that one vocabulary has beyond the other
_COMPARED_TOKENS = 2048  # spread over the vocabulary: two that differ do so nearly everywhere
_OTHER_SPELLINGS = 0.02  # of those, such as control tokens that one model has renamed


def find_draft(name: str | Path, model: Model, progress: bool) -> Head | Model | None:
    """With "auto", the model's own head. Nobody asked for that one, so a fault in it does not stop the model."""
    if name != "auto":
        return None if name == "none" else open_draft(name, model, progress)
    try:
        return own_head(model, progress)
    except CanterError as error:
        logger.warning("The model's draft head is left out: %s", error)
        return None


def plan_draft(network: Head | Model, quantize: str | None, context: int, jacobi: JacobiSettings) -> Draft:
    drafter = partial(Auto, jacobi)
    if isinstance(network, Head):  # packed like the model, whose output matrix it may share
        plan = Plan.of(network.trace(context), quantize)
        return Draft(plan=plan, context=context, drafter=drafter, ids=network.tokens)
    context = min(context, network.config.context)
    # A draft's errors cost only guesses, and eight bits cost hardly any.
    return Draft(plan=Plan.of(trace(network, context), quantize or "q8_0"), context=context, drafter=drafter)


def check_vocabulary(draft: Model, model: Model, tokenizer: Tokenizer) -> None:
    """`tokenizer` is the model's."""
    own, problem = Tokenizer.open(draft.text), None
    compared = range(0, min(len(own), len(tokenizer)), max(len(tokenizer) // _COMPARED_TOKENS, 1))
    different = [token for token in compared if own.token_bytes(token) != tokenizer.token_bytes(token)]
    if len(different) > _OTHER_SPELLINGS * len(compared):
        token = different[len(different) // 2]
        problem = (
            f"token {token} is {own.decode([token])!r} in the draft, and {tokenizer.decode([token])!r} in the model"
        )
    elif _lacks(own, tokenizer) or _lacks(tokenizer, own):
        problem = f"the draft has {len(own):,} tokens, and the model {len(tokenizer):,}"
    if problem:
        raise ModelError(f"the vocabulary of the draft {draft.name} does not fit that of {model.name}: {problem}")


def _lacks(smaller: Tokenizer, larger: Tokenizer) -> bool:
    """A GGUF's vocabulary is padded with tokens that no text gives, and those do not count."""
    extra = range(len(smaller), len(larger))
    if len(extra) <= MOST_EXTRA_TOKENS:
        return False
    return sum(larger.encode(larger.decode([token])) == [token] for token in extra) > MOST_EXTRA_TOKENS
