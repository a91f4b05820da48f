"""Fitting a long chat to the context, for a server that was asked to."""

import bisect
from dataclasses import replace

from canter.api.chat import instructions
from canter.api.protocol import Backend, Chat, PreparedRequest, Request
from canter.errors import ContextLengthError

_ANSWER_SHARE = 8  # an eighth of the context is kept for an answer, unless it is to be shorter


def prepare_truncated(backend: Backend, request: Request) -> PreparedRequest:
    """Drop as few of the oldest turns as will do. A turn begins with the user, so a call never loses its result."""
    chat = request.input
    if not isinstance(chat, Chat):
        return backend.prepare(request)
    context, asked = backend.info.context, request.options.get("max_tokens")
    room = context - max(min(context // _ANSWER_SHARE, context if asked is None else asked), 1)
    messages = chat.messages
    starts = [0, *[index for index, message in enumerate(messages) if message["role"] == "user"][1:]]

    def beginning_at(start: int) -> Chat:
        return replace(chat, messages=[*instructions(messages[:start]), *messages[start:]])

    def fits(start: int) -> bool:
        try:
            return backend.count(beginning_at(start)) <= room
        except ContextLengthError:  # it is too long even to count
            return False

    dropped = 0 if fits(0) else bisect.bisect_left(starts, True, hi=len(starts) - 1, key=fits)
    return backend.prepare(replace(request, input=beginning_at(starts[dropped])))
