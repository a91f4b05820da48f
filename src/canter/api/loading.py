"""From a model's name to an `LLM`."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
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
    """Open a GGUF file, a Hugging Face folder, a hub id or an Ollama model, and compile it for this machine.

    `progress` shows downloads on standard error. With `tensor_parallel` the call returns on rank 0 alone: the other
    ranks work for it, and raise `SystemExit` when it exits. The options are:
    """
    ranks = lead_ranks() if given.get("tensor_parallel") else None  # first, so that one rank alone reports mistakes
    name = _MODEL.checked("model", model)
    options = defaults(LoadOptions) | checked(LoadOptions, given)
    if given.get("draft", "auto") is None:  # for any other option, that leaves it unset
        options["draft"] = "none"
    _check_jacobi(options)

    from canter.models import open_model

    opened = open_model(name, progress=progress)
    if own := opened.generation.adapters:
        if options["adapters"]:
            raise RequestError(f"{opened.name} has an adapter of its own, and cannot take others", "adapters")
        options["adapters"] = own
    if not opened.generates:
        if options["adapters"]:
            raise RequestError(f"adapters are for models that generate text, which {opened.name} does not", "adapters")
        from canter.api.encoder import load_encoder

        return load_encoder(opened, options)
    with ThreadPoolExecutor(1, "canter-text") as pool:
        text = pool.submit(open_dialogue, opened.text, options["chat_template"])
        # Imported here: `load_tokenizer` needs no compiler, and the tokenizer loads meanwhile.
        from canter.api.llm import LLM
        from canter.api.preprocessor import Preprocessor
        from canter.api.protocol import ModelInfo
        from canter.api.starting import start_engine

        engine, split = start_engine(name, opened, options, lambda: text.result()[0], ranks, progress)
        try:
            tokenizer, template = text.result()
            preprocessor = Preprocessor(engine.limits, tokenizer, template, opened.generation)
            info = ModelInfo(
                name=opened.name,
                architecture=opened.family.architecture,
                parameters=opened.parameters().total(),
                format=opened.main_format(options["quantize"]),
                weight_bytes=engine.weight_bytes,
                context=engine.limits.context,
                vocabulary=engine.limits.vocabulary,
                chat_template=template.source if template else None,
                reasons=preprocessor.reasons,
                fills_in_middle=tokenizer.fill_in_middle is not None,
                adapters=engine.limits.adapters,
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


def open_dialogue(source: TextSource, template: Path | None) -> tuple[Tokenizer, ChatTemplate | None]:
    tokenizer = Tokenizer.open(source)
    return tokenizer, ChatTemplate.open(source, tokenizer, template)


def _check_jacobi(options: Mapping[str, Any]) -> None:
    rows = (options["jacobi_window"] + options["jacobi_guesses"]) * (options["jacobi_ngram"] - 1)
    if rows > MAX_ROWS and options["lookahead"] != "off":
        message = f"these Jacobi settings need {rows} rows a step, and the limit is {MAX_ROWS}"
        raise RequestError(message, "jacobi_window")
