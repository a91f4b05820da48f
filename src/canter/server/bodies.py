"""The fields that every dialect's requests share."""

import secrets
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Self, TypeAlias, TypeVar, get_args

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    StrictInt,
    ValidationError,
    model_validator,
)
from pydantic_core import CoreSchema, core_schema

from canter.api.protocol import Options
from canter.decoding.job import MAX_LOGPROBS
from canter.errors import RequestError

MAX_ITEMS = 10_000

T = TypeVar("T")
# Lists are bounded, and a million bad items cost one error.
Many: TypeAlias = Annotated[list[T], Field(fail_fast=True, max_length=MAX_ITEMS)]
Ids: TypeAlias = Annotated[list[StrictInt], Field(fail_fast=True)]
Object: TypeAlias = dict[str, Any]
Count: TypeAlias = Annotated[int, Field(ge=0, lt=2**63)]
Positive: TypeAlias = Annotated[int, Field(ge=1, lt=2**63)]
Alternatives: TypeAlias = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Fraction: TypeAlias = Annotated[float, Field(ge=0, le=1)]
Bias: TypeAlias = Annotated[float, Field(ge=-100, le=100)]
Penalty: TypeAlias = Annotated[float, Field(ge=-2, le=2)]
Unsupported: TypeAlias = Mapping[str, tuple[Any, ...]]  # fields that would change the answer, and their harmless values
Unset: TypeAlias = Mapping[str, tuple[Any, ...]]  # fields, and the values that clients write to leave them unset
Names: TypeAlias = Mapping[str, str]  # a dialect's names for the fields that the backend may blame

NO_MEDIA = "images, audio and files are not supported"
USUAL_WINDOW = 64  # the tokens that llama.cpp and Ollama penalize unless told otherwise

_BUDGET_NAMES = ("reasoning_budget", "reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget")
_USUAL_SAMPLERS = ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]


class Body(BaseModel):
    """A null counts as absent, and an unknown field is ignored unless `unsupported` lists it."""

    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)  # a launch builds no route's checks

    unset: ClassVar[Unset] = {}
    unsupported: ClassVar[Unsupported] = {}

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        fields = {name: value for name, value in fields.items() if value not in (None, *cls.unset.get(name, ()))}
        for name, harmless in cls.unsupported.items():
            if name in fields and fields[name] not in (*harmless, "", []):
                reason = NO_MEDIA if name in ("audio", "images", "modalities") else "this field is not supported"
                fault: Any = {"type": "value_error", "loc": (name,), "input": None, "ctx": {"error": reason}}
                raise ValidationError.from_exception_data(cls.__name__, [fault])
        return fields


class ByType:
    """Annotates a union of bodies, so that a value's `type` picks one.

    The first is for a value with no type, and the last for any type that the others do not name.
    """

    def __get_pydantic_core_schema__(self, union: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        *named, other = bodies = get_args(union)
        by_type = {kind: body for body in named for kind in get_args(body.model_fields["type"].annotation)}

        def choose(value: Any) -> str:
            kind = value.get("type") if isinstance(value, dict) else getattr(value, "type", None)
            return str((named[0] if kind is None else by_type.get(str(kind), other)).__name__)

        return core_schema.tagged_union_schema(
            {body.__name__: handler.generate_schema(body) for body in bodies}, choose
        )


class Sampling(Body):
    """Canter's own options, which every dialect takes beside its own."""

    max_tokens: Positive | None = Field(default=None, validation_alias=AliasChoices("max_tokens", "n_predict"))
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None  # 0 and -1 set no limit
    top_p: Fraction | None = None
    min_p: Fraction | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: str | Many[str] | None = None
    ignore_eos: bool | None = None
    logit_bias: Annotated[dict[int, Bias], Field(fail_fast=True)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    repeat_penalty: Annotated[float, Field(gt=0)] | None = None  # the same, but within the usual window
    repetition_window: Annotated[int, Field(ge=-1, lt=2**63)] | None = Field(
        default=None, validation_alias=AliasChoices("repetition_window", "repeat_last_n")
    )
    json_schema: Object | None = None
    regex: str | None = None
    grammar: str | None = None
    reasoning_budget: Count | None = Field(default=None, validation_alias=AliasChoices(*_BUDGET_NAMES))
    cache_salt: str | None = None
    cache_prompt: bool = True

    unset: ClassVar[Unset] = {
        **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens", *_BUDGET_NAMES), (-1,)),
        **dict.fromkeys(("json_schema", "regex", "grammar", "cache_salt"), ("",)),
        "logit_bias": ([],),
        "n_predict": (-1, -2),
        "response_format": ({},),
    }

    # What clients of llama.cpp, Ollama and vLLM may ask for.
    unsupported: ClassVar[Unsupported] = {
        "adaptive_target": (-1,),
        "add_special_tokens": (True,),
        "allowed_token_ids": (),
        "bad_words": (),
        "best_of": (1,),
        "chat_template": (),
        "documents": (),
        "dry_multiplier": (0,),
        "dynatemp_range": (0,),
        "grammar_lazy": (False,),
        "grammar_triggers": (),
        "guided_choice": (),
        "guided_grammar": (),
        "guided_json": (),
        "guided_regex": (),
        "include_reasoning": (True,),
        "include_stop_str_in_output": (False,),
        "length_penalty": (1,),
        "logits_processors": (),
        "logprob_token_ids": (),
        "lora": (),
        "min_keep": (0, 1),
        "min_tokens": (0,),
        "mirostat": (0,),
        "n_cmpl": (1,),
        "n_indent": (0,),
        "n_probs": (0,),
        "post_sampling_probs": (False,),
        "prompt_embeds": (),
        "prompt_logprobs": (),
        "reasoning_budget_end_tag": (),
        "reasoning_budget_end_tags": (),
        "reasoning_budget_message": (),
        "reasoning_budget_start_tag": (),
        "reasoning_format": ("auto", "deepseek"),
        "repetition_detection": (),
        "return_token_ids": (False,),
        "return_tokens_as_token_ids": (False,),
        "samplers": (_USUAL_SAMPLERS,),
        "skip_special_tokens": (True,),
        "stop_token_ids": (),
        "structured_outputs": (),
        "t_max_predict_ms": (-1, 0),
        "tfs_z": (1,),
        "top_a": (0,),
        "top_n_sigma": (-1, 0),
        "truncate_prompt_tokens": (),
        "typical_p": (1,),
        "use_beam_search": (False,),
        "watermarking": (False,),
        "xtc_probability": (0,),
    }

    def to_options(self, **own: Any) -> Options:
        """`own` holds what the dialect's own fields say. Those that are set come before the extension fields."""
        if own.get("json_schema") is not None and self.json_schema is not None:
            raise RequestError("json_schema cannot be given together with another format", "json_schema")
        given = {name: getattr(self, name) for name in Sampling.model_fields}
        given |= {name: value for name, value in own.items() if value is not None}
        if (penalty := given.pop("repeat_penalty")) is not None:
            given["repetition_penalty"] = penalty
            if given["repetition_window"] is None:
                given["repetition_window"] = USUAL_WINDOW
        if given["seed"] == -1:  # which asks for a random one, even of a server that has a default
            given["seed"] = secrets.randbits(64)
        if not given.pop("cache_prompt"):
            given["cache_salt"] = secrets.token_hex()  # so it shares nothing with earlier or later requests
        return Options(**given)


class Generation(Sampling):
    """The body of any request that generates."""

    model: str = ""
    stream: bool = False
    chat_template_kwargs: Object = Field(default_factory=dict)

    names: ClassVar[Names] = {}

    @model_validator(mode="wrap")
    @classmethod
    def _with_extra_params(cls, fields: Any, check: Callable[[Any], Self]) -> Self:
        """llama.cpp's clients put there what their dialect has no field for."""
        extra = fields.get("extra_params") if isinstance(fields, dict) else None
        return check(fields | extra if isinstance(extra, dict) else fields)


class Scoring(Body):
    """`logprobs` is a switch with `top_logprobs` for the count, or the count itself as in Python."""

    logprobs: bool | Alternatives = False
    top_logprobs: Alternatives = 0

    def alternatives(self) -> int | None:
        if self.logprobs is False:
            return None
        return self.top_logprobs if self.logprobs is True else self.logprobs
