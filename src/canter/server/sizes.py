"""Estimates of the memory that a request holds, in bytes, from the sizes of CPython's objects."""

from canter.api.protocol import Chunk, Request

BODY_BYTE = 4  # it is held as it came, parsed, and perhaps as wide characters
JSON_STRUCTURE = 200  # a list, an object or a key, parsed and checked
JSON_ITEM = 48
TOKEN_ID = 40  # in a list
CHUNK = 500  # without its tokens
_SAMPLE = 10_000
_POINTER = 8  # each sample has a list of its own of the prompt's tokens
_TOKEN = 150  # with its text
_SCORED_TOKEN = 400  # with as many alternatives as a request may ask for


def of_prompt(request: Request, length: int) -> int:
    return length * TOKEN_ID + request.n * (_SAMPLE + length * _POINTER)


def of_tokens(request: Request, generated: int, echoed: int) -> int:
    return generated * (_TOKEN if request.options.get("logprobs") is None else _SCORED_TOKEN) + echoed * _SCORED_TOKEN


def of_chunk(request: Request, chunk: Chunk) -> int:
    return CHUNK + of_tokens(request, len(chunk.tokens), len(chunk.prompt_tokens))
