"""From a request to a prepared one: checked, rendered and tokenized, with its grammar compiled."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from reprlib import repr as brief
from typing import TYPE_CHECKING, Any

from canter.api.chat import ChatFormat, with_opening
from canter.api.options import CONSTRAINTS, Options
from canter.api.protocol import Chat, Completion, PreparedRequest, Request
from canter.api.sampling import logit_bias_from, salt_from, sampling_from, seed_from
from canter.api.values import Integer, checked, declared, token_ids
from canter.checkpoint import GenerationConfig
from canter.decoding.job import Job
from canter.decoding.limits import Limits
from canter.errors import CanterError, ContextLengthError, RequestError
from canter.text.answer import AnswerFormat
from canter.text.spellings import Spellings
from canter.text.template import ChatTemplate
from canter.text.template.messages import checked_messages
from canter.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from canter.decoding.grammar.compiler import Grammars

_SAMPLES = Integer("Samples of one prompt.", 1, 128)


class Preprocessor:
    """Safe to call from many threads."""

    def __init__(
        self, limits: Limits, tokenizer: Tokenizer, template: ChatTemplate | None, defaults: GenerationConfig
    ) -> None:
        self.tokenizer = tokenizer
        self._limits = limits
        self._defaults = defaults
        self._default_options = checked(Options, {name: defaults.options.get(name) for name in declared(Options)})
        self.usual_adapter: str | None = self._default_options.get("adapter")  # for requests that name none
        self._chat_format = ChatFormat(template, tokenizer) if template else None
        self.spellings = Spellings(tokenizer, self._chat_format.markers if self._chat_format else ())
        self._end_tokens = frozenset(t for t in (*tokenizer.end_tokens, *defaults.end_tokens) if t < limits.vocabulary)
        if self._chat_format and self._chat_format.channels:  # some files take the end of a message for the turn's
            self._end_tokens -= {tokenizer.token_id(self._chat_format.channels.end)}

    @cached_property
    def _grammars(self) -> "Grammars":
        """Imported on first use, since most launches need no grammar."""
        from canter.decoding.grammar.compiler import Grammars

        return Grammars(self.spellings, self._limits.vocabulary, self._end_tokens)

    @property
    def reasons(self) -> bool:
        return self._chat_format is not None and self._chat_format.reasons

    def warm_up(self) -> None:
        """Build now what early requests would wait for. A fault is left for the requests that it concerns."""
        self.tokenizer.prepare()
        self._grammars.prepare()
        with suppress(CanterError):
            self.render(Chat([{"role": "user", "content": "Hi"}]), self._limits.context)

    def prepare(self, request: Request) -> PreparedRequest:
        given, options = request.input, self._with_defaults(checked(Options, request.options))
        n = _SAMPLES.checked("n", request.n)
        logprobs, constraint = options.get("logprobs"), _constraint_option(options)
        score_prompt = isinstance(given, Completion) and given.score_prompt

        prompt, answer_format = self.render(given, self._limits.context)
        answer_format = replace(answer_format, stops=options.get("stop", ()), constrained=constraint is not None)
        # A grammar that is complete allows nothing but an end token, so there it cannot be ignored.
        endless = options.get("ignore_eos") and not answer_format.needs_grammar
        job = Job(
            prompt=prompt,
            max_tokens=options.get("max_tokens"),
            end_tokens=frozenset() if endless else self._end_tokens,
            sampling=sampling_from(options, self._defaults, self._limits.vocabulary),
            seed=seed_from(options),
            logit_bias=logit_bias_from(options, self._defaults, self._limits.vocabulary),
            logprobs=(logprobs or 0) if score_prompt else logprobs,
            score_prompt=score_prompt,
            salt=salt_from(options),
            adapter=options.get("adapter", self.usual_adapter),
            group=request.group,
        )
        self._limits.check(job)
        rule = constraint, options[constraint] if constraint else None
        budget = options.get("reasoning_budget")
        prepared = PreparedRequest(job=job, n=n, answer_format=answer_format, rule=rule, reasoning_budget=budget)
        return self.with_constraint(prepared)

    def with_constraint(self, prepared: PreparedRequest) -> PreparedRequest:
        """With the start of each sample's constraint, if it needs one. Compiling a new grammar may take seconds."""
        answer_format, budget = prepared.answer_format, prepared.reasoning_budget
        start = None
        if answer_format.needs_grammar:
            start = self._grammars.compile(answer_format, *prepared.rule, prepared.job.salt)
        if budget is not None and (answer_format.reasoning or answer_format.channels):
            from canter.decoding.budget import ReasoningBudget

            start = ReasoningBudget.around(start, budget, answer_format, self._grammars.vocabulary())
        return replace(prepared, constraint=start)

    def render(self, given: Chat | Completion, limit: int) -> tuple[list[int], AnswerFormat]:
        """The prompt, and what may follow it. Text that is far beyond `limit` tokens is refused."""
        try:
            if isinstance(given, Chat):
                return self._chat(given, limit)
            return self._completion(given, limit), AnswerFormat()
        except ContextLengthError as error:
            message = f"{error}; the context is {self._limits.context} tokens"
            raise ContextLengthError(message, "messages" if isinstance(given, Chat) else "prompt") from None

    def _with_defaults(self, options: dict[str, Any]) -> dict[str, Any]:
        endless = {"stop": ()} if options.get("ignore_eos") else {}  # a model's own stop strings are its end tokens
        return self._default_options | endless | options

    def _chat(self, chat: Chat, limit: int) -> tuple[list[int], AnswerFormat]:
        if self._chat_format is None:
            message = "this model has no chat template: give it a plain prompt, or load it with chat_template"
            raise RequestError(message, "messages")
        if self._defaults.system or self._defaults.examples:
            chat = replace(chat, messages=checked_messages(chat.messages))
            chat = with_opening(chat, self._defaults.system, self._defaults.examples)
        return self._chat_format.render(chat, limit)

    def _completion(self, completion: Completion, limit: int) -> list[int]:
        prompt = completion.prompt
        if completion.suffix is None:
            if isinstance(prompt, str):
                return self.tokenizer.encode(prompt, add_special=True, limit=limit)
            return token_ids("prompt", prompt)
        if self.tokenizer.fill_in_middle is None:
            raise RequestError("suffix needs fill-in-the-middle tokens, and this model has none", "suffix")
        if not isinstance(prompt, str):
            raise RequestError(f"suffix needs a prompt of text, not {brief(prompt)}", "suffix")
        return self.tokenizer.encode_gap(prompt, completion.suffix, limit, completion.files)


def _constraint_option(options: Mapping[str, Any]) -> str | None:
    given = [name for name in CONSTRAINTS if name in options]
    if len(given) > 1:
        raise RequestError(f"{' and '.join(given)} cannot be used together", given[1])
    return given[0] if given else None
