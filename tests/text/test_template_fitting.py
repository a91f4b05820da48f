"""No conversation is refused for its form, and none loses anything on its way into the prompt."""

import json
import random
import re
from itertools import count
from pathlib import Path

import pytest

from canter.errors import RequestError
from canter.text.template import ChatTemplate, sources
from canter.text.template.messages import checked_messages
from tests.api.scripted import scripted
from tests.text.conversations import TOOLS, call, say
from tests.text.test_template import ALTERNATING, CHATML, EXPECTED, render
from tests.text.vocabularies import byte_level

FAMILIES = {
    path.stem: path.read_text(encoding="utf-8")
    for path in sorted(Path(sources.__file__).with_name("families").iterdir())
}
# Each has habits of published templates.
STRICT_MISTRAL = """{% set state = namespace(role="assistant") %}
{% set question = messages | selectattr("role", "eq", "user") | list | last %}
{% for m in messages %}
{% if m.tool_calls %}[TOOL_CALLS]{{ m.tool_calls | map(attribute="function") | list | tojson }}</s>
{%- elif m.role == "tool" %}[RESULT]{{ m.content }}
{%- elif m.role == "system" %}{{ raise_exception("Late") if not loop.first }}
{%- else %}{{ raise_exception("Roles must alternate") if m.role == state.role }}{% set state.role = m.role %}
{% if m.role == "user" %}{{ "[TOOLS]" if tools and m == question }}[INST]
{{- messages[0].content ~ "\n\n" if loop.last and messages[0].role == "system" }}{{ m.content }}[/INST]
{%- else %}{{ m.content }}</s>{% endif %}{% endif %}{% endfor %}"""
FIRST_CALL = """{% for m in messages %}
{% if m.tool_calls %}({{ m.tool_calls[0].function.arguments.items() | list }}){% else %}[{{ m.content }}]{% endif %}
{% endfor %}"""
LAST_SYSTEM = """{{ (messages | selectattr("role", "eq", "system") | list | last or {}).content }}
{% for m in messages if m.role != "system" %}[{{ m.content }}]{% endfor %}"""
ODD = {
    "alternating": ALTERNATING,
    "strict mistral": STRICT_MISTRAL,
    "first call": FIRST_CALL,
    "last system": LAST_SYSTEM,
    "last message": "{{ messages[-1].content }}",
}


def odd_conversation(choose):
    """Messages in any order and any state, each text of which is a different word."""
    numbers = count()

    def word():
        return f"word{next(numbers)}x"

    def content():
        parts = [{"type": "text", "text": word()} for _ in range(2)]
        return choose.choice([word(), word(), word(), parts, "", None])

    def call_id():
        return choose.choice(["a", "a", "b", "abcde1234", "toolu_01 é", "", None, 7])

    def odd_call():
        good = json.dumps({"city": word()})
        arguments = [good, good, {"city": word()}, f'{{"file": "{word()}', f'["{word()}"]', f'"{word()}"', [word()]]
        arguments += ["", "null", None, "7", f'{{"{word()}": "\\ud83d"}}', "[" * 200 + f'"{word()}"' + "]" * 200]
        name = choose.choice(["weather", "weather", "unknown", ""])
        return {"id": call_id(), "function": {"name": name, "arguments": choose.choice(arguments)}}

    def message(role):
        if role == "call":
            return say("assistant", content(), tool_calls=[odd_call() for _ in range(choose.randint(1, 3))])
        return say(role, content(), tool_call_id=call_id()) if role == "tool" else say(role, content())

    roles = ["system", "developer", "user", "user", "assistant", "call", "call", "tool", "tool"]
    return [message(role) for role in choose.choices(roles, k=choose.randint(1, 7))]


def check_nothing_is_lost(source, conversations):
    choose, template = random.Random(0), ChatTemplate(source, byte_level())
    for _ in range(conversations):
        messages, tools = odd_conversation(choose), choose.choice([TOOLS, ()])
        prompt = template.render(messages, tools).text
        assert set(re.findall(r"word\d+x", prompt)) == set(re.findall(r"word\d+x", str(messages))), messages


@pytest.mark.parametrize("name", FAMILIES | ODD)
def test_any_history_is_answerable_and_kept_whole(name):
    check_nothing_is_lost((FAMILIES | ODD)[name], 25)


@pytest.mark.parametrize("name", EXPECTED)
def test_published_templates_keep_any_history_whole(shared, name):
    check_nothing_is_lost((shared / "chat-templates" / name).read_text(encoding="utf-8"), 25)


@pytest.mark.parametrize("name", ["chatml", "lfm2", "llama3.1", "mistral-v3", "qwen3", "qwen3.5", "glm"])
def test_any_history_is_kept_whole_in_each_call_format(name):
    choose, llm = random.Random(1), scripted("Yes", template=FAMILIES[name])
    for _ in range(10):
        messages = odd_conversation(choose)
        llm.chat(messages, TOOLS)
        prompt = llm.tokenizer.decode(llm.engine.jobs[-1].prompt)
        assert all(word in prompt for word in re.findall(r"word\d+x", str(messages))), messages


CALL = say("assistant", "", tool_calls=[call("1", a=1)])
WRITTEN = '[TOOL_CALLS][{"name": "weather", "arguments": {"a": 1}}]</s>'
RESULT = say("tool", "R", tool_call_id="1")


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([say("system", "S"), say("user", "U"), CALL, RESULT], f"[TOOLS][INST]S\n\nU[/INST]{WRITTEN}[RESULT]R"),
        ([say("assistant", "Hi"), say("user", "U")], "[INST][/INST]Hi</s>[TOOLS][INST]U[/INST]"),
        (
            [say("user", "U"), CALL | {"content": "So"}, RESULT, say("user", "U")],
            f"[INST]U[/INST]So{WRITTEN}[RESULT]R</s>[TOOLS][INST]U[/INST]",
        ),
    ],
)
def test_mistrals_templates_are_given_what_mistral_common_keeps(messages, expected):
    assert render(STRICT_MISTRAL, messages, TOOLS).text == expected


def test_nemo_keeps_the_system_message_after_a_result_as_mistral_common_does(shared):
    source = (shared / "chat-templates" / "mistralai-Mistral-Nemo-Instruct-2407.jinja").read_text()
    assert render(source, [say("system", "S"), say("user", "U"), CALL, RESULT]).text.startswith(
        "<s>[INST]S\n\nU[/INST][TOOL_CALLS]"
    )


def test_only_the_rewrites_that_a_template_needs_are_made():
    calls = say("assistant", "", tool_calls=[call("1", a=1), call("2", b=2)])
    messages = [say("system", "S"), say("user", "U"), say("user", "V"), calls, RESULT, say("tool", "T")]
    assert render(FIRST_CALL, messages).text == "[S][U][V]([('a', 1)])[R]([('b', 2)])[T]"


def test_a_missed_turn_is_a_space_where_the_template_refuses_an_empty_one():
    source = STRICT_MISTRAL + "{{ raise_exception('Empty') if messages[3] and not messages[3].content }}"
    assert render(source, [say("user", "U"), CALL, RESULT, say("user", "V")]).text.endswith("R </s>[INST]V[/INST]")


def test_arguments_that_are_no_object_are_given_a_name_where_the_template_lists_names():
    broken = say("assistant", "", tool_calls=[{"function": {"name": "f", "arguments": '{"file": "not'}}])
    text = render(FAMILIES["qwen3.5"], [say("user", "U"), broken, say("tool", "R")]).text
    assert '<function=f>\n<parameter=arguments>\n{"file": "not\n</parameter>' in text


def test_each_call_gets_its_own_id_and_each_result_its_calls():
    other = {"function": {"name": "other"}}
    calls = say("assistant", "", tool_calls=[call("a"), call("a"), call(None), other])
    results = [say("tool", "", name="other"), *[say("tool", "", tool_call_id="a")] * 2, say("tool", "")]
    first, *rest = checked_messages([calls, *results])
    ids = [one["id"] for one in first["tool_calls"]]
    assert ids[0] == "a" and len(set(ids)) == 4
    assert [result["tool_call_id"] for result in rest] == [ids[3], *ids[:3]]


def test_half_a_character_in_the_history_is_replaced():
    assert "cut \ufffd<|im_end|>" in render(CHATML, [say("user", "U"), say("tool", "cut \ud83d")]).text


def test_a_template_that_refuses_every_form_is_heard():
    with pytest.raises(RequestError, match="No such effort"):
        render("{{ raise_exception('No such effort') }}", [say("system", "S"), say("user", "U")])
