"""Answers in channels, Harmony's and Muse's, from the prompt through the grammar and the budget to the parser."""

import json
import random
import time
from functools import cache

import jsonschema
import pytest

from canter.api.protocol import Chat, Options, Request
from canter.checkpoint import GenerationConfig, GgufText
from canter.errors import RequestError
from canter.text.answer import AnswerParser
from canter.text.template import ChatTemplate
from tests.api.scripted import HI, scripted
from tests.api.toys import CALLS, TOOLS, joined_calls, tool
from tests.decoding.test_call_grammar import AWKWARD
from tests.decoding.test_grammar import Walker
from tests.text.conversations import say
from tests.text.test_template_fitting import FAMILIES
from tests.text.vocabularies import byte_level

OSS, MUSE = "gpt-oss", "muse-glimmer"
CONTROLS = {
    OSS: [
        "<|startoftext|>",
        "<|return|>",
        "<|call|>",
        "<|start|>",
        "<|end|>",
        "<|message|>",
        "<|channel|>",
        "<|constrain|>",
    ],
    MUSE: ["<|begin_of_text|>", "<|eot|>", "<|start|>", "<|eom|>", "<|message|>"],
}
BREAK = {OSS: "<|end|><|start|>assistant", MUSE: "<|eom|><|start|>assistant"}
THINK = {OSS: "<|channel|>analysis<|message|>", MUSE: " to=self<|message|>"}
SAY = {OSS: "<|channel|>final<|message|>", MUSE: " to=user<|message|>"}
ANNOUNCE = {OSS: "<|channel|>commentary<|message|>", MUSE: SAY[MUSE]}
each_family = pytest.mark.parametrize("family", [OSS, MUSE])
WEATHER = CALLS[0]


def invoke(name, pairs):
    bare = ((key, value if isinstance(value, str) else json.dumps(value)) for key, value in pairs)
    arguments = "".join(f'<atem:parameter name="{key}">{value}</atem:parameter>\n' for key, value in bare)
    return f'<atem:function_calls>\n<atem:invoke name="{name}">\n{arguments}</atem:invoke>\n</atem:function_calls>'


def call(family, name, arguments):
    if family == MUSE:
        return f" to={name}<|message|>{invoke(name, arguments.items())}"
    written = json.dumps(arguments, ensure_ascii=False)
    return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{written}"


class Model(Walker):
    def __init__(self, family, template=None):
        self.tokenizer = byte_level(CONTROLS[family], family, add_bos_token=False)
        self.preprocessor = scripted(template=template or FAMILIES[family], tokenizer=self.tokenizer).preprocessor
        self.logits = len(self.tokenizer)

    def prepare(self, tools=(), messages=HI, options=None, **chat):
        return self.preprocessor.prepare(Request(Chat(messages, tools, **chat), options or Options()))

    def prompt(self, *given, **chat):
        return self.tokenizer.decode(self.prepare(*given, **chat).job.prompt)

    def read(self, prepared, written, cut=False):
        """Text, reasoning and calls, which are the same however the text arrives."""
        outcomes = []
        for pieces in ([written], written):
            parser = AnswerParser(self.preprocessor.spellings, prepared.answer_format)
            for piece in pieces:
                parser.feed(piece)
            parser.end(cut=cut)
            text, reasoning, deltas = parser.take()
            outcomes.append((text, reasoning, joined_calls(deltas)))
        assert outcomes[0] == outcomes[1]
        return text, reasoning, outcomes[0][2] if cut else [(name, json.loads(each)) for name, each in outcomes[0][2]]

    def allows(self, prepared, written):
        place = prepared.constraint.copy()
        for token in self.tokenizer.encode(written):
            if token not in self.allowed(place):
                return False
            place.advance(token)
        return 1 in self.allowed(place)

    def roam(self, prepared, rng, exits):
        """A random answer that the prepared's constraint allows."""
        place, tokens, queued = prepared.constraint.copy(), [], []
        exits = [self.tokenizer.encode(text) for text in ('"', "]", "}", ",", *exits)] + [[1]]
        while not tokens or tokens[-1] not in prepared.job.end_tokens:
            allowed, queued = self.allowed(place), queued or list(rng.choice(exits) if rng.random() < 0.5 else ())
            if (token := queued.pop(0) if queued else None) not in allowed:
                token, queued = rng.choice(allowed), []
            place.advance(token)
            tokens.append(token)
        return self.tokenizer.decode(tokens[:-1])


model = cache(Model)


@each_family
def test_each_message_goes_where_its_header_says(family):
    llm, gap = model(family), BREAK[family]
    written = gap.join(
        [THINK[family] + "Hm.", THINK[family] + "So.", ANNOUNCE[family] + "Wait.", call(family, *WEATHER)]
    )
    assert llm.read(llm.prepare(TOOLS), written) == ("Wait.", "Hm.\n\nSo.", [WEATHER])
    assert llm.read(llm.prepare(), f"{THINK[family]}Hm.{gap}{SAY[family]} Yes. ") == (" Yes. ", "Hm.", [])
    assert llm.read(llm.prepare(), "to be or not") == ("to be or not", "", [])
    mention = "Write <|start|>, <|channel|> or <|end|> and <|eom|> here"
    assert llm.read(llm.prepare(TOOLS), SAY[family] + mention) == (mention, "", [])


@pytest.mark.parametrize(
    "header",
    [
        " to=functions.weather<|channel|>commentary json",
        "<|channel|>commentary to=functions.weather<|constrain|>json",
        "<|channel|>analysis to=functions.weather code",
        "<|channel|>commentary to=weather",
        "<|channel|>commentary functions.weather",
        "<|channel|>commentary to=functions.weather<|channel|>commentary <|constrain|> json",
        "<|channel|>commentary to=assistant<|channel|>commentary to=functions.weather",
    ],
)
@pytest.mark.parametrize("gap", [BREAK[OSS], "<|start|>assistant", "<|end|>\n<|start|>assistant", "<|end|>"])
def test_harmonys_calls_are_read_as_they_are_written(header, gap):
    llm = model(OSS)
    written = f"{THINK[OSS]}Hm.{gap}{header}<|message|>{{'city': '<|end|>',}}}}\n"
    assert llm.read(llm.prepare(TOOLS), written) == ("", "Hm.", [("weather", {"city": "<|end|>"})])


@pytest.mark.parametrize(
    "written",
    [
        call(MUSE, "weather.weather", WEATHER[1]),
        call(MUSE, *WEATHER).replace("to=weather", "to=user"),
        call(MUSE, *WEATHER).replace("to=weather", "to=tools"),
        call(MUSE, *WEATHER).replace('"weather">', '"weather<|message|>">'),
        call(MUSE, *WEATHER).replace('"weather">\n', '"weather<|message|>'),
        call(MUSE, *WEATHER).replace("</atem:parameter>", ""),
    ],
)
def test_muses_calls_are_read_as_they_are_written(written):
    assert model(MUSE).read(model(MUSE).prepare(TOOLS), written) == ("", "", [WEATHER])


def test_muses_markup_beside_text_is_no_call_and_its_speakers_are_no_tools():
    llm, example = model(MUSE), "So: " + invoke("weather", [("city", "Oslo")])
    assert llm.read(llm.prepare(TOOLS), THINK[MUSE] + example + BREAK[MUSE] + SAY[MUSE] + example) == (
        example,
        example,
        [],
    )
    with pytest.raises(RequestError, match="speaker"):
        llm.prepare([tool("user", {})])


@each_family
def test_what_is_no_call_comes_back_as_text(family):
    llm = model(family)
    for written in (call(family, "other", {"a": 1}), call(family, *WEATHER).partition("Z")[0]):
        assert llm.read(llm.prepare(TOOLS), written) == (written.lstrip(), "", [])


@each_family
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_limit_never_turns_a_header_into_text(family, choice):
    llm = model(family)
    prepared = llm.prepare(TOOLS, tool_choice=choice)
    written = THINK[family] + "Hm." + BREAK[family] + call(family, *WEATHER)
    tokens = llm.tokenizer.encode(written if choice == "required" else "".join(written.rpartition("<|message|>")[:1]))
    for length in range(len(tokens)):
        text, reasoning, _ = llm.read(prepared, llm.tokenizer.decode(tokens[:length]), cut=True)
        assert text == "" and "Hm.".startswith(reasoning)


@each_family
def test_tool_choice(family):
    llm, gap, one = model(family), BREAK[family], call(family, *WEATHER)
    answers = {
        "text": SAY[family] + "Hi",
        "call": THINK[family] + "Hm." + gap + one,
        "reversed": call(family, "weather", dict(reversed(WEATHER[1].items()))),
        "announced": ANNOUNCE[family] + "Wait." + gap + one,
        "two": one + gap + call(family, *CALLS[1]),
        "wrong": one.replace("days", "weeks"),
        "unfinished": THINK[family] + "Hm.",
    }

    def allowed(tools=TOOLS, **chat):
        return {name for name, written in answers.items() if llm.allows(llm.prepare(tools, **chat), written)}

    two = {"two"} if family == MUSE else set()
    assert allowed(tool_choice="required") == {"call", "reversed"} | two
    assert allowed(parallel_tool_calls=False) == {"text", "call", "reversed", "announced"}
    assert allowed(tool_choice="none") == {"text"}
    assert allowed(tool_choice={"function": {"name": "math.sum"}}) == set()
    assert allowed(options=Options(regex="Hi")) == {"text", "call", "reversed"} | two
    if two:
        assert llm.read(llm.prepare(TOOLS, tool_choice="required"), answers["two"]) == ("", "", CALLS)


@each_family
@pytest.mark.parametrize("budget", [None, 0, 3])
def test_whatever_a_grammar_allows_is_read_and_fits_its_schema(family, budget):
    llm, rng = model(family), random.Random(budget or 0)
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in AWKWARD}
    prepared = llm.prepare(AWKWARD, tool_choice="required", options=Options(reasoning_budget=budget))
    exits = [BREAK[family], "</atem:parameter>", ".", "_"]
    for _ in range(6):
        text, reasoning, calls = llm.read(prepared, llm.roam(prepared, rng, exits))
        assert calls and not text and (budget is None or len(reasoning) <= 20 * budget)
        for name, arguments in calls:
            jsonschema.validate(arguments, schemas[name])
    value = BREAK[family] + THINK[family]
    prepared = llm.prepare(options=Options(json_schema={"const": value}, reasoning_budget=budget))
    assert json.loads(llm.read(prepared, llm.roam(prepared, rng, exits))[0]) == value


@each_family
def test_a_spent_budget_leads_to_text_or_a_call(family):
    llm = model(family)
    prepared = llm.prepare(TOOLS, options=Options(reasoning_budget=2))
    spent, early = (THINK[family] + words + BREAK[family] for words in ("xy", ""))
    assert llm.allows(prepared, spent + SAY[family] + "A long answer") and llm.allows(
        prepared, spent + call(family, *WEATHER)
    )
    assert not llm.allows(prepared, THINK[family] + "xyz") and not llm.allows(prepared, spent + THINK[family])
    assert llm.allows(prepared, early + spent + SAY[family]) and not llm.allows(prepared, early + THINK[family] + "xyz")


@pytest.mark.parametrize(
    ("family", "reasoning", "line"),
    [
        (OSS, None, "Reasoning: medium"),
        (OSS, True, "Reasoning: medium"),
        (OSS, "high", "Reasoning: high"),
        (OSS, "max", "Reasoning: high"),
        (OSS, "minimal", "Reasoning: low"),
        (OSS, False, "Reasoning: low"),
        (MUSE, None, "Reasoning strength: high."),
        (MUSE, "low", "Reasoning strength: low."),
        (MUSE, "none", "Reasoning strength: none."),
    ],
)
def test_an_effort_reaches_the_prompt(family, reasoning, line):
    prompt = model(family).prompt(reasoning=reasoning)
    assert f"\n{line}\n" in prompt and prompt.endswith(SAY[family] if reasoning in (False, "none") else "assistant")
    with pytest.raises(RequestError, match="reasoning must be"):
        model(family).prompt(reasoning="hard")


@each_family
def test_a_prompt_may_open_the_text(family):
    llm, regex = model(family), Options(regex="b")
    assert llm.prompt(TOOLS, reasoning=False).endswith(THINK[family] + BREAK[family])
    continued = {"messages": [*HI, say("assistant", "a")], "continue_final_message": True}
    assert llm.prompt(**continued).endswith(SAY[family] + "a")
    for chat in (continued, {"reasoning": False}):
        assert llm.read(llm.prepare(**chat), " to=b") == (" to=b", "", []) and llm.allows(
            llm.prepare(options=regex, **chat), "b"
        )


@each_family
def test_only_the_last_message_ends_the_answer(family):
    tokenizer = model(family).tokenizer
    careless = GenerationConfig(end_tokens=tuple(tokenizer.encode(BREAK[family])[:1]))
    llm = scripted(template=FAMILIES[family], tokenizer=tokenizer, defaults=careless)
    ends = {tokenizer.decode([token]) for token in llm.preprocessor.prepare(Request(Chat(HI))).job.end_tokens}
    assert ends == ({"<|return|>", "<|call|>"} if family == OSS else {"<|eot|>"})
    assert ChatTemplate.open(GgufText({"general.architecture": family}), tokenizer).source == FAMILIES[family]


def called(content, thinking, *ids):
    calls = [{"id": id, "function": {"name": "weather", "arguments": f'{{"city": "{id}"}}'}} for id in ids]
    results = [{"role": "tool", "tool_call_id": id, "content": f"{id} is cold"} for id in ids]
    return [{"role": "assistant", "content": content, "reasoning_content": thinking, "tool_calls": calls}, *results]


def test_harmonys_history_keeps_all_text_and_the_reasoning_of_this_turn(shared):
    published = (shared / "chat-templates" / "openai-gpt-oss-120b.jinja").read_text(encoding="utf-8")
    earlier = [*HI, *called("Looking.", "Old.", "Oslo"), say("assistant", "Cold.") | {"reasoning_content": "Older."}]
    messages = [*earlier, say("user", "More"), *called("", "New.", "Rome", "Bern"), *called("Again.", "Newer.", "Graz")]
    tools = [*TOOLS, tool("pick", {"size": {"type": "integer", "enum": [1, 2], "default": 1}})]
    for llm in (model(OSS), Model(OSS, published)):
        prompt = llm.prompt(tools, messages)
        wanted = [
            "// default: 1",
            "Looking.",
            '"Oslo"}<|call|>',
            "Oslo is",
            "Cold.",
            THINK[OSS] + "New.",
            '"Rome"}<|call|>',
        ]
        wanted += ["Rome is", '"Bern"}<|call|>', "Bern is", THINK[OSS] + "Newer.\n\nAgain.<|end|>", "Graz is"]
        assert [*map(prompt.index, wanted)] == sorted(map(prompt.index, wanted)) and "Old" not in prompt
    assert model(OSS).prompt((), earlier[:1]) == Model(OSS, published).prompt((), earlier[:1])


@each_family
@pytest.mark.parametrize("piece", ["<|channel|>a ", "<|start|>", "<|end|> ", "<|eom|>", " to=weather<|message|>"])
def test_time_is_linear(family, piece):
    def seconds(count):
        start = time.process_time()
        model(family).read(model(family).prepare(TOOLS), piece * count)
        return time.process_time() - start

    assert seconds(400) < 30 * seconds(40) + 0.05
