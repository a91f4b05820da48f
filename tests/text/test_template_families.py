"""The templates that serve a GGUF which has none."""

import pytest

from canter.checkpoint import GgufText
from canter.text.reasoning import Reasoning
from canter.text.template import ChatTemplate
from canter.text.tools.formats import call_format
from tests.text.conversations import CASES, TOOLS, say
from tests.text.test_template_fitting import FAMILIES
from tests.text.vocabularies import byte_level, sentence_piece

CHATML = "<|im_start|> <|im_end|>"
LLAMA = "<|start_header_id|> <|eot_id|>"
MISTRAL = "[INST] [/INST] [TOOL_CALLS]"
TALK = [say("system", "S"), say("user", "U"), say("assistant", "A"), say("user", "V")]
IM = "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\nA<|im_end|>\n"


def opened(architecture, tokenizer, path=None, **keys):
    return ChatTemplate.open(GgufText({"general.architecture": architecture, **keys}), tokenizer, path)


@pytest.mark.parametrize(
    ("architecture", "tokens", "start"),
    [
        (
            "gemma3",
            "<start_of_turn> <end_of_turn>",
            "<s><start_of_turn>user\nS\n\nU<end_of_turn>\n<start_of_turn>model\nA",
        ),
        ("llama", CHATML, IM),
        ("llama", LLAMA, "<s><|start_header_id|>system<|end_header_id|>\n\nS<|eot_id|><|start_header_id|>user"),
        ("llama", f"{LLAMA} <|python_tag|>", "<s><|start_header_id|>system<|end_header_id|>\n\nCutting"),
        ("llama", MISTRAL, "<s>[INST]U[/INST]A</s>[INST]S\n\nV[/INST]"),
        ("mistral3", f"{MISTRAL} [SYSTEM_PROMPT]", "<s>[SYSTEM_PROMPT]S[/SYSTEM_PROMPT][INST]U[/INST]A</s>[INST]V"),
        ("qwen2", "<｜User｜> <｜Assistant｜>", "<s>S<｜User｜>U<｜Assistant｜>A<｜end▁of▁sentence｜><｜User｜>V"),
        ("qwen35moe", CHATML, IM + "<|im_start|>user\nV<|im_end|>\n<|im_start|>assistant\n<think>\n"),
        ("granitehybrid", "<|start_of_role|> <tool_call>", "<|start_of_role|>system<|end_of_role|>S<|end_of_text|>\n"),
        ("nemotron_h_moe", f"{MISTRAL} {CHATML} <think>", IM.replace("\nA", "\n<think></think>A")),
        ("lfm2", CHATML, "<s>" + IM),
        ("smollm3", f"{CHATML} {LLAMA}", "<|im_start|>system\n## Metadata"),
        ("phi3", "<|user|> <|assistant|> <|end|>", "<|system|>\nS<|end|>\n<|user|>\nU<|end|>\n<|assistant|>\nA"),
        ("phi3", "<|user|> <|end|> <|/tool_call|>", "<|system|>S<|end|><|user|>U<|end|><|assistant|>A<|end|>"),
        ("phi3", f"{CHATML} <|im_sep|>", "<|im_start|>system<|im_sep|>S<|im_end|><|im_start|>user<|im_sep|>U"),
        ("deepseek2", "<|im_user|> <|im_middle|>", "<|im_system|>system<|im_middle|>S<|im_end|><|im_user|>user"),
        ("glm4moelite", "[gMASK] <|observation|> <arg_key>", "[gMASK]<sop><|system|>S<|user|>U<|assistant|></think>A"),
    ],
)
def test_the_family_is_known_by_its_architecture_and_tokens(architecture, tokens, start):
    tokenizer = byte_level(["<s>", "</s>", *tokens.split()], architecture)
    assert opened(architecture, tokenizer).render(TALK).text.startswith(start)


@pytest.mark.parametrize(("name", "family"), [("Qwen3-Coder", "qwen3-coder"), ("Qwen3", "qwen3")])
def test_qwen3_coder_is_known_by_its_name(name, family):
    assert opened("qwen3moe", byte_level(CHATML.split()), **{"general.basename": name}).source == FAMILIES[family]


def test_mistrals_sentence_piece_vocabulary_has_a_space_after_each_control_token():
    tokenizer = sentence_piece(controls=["<s>", "</s>", *MISTRAL.split()])
    assert opened("llama", tokenizer).render(TALK).text == "<s>[INST] U[/INST] A</s>[INST] S\n\nV[/INST]"


def test_a_given_template_wins_and_a_base_model_has_none(tmp_path):
    (path := tmp_path / "mine.jinja").write_text("mine")
    assert opened("qwen3", byte_level(), path).source == "mine"
    assert opened("qwen3", byte_level(), **{"tokenizer.chat_template": "its own"}).source == "its own"
    assert opened("llama", byte_level(["<s>", "</s>"])) is None


ALL = set(CASES)
WITHOUT_TOOLS = {name for name in CASES if "tools" not in CASES[name]}
WITH_SYSTEM = {name for name in CASES if CASES[name]["messages"][0]["role"] == "system"}


@pytest.mark.parametrize(
    ("family", "published", "cases"),
    [
        ("qwen2.5", "Qwen-Qwen2.5-7B-Instruct", ALL),
        ("qwen3", "Qwen-Qwen3-0.6B", ALL),
        ("qwen3-coder", "Qwen3-Coder", ALL),
        ("qwen3.5", "Qwen3.5-4B", ALL),
        ("llama3.1", "meta-llama-Llama-3.1-8B-Instruct", ALL),
        ("lfm2", "LFM2.5-Instruct", ALL),
        ("mistral-v3", "mistralai-Mistral-Nemo-Instruct-2407", ALL),
        ("gemma", "google-gemma-2-2b-it", WITHOUT_TOOLS - WITH_SYSTEM),
        ("phi3", "microsoft-Phi-3.5-mini-instruct", WITHOUT_TOOLS - {"reasoning"}),  # theirs adds EOS to a whole chat
        ("deepseek", "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", {"thinking on", "reasoning", "continued"}),
        # These two have long default system messages, which are left out.
        ("mistral-v11", "Mistral-Small-3.2-24B-Instruct-2506", WITH_SYSTEM),
        ("smollm3", "HuggingFaceTB-SmolLM3-3B", WITH_SYSTEM | {"thinking off"}),
    ],
)
def test_a_familys_template_writes_what_the_published_one_does(shared, family, published, cases):
    sources = FAMILIES[family], (shared / "chat-templates" / f"{published}.jinja").read_text(encoding="utf-8")
    ours, theirs = (ChatTemplate(source, byte_level()) for source in sources)
    calls = {"messages": [say("system", "S"), *CASES["two calls"]["messages"]], "tools": TOOLS}
    for case in [CASES[name] for name in sorted(cases)] + [calls] * ("tools" in cases and family != "smollm3"):
        assert ours.render(**case).text == theirs.render(**case).text
    assert call_format(sources[0]) is call_format(sources[1])
    assert Reasoning.of(sources[0]) == Reasoning.of(sources[1])
