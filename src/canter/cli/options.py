"""The flags that commands share. A flag that is not given leaves the default to the Python API."""

import functools
import inspect
import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

import canter
from canter.cli.inputs import read_file
from canter.errors import RequestError

if TYPE_CHECKING:
    from canter.api.llm import LLM

Model = Annotated[
    str,
    Argument(help="A .gguf file, a Hugging Face folder, or a hub id such as owner/name[:Q4_K_M]."),
]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]
Quantize = Annotated[Literal["q8_0", "q4_0"] | None, Option(case_sensitive=False, help="Pack float weights at load.")]


def _given(flags: Any) -> dict[str, Any]:
    return {field.name: value for field in fields(flags) if (value := getattr(flags, field.name)) is not None}


@dataclass(frozen=True)
class LoadFlags:
    """The options of `canter.load`."""

    quantize: Quantize = None
    context: Annotated[int | None, Option(help="Tokens per sequence.")] = None
    threads: Annotated[int | None, Option(help="Defaults to the physical cores that this process may use.")] = None
    device: Annotated[str | None, Option(metavar="cpu|cuda", help="Where the model runs.")] = None
    lookahead: Annotated[
        str | None, Option(metavar="auto|jacobi|off", help="How tokens are guessed. Never changes the output.")
    ] = None
    jacobi_window: Annotated[int | None, Option(help="Jacobi lookahead's W: positions in its window.")] = None
    jacobi_ngram: Annotated[int | None, Option(help="Its N: the length of an n-gram.")] = None
    jacobi_guesses: Annotated[int | None, Option(help="Its G: n-grams checked in a step.")] = None
    prefix_cache: Annotated[
        bool | None, Option("--prefix-cache/--no-prefix-cache", help="Reuse earlier prompts. Never changes the output.")
    ] = None
    cache_memory: Annotated[str | None, Option(metavar="SIZE", help="A cap on KV and recurrent state, as 4GB.")] = None
    memory: Annotated[
        str | None, Option(metavar="SIZE", help="All that models may use, in place of what is measured to be free.")
    ] = None
    chat_template: Annotated[Path | None, Option(metavar="FILE", help="Replaces the model's own template.")] = None
    tensor_parallel: Annotated[
        bool | None, Option("--tensor-parallel", help="Split the model over the ranks that mpiexec starts.")
    ] = None

    def keywords(self) -> dict[str, Any]:
        return _given(self)

    def load(self, model: str, **defaults: Any) -> "LLM":
        """`defaults` are the command's own, for flags that were not given."""
        return canter.load(model, progress=sys.stderr.isatty(), **defaults | _given(self))


@dataclass(frozen=True)
class SamplingFlags:
    """The options of `LLM.generate`."""

    max_tokens: Annotated[int | None, Option(help="The longest answer. Defaults to the rest of the context.")] = None
    temperature: Annotated[float | None, Option(help="0 is greedy. Sampling defaults are the model's own.")] = None
    top_k: Annotated[int | None, Option(help="Keep this many of the likeliest tokens.")] = None
    top_p: Annotated[float | None, Option(help="Keep the likeliest tokens that add up to this probability.")] = None
    min_p: Annotated[float | None, Option(help="Drop tokens below this share of the best one's probability.")] = None
    seed: Annotated[int | None, Option(help="The same seed gives the same answer.")] = None
    stop: Annotated[
        list[str] | None, Option(metavar="TEXT", help="End the answer before this text. May be repeated.")
    ] = None
    ignore_eos: Annotated[bool | None, Option("--ignore-eos", help="Go on past the end of text.")] = None
    logit_bias: Annotated[
        list[str] | None, Option(metavar="ID=BIAS", help="Add to a token's logit; -inf bans it. May be repeated.")
    ] = None
    presence_penalty: Annotated[float | None, Option(help="Subtracted from tokens already in the answer.")] = None
    frequency_penalty: Annotated[float | None, Option(help="Subtracted once for each time they appear.")] = None
    repetition_penalty: Annotated[float | None, Option(help="Scales down tokens of the prompt and answer.")] = None
    repetition_window: Annotated[int | None, Option(help="Penalties count only this many of the last tokens.")] = None
    logprobs: Annotated[int | None, Option(help="List each token's logprob, with this many alternatives.")] = None
    json_schema: Annotated[str | None, Option(metavar="FILE|JSON", help="Make the answer fit a JSON Schema.")] = None
    regex: Annotated[str | None, Option(help="Make the answer match a regular expression.")] = None
    grammar: Annotated[str | None, Option(metavar="FILE|TEXT", help="Make it follow a Lark or GBNF grammar.")] = None
    reasoning_budget: Annotated[int | None, Option(help="Close reasoning after this many tokens.")] = None
    cache_salt: Annotated[str | None, Option(help="Share prefixes only with requests that have this salt.")] = None

    def keywords(self) -> dict[str, Any]:
        """Reads any files that the flags name."""
        given = _given(self)
        if self.logit_bias:
            given["logit_bias"] = dict(map(_bias, self.logit_bias))
        if self.grammar is not None:
            given["grammar"] = _file_or_text(
                self.grammar, inline=any(sign in self.grammar for sign in ("::=", "start:"))
            )
        if self.json_schema is not None:
            text = _file_or_text(self.json_schema, inline=self.json_schema.lstrip().startswith("{"))
            try:
                given["json_schema"] = json.loads(text)
            except (ValueError, RecursionError) as error:
                raise RequestError(f"--json-schema is not valid JSON: {error}") from None
            if given["json_schema"] is None:  # which the API would take for no schema
                raise RequestError("--json-schema is null, which is not a schema")
        return given


def _bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise RequestError(f"--logit-bias takes a token id and a number, such as 42=-1.5, not {text!r}") from None


def _file_or_text(value: str, *, inline: bool) -> str:
    return value if inline and not os.path.exists(value) else read_file(Path(value))


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer each field of a parameter that is a dataclass, such as `load: LoadFlags`, as a flag of its own."""
    parameters = inspect.signature(command, eval_str=True).parameters
    groups: dict[str, Any] = {name: one.annotation for name, one in parameters.items() if is_dataclass(one.annotation)}

    @functools.wraps(command)
    def flat(**values: Any) -> None:
        if values.get("tensor_parallel"):  # now, so that one rank alone reads input, listens and reports mistakes
            from canter.api.loading import lead_ranks

            lead_ranks()
        made = {name: group(*(values.pop(field.name) for field in fields(group))) for name, group in groups.items()}
        command(**values, **made)

    shown = [one for name, one in parameters.items() if name not in groups]
    shown += [one for group in groups.values() for one in inspect.signature(group).parameters.values()]
    flat.__signature__ = inspect.Signature([one.replace(kind=one.KEYWORD_ONLY) for one in shown])  # type: ignore[attr-defined]
    flat.__annotations__ = {one.name: one.annotation for one in shown}
    return flat
