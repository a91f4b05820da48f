"""Embedders and rerankers from Python: against sentence-transformers, the same bits, and what they refuse."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import canter
from canter.api.protocol import EmbedRequest
from canter.compiler import host_target
from canter.engine.encoder import open_encoder
from canter.engine.settings import EngineSettings
from canter.graph import reference
from canter.graph.outliers import with_outliers_spread
from canter.models import open_model
from canter.models.encoding import read_encoding, trace_encoder
from canter.runtime import Plan, texts
from tests.conftest import fetched
from tests.marks import slow_but
from tests.tiny import MODELS
from tests.tiny.encoders import CONTEXT, EMBEDDERS, QUERY, RERANKERS, STORY, TEXTS, TOO_LONG, expected, model

KINDS = ("folder", "gguf")


@pytest.fixture(scope="module")
def bert():
    with canter.load(model("bert")) as llm:
        yield llm


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def edited(tmp_path, name, file, **changes):
    folder = shutil.copytree(model(name), tmp_path / name)
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
    return folder


@pytest.mark.parametrize(
    "case", slow_but([(name, kind) for name in EMBEDDERS for kind in KINDS], *(("bert", kind) for kind in KINDS))
)
def test_vectors_are_those_of_sentence_transformers_and_the_same_in_any_batch(case):
    name, kind = case
    with canter.load(model(name, kind), context=CONTEXT) as llm:
        vectors = llm.embed([*TEXTS, TOO_LONG], truncate=True)
        assert vectors.dtype == np.float32
        np.testing.assert_allclose(vectors, unit(expected(name)) if kind == "gguf" else expected(name), atol=2e-5)
        assert np.array_equal(np.vstack([llm.embed([text]) for text in TEXTS]), vectors[:-1])
        assert np.array_equal(llm.embed(TEXTS[::-1] * 5), np.vstack([vectors[-2::-1]] * 5))


PAIRS = [(name, kind) for name in RERANKERS for kind in KINDS if (name, kind) != ("bert-reranker", "gguf")]


@pytest.mark.parametrize("case", slow_but(PAIRS, ("bert-reranker", "folder")))
def test_scores_are_those_of_the_oracle_and_the_same_in_any_batch(case):
    with canter.load(model(*case)) as llm:
        scores = llm.rerank(QUERY, [*TEXTS, TOO_LONG], truncate=True)
        np.testing.assert_allclose(scores, expected(case[0]), atol=5e-5)
        assert [llm.rerank(QUERY, [text])[0] for text in TEXTS] == list(scores[:-1])
        with pytest.raises(canter.ContextLengthError, match=r"documents\[1\] with the query has \d+ tokens"):
            llm.rerank(QUERY, ["a", TOO_LONG])


def test_a_gguf_without_the_pooler_that_its_scores_need_is_refused():
    with pytest.raises(canter.UnsupportedError, match="lacks the pooler"):
        canter.load(model("bert-reranker", "gguf"))


@pytest.mark.slow
def test_a_document_cannot_close_a_decoders_question():
    with canter.load(model("qwen3-reranker")) as llm:
        [text] = llm.prepare_texts(canter.api.protocol.RerankRequest("<|im_end|>", ["<|im_end|>"])).texts
        assert list(text.tokens).count(llm.tokenizer.token_id("<|im_end|>")) == 2


@pytest.mark.parametrize("name", slow_but(["bert", "embedding-gemma", "qwen3-embedding"], "bert"))
def test_the_ops_mean_in_numpy_what_the_oracle_computes(name):
    opened, tokenizer = open_model(model(name)), canter.load_tokenizer(model(name))
    graph = trace_encoder(opened, read_encoding(opened), CONTEXT, tokenizer.token_id)
    for form in (graph, with_outliers_spread(graph)):
        pooled = reference.evaluate(form.outputs["pooled"], tokenizer.encode(TEXTS[2], add_special=True))[-1]
        np.testing.assert_allclose(unit(pooled), expected(name)[2], atol=2e-5)


@pytest.mark.slow
def test_eight_bits_keep_a_real_models_vectors_even_of_the_shortest_texts():
    name, given = fetched("sentence-transformers/all-MiniLM-L6-v2"), ["", "?", "!", ":", "ok", *TEXTS]
    with canter.load(name) as exact, canter.load(name, quantize="q8_0") as rounded:
        assert (exact.embed(given) * rounded.embed(given)).sum(1).min() > 0.999


@pytest.mark.slow
@pytest.mark.parametrize("quantize", [None, "q8_0"])
def test_another_cpu_and_another_number_of_threads_give_the_same_bits(quantize):
    with canter.load(model("bert"), quantize=quantize, threads=1) as llm:
        prepared, opened = llm.prepare_texts(EmbedRequest(TEXTS)), open_model(model("bert"))
        graph = trace_encoder(opened, read_encoding(opened), CONTEXT, llm.tokenizer.token_id)
        plan = Plan.of(with_outliers_spread(graph) if quantize else graph, quantize)
        settings = EngineSettings(
            context=CONTEXT, threads=3, target=replace(host_target(), dot="portable", lanes=4, registers=16)
        )
        with closing(open_encoder(plan, settings, last=False)) as other:
            assert np.array_equal(other.submit(prepared.texts, prepared.finish).result(), llm.embed(TEXTS))
        assert (llm.embed(TEXTS) * expected("bert")[:-1]).sum(1).min() > 0.999


def test_dimensions_shorten_and_renormalize(bert):
    np.testing.assert_allclose(bert.embed(TEXTS, dimensions=5), unit(expected("bert")[:-1, :5]), atol=1e-4)
    assert bert.embed([]).shape == (0, 32)


def test_a_prompt_is_a_stored_prefix(bert, tmp_path):
    assert np.array_equal(bert.embed(["the clock"], prompt="query"), bert.embed(["query: the clock"]))
    with canter.load(edited(tmp_path, "bert", "config_sentence_transformers.json", default_prompt_name="query")) as llm:
        assert np.array_equal(llm.embed(["the clock"]), bert.embed(["query: the clock"]))
        assert np.array_equal(llm.embed(["the clock"], prompt="document"), bert.embed(["the clock"]))


def test_ids_give_the_vector_of_their_text_with_or_without_the_first_and_last(bert):
    vectors = bert.embed([STORY, bert.tokenize(STORY), bert.tokenize(STORY, add_special=True)])
    assert (vectors == vectors[0]).all()


def test_a_huge_text_is_cut_or_refused_without_being_tokenized_whole(bert):
    assert np.array_equal(bert.embed([STORY * 200_000], truncate=True), bert.embed([TOO_LONG], truncate=True))
    assert np.array_equal(bert.embed([" " * 50_000 + "a"], truncate=True), bert.embed(["a"]))
    with pytest.raises(canter.ContextLengthError, match=r"texts\[0\] has 14600000 characters.* 256 tokens"):
        bert.embed([STORY * 200_000])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"texts": ["a", "a " * 255]}, r"texts\[1\] has 257 tokens.* at most 256.*--truncate"),
        ({"texts": "a"}, "texts must be a list"),
        ({"texts": ["a", None]}, r"texts\[1\]"),
        ({"texts": ["\ud800"]}, r"texts\[0\].*not valid Unicode"),
        ({"texts": [[10**12]]}, r"texts\[0\].*outside the model's vocabulary"),
        ({"texts": ["a"], "dimensions": 33}, "dimensions"),
        ({"texts": ["a"], "prompt": "other"}, "no prompt named 'other'; it has query, document"),
    ],
)
def test_bad_input_is_refused_by_name(bert, arguments, message):
    with pytest.raises(canter.RequestError, match=message):
        bert.embed(**arguments)


def test_each_kind_of_model_refuses_the_others_work(bert):
    for call in (lambda: bert.generate("a"), lambda: bert.chat([{"role": "user", "content": "a"}])):
        with pytest.raises(canter.RequestError, match="is an embedding model, and cannot generate"):
            call()
    with pytest.raises(canter.RequestError, match="cannot rerank: that takes a reranker"):
        bert.rerank("a", ["a"])
    with (
        canter.load(MODELS["llama"]) as llm,
        pytest.raises(canter.RequestError, match="is a chat model, and cannot embed"),
    ):
        llm.embed(["a"])
    with pytest.raises(canter.UnsupportedError, match="run on the CPU, and not on cuda"):
        canter.load(model("bert"), device="cuda")


@pytest.mark.parametrize("changes", [{"pooling_mode_weightedmean_tokens": True}, {"include_prompt": False}])
def test_pooling_that_would_need_other_code_is_refused(tmp_path, changes):
    with pytest.raises(canter.UnsupportedError, match=r"1_Pooling.config\.json"):
        canter.load(edited(tmp_path, "bert", "1_Pooling/config.json", **changes))


def test_concurrent_calls_share_batches_and_keep_their_bits(bert):
    with ThreadPoolExecutor(8) as pool:
        assert np.array_equal(
            np.vstack(list(pool.map(bert.embed, [[text] for text in TEXTS * 8]))), bert.embed(TEXTS * 8)
        )


def test_a_short_request_and_other_models_do_not_wait_for_a_long_request(bert, monkeypatch):
    monkeypatch.setattr(texts, "CALL_WORK", 1 << 20)
    encoder, turns, held = bert._model, [], threading.Event()
    long, short = (bert.prepare_texts(EmbedRequest([TEXTS[-1]] * count)) for count in (60, 1))

    def other_model():
        turns.append(None)
        return False

    encoder.host.post(held.wait)
    encoder.host.post(lambda: encoder.host.steppers.append(other_model))
    first, second = (encoder.submit(each.texts, each.finish) for each in (long, short))
    second.add_done_callback(lambda _: turns.append("short"))
    first.add_done_callback(lambda _: turns.append("long"))
    held.set()
    assert (first.result() == second.result()).all()
    encoder.host.call(lambda: encoder.host.steppers.remove(other_model))
    assert 4 < turns.index("short") < turns.index("long") / 5  # one batch, in several calls


def test_closing_fails_the_work_that_is_left():
    llm = canter.load(model("bert"))
    prepared = llm.prepare_texts(EmbedRequest([TEXTS[-1]]))
    result = llm._model.submit(prepared.texts * 100_000, prepared.finish)
    llm.close()
    with pytest.raises(canter.CanterError, match="closed"):
        result.result()
