"""What every request's body is built from."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypeAlias, TypeVar, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    StrictInt,
    ValidationError,
    model_validator,
)
from pydantic_core import CoreSchema, core_schema

MAX_ITEMS = 10_000

T = TypeVar("T")
# Lists are bounded, and a million bad items cost one error.
Many: TypeAlias = Annotated[list[T], Field(fail_fast=True, max_length=MAX_ITEMS)]
Ids: TypeAlias = Annotated[list[StrictInt], Field(fail_fast=True)]
Object: TypeAlias = dict[str, Any]
Positive: TypeAlias = Annotated[int, Field(ge=1, lt=2**63)]
Unsupported: TypeAlias = Mapping[str, tuple[Any, ...]]  # fields that would change the answer, and their harmless values
Unset: TypeAlias = Mapping[str, tuple[Any, ...]]  # fields, and the values that clients write to leave them unset
Names: TypeAlias = Mapping[str, str]  # a dialect's names for the fields that the backend may blame

NO_MEDIA = "images, audio and files are not supported"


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
