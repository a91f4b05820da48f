"""Templates that switch reasoning in ways of their own."""

import pytest

from canter.api.chat import ChatFormat
from canter.api.protocol import Chat
from canter.text.template import ChatTemplate
from tests.api.scripted import HI, scripted
from tests.text.conversations import TOOLS, say
from tests.text.vocabularies import byte_level

TURNS = "{% for m in messages %}({{ m.content }}){% endfor %}"
GRANITE = (
    "{# <|start_of_role|> <|tool_call|> #}{% if thinking and messages[0].role != 'system' %}"
    "Use <think></think>, then <response></response>.{% endif %}" + TURNS
)
MINISTRAL = "{% if messages[0].role != 'system' %}Use [THINK] and [/THINK].{% endif %}" + TURNS
NO_REASONER = "{# <think></think> #}" + TURNS
NEMOTRON = """{%- set ns = namespace(enable_thinking=true) -%}{# <TOOLCALL></TOOLCALL> #}
{%- if messages[-1]['role'] == 'assistant' %}{% set ns.last = messages[-1].content %}
{%- set messages = messages[:-1] %}{% endif %}
{%- for m in messages %}{% set content = m.content %}
{%- if '/think' in content %}{% set ns.enable_thinking = true %}{% endif -%}
({{ content.replace('/think', '').replace('/no_think', '').strip() }}){% endfor -%}
<think>{{ "" if ns.enable_thinking else "</think>" }}{{ ns.last }}"""
INSTRUCTED = [say("system", "Be brief"), *HI]


def rendered(source, messages, **chat):
    tokenizer = byte_level(add_bos_token=False)
    tokens, answer = ChatFormat(ChatTemplate(source, tokenizer), tokenizer).render(Chat(messages, **chat), 10_000)
    return tokenizer.decode(tokens), answer.reasoning and answer.reasoning.begun


@pytest.mark.parametrize(
    ("source", "messages", "reasoning", "prompt", "begun"),
    [
        (GRANITE, HI, None, "(Hi)", False),
        (GRANITE, HI, False, "(Hi)", False),
        (GRANITE, HI, True, "Use <think></think>, then <response></response>.(Hi)", False),
        (GRANITE, INSTRUCTED, "high", "(Be brief)(Hi)<think>", True),
        (MINISTRAL, HI, True, "Use [THINK] and [/THINK].(Hi)", False),
        (MINISTRAL, HI, False, "Use [THINK] and [/THINK].(Hi)[THINK][/THINK]", None),
        (MINISTRAL, INSTRUCTED, None, "(Be brief)(Hi)", False),
        (MINISTRAL, INSTRUCTED, True, "(Be brief)(Hi)[THINK]", True),
        (NO_REASONER, HI, True, "(Hi)", False),
        (NO_REASONER, HI, False, "(Hi)", False),
    ],
)
def test_the_option_holds_where_only_a_default_system_message_asks(source, messages, reasoning, prompt, begun):
    assert rendered(source, messages, reasoning=reasoning) == (prompt, begun)


@pytest.mark.parametrize("tools", [None, TOOLS])
@pytest.mark.parametrize(
    ("written", "text"),
    [
        ("<think>Hm</think><response>Yes</response>", "Yes"),
        ("<think>Hm</think>\n<response>\nYes</response>\n", "Yes"),
        ("<think>Hm</think><response>Write </response> last</response>", "Write </response> last"),
        ("<think>Hm</think><response>1 <", "1 <"),
        ("<think>Hm</think>Write </response>", "Write </response>"),
        ("<response>XML</response>", "<response>XML</response>"),
    ],
)
def test_granites_response_tags_are_no_part_of_the_text(written, text, tools):
    llm = scripted(written, template=GRANITE, tokenizer=byte_level())
    assert llm.chat(HI, tools, reasoning=True).text == text


def test_no_part_of_granites_tags_is_left_where_a_limit_cuts_the_answer():
    tokenizer = byte_level()
    written = "<think>Hm</think><response>Yes</response>"
    llm = scripted(written, template=GRANITE, tokenizer=tokenizer)
    texts = {llm.chat(HI, max_tokens=count + 1).text for count in range(len(tokenizer.encode(written)))}
    assert texts == {"", "Y", "Ye", "Yes"}


def test_granite_may_call_inside_its_response():
    written = '<think>Hm</think><response><|tool_call|>[{"name": "weather", "arguments": {"city": "Oslo"}}]</response>'
    answer = scripted(written, template=GRANITE, tokenizer=byte_level()).chat(HI, TOOLS)
    assert (answer.text, [call.arguments for call in answer.tool_calls]) == ("", [{"city": "Oslo"}])


@pytest.mark.parametrize("text", ["Open example.com/thinking", "ls src/think", "a/no_think.py", "What is </think>?"])
def test_nemotron_takes_no_switch_out_of_a_longer_word(text):
    assert rendered(NEMOTRON, [say("user", text)], reasoning=False) == (f"({text})<think></think>", None)


@pytest.mark.parametrize("text", ["/think Hi", "Hi /think", "Hi\n/think\n"])
def test_nemotron_keeps_its_switch(text):
    assert rendered(NEMOTRON, [say("user", text)]) == ("(Hi)<think>", True)


def test_nemotrons_last_answer_is_not_put_inside_reasoning():
    messages = [*HI, say("assistant", "It is")]
    assert rendered(NEMOTRON, messages, continue_final_message=True) == ("(Hi)<think></think>It is", None)
    assert rendered(NEMOTRON, messages) == ("(Hi)(It is)<think>", True)
