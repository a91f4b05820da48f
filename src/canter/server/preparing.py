"""Getting a client's requests ready to run, without keeping another client's waiting."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from canter.api.options import CONSTRAINTS
from canter.api.protocol import Backend, Chat, Completion, PreparedRequest, Request
from canter.api.threads import GrammarPools, ThreadPool
from canter.errors import RequestError
from canter.server import sizes
from canter.server.budget import Claim
from canter.server.failures import Failure
from canter.server.history import prepare_truncated
from canter.server.settings import Settings

_SHORT_BYTES = 1 << 18  # held by a request whose prompt is tokenized within some milliseconds


class PreparingThreads:
    """For all models together."""

    def __init__(self) -> None:
        self.short, self.long = ThreadPool(8), ThreadPool(2)
        self.grammars = GrammarPools()


class Preparer:
    def __init__(self, backend: Backend, settings: Settings, threads: PreparingThreads) -> None:
        self.backend = backend
        self._settings = settings
        self._threads = threads
        self._prepare = partial(prepare_truncated, backend) if settings.truncate else backend.prepare

    def settled(self, requests: Sequence[Request], key: str | None) -> list[Request]:
        """One body's requests as one group, with the server's defaults, and kept apart from other keys' prefixes."""
        group = secrets.token_hex(8)
        settings = self._settings
        return [
            replace(
                each,
                input=settings.with_system(each.input),
                options=settings.with_defaults(each.options, key),
                group=group,
            )
            for each in requests
        ]

    async def prepare(self, requests: Sequence[Request], claim: Claim) -> list[PreparedRequest]:
        """One at a time, so that a batch takes one thread, and others' turns come between its own."""
        pool = self._pool(requests[0], claim)  # a batch differs only in its prompts
        needed = claim.bytes
        batch = []
        for index, request in enumerate(requests):
            try:
                prepared = await pool.run(self._prepare, request)
            except RequestError as error:
                if len(requests) > 1 and error.field in ("prompt", None):
                    error.args = (f"prompt[{index}]: {error}",)
                raise
            length = len(prepared.prompt)
            needed += sizes.of_prompt(request, length) + self._answer_size(request, length)
            self._check_fits(needed)
            claim.hold(sizes.of_prompt(request, length))
            batch.append(prepared)
        return batch

    def _pool(self, request: Request, claim: Claim) -> ThreadPool:
        options, given = request.options, request.input
        sources = [value for name, value in options.items() if name in CONSTRAINTS]
        if isinstance(given, Chat) and given.tools and (sources or _constrains_calls(given)):
            sources.append(given.tools)
        if sources:
            return self._threads.grammars.pool_for(*sources)
        return self._threads.short if claim.bytes <= _SHORT_BYTES else self._threads.long

    def _answer_size(self, request: Request, prompt_length: int) -> int:
        """At the length that was asked for. An answer with none is only counted as it grows."""
        options, given = request.options, request.input
        room = self.backend.info.context - prompt_length
        if (max_tokens := options.get("max_tokens")) is not None:
            generated = min(max_tokens, room)
        else:
            generated = room if options.get("ignore_eos") else 0
        echoed = prompt_length if isinstance(given, Completion) and given.score_prompt else 0
        return request.n * sizes.of_tokens(request, generated, echoed)

    def _check_fits(self, needed: int) -> None:
        if needed > (limit := self._settings.budget):
            message = f"this request would hold {needed:,} bytes or more, over the limit of {limit:,} for all requests"
            raise Failure(400, f"{message}: ask for fewer samples, tokens or logprobs")


def _constrains_calls(chat: Chat) -> bool:
    """Whether calls are likely to be held to a grammar. It only picks a pool, so a wrong guess costs only time."""
    strict = any(tool.get("function", {}).get("strict") for tool in chat.tools)
    return strict or chat.tool_choice not in ("auto", "none") or not chat.parallel_tool_calls
