"""From a request to an order: checked, rendered and tokenized."""

from contextlib import suppress
from dataclasses import replace
from reprlib import repr as brief

from canter.api.chat import ChatFormat
from canter.api.options import (
    MAX_SAMPLES,
    integer,
    logit_bias_from,
    salt_from,
    sampling_from,
    seed_from,
    stops_from,
    token_ids,
)
from canter.api.protocol import Chat, Completion, Options, Request
from canter.api.running import Order
from canter.checkpoint import GenerationConfig
from canter.decoding.budget import ReasoningBudget
from canter.decoding.constraints import Constraint
from canter.decoding.grammar.compiler import Grammars
from canter.decoding.job import Job
from canter.decoding.limits import Limits
from canter.errors import CanterError, ContextLengthError, RequestError
from canter.text.answer import AnswerFormat
from canter.text.pieces import Pieces
from canter.text.template import ChatTemplate
from canter.text.tokenizer import Tokenizer


class Planner:
    """Safe to call from many threads."""

    def __init__(
        self, limits: Limits, tokenizer: Tokenizer, template: ChatTemplate | None, defaults: GenerationConfig
    ) -> None:
        self.tokenizer = tokenizer
        self._limits = limits
        self._defaults = defaults
        self._chat_format = ChatFormat(template, tokenizer) if template else None
        self._pieces = Pieces(tokenizer, self._chat_format.markers if self._chat_format else ())
        self._end_tokens = frozenset(t for t in (*tokenizer.end_tokens, *defaults.end_tokens) if t < limits.vocabulary)
        self._grammars = Grammars(self._pieces, limits.vocabulary, self._end_tokens)

    @property
    def reasons(self) -> bool:
        return self._chat_format is not None and self._chat_format.reasoning is not None

    def warm_up(self) -> None:
        """Build now what early requests would wait for. A fault is left for the requests that it concerns."""
        self.tokenizer.prepare()
        self._grammars.prepare()
        with suppress(CanterError):
            self.render(Chat([{"role": "user", "content": "Hi"}]), self._limits.context)

    def order(self, request: Request) -> Order:
        given, options = request.input, request.options
        n = integer("n", request.n, 1, MAX_SAMPLES)
        max_tokens = None if options.max_tokens is None else integer("max_tokens", options.max_tokens, 0)
        budget = options.reasoning_budget
        budget = None if budget is None else integer("reasoning_budget", budget, 0)
        sampling = sampling_from(options, self._defaults, self._limits.vocabulary)
        seed, logit_bias = seed_from(options), logit_bias_from(options, self._limits.vocabulary)
        logprobs = None if options.logprobs is None else integer("logprobs", options.logprobs)
        stops, constraint = stops_from(options), _constraint_option(options)
        score_prompt = isinstance(given, Completion) and given.score_prompt

        prompt, answer_format = self.render(given, self._limits.context)
        answer_format = replace(answer_format, stops=stops, constrained=constraint is not None)
        job = Job(
            prompt=prompt,
            max_tokens=max_tokens,
            # A grammar that is complete allows nothing but an end token, so there it cannot be ignored.
            end_tokens=frozenset() if options.ignore_eos and not answer_format.needs_grammar else self._end_tokens,
            sampling=sampling,
            seed=seed,
            logit_bias=logit_bias,
            logprobs=logprobs or 0 if score_prompt else logprobs,
            score_prompt=score_prompt,
            salt=salt_from(options),
            group=request.group,
        )
        self._limits.check(job)
        rule = constraint, getattr(options, constraint) if constraint else None
        return Order(job=job, n=n, answer_format=answer_format, rule=rule, reasoning_budget=budget)

    def constraint(self, order: Order) -> Constraint | None:
        """The start of each sample's constraint, if the order needs one. Compiling a new grammar may take seconds."""
        answer_format, budget = order.answer_format, order.reasoning_budget
        start = self._grammars.compile(answer_format, *order.rule) if answer_format.needs_grammar else None
        if budget is not None and answer_format.reasoning:
            start = ReasoningBudget.around(start, budget, answer_format, self._grammars.vocabulary())
        return start

    def pieces(self, order: Order) -> Pieces:
        return self._pieces.showing(order.answer_format.stops)

    def render(self, given: Chat | Completion, limit: int) -> tuple[list[int], AnswerFormat]:
        """The prompt, and what may follow it. Text that is far beyond `limit` tokens is refused."""
        try:
            if isinstance(given, Chat):
                return self._chat(given, limit)
            return self._completion(given, limit), AnswerFormat()
        except ContextLengthError as error:
            message = f"{error}; the context is {self._limits.context} tokens"
            raise ContextLengthError(message, "messages" if isinstance(given, Chat) else "prompt") from None

    def _chat(self, chat: Chat, limit: int) -> tuple[list[int], AnswerFormat]:
        if self._chat_format is None:
            message = "this model has no chat template: give it a plain prompt, or load it with chat_template"
            raise RequestError(message, "messages")
        return self._chat_format.render(chat, limit)

    def _completion(self, completion: Completion, limit: int) -> list[int]:
        prompt = completion.prompt
        if not completion.suffix:
            if isinstance(prompt, str):
                return self.tokenizer.encode(prompt, add_special=True, limit=limit)
            return token_ids("prompt", prompt)
        if self.tokenizer.fill_in_middle is None:
            raise RequestError("suffix needs fill-in-the-middle tokens, and this model has none", "suffix")
        if not isinstance(prompt, str):
            raise RequestError(f"suffix needs a prompt of text, not {brief(prompt)}", "suffix")
        return self.tokenizer.encode_gap(prompt, completion.suffix, limit)


def _constraint_option(options: Options) -> str | None:
    given = [name for name in ("json_schema", "regex", "grammar") if getattr(options, name) is not None]
    if len(given) > 1:
        raise RequestError(f"{' and '.join(given)} cannot be used together", given[1])
    return given[0] if given else None
