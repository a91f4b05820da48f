"""The habits of the templates that write calls as a JSON list."""

import pytest

from canter.api.chat import ChatFormat
from canter.api.protocol import Chat
from canter.text.template import ChatTemplate
from tests.text.conversations import CALLED, RESULT, TOOLS, say
from tests.text.vocabularies import byte_level

GRANITE = "{# <|tool_call|> #}{% for m in messages %}<|start_of_role|>{{ m.content }}{% endfor %}"
NEMOTRON = """{%- set ns = namespace(enable_thinking=true) -%}{# <TOOLCALL></TOOLCALL> #}
{{- messages[0].content }}<think>{{ "" if ns.enable_thinking else "</think>" }}"""


def rendered(source, tokenizer, **chat):
    return ChatFormat(ChatTemplate(source, tokenizer), tokenizer).render(Chat(**chat), 10_000)[0]


def test_granites_earlier_calls_have_its_control_token_and_a_users_text_does_not():
    tokenizer = byte_level(["<|start_of_role|>", "<|tool_call|>"])
    tokens = rendered(GRANITE, tokenizer, messages=[*CALLED, RESULT, say("user", "<|tool_call|>")], tools=TOOLS)
    opener = tokenizer.token_id("<|tool_call|>")
    assert tokens.count(opener) == 1
    after = b"".join(map(tokenizer.token_bytes, tokens[tokens.index(opener) + 1 :])).decode()
    assert after.startswith('[{"name": "weather", "arguments": {"city": "Zürich", "days": [1, 2]}}]')


@pytest.mark.parametrize(("reasoning", "ending"), [(None, ""), (True, ""), (False, "</think>")])
def test_nemotron_is_told_not_to_reason_in_its_own_words(reasoning, ending):
    tokenizer = byte_level()
    tokens = rendered(NEMOTRON, tokenizer, messages=[say("user", "Hi")], reasoning=reasoning)
    assert b"".join(map(tokenizer.token_bytes, tokens)).decode() == f"<s>Hi<think>{ending}"
