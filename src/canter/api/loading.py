"""From a model's name to an `LLM`."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

from canter.api.options import LoadOptions
from canter.api.values import ModelName, checked, declared, defaults
from canter.checkpoint import TextSource, open_text
from canter.errors import RequestError
from canter.graph.batch import MAX_ROWS
from canter.text.template import ChatTemplate
from canter.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from canter.api.llm import LLM
    from canter.graph.graph import Graph
    from canter.lookahead.drafter import Drafter
    from canter.parallel.ranks import Ranks

F = TypeVar("F", bound=Callable[..., Any])

_MODEL = ModelName("A GGUF file, a Hugging Face folder or a hub id.")


def _listing_options(function: F) -> F:
    """Add the load options to a docstring, for `help`."""
    lines = [f"    {name}: {option.description}\n" for name, option in declared(LoadOptions).items()]
    function.__doc__ = f"{function.__doc__}\n{''.join(lines)}"
    return function


@_listing_options
def load(model: str | PathLike[str], *, progress: bool = False, **given: Unpack[LoadOptions]) -> "LLM":
    """Open a GGUF file, a Hugging Face folder or a hub id, and compile it for this machine.

    `progress` shows downloads on standard error. With `tensor_parallel` the call returns on rank 0 alone: the other
    ranks work for it, and raise `SystemExit` when it exits. The options are:
    """
    ranks = lead_ranks() if given.get("tensor_parallel") else None  # first, so that one rank alone reports mistakes
    name = _MODEL.checked("model", model)
    options = defaults(LoadOptions) | checked(LoadOptions, given)
    _check_jacobi(options)

    from canter.models import open_model, trace

    opened = open_model(name, progress=progress)
    with ThreadPoolExecutor(1, "canter-text") as pool:
        text = pool.submit(open_dialogue, opened.text, options["chat_template"])
        # Imported here: `load_tokenizer` needs no compiler, and the tokenizer loads meanwhile.
        from canter.api.llm import LLM
        from canter.api.preprocessor import Preprocessor
        from canter.api.protocol import ModelInfo
        from canter.engine import EngineSettings, open_engine
        from canter.runtime import Plan

        quantize, drafter = options["quantize"], _drafter(options)
        settings = EngineSettings(
            context=options["context"] or opened.config.context,
            context_may_shrink=options["context"] is None,
            device=options["device"],
            threads=options["threads"],
            prefix_cache=options["prefix_cache"],
            cache_memory=options["cache_memory"],
            memory=options["memory"],
        )
        if ranks:
            from canter.parallel.leader import open_split_engine

            retrace = partial(_trace, name, settings.context)
            engine, split = open_split_engine(retrace, quantize, ranks, settings, drafter)
        else:
            plan = Plan.of(trace(opened, settings.context), quantize)
            if settings.device == "cuda":
                from canter.engine.agreement import check_agreement

                check_agreement(plan.formats.values())
            engine, split = open_engine(plan, settings, drafter), None
        try:
            tokenizer, template = text.result()
            preprocessor = Preprocessor(engine.limits, tokenizer, template, opened.generation)
            info = ModelInfo(
                name=opened.name,
                architecture=opened.family.architecture,
                parameters=opened.parameters().total(),
                format=opened.main_format(quantize),
                weight_bytes=engine.weight_bytes,
                context=engine.limits.context,
                vocabulary=engine.limits.vocabulary,
                chat_template=template.source if template else None,
                reasons=preprocessor.reasons,
                fills_in_middle=tokenizer.fill_in_middle is not None,
            )
            return LLM(engine, preprocessor, info, split)
        except BaseException:
            engine.close()
            raise


def load_tokenizer(model: str | PathLike[str]) -> Tokenizer:
    """A model's tokenizer, without its weights. A GGUF that holds only a vocabulary will do."""
    return Tokenizer.open(open_text(_MODEL.checked("model", model)))


def lead_ranks() -> "Ranks":
    """Start MPI. Only rank 0 returns."""
    from canter.parallel.ranks import world

    if (ranks := world()).rank:
        from canter.parallel.follower import follow

        follow(ranks)
    return ranks


def _trace(model: str | Path, context: int) -> "Graph":
    from canter.models import open_model, trace

    return trace(open_model(model), context)


def open_dialogue(source: TextSource, template: Path | None) -> tuple[Tokenizer, ChatTemplate | None]:
    tokenizer = Tokenizer.open(source)
    return tokenizer, ChatTemplate.open(source, tokenizer, template)


def _check_jacobi(options: Mapping[str, Any]) -> None:
    rows = (options["jacobi_window"] + options["jacobi_guesses"]) * (options["jacobi_ngram"] - 1)
    if rows > MAX_ROWS and options["lookahead"] != "off":
        message = f"these Jacobi settings need {rows} rows a step, and the limit is {MAX_ROWS}"
        raise RequestError(message, "jacobi_window")


def _drafter(options: Mapping[str, Any]) -> "Drafter | None":
    from canter.lookahead.choosing import make_drafter

    sizes = options["jacobi_window"], options["jacobi_ngram"], options["jacobi_guesses"]
    return make_drafter(options["lookahead"], *sizes)
