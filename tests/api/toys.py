"""Toy tokenizers, and one pair of tool calls as each family of models writes it."""

import json
import tempfile
from functools import cache
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from canter.checkpoint import HubText
from canter.text.tokenizer import Tokenizer
from canter.text.tools.function import Function
from canter.text.tools.gemma import Gemma
from canter.text.tools.json_objects import Generic, Hermes, Llama, MistralArgs, MistralList
from canter.text.tools.lists import GraniteList, NemotronList
from canter.text.tools.pythonic import Lfm
from canter.text.tools.tagged import GLM, QWEN_XML

END, START = "<|im_end|>", "<|im_start|>"
CONTROLS = [
    END,
    START,
    "<|eot_id|>",
    "[TOOL_CALLS]",
    "[ARGS]",
    "[CALL_ID]",
    "<|python_tag|>",
    *Lfm.markers,
    *Gemma.markers,
]


def tool(name, properties, required=(), **extra):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters, **extra}}


TOOLS = [
    tool("weather", {"city": {"type": "string"}, "days": {"type": "integer"}}, ["city"]),
    tool("math.sum", {"terms": {"type": "array", "items": {"type": "number"}}, "exact": {"type": "boolean"}}),
]
FUNCTIONS = Function.all_of(TOOLS)
CALLS = [("weather", {"city": 'Zürich "}]', "days": 3}), ("math.sum", {"terms": [1, 2.5], "exact": True})]

_FIRST, _SECOND = (json.dumps(arguments, ensure_ascii=False) for _, arguments in CALLS)
_OBJECTS = f'{{"name": "weather", "arguments": {_FIRST}}}', f'{{"name": "math.sum", "arguments": {_SECOND}}}'
_HERMES = "\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in _OBJECTS)
WRITTEN = {
    "hermes": (Hermes(), _HERMES),
    "generic": (Generic(), _HERMES),
    "llama": (Llama(), "<|python_tag|>" + "; ".join(_OBJECTS).replace('"arguments"', '"parameters"')),
    "mistral-list": (MistralList(), f"[TOOL_CALLS][{', '.join(_OBJECTS)}]"),
    "nemotron-list": (NemotronList(), f"<TOOLCALL>[{', '.join(_OBJECTS)}]</TOOLCALL>"),
    "granite-list": (GraniteList(), f"<|tool_call|>[{', '.join(_OBJECTS)}]"),
    "mistral-args": (
        MistralArgs(),
        f"[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{_FIRST}[TOOL_CALLS]math.sum[ARGS]{_SECOND}",
    ),
    "qwen-xml": (
        QWEN_XML,
        '<tool_call>\n<function=weather>\n<parameter=city>\nZürich "}]\n</parameter>\n<parameter=days>\n3\n'
        "</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=math.sum>\n<parameter=terms>\n[1, 2.5]\n"
        "</parameter>\n<parameter=exact>\ntrue\n</parameter>\n</function>\n</tool_call>",
    ),
    "glm": (
        GLM,
        '<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Zürich "}]</arg_value>\n<arg_key>days</arg_key>\n'
        "<arg_value>3</arg_value>\n</tool_call>\n<tool_call>math.sum<arg_key>terms</arg_key><arg_value>[1, 2.5]"
        "</arg_value><arg_key>exact</arg_key><arg_value>true</arg_value></tool_call>",
    ),
    "gemma": (
        Gemma(),
        '<|tool_call>call:weather{city:<|"|>Zürich "}]<|"|>,days:3}<tool_call|>'
        "<|tool_call>call:math.sum{terms:[1,2.5],exact:true}<tool_call|>",
    ),
    "lfm": (
        Lfm(),
        '<|tool_call_start|>[weather(city="Zürich \\"}]", days=3), math.sum(terms=[1, 2.5], exact=True)]'
        "<|tool_call_end|>",
    ),
}


def spell_gemma_pairs(pairs):
    def spell(value):
        if isinstance(value, dict):
            return spell_gemma_pairs(value.items())
        if isinstance(value, list):
            return f"[{','.join(map(spell, value))}]"
        return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)

    return "{" + ",".join(f"{key}:{spell(value)}" for key, value in pairs) + "}"


def spell_call(family, name, pairs, spell=lambda value: json.dumps(value, ensure_ascii=False)):
    """One call, with its arguments in the order of `pairs`, which may hold a key twice."""
    bare = [(key, value if isinstance(value, str) else spell(value)) for key, value in pairs]
    if family == "qwen-xml":
        arguments = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in bare)
        return f"<tool_call>\n<function={name}>\n{arguments}</function>\n</tool_call>"
    if family == "glm":
        arguments = "".join(f"<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n" for key, value in bare)
        return f"<tool_call>{name}\n{arguments}</tool_call>"
    if family == "gemma":
        return f"<|tool_call>call:{name}{spell_gemma_pairs(pairs)}<tool_call|>"
    if family == "lfm":
        arguments = ", ".join(f"{key}={spell(value)}" for key, value in pairs)
        return f"<|tool_call_start|>[{name}({arguments})]<|tool_call_end|>"
    arguments = "{" + ", ".join(f"{spell(key)}: {spell(value)}" for key, value in pairs) + "}"
    call = f'{{"name": "{name}", "arguments": {arguments}}}'
    return {
        "llama": call.replace('"arguments"', '"parameters"', 1),
        "mistral-list": f"[TOOL_CALLS][{call}]",
        "nemotron-list": f"<TOOLCALL>[{call}]</TOOLCALL>",
        "granite-list": f"<|tool_call|>[{call}]",
        "mistral-args": f"[TOOL_CALLS]{name}[ARGS]{arguments}",
    }.get(family, f"<tool_call>\n{call}\n</tool_call>")


@cache
def toy_tokenizer(sentencepiece=False):
    """Its merges cross words and markers, so that tokens straddle every boundary that a parser cares about."""
    corpus = [text for _, text in WRITTEN.values()] + ["Hello world. The answer is yes", "<think>So.</think>\n\n{"] * 3
    if sentencepiece:
        inner = tokenizers.Tokenizer(models.BPE(byte_fallback=True))
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        inner.decoder = decoders.Metaspace()
        inner.train_from_iterator(corpus, trainers.BpeTrainer(vocab_size=200, show_progress=False))
        saved = json.loads(inner.to_str())
        vocabulary = saved["model"]["vocab"]
        vocabulary.update({f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)})
        inner = tokenizers.Tokenizer.from_str(json.dumps(saved))
    else:
        inner = tokenizers.Tokenizer(models.BPE())
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        inner.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=450, initial_alphabet=alphabet, max_token_length=7, show_progress=False
        )
        inner.train_from_iterator(corpus, trainer)
    inner.add_special_tokens(CONTROLS)
    with tempfile.TemporaryDirectory() as folder:
        inner.save(str(Path(folder, "tokenizer.json")))
        Path(folder, "tokenizer_config.json").write_text(json.dumps({"eos_token": END}))
        return Tokenizer.open(HubText(Path(folder)))


def joined_calls(deltas):
    """Names and argument texts, checking that calls come in order and are each named once."""
    calls = []
    for position, id, name, arguments in deltas:
        if name is not None:
            assert id and position == len(calls)
            calls.append((name, ""))
        assert position == len(calls) - 1
        calls[-1] = calls[-1][0], calls[-1][1] + arguments
    return calls
