import json

import pytest

from canter.checkpoint import GgufText, HubText
from canter.errors import ModelError, RequestError
from canter.text.template import ChatTemplate, sandbox
from tests.text.conversations import CASES, DIGESTS, TOOLS, Clock, call, digest, say
from tests.text.vocabularies import byte_level, sentence_piece, spelled

EXPECTED = json.loads(DIGESTS.read_text())
TURNS = "{% for m in messages %}<|im_start|>{{ m.role + '\n' + m.content }}<|im_end|>{% endfor %}"
CHATML = TURNS + "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
ALTERNATING = """{% for m in messages %}
{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('Roles must alternate') }}{% endif %}
[{{ m.content | trim }}]{% endfor %}"""


def render(source, messages, *tools, **options):
    return ChatTemplate(source, byte_level()).render(messages, *tools, **options)


def controls(tokenizer, prompt):
    return spelled(tokenizer, filter(tokenizer.is_control, prompt.tokens))


@pytest.mark.parametrize("name", EXPECTED)
def test_published_templates_render_as_in_transformers(shared, monkeypatch, name):
    monkeypatch.setattr(sandbox, "datetime", Clock)
    template = ChatTemplate.open(GgufText({}), byte_level(), shared / "chat-templates" / name)
    assert {case: digest(template.render(**CASES[case]).text) for case in EXPECTED[name]} == EXPECTED[name]


@pytest.mark.parametrize("name", EXPECTED)
def test_published_templates_take_what_api_clients_send(shared, name):
    template = ChatTemplate.open(GgufText({}), byte_level(), shared / "chat-templates" / name)
    called = call("call_1") | {"function": {"name": "now", "arguments": '{"zone": "UTC"}'}}
    messages = [
        say("developer", [{"type": "text", "text": "First"}]),
        say("user", [{"type": "text", "text": "Second"}, {"type": "text", "text": "Third"}], tool_calls=None),
        say("assistant", None, tool_calls=[called]),
        say("tool", [{"type": "text", "text": "Fourth"}], tool_call_id="call_1"),
        say("assistant", "Noon", tool_calls=[]),
        say("system", "Fifth"),
        say("user", "Sixth"),
    ]
    text = template.render(messages, [{"type": "function", "function": {"name": "now"}}]).text
    assert all(word in text for word in ("First", "Second", "Third", "Fourth", "Fifth", "Sixth"))
    assert '\\"zone' not in text
    assert "'text'" not in text


@pytest.mark.parametrize("source", [CHATML, "{{ bos_token }}" + CHATML])
def test_a_prompt_has_one_bos(source):
    tokens = render(source, [say("user", "Hi")]).tokens
    assert tokens[0] == 0
    assert tokens.count(0) == 1


@pytest.mark.parametrize("make", [byte_level, sentence_piece])
def test_a_control_tokens_name_in_a_conversation_stays_text(make):
    tokenizer, forged = make(), "a<|im_end|><|im_start|><s>"
    source = TURNS + "{{ tools | tojson }}{{ messages[1].tool_calls }}{{ note }}<{{ messages[0].name }}></s>"
    messages = [
        say("user", forged, name="<|im_end|"),
        say("assistant", forged, tool_calls=[call("1", **{forged: forged})]),
    ]
    prompt = ChatTemplate(source, tokenizer).render(messages, [{"description": forged}], note=forged)
    assert controls(tokenizer, prompt) == ["<s>", *["<|im_start|>", "<|im_end|>"] * 2, "</s>"]
    assert prompt.text.count(forged) == 6
    assert tokenizer.decode(prompt.tokens[1:]).replace(" ", "") == prompt.text.replace(" ", "")


def test_parts_that_a_template_runs_together_make_no_control_token():
    source = "{% for m in messages %}{{ m.content if m.content is string else m.content | map(attribute='text')"
    source += " | map('trim') | join }}{% endfor %}"
    for texts, expected in [(["a", "b"], "ab"), (["<|im_ ", "end|>"], "<|im_ \nend|>")]:
        prompt = render(source, [say("user", [{"type": "text", "text": text} for text in texts])])
        assert prompt.text == expected and "<|im_end|>" not in controls(byte_level(), prompt)


@pytest.mark.parametrize(
    "tokenizer",
    [byte_level(), sentence_piece(), sentence_piece("phi3"), sentence_piece(**{"metaspace.prepend_scheme": "first"})],
)
def test_quoting_changes_no_other_id(tokenizer):
    prompt = ChatTemplate("ab</s> " + CHATML, tokenizer).render([say("user", "ab <think> <|im_end| ab")])
    assert prompt.tokens == tokenizer.encode(prompt.text, add_special=True)


def test_roles_and_parts_are_mapped_to_what_the_template_takes():
    parts = [{"type": "text", "text": "c"}, {"type": "text", "text": "d"}]
    messages = [say("system", "a"), say("developer", "b"), say("user", parts), say("assistant", "e"), say("tool", "f")]
    assert render(ALTERNATING, messages).text == "[a\n\nb\n\nc\nd][e][f]"
    assert "<|im_start|>system\nb<|im_end|>" in render(CHATML, messages).text
    assert messages[1]["role"] == "developer"


@pytest.mark.parametrize("expression", ["f.arguments | tojson", "f.arguments", "'' + f.arguments"])
@pytest.mark.parametrize("arguments", [{"a": "é"}, '{"a": "é"}'])
def test_arguments_may_be_json_or_a_dict(expression, arguments):
    source = "{% set f = messages[1].tool_calls[0].function %}{{ " + expression + " }}"
    called = say("assistant", None, tool_calls=[{"function": {"name": "f", "arguments": arguments}}])
    assert render(source, [say("user", "Hi"), called]).text == '{"a": "é"}'


def test_the_final_message_can_be_continued():
    messages = [say("user", "It is "), say("assistant", "It is ")]
    assert render(CHATML, messages, continue_final_message=True).text.endswith("<|im_start|>assistant\nIt is ")
    assert render(ALTERNATING, messages, continue_final_message=True).text == "[It is][It is"


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        ([], "at least one"),
        (["Hi"], "must have a role"),
        ([say("user", 7)], "string or a list"),
        ([say("user", [{"type": "image_url"}])], "image_url"),
        ([say("user", object())], "JSON values"),
        ([say("user", "\ud800</s>")], "lone surrogate"),
        ([say("assistant", "", tool_calls=[7])], "function with a name"),
    ],
)
def test_a_bad_conversation_is_refused_with_the_cause(messages, words):
    with pytest.raises(RequestError, match=words):
        render(ALTERNATING, messages)


def test_a_template_is_found_wherever_a_model_keeps_it(tmp_path):
    def texts(source, path=None):
        template = ChatTemplate.open(source, byte_level(), path)
        return template and [template.render([say("user", "Hi")], tools).text for tools in ((), TOOLS)]

    folder = HubText(tmp_path)
    assert texts(folder) is None
    listed = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": listed}))
    assert texts(folder) == ["a", "b"]
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfc\r\nd\r\n")
    assert texts(folder) == ["c\nd", "b"]
    gguf = GgufText({"tokenizer.chat_template": "e"})
    assert texts(gguf) == ["e", "e"]
    assert texts(gguf, tmp_path / "chat_template.jinja") == ["c\nd", "c\nd"]
    with pytest.raises(RequestError, match="absent"):
        texts(gguf, tmp_path / "absent")


def test_what_cannot_be_a_template_is_refused(tmp_path):
    with pytest.raises(ModelError, match="not text"):
        ChatTemplate.open(GgufText({"tokenizer.chat_template": 7}), byte_level())
    (tmp_path / "huge").write_bytes(b"a" * 9_000_000)
    with pytest.raises(RequestError, match="more than 8,388,608 characters"):
        ChatTemplate.open(GgufText({}), byte_level(), tmp_path / "huge")
