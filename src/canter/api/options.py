"""Every option, declared once. The Python keyword, the flag and the HTTP field all follow from these lines.

`canter --help` reads them, so nothing heavy may be imported here.
"""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Annotated, Any, TypedDict

from canter.api.values import (
    Biases,
    ByteSize,
    File,
    GrammarText,
    Integer,
    LoadedName,
    ModelName,
    NamedModels,
    Number,
    OneOf,
    Schema,
    String,
    Strings,
    Switch,
)
from canter.decoding.limits import MAX_LOGPROBS

CONSTRAINTS = ("json_schema", "regex", "grammar")  # a request may have one of these


class Options(TypedDict, total=False):
    """A request's options. One that is unset takes the model's own default, if it states one.

    The bounds keep every processed logit finite in float32.
    """

    max_tokens: Annotated[int | None, Integer("The longest answer. Unset, it may fill the context.", 0)]
    temperature: Annotated[float | None, Number("0 is greedy. Sampling defaults are the model's own.", 0, 100)]
    top_k: Annotated[int | None, Integer("Keep this many of the likeliest tokens; 0 and -1 keep all.", -1)]
    top_p: Annotated[float | None, Number("Keep the likeliest tokens that add up to this probability.", 0, 1)]
    min_p: Annotated[float | None, Number("Drop tokens below this share of the best one's probability.", 0, 1)]
    seed: Annotated[int | None, Integer("The same seed gives the same answer.")]
    stop: Annotated[str | Sequence[str] | None, Strings("End the answer before this text.", most=64, longest=1024)]
    ignore_eos: Annotated[bool | None, Switch("Go on past the end of text.")]
    logit_bias: Annotated[Mapping[int, float] | None, Biases("Add to a token's logit; -inf bans it.", largest=1e12)]
    presence_penalty: Annotated[float | None, Number("Subtracted from tokens already in the answer.", -2, 2)]
    frequency_penalty: Annotated[float | None, Number("Subtracted once for each time they appear.", -2, 2)]
    repetition_penalty: Annotated[float | None, Number("Scales down tokens of the prompt and answer.", 0.01, 100)]
    repetition_window: Annotated[
        int | None, Integer("Penalties count only this many of the last tokens; -1 counts all.", -1)
    ]
    logprobs: Annotated[int | None, Integer("Give each token's logprob, with this many alternatives.", 0, MAX_LOGPROBS)]
    json_schema: Annotated[Any, Schema("Make the answer fit a JSON Schema.")]
    regex: Annotated[str | None, String("Make the answer match a regular expression.")]
    grammar: Annotated[str | None, GrammarText("Make the answer follow a Lark or GBNF grammar.")]
    reasoning_budget: Annotated[int | None, Integer("Close reasoning after this many tokens.", 0)]
    adapter: Annotated[str | None, LoadedName("Answer with this one of the model's adapters.")]
    cache_salt: Annotated[str | None, String("Share prefixes only with requests that have this salt.")]


class FitOptions(TypedDict, total=False):
    """The load options that decide whether a model fits."""

    quantize: Annotated[str | None, OneOf("Pack float weights at load.", ("q8_0", "q4_0"))]
    context: Annotated[int | None, Integer("Tokens per sequence. Unset, the model's own if that fits.", 1, 1 << 30)]
    memory: Annotated[int | str | None, ByteSize("All that models may use, in place of what is measured to be free.")]


class LoadOptions(FitOptions, total=False):
    """The options of `canter.load`."""

    threads: Annotated[int | None, Integer("Unset, the usable physical cores, without efficiency cores.", 1, 1024)]
    device: Annotated[str, OneOf("Where the model runs.", ("cpu", "cuda"), default="cpu")]
    lookahead: Annotated[
        str, OneOf("How tokens are guessed. Never changes the output.", ("auto", "jacobi", "off"), default="auto")
    ]
    draft: Annotated[
        str | PathLike[str] | None,
        ModelName(
            "What guesses for `auto` lookahead: a small model with the same vocabulary, or a draft head. `auto` is the"
            " model's own head, if it has one; `none` is none. Never changes the output.",
            default="auto",
        ),
    ]
    adapters: Annotated[
        Mapping[str, str | PathLike[str]] | None,
        NamedModels("LoRA adapters, by name: a PEFT folder, a GGUF adapter or a hub id."),
    ]
    jacobi_window: Annotated[int, Integer("Jacobi lookahead's W: positions in its window.", 1, default=3)]
    jacobi_ngram: Annotated[int, Integer("Its N: the length of an n-gram.", 2, default=3)]
    jacobi_guesses: Annotated[int, Integer("Its G: n-grams checked in a step.", 1, default=3)]
    prefix_cache: Annotated[bool, Switch("Reuse earlier prompts. Never changes the output.", default=True)]
    cache_memory: Annotated[
        int | str | None, ByteSize("A cap on KV and recurrent state: bytes, or a size such as 4GB.")
    ]
    chat_template: Annotated[str | PathLike[str] | None, File("A Jinja file to replace the model's own template.")]
    tensor_parallel: Annotated[bool, Switch("Split the model over the ranks that mpiexec starts.", default=False)]
