"""From an open model and its load options to an engine."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from canter.api.drafts import check_vocabulary, find_draft, plan_draft
from canter.engine import Draft, Engine, EngineSettings, open_engine
from canter.errors import ResourceError, UnsupportedError
from canter.graph.graph import Graph
from canter.lookahead.auto import Auto
from canter.lookahead.drafter import Drafter
from canter.lookahead.jacobi import Jacobi, JacobiSettings
from canter.models import Head, Model, open_model, trace
from canter.runtime import Plan
from canter.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from canter.parallel.leader import Split
    from canter.parallel.ranks import Ranks

logger = logging.getLogger(__name__)


def start_engine(
    name: str | Path,
    model: Model,
    options: Mapping[str, Any],
    tokenizer: Callable[[], Tokenizer],
    ranks: "Ranks | None",
    progress: bool,
) -> "tuple[Engine, Split | None]":
    """`name` is what `model` was opened by. `tokenizer` waits for the model's, which only a draft model needs."""
    model = _adapted(model, options["adapters"], progress)
    network = find_draft(options["draft"], model, progress) if options["lookahead"] == "auto" else None
    if isinstance(network, Model):
        check_vocabulary(network, model, tokenizer())
    try:
        return _start(name, model, network, options, ranks)
    except (ResourceError, UnsupportedError) as error:
        if not (network and options["draft"] == "auto"):
            raise
        logger.warning("The model's draft head is left out: %s", error)
        return _start(name, model, None, options, ranks)


def _start(
    name: str | Path, model: Model, network: Head | Model | None, options: Mapping[str, Any], ranks: "Ranks | None"
) -> "tuple[Engine, Split | None]":
    settings = EngineSettings(
        context=options["context"] or model.config.context,
        context_may_shrink=options["context"] is None,
        device=options["device"],
        threads=options["threads"],
        prefix_cache=options["prefix_cache"],
        cache_memory=options["cache_memory"],
        memory=options["memory"],
        adapters=tuple(options["adapters"] or ()),
    )
    quantize, head = options["quantize"], network if isinstance(network, Head) else None
    jacobi = JacobiSettings(options["jacobi_window"], options["jacobi_ngram"], options["jacobi_guesses"])
    lookahead: Drafter | Draft | None = None
    if network:
        lookahead = plan_draft(network, quantize, settings.context, jacobi)
    elif options["lookahead"] != "off":
        lookahead = Auto(jacobi) if options["lookahead"] == "auto" else Jacobi(jacobi)

    if ranks:
        from canter.parallel.leader import open_split_engine

        retrace = partial(_trace, name, options["adapters"], options["draft"] if head else "none", settings.context)
        return open_split_engine(retrace, quantize, ranks, settings, lookahead)
    plan = Plan.of(trace(model, settings.context, head), quantize)
    if settings.device == "cuda":
        from canter.engine.agreement import check_agreement

        check_agreement(plan.formats.values())
    return open_engine(plan, settings, lookahead), None


def _adapted(model: Model, adapters: Mapping[str, str | Path] | None, progress: bool = False) -> Model:
    if not adapters:
        return model
    from canter.checkpoint.adapters import open_adapter
    from canter.models.adapters import with_adapters

    return with_adapters(model, [open_adapter(place, progress) for place in adapters.values()])


def _trace(name: str | Path, adapters: Mapping[str, str | Path] | None, draft: str | Path, context: int) -> Graph:
    """On any rank."""
    model = _adapted(open_model(name), adapters)
    head = find_draft(draft, model, progress=False)
    return trace(model, context, head if isinstance(head, Head) else None)
