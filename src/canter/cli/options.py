"""The flags that commands share, made from the options' declarations. A flag that is not given stays unset."""

import functools
import inspect
import json
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, is_typeddict

import typer

import canter
from canter.api import values
from canter.api.options import LoadOptions
from canter.cli.inputs import read_file
from canter.errors import RequestError

if TYPE_CHECKING:
    from canter.api.llm import LLM

ModelArgument = Annotated[
    str,
    typer.Argument(
        help="A .gguf file, a Hugging Face folder, a hub id such as owner/name[:Q4_K_M], or a name in Ollama's store."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def load_model(model: str, given: LoadOptions, **defaults: Any) -> "LLM":
    """`defaults` are the command's own, for flags that were not given."""
    return canter.load(model, progress=sys.stderr.isatty(), **{**defaults, **given})


def load_adapted(model: str, given: LoadOptions, **defaults: Any) -> "LLM":
    """`load_model`, for a command whose requests cannot choose an adapter, and so all take the one that is given."""
    adapters = list(given.get("adapters") or ())
    if len(adapters) > 1:
        raise RequestError("this command takes one --adapter; serve and batch take several", "adapters")
    llm = load_model(model, given, **defaults)
    if adapters:
        llm.preprocessor.usual_adapter = adapters[0]
    return llm


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer each option of a parameter such as `load: LoadOptions` as a flag of its own."""
    parameters = inspect.signature(command, eval_str=True).parameters
    groups = {name: one.annotation for name, one in parameters.items() if is_typeddict(one.annotation)}

    @functools.wraps(command)
    def flat(**flags: Any) -> None:
        if flags.get("tensor_parallel"):  # now, so that one rank alone reads input, listens and reports mistakes
            from canter.api.loading import lead_ranks

            lead_ranks()
        own = {name: flags[name] for name in parameters if name not in groups}
        command(**own, **{name: _given(group, flags) for name, group in groups.items()})

    shown = [one.replace(kind=one.KEYWORD_ONLY) for name, one in parameters.items() if name not in groups]
    for group in groups.values():
        shown += [_parameter(name, option) for name, option in _flagged(group).items()]
    flat.__signature__ = inspect.Signature(shown)  # type: ignore[attr-defined]
    flat.__annotations__ = {one.name: one.annotation for one in shown}
    return flat


def _flagged(group: type) -> dict[str, values.Option]:
    """The flag that loads an adapter stands for the option that chooses one too."""
    return {name: option for name, option in values.declared(group).items() if type(option) is not values.LoadedName}


def _read_adapters(texts: list[str]) -> dict[str, str]:
    """With no name, an adapter takes that of its folder, file or repository."""
    adapters = {}
    for text in texts:
        name, named, place = text.partition("=")
        if not named or os.path.exists(text):
            name, place = os.path.basename(os.path.abspath(text)).removesuffix(".gguf"), text
        if name in adapters:
            raise RequestError(f"two adapters are called {name}: give each a name, as in --adapter NAME=PATH")
        adapters[name] = place
    return adapters


def _read_biases(texts: list[str]) -> dict[int, float]:
    biases = {}
    for text in texts:
        token, _, bias = text.partition("=")
        try:
            biases[int(token)] = float(bias)
        except ValueError:
            raise RequestError(f"--logit-bias takes a token id and a number, such as 42=-1.5, not {text!r}") from None
    return biases


def _read_grammar(given: str) -> str:
    return _file_or_text(given, inline="::=" in given or "start:" in given)


def _read_schema(given: str) -> Any:
    text = _file_or_text(given, inline=given.lstrip().startswith("{"))
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"--json-schema is not valid JSON: {error}") from None
    if schema is None:  # which the API would take for no schema
        raise RequestError("--json-schema is null, which is not a schema")
    return schema


def _file_or_text(given: str, *, inline: bool) -> str:
    return given if inline and not os.path.exists(given) else read_file(Path(given))


class _Flag(NamedTuple):
    """How a kind of value is typed on a command line."""

    type: Any = str
    metavar: str | None = None
    read: Callable[[Any], Any] = lambda given: given
    singular: bool = False  # it is repeated, and so is spelled without its option's last s


_FLAGS: dict[type[values.Option], _Flag] = {  # any other kind is text
    values.Switch: _Flag(bool),
    values.Integer: _Flag(int),
    values.Number: _Flag(float),
    values.ByteSize: _Flag(str, "SIZE"),
    values.ModelName: _Flag(str, "MODEL"),
    values.NamedModels: _Flag(list[str], "[NAME=]PATH", _read_adapters, singular=True),
    values.File: _Flag(Path, "FILE"),
    values.Strings: _Flag(list[str], "TEXT"),
    values.Biases: _Flag(list[str], "ID=BIAS", _read_biases),
    values.Schema: _Flag(str, "FILE|JSON", _read_schema),
    values.GrammarText: _Flag(str, "FILE|TEXT", _read_grammar),
}


def _flag_of(option: values.Option) -> _Flag:
    return _FLAGS.get(type(option), _Flag())


def _parameter(name: str, option: values.Option) -> inspect.Parameter:
    flag, dashed = _flag_of(option), name.replace("_", "-")
    dashed = dashed.removesuffix("s") if flag.singular else dashed
    spelling = f"--{dashed}/--no-{dashed}" if option.default is True else f"--{dashed}"
    help = option.description + (" May be repeated." if flag.type == list[str] else "")
    annotation = Annotated[flag.type | None, typer.Option(spelling, metavar=flag.metavar, help=help)]  # type: ignore[name-defined]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _given(group: type, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Reads any files that the flags name, and checks each value before a model is loaded."""
    options = _flagged(group).items()
    read = {name: _flag_of(option).read(flags[name]) for name, option in options if flags[name] is not None}
    return values.checked(group, read)
