"""Models that Ollama has pulled."""

# ruff: noqa: F811 (fixtures are imported)

import json

import pytest

import canter
from canter.api.protocol import Chat, Completion, Request
from canter.checkpoint import ollama
from canter.models import open_model
from tests.checkpoint.ollama_store import add_model, everything_in, store  # noqa: F401
from tests.tiny import GGUFS, HERE, TOKENS

LIBRARY = "registry.ollama.ai/library/"
WEIGHTS = GGUFS["llama"].read_bytes()


@pytest.mark.parametrize(
    ("place", "shown", "others"),
    [
        (LIBRARY + "tiny/latest", "tiny:latest", ["tiny", "TINY", "library/tiny", LIBRARY + "tiny:latest"]),
        (LIBRARY + "tiny3.2/3b-q4_K_M", "tiny3.2:3b-q4_K_M", ["tiny3.2:3B-Q4_K_M"]),
        ("registry.ollama.ai/someone/tiny/latest", "someone/tiny:latest", ["someone/tiny"]),
        ("hf.co/owner/tiny-GGUF/Q4_K_M", "hf.co/owner/tiny-GGUF:Q4_K_M", []),
    ],
)
def test_a_model_is_found_by_any_name_that_ollama_takes(store, place, shown, others):
    add_model(store, place, model=WEIGHTS)
    assert [open_model(name).name for name in (shown, *others)] == [shown] * (1 + len(others))
    assert len(canter.load_tokenizer(shown)) == len(canter.load_tokenizer(GGUFS["llama"]))


def test_its_system_message_examples_and_parameters_are_defaults_and_the_store_is_unchanged(store):
    examples = [{"role": "user", "content": "Ahoy?"}, {"role": "assistant", "content": "Arr."}]
    parameters = {"temperature": 0.25, "repeat_penalty": 1.5, "stop": ["END"], "num_predict": 7, "num_ctx": 8}
    add_model(
        store, LIBRARY + "pirate/latest", model=WEIGHTS, system=b"Be a pirate.", params=parameters, messages=examples
    )
    before, question = everything_in(store), {"role": "user", "content": "Hi"}
    with canter.load("pirate", threads=1) as llm, canter.load(GGUFS["llama"], threads=1) as plain:
        for own, system in (([], "Be a pirate."), ([{"role": "system", "content": "No."}], "No.")):
            whole = [{"role": "system", "content": system}, *examples, question]
            assert llm.prepare(Request(Chat([*own, question]))).prompt == plain.prepare(Request(Chat(whole))).prompt
        same = {"temperature": 0.25, "repetition_penalty": 1.5, "repetition_window": 64, "stop": "END", "max_tokens": 7}
        assert llm.generate("Hi", seed=1).tokens == plain.generate("Hi", seed=1, **same).tokens
        assert llm.prepare(Request(Completion("Hi"))).answer_format.stops == ("END",)
        prepared = llm.prepare(Request(Completion("Hi"), {"temperature": 1, "stop": ["x"]}))
        assert (prepared.job.sampling.temperature, prepared.answer_format.stops) == (1, ("x",))
    assert everything_in(store) == before


@pytest.mark.parametrize(
    ("layers", "words"),
    [
        ({"model": WEIGHTS, "params": {"mirostat": 2}}, "mirostat"),
        ({"model": WEIGHTS, "params": b"["}, "parameters"),
        ({"model": WEIGHTS, "messages": [7]}, "messages"),
        ({"model": WEIGHTS, "adapter": WEIGHTS}, "is not an adapter"),
        ({"tensor": b"x"}, "not one GGUF"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(store, layers, words):
    add_model(store, LIBRARY + "tiny/latest", **layers)
    with pytest.raises(canter.CanterError, match=words):
        canter.load("tiny")


def test_its_adapter_is_applied(store):
    adapter = HERE.with_name("tiny-adapters") / "llama" / "adapter.gguf"
    add_model(store, LIBRARY + "tuned/latest", model=WEIGHTS, adapter=adapter.read_bytes())
    options = {"max_tokens": 8, "seed": 1, "logprobs": 0}
    with canter.load("tuned", threads=1) as llm, canter.load(GGUFS["llama"], adapters={"a": adapter}) as plain:
        assert (llm.logits(TOKENS) == plain.logits(TOKENS, adapter="a")).all()
        logprobs = llm.generate("Hi", **options).logprobs
        assert logprobs == plain.generate("Hi", adapter="a", **options).logprobs
        assert logprobs != plain.generate("Hi", **options).logprobs


def test_a_digest_is_never_a_path_and_a_damaged_model_is_not_listed(store):
    add_model(store, LIBRARY + "good/latest", model=WEIGHTS)
    manifest = add_model(store, LIBRARY + "bad/latest", model=WEIGHTS)
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": "../blobs/other"}
    manifest.write_text(json.dumps({"layers": [layer]}))
    with pytest.raises(canter.ModelError, match="digest"):
        open_model("bad")
    assert [(model.name, model.size) for model in ollama.stored_models()] == [("good:latest", len(WEIGHTS))]
    with pytest.raises(canter.ModelError, match="Ollama's store"):
        open_model("good:7b")
