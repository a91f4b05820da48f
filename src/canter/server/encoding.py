"""JSON that is made a little at a time, so that a large reply is never all in memory and never holds up the rest."""

from collections.abc import Callable, Iterator
from typing import Any

from pydantic_core import SchemaSerializer, core_schema, to_json

BATCH_BYTES = 1 << 17


class Deferred:
    """A value that is made each time it is encoded. As Python objects, one token's logprobs take 13 kB."""

    __slots__ = ("_argument", "_make")

    def __init__(self, make: Callable[[Any], object], argument: object) -> None:
        self._make = make
        self._argument = argument

    def value(self) -> object:
        return self._make(self._argument)

    __pydantic_serializer__ = SchemaSerializer(
        core_schema.any_schema(serialization=core_schema.plain_serializer_function_ser_schema(value))
    )


def pieces(value: object) -> Iterator[bytes]:
    """The JSON of `value`, in which an iterator stands for a list."""
    if isinstance(value, dict):
        yield b"{"
        for position, (name, item) in enumerate(value.items()):
            yield b"%b%b:" % (b"," if position else b"", to_json(str(name)))
            yield from pieces(item)
        yield b"}"
    elif isinstance(value, list | tuple | Iterator):
        yield b"["
        for position, item in enumerate(value):
            if position:
                yield b","
            yield from pieces(item)
        yield b"]"
    else:
        yield to_json(value, inf_nan_mode="null")


def next_batch(source: Iterator[bytes]) -> bytes:
    """The next pieces, joined. Only the last batch is shorter than `BATCH_BYTES`."""
    batch = bytearray()
    for piece in source:
        batch += piece
        if len(batch) >= BATCH_BYTES:
            break
    return bytes(batch)
