"""A chat's prompt, and the format of the answer that may follow it."""

from collections.abc import Mapping
from reprlib import repr as brief

from canter.api.protocol import Chat
from canter.errors import RequestError
from canter.text.answer import AnswerFormat, ToolUse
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
        self.reasoning = Reasoning.of(template.source)
        reasoning_tags = (self.reasoning.start, self.reasoning.end) if self.reasoning else ()
        self.markers = (*self._calls.markers, *reasoning_tags)

    def render(self, chat: Chat, limit: int) -> tuple[list[int], AnswerFormat]:
        tool_use = self._tool_use(chat)
        messages, tools = self._calls.conversation(checked_messages(chat.messages), json_copy(chat.tools))
        continues = chat.continue_final_message
        prompt = self._template.render(
            messages,
            tools,
            add_generation_prompt=not continues,
            continue_final_message=continues,
            token_limit=limit,
            **_variables(chat),
        )
        tokens, reasoning = list(prompt.tokens), self.reasoning
        if reasoning and continues:
            reasoning = reasoning.within(text_of(messages[-1]))
        elif reasoning:
            reasoning = reasoning.after(prompt.text)
            if reasoning and reasoning.begun and chat.reasoning is False:  # the template has no switch
                tokens += self._tokenizer.encode(f"\n{reasoning.end}\n\n")
                reasoning = None
        return tokens, AnswerFormat(reasoning=reasoning, tools=tool_use, opens_turn=not continues)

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


def _variables(chat: Chat) -> dict[str, object]:
    given = chat.chat_template_kwargs
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise RequestError("chat_template_kwargs must map names to values", "chat_template_kwargs")
    if taken := sorted(given.keys() & _RESERVED):
        raise RequestError(f"chat_template_kwargs cannot set {taken[0]}", "chat_template_kwargs")
    return {**given} if chat.reasoning is None else {"enable_thinking": chat.reasoning, **given}
