"""From a model's name to an `LLM`."""

import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from os import PathLike
from os.path import exists
from pathlib import Path
from typing import TYPE_CHECKING

from canter.api.options import integer
from canter.api.protocol import ModelInfo
from canter.checkpoint import TextSource, open_text
from canter.errors import RequestError
from canter.text.template import ChatTemplate
from canter.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from canter.api.llm import LLM
    from canter.graph.graph import Graph
    from canter.lookahead.drafter import Drafter
    from canter.parallel.ranks import Ranks

_MAX_CONTEXT = 1 << 30
_MAX_THREADS = 1024
_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?) *(?:([KMGT])(I?))?B?")


def load(
    model: str | PathLike[str],
    *,
    quantize: str | None = None,
    context: int | None = None,
    threads: int | None = None,
    device: str = "cpu",
    lookahead: str = "auto",
    jacobi_window: int = 3,
    jacobi_ngram: int = 3,
    jacobi_guesses: int = 3,
    prefix_cache: bool = True,
    cache_memory: int | str | None = None,
    memory: int | str | None = None,
    chat_template: str | PathLike[str] | None = None,
    tensor_parallel: bool = False,
    progress: bool = False,
) -> "LLM":
    """Open a GGUF file, a Hugging Face folder or a hub id, and compile it for this machine.

    `quantize` is "q8_0" or "q4_0" for float weights. `lookahead` ("auto", "jacobi" or "off") and `prefix_cache` never
    change the output. `cache_memory` is bytes or a size such as "4GB", and so is `memory`: all that models may use on
    the device, in place of what is measured to be free. `progress` shows downloads on standard error.
    `tensor_parallel` splits the model over the ranks of an MPI launch. The call then returns on rank 0 alone: the
    other ranks work for it, and raise `SystemExit` when it exits.
    """
    ranks = lead_ranks() if tensor_parallel else None
    quantize = None if quantize is None else _choice("quantize", quantize, "q8_0", "q4_0")
    context = None if context is None else integer("context", context, 1, _MAX_CONTEXT)
    threads = None if threads is None else integer("threads", threads, 1, _MAX_THREADS)
    device = _choice("device", device, "cpu", "cuda")
    drafter = _drafter(lookahead, jacobi_window, jacobi_ngram, jacobi_guesses)
    cache_bytes = None if cache_memory is None else _size("cache_memory", cache_memory)
    device_bytes = None if memory is None else _size("memory", memory)
    template_path = None if chat_template is None else Path(_name("chat_template", chat_template))
    if template_path and not exists(template_path):  # now, and not after a download and a load
        raise RequestError(f"chat_template names a file, and there is no {template_path!s:.300}", "chat_template")

    from canter.models import open_model, trace

    opened = open_model(_name("model", model), progress=progress)
    with ThreadPoolExecutor(1, "canter-text") as pool:
        text = pool.submit(open_dialogue, opened.text, template_path)
        # Imported here: `load_tokenizer` needs no compiler, and the tokenizer loads meanwhile.
        from canter.api.llm import LLM
        from canter.api.planner import Planner
        from canter.engine import EngineSettings, open_engine
        from canter.runtime import Plan

        settings = EngineSettings(
            context=context or opened.config.context,
            context_may_shrink=context is None,
            device=device,
            threads=threads,
            prefix_cache=prefix_cache,
            cache_memory=cache_bytes,
            memory=device_bytes,
        )
        if ranks:
            from canter.parallel.leader import open_split_engine

            retrace = partial(_trace, _name("model", model), settings.context)
            engine, split = open_split_engine(retrace, quantize, ranks, settings, drafter)
        else:
            plan = Plan.of(trace(opened, settings.context), quantize)
            if device == "cuda":
                from canter.engine.agreement import check_agreement

                check_agreement(plan.formats.values())
            engine, split = open_engine(plan, settings, drafter), None
        try:
            tokenizer, template = text.result()
            planner = Planner(engine.limits, tokenizer, template, opened.generation)
            info = ModelInfo(
                name=opened.name,
                architecture=opened.family.architecture,
                parameters=opened.parameters().total(),
                format=opened.main_format(quantize),
                weight_bytes=engine.weight_bytes,
                context=engine.limits.context,
                vocabulary=engine.limits.vocabulary,
                chat_template=template.source if template else None,
                reasons=planner.reasons,
                fills_in_middle=tokenizer.fill_in_middle is not None,
            )
            return LLM(engine, planner, info, split)
        except BaseException:
            engine.close()
            raise


def load_tokenizer(model: str | PathLike[str]) -> Tokenizer:
    """A model's tokenizer, without its weights. A GGUF that holds only a vocabulary will do."""
    return Tokenizer.open(open_text(_name("model", model)))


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


def _drafter(lookahead: str, window: int, ngram: int, guesses: int) -> "Drafter | None":
    from canter.lookahead.choosing import make_drafter

    name = _choice("lookahead", lookahead, "auto", "jacobi", "off")
    sizes = integer("jacobi_window", window), integer("jacobi_ngram", ngram), integer("jacobi_guesses", guesses)
    return make_drafter(name, *sizes)


def _name(field: str, value: str | PathLike[str]) -> str | Path:
    if not isinstance(value, str | PathLike):
        raise RequestError(f"{field} must be a string or a path, not {value!r}", field)
    return value if isinstance(value, str) else Path(value)


def _choice(field: str, value: object, *choices: str) -> str:
    if not isinstance(value, str) or value.lower() not in choices:
        raise RequestError(f"{field} must be one of {', '.join(choices)}, not {value!r}", field)
    return value.lower()


def _size(field: str, value: int | str) -> int:
    if not isinstance(value, str):
        return integer(field, value, 1)
    if not (match := _SIZE.fullmatch(value.strip().upper())):
        raise RequestError(f"{field} must be a size such as 4GB or 512MiB, not {value!r}", field)
    amount, prefix, binary = match.groups()
    unit = (1024 if binary else 1000) ** ("KMGT".index(prefix) + 1) if prefix else 1
    return integer(field, int(float(amount) * unit), 1)
