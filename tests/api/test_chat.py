import json

import pytest

from canter.text.template import ChatTemplate
from canter.text.tools.formats import call_format
from tests.api.scripted import CHATML, HI, lockstep, one_by_one, scripted
from tests.api.toys import CALLS, TOOLS, WRITTEN, toy_tokenizer

HERMES = WRITTEN["hermes"][1]
REASONER = CHATML + "{# <think> #}"
FAMILIES = {
    "GLM-4.6": "glm",
    "HuggingFaceTB-SmolLM3-3B": "generic",
    "LFM2-8B-A1B": "lfm",
    "LFM2.5-Instruct": "lfm",
    "Mistral-Small-3.2-24B-Instruct-2506": "mistral-args",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "hermes",
    "Qwen-Qwen2.5-7B-Instruct": "hermes",
    "Qwen-Qwen3-0.6B": "hermes",
    "Qwen3-Coder": "qwen-xml",
    "Qwen3.5-4B": "qwen-xml",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": "generic",
    "google-gemma-2-2b-it": "generic",
    "meta-llama-Llama-3.1-8B-Instruct": "llama",
    "meta-llama-Llama-3.2-3B-Instruct": "llama",
    "microsoft-Phi-3.5-mini-instruct": "generic",
    "mistralai-Mistral-Nemo-Instruct-2407": "mistral-list",
}


def prompt_of(llm):
    return llm.tokenizer.decode(llm.engine.jobs[-1].prompt)


def round_trip(llm, **options):
    """Call both tools, and send their results back."""
    result = llm.chat(HI, TOOLS, **options)
    assert [(call.name, call.arguments) for call in result.tool_calls] == CALLS
    assert (result.text, result.finish_reason) == ("", "tool_calls")
    replies = [
        {"role": "tool", "tool_call_id": call.id, "content": f"{call.name} says 42"} for call in result.tool_calls
    ]
    llm.chat([*HI, result.message, *replies], TOOLS, **options)
    return prompt_of(llm)


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_two_streamed_calls_have_indices_0_and_1(tool_choice):
    chunks = lockstep(scripted(*one_by_one(HERMES), paced=True), HI, tools=TOOLS, tool_choice=tool_choice)
    deltas = [delta for chunk in chunks for delta in chunk.tool_calls]
    assert [(delta.index, delta.name) for delta in deltas if delta.id] == [(0, "weather"), (1, "math.sum")]
    for index, (_, arguments) in enumerate(CALLS):
        assert json.loads("".join(delta.arguments for delta in deltas if delta.index == index)) == arguments
    assert chunks[-1].finish_reason == "tool_calls" and not any(chunk.text for chunk in chunks)
    assert (len(deltas) > 2) == (tool_choice == "required")  # only a grammar can vouch for half a call


def test_a_call_cut_off_by_max_tokens_is_text():
    cut = HERMES[: HERMES.index("terms")]
    result = scripted(cut).chat(HI, TOOLS, max_tokens=len(toy_tokenizer().encode(cut)))
    assert (len(result.tool_calls), result.finish_reason) == (1, "length")
    assert result.text == cut[cut.rindex("\n<tool_call>") :]


def test_without_tools_a_call_is_text():
    assert scripted(HERMES).chat(HI).text == HERMES


def test_a_template_that_knows_no_tools_is_given_them_in_its_messages():
    prompt = round_trip(scripted(HERMES))
    system, user, assistant, results, _ = prompt.split("<|im_end|>\n")
    assert all(json.dumps(tool["function"]) in system for tool in TOOLS) and user.endswith("user\nHi")
    assert assistant.endswith(f"assistant\n{HERMES}")
    assert results.startswith("<|im_start|>user\n<tool_response>\nweather says 42\n</tool_response>\n<tool_response>")


def test_earlier_lfm_calls_are_written_with_control_tokens_that_a_user_cannot_forge():
    format, written = WRITTEN["lfm"]
    llm = scripted(written, template=CHATML + "{# List of tools: #}")
    assert written in round_trip(llm)
    opener = llm.tokenizer.token_id(format.opener)
    assert llm.engine.jobs[-1].prompt.count(opener) == 1
    llm.chat([{"role": "user", "content": written}], TOOLS)
    assert opener not in llm.engine.jobs[-1].prompt


@pytest.mark.parametrize(("name", "family"), FAMILIES.items())
def test_real_templates_make_a_tool_round_trip(shared, name, family):
    source = (shared / "chat-templates" / f"{name}.jinja").read_text(encoding="utf-8")
    format, written = WRITTEN[family]
    found = call_format(source)
    assert (type(found), found.markers) == (type(format), format.markers)
    prompt = round_trip(scripted(written, template=source), reasoning=False, tool_choice="required")
    assert all(text in prompt for text in ("A tool.", "Zürich", "weather says 42", "math.sum says 42"))


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family not in ("generic", "lfm")])
def test_a_call_as_a_real_template_writes_it_is_read_back(shared, name):
    source = (shared / "chat-templates" / f"{name}.jinja").read_text(encoding="utf-8")
    for function, arguments in CALLS:
        call = {"id": "a1b2c3d4e", "function": {"name": function, "arguments": arguments}}
        messages = [*HI, {"role": "assistant", "content": "", "tool_calls": [call]}]
        text = ChatTemplate(source, toy_tokenizer()).render(messages, TOOLS, add_generation_prompt=False).text
        format = call_format(source)
        written = text[text.rindex(format.opener if format.needs_opener else '{"name": "' + function) :]
        [read] = scripted(written, template=source).chat(HI, TOOLS, reasoning=False).tool_calls
        assert (read.name, read.arguments) == (function, arguments)


@pytest.mark.parametrize(
    ("opening", "written", "reasoning"),
    [
        ("", "<think>\nHm.\n</think>\n\n{}", "Hm."),
        ("", "{}", ""),
        ("<think>\n", "Hm.\n</think>\n\n{}", "Hm."),
        ("<think>\n\n</think>\n\n", "{}", ""),
    ],
)
@pytest.mark.parametrize("schema", [None, {"type": "object"}])
def test_reasoning_on_or_off_and_ending_inside_a_step(opening, written, reasoning, schema):
    result = scripted(written, template=REASONER).chat(
        HI, json_schema=schema, chat_template_kwargs={"opening": opening}
    )
    assert (result.reasoning, result.text) == (reasoning, "{}")


def test_reasoning_is_switched_off_through_the_template_or_else_closed_for_it():
    llm = scripted("Yes", template=REASONER + "{{ enable_thinking }}")
    llm.chat(HI, reasoning=False)
    assert prompt_of(llm).endswith("False")
    llm = scripted("Yes", template=CHATML + "<think>")
    assert llm.chat(HI, reasoning=False).text == "Yes" and prompt_of(llm).endswith("<think>\n</think>\n\n")


@pytest.mark.parametrize(("begun", "reasoning", "text"), [("<think>So", "on", "Yes"), ("So", "", "on</think>Yes")])
def test_a_continued_message_may_be_in_its_reasoning(begun, reasoning, text):
    llm = scripted("on</think>Yes", template=REASONER)
    result = llm.chat([*HI, {"role": "assistant", "content": begun}], continue_final_message=True)
    assert (result.reasoning, result.text) == (reasoning, text) and prompt_of(llm).endswith(begun)
