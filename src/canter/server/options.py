"""The fields that every request to generate shares, made from the options' declarations."""

import math
import secrets
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self, cast, get_type_hints

from pydantic import AfterValidator, AliasChoices, Field, PlainValidator, create_model, model_validator

from canter.api import values
from canter.api.options import Options
from canter.checkpoint.generation import USUAL_WINDOW
from canter.errors import RequestError
from canter.server import foreign
from canter.server.bodies import Body, Many, Names, Object, Unset, Unsupported
from canter.server.durations import seconds_in

_JSON_TYPES: dict[type[values.Option], Any] = {  # any other kind has its Python type
    values.Strings: str | Many[str],
    values.Biases: Annotated[dict[int, float], Field(fail_fast=True)],
    values.Schema: Object,
}
_DECLARED = values.declared(Options)
_PYTHON_TYPES = get_type_hints(Options)


def range_of(name: str) -> AfterValidator:
    """Holds a field to an option's range, as for a dialect's own name for that option."""

    def check(value: Any) -> Any:
        if value is not None:
            _DECLARED[name].check(value)
        return value

    return AfterValidator(check)


def _field(name: str, option: values.Option) -> Any:
    bounds = {}
    if isinstance(option, values.Integer | values.Number):
        bounds = {"minimum": option.low, "maximum": option.high}
    field = Field(
        default=None,
        description=option.description,
        validation_alias=AliasChoices(name, *foreign.ALIASES.get(name, ())),
        json_schema_extra={word: bound for word, bound in bounds.items() if math.isfinite(bound)},
    )
    json_type = _JSON_TYPES.get(type(option), _PYTHON_TYPES[name])
    return Annotated[json_type | None, range_of(name), field]


if TYPE_CHECKING:
    _OptionFields = Body
else:
    _FIELDS = {name: _field(name, option) for name, option in _DECLARED.items()}
    _OptionFields = create_model("OptionFields", __base__=Body, **_FIELDS)


class OptionsBody(_OptionFields):
    """Canter's own options, which every dialect takes beside its own."""

    repeat_penalty: Annotated[float | None, range_of("repetition_penalty")] = None  # within the usual window
    cache_prompt: bool = True

    unset: ClassVar[Unset] = foreign.UNSET
    unsupported: ClassVar[Unsupported] = foreign.UNSUPPORTED

    def alternatives(self) -> int | None:
        """How many go with each logprob, or `None` for no logprobs."""
        return self.given().get("logprobs")

    def given(self) -> Object:
        """The fields that are set."""
        return {name: value for name in OptionsBody.model_fields if (value := getattr(self, name)) is not None}

    def to_options(self, **own: Any) -> Options:
        """`own` holds what the dialect's own fields say. Those that are set come before the extension fields."""
        given = self.given()
        if own.get("json_schema") is not None and "json_schema" in given:
            raise RequestError("json_schema cannot be given together with another format", "json_schema")
        given["logprobs"] = self.alternatives()
        given |= {name: value for name, value in own.items() if value is not None}
        if "repeat_penalty" in given:
            given["repetition_penalty"] = given.pop("repeat_penalty")
            given.setdefault("repetition_window", USUAL_WINDOW)
        if given.get("seed") == -1:  # which asks for a random one, even of a server that has a default
            given["seed"] = secrets.randbits(64)
        if not given.pop("cache_prompt"):
            given["cache_salt"] = secrets.token_hex()  # so it shares nothing with earlier or later requests
        return cast(Options, {name: value for name, value in given.items() if value is not None})


class ModelBody(Body):
    """The body of any request that uses a model."""

    model: str = ""
    keep_alive: Annotated[float | None, PlainValidator(seconds_in, json_schema_input_type=float | str)] = None


class NamingBody(Body):
    """The body of a request about a model, whose field Ollama used to call `name`."""

    model: str = Field(default="", validation_alias=AliasChoices("model", "name"))


class GenerationBody(OptionsBody, ModelBody):
    """The body of any request that generates."""

    stream: bool = False
    chat_template_kwargs: Object = Field(default_factory=dict)

    names: ClassVar[Names] = {}

    @model_validator(mode="wrap")
    @classmethod
    def _with_extra_params(cls, fields: Any, check: Callable[[Any], Self]) -> Self:
        """llama.cpp's clients put there what their dialect has no field for."""
        extra = fields.get("extra_params") if isinstance(fields, dict) else None
        return check(fields | extra if isinstance(extra, dict) else fields)


class ScoringBody(GenerationBody):
    """`logprobs` is a switch with `top_logprobs` for the count, or the count itself as in Python."""

    logprobs: bool | Annotated[int, range_of("logprobs")] = False
    top_logprobs: Annotated[int, range_of("logprobs")] = 0

    def alternatives(self) -> int | None:
        if self.logprobs is False:
            return None
        return self.top_logprobs if self.logprobs is True else self.logprobs
