"""A chat's prompt, and the format of the answer that may follow it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from reprlib import repr as brief
from typing import Any, get_args

from canter.api.protocol import Chat, Effort, Message
from canter.errors import RequestError
from canter.text.answer import AnswerFormat, ToolUse
from canter.text.channels import Channels
from canter.text.reasoning import Reasoning
from canter.text.template import ChatTemplate
from canter.text.template.messages import checked_messages, json_copy, text_of
from canter.text.tokenizer import Tokenizer
from canter.text.tools.formats import call_format
from canter.text.tools.function import Function

_RESERVED = {"messages", "tools", "add_generation_prompt", "continue_final_message", "token_limit", "self"}


class ChatFormat:
    """How one model converses, as its chat template shows."""

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._calls = call_format(template.tool_source)
        source = self._calls.template(template.source)
        tool_source = self._calls.template(template.tool_source)
        self._template = ChatTemplate(source, tokenizer, tool_source)
        self.channels = Channels.of(template.source)
        self.reasoning = None if self.channels else Reasoning.of(template.source)
        self.reasons = bool(self.reasoning or self.channels)
        reasoning_tags = (self.reasoning.start, self.reasoning.end) if self.reasoning else ()
        self.markers = (*self._calls.markers, *reasoning_tags, *(self.channels.markers if self.channels else ()))

    def render(self, chat: Chat, limit: int) -> tuple[list[int], AnswerFormat]:
        tool_use = self._tool_use(chat)
        messages, tools = self._calls.conversation(checked_messages(chat.messages), json_copy(chat.tools))
        continues, variables = chat.continue_final_message, _variables(chat)
        if self.reasoning and "enable_thinking" in variables:
            variables.setdefault(self.reasoning.switch, variables["enable_thinking"])
        prompt = self._template.render(
            messages,
            tools,
            add_generation_prompt=not continues,
            continue_final_message=continues,
            token_limit=limit,
            **(self.channels.with_effort(variables) if self.channels else variables),
        )
        tokens, reasoning, channels = list(prompt.tokens), self.reasoning, self.channels
        switched_off = chat.reasoning in (False, "none")
        if channels:
            channels = replace(channels, begun="text") if continues else channels.after(prompt.text)
            if switched_off:
                skip, channels = channels.past_reasoning(may_call=bool(tool_use and tool_use.functions))
                tokens += self._tokenizer.encode(skip)
        if reasoning and continues:
            reasoning = reasoning.within(text_of(messages[-1]))
        elif reasoning:
            reasoning = reasoning.after(prompt.text)
            if reasoning and reasoning.begun and switched_off:  # the template has no switch
                tokens += self._tokenizer.encode(f"\n{reasoning.end}\n\n")
                reasoning = None
            elif reasoning and not reasoning.begun and chat.reasoning is not None:
                added, reasoning = self._overruled(reasoning, prompt.text, variables, wanted=not switched_off)
                tokens += self._tokenizer.encode(added)
        return tokens, AnswerFormat(reasoning=reasoning, tools=tool_use, opens_turn=not continues, channels=channels)

    def _overruled(
        self, reasoning: Reasoning, prompt: str, variables: Mapping[str, Any], *, wanted: bool
    ) -> tuple[str, Reasoning | None]:
        """What a prompt must add to have reasoning or not, and what is then left for the answer.

        Some templates only ask for it, in a default system message that the caller's own replaces.
        """
        if "enable_thinking" in self._template.source or (wanted and reasoning.is_asked_for(prompt)):
            return "", reasoning
        if not reasoning.is_asked_for(self._template.render([{"role": "user", "content": "Hi"}], **variables).text):
            return "", reasoning
        return (reasoning.start, replace(reasoning, begun=True)) if wanted else (reasoning.start + reasoning.end, None)

    def _tool_use(self, chat: Chat) -> ToolUse | None:
        functions = Function.all_of(chat.tools)
        match chat.tool_choice:
            case "auto" | "none" if not functions:
                return None
            case "auto":
                return ToolUse(self._calls, functions, parallel=chat.parallel_tool_calls)
            case "none":
                return ToolUse(self._calls)
            case "required" if functions:
                return ToolUse(self._calls, functions, required=True, parallel=chat.parallel_tool_calls)
            case "required":
                problem = "is required, but there are no tools"
            case {"function": {"name": str(name)}} if name in functions:
                return ToolUse(self._calls, {name: functions[name]}, required=True, parallel=False)
            case {"function": {"name": name}}:
                problem = f"names {brief(name)}, which is not among the tools"
            case other:
                named = '{"type": "function", "function": {"name": ...}}'
                problem = f'must be "auto", "none", "required" or {named}, not {brief(other)}'
        raise RequestError(f"tool_choice {problem}", "tool_choice")


def instructions(messages: Sequence[Message]) -> list[Message]:
    return [message for message in messages if message["role"] in ("system", "developer")]


def with_opening(chat: Chat, system: str | None, examples: Sequence[Message] = ()) -> Chat:
    """`system` is for a chat that does not begin with its own. The examples follow either."""
    own = instructions(chat.messages[:1])
    opening = own or ([{"role": "system", "content": system}] if system else [])
    return replace(chat, messages=[*opening, *examples, *chat.messages[len(own) :]])


def _variables(chat: Chat) -> dict[str, object]:
    given = chat.chat_template_kwargs
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise RequestError("chat_template_kwargs must map names to values", "chat_template_kwargs")
    if taken := sorted(given.keys() & _RESERVED):
        raise RequestError(f"chat_template_kwargs cannot set {taken[0]}", "chat_template_kwargs")
    match chat.reasoning:
        case None:
            return {**given}
        case bool() | "none":
            return {"enable_thinking": chat.reasoning is True, **given}
        case effort if effort in get_args(Effort):
            return {"enable_thinking": True, "reasoning_effort": effort, **given}
    levels = ", ".join(get_args(Effort))
    raise RequestError(f"reasoning must be True, False or one of {levels}, not {brief(chat.reasoning)}", "reasoning")
