"""The routes for vectors and scores, with tiny real models behind them."""

import base64
import json
from contextlib import closing, contextmanager

import httpx
import numpy as np
import openai
import pytest

import canter
from canter.cluster.fleet import Fleet
from canter.cluster.loading import Cluster
from canter.cluster.replica import Replica
from tests.server.harness import posted, running, sent, wait_until
from tests.tiny.encoders import QUERY, TEXTS, TOO_LONG, model


@contextmanager
def serving(backend, **settings):
    with running(backend, **settings) as address, httpx.Client(base_url=address, trust_env=False) as client:
        yield client


@pytest.fixture(scope="module")
def llm():
    with canter.load(model("bert")) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def http(llm):
    with serving(llm) as client:
        yield client


def vectors(reply):
    data = reply.raise_for_status().json()["data"]
    assert [each["index"] for each in data] == list(range(len(data)))
    rows = [each["embedding"] for each in data]
    return np.array(
        [np.frombuffer(base64.b64decode(row), "<f4") if isinstance(row, str) else row for row in rows], "f4"
    )


def test_openais_client_gets_the_bits_that_python_does(llm, http):
    client = openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="none", http_client=http)
    reply = client.embeddings.create(model="any", input=TEXTS * 30, dimensions=8)
    assert np.array_equal([each.embedding for each in reply.data], llm.embed(TEXTS * 30, dimensions=8))
    assert reply.usage.prompt_tokens == 30 * sum(len(llm.tokenize(text, add_special=True)) for text in TEXTS)


def test_the_reply_fits_openais_schema(http, conforms):
    conforms(http.post("/v1/embeddings", json={"input": TEXTS}).json(), "CreateEmbeddingResponse")


def test_input_may_be_one_text_or_ids(llm, http):
    ids = llm.tokenize(QUERY)
    for given in (QUERY, ids, [ids]):
        assert np.array_equal(vectors(http.post("/v1/embeddings", json={"input": given})), llm.embed([QUERY]))


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/embeddings", {"input": [QUERY], "model": "bert", "encoding_format": "base64"}),  # LangChain, LlamaIndex
        ("/api/embed", {"model": "bert", "input": [QUERY], "options": {"num_ctx": None, "top_k": None}}),  # LangChain
        ("/api/embed", {"model": "bert", "input": QUERY, "options": {}}),  # LlamaIndex
        ("/api/embeddings", {"model": "bert", "prompt": QUERY, "options": {}}),
    ],
)
def test_the_requests_of_frameworks(llm, http, path, body):
    reply = http.post(path, json=body)
    rows = vectors(reply) if "data" in reply.json() else reply.json().get("embeddings") or [reply.json()["embedding"]]
    assert np.array_equal(rows, llm.embed([QUERY]))


@pytest.mark.parametrize("path", ["/v1/embeddings", "/api/embed"])
def test_long_input_is_refused_unless_cutting_is_asked_for(llm, http, path):
    body = {"input": ["a"] * 70 + ["a " * 300]}
    reply = http.post(path, json=body)
    assert reply.status_code == 400
    assert all(words in reply.text for words in ("input[70] has 302 tokens", "at most 256", "--truncate"))
    assert http.post(path, json=body | {"truncate": True}).status_code == 200
    with serving(llm, truncate=True) as cutting:
        assert cutting.post(path, json=body).status_code == 200
        assert cutting.post(path, json=body | {"truncate": False}).status_code == 400


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1/embeddings", {"input": []}, "input is empty"),
        ("/v1/embeddings", {"input": [[99_000]]}, "check_embedding_ctx_length"),
        ("/v1/embeddings", {"input": "a", "dimensions": 33}, "dimensions"),
        ("/v1/rerank", {"query": "a", "documents": ["a"]}, "that takes a reranker"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "is an embedding model"),
    ],
)
def test_mistakes_are_named(http, path, body, words):
    reply = http.post(path, json=body)
    assert reply.status_code == 400 and words in reply.text


def test_ollama_is_told_that_the_model_embeds(http):
    shown = http.post("/api/show", json={"model": "bert"}).json()
    assert shown["capabilities"] == ["embedding"] and shown["model_info"]["bert.embedding_length"] == 32


def test_reranking_gives_the_best_first():
    with canter.load(model("bert-reranker")) as llm, serving(llm) as http:
        scores = llm.rerank(QUERY, TEXTS)
        body = {"query": QUERY, "documents": [*TEXTS[:-1], {"text": TEXTS[-1]}], "top_n": 3, "return_documents": True}
        best = [{"index": i, "relevance_score": scores[i], "document": {"text": TEXTS[i]}} for i in np.argsort(-scores)]
        for path in ("/rerank", "/v1/rerank"):
            assert http.post(path, json=body).json()["results"] == best[:3]
        assert http.post("/rerank", json={"query": QUERY, "documents": []}).json()["results"] == []


def test_vectors_count_against_the_budget_before_they_are_made(llm):
    with serving(llm, max_held_bytes=1 << 20) as http:
        reply = http.post("/v1/embeddings", json={"input": ["a"] * 5000})
        assert reply.status_code == 400 and "limit of 1,048,576 bytes" in reply.text
        assert http.post("/v1/embeddings", json={"input": ["a"] * 500}).status_code == 200


def test_a_client_that_leaves_withdraws_its_texts(llm, http, monkeypatch):
    monkeypatch.setattr(llm._model, "_begin_batch", lambda: None)  # so that they wait
    body = json.dumps({"input": TEXTS}).encode()
    with sent(http, posted("/v1/embeddings", len(body)) + body):
        wait_until(lambda: llm.load().waiting)
    wait_until(llm._model._waiting[0].result.cancelled)


def test_replicas_give_the_same_vectors_though_one_dies(llm):
    class Dying(Replica):
        async def obey(self, session, commands):
            raise ConnectionError("killed")

    with closing(Fleet([Dying(lambda: llm), Replica(lambda: llm)])) as fleet:
        with serving(Cluster(llm.preprocessor, fleet)) as http:
            reply = http.post("/v1/embeddings", json={"input": [*TEXTS, TOO_LONG], "truncate": True})
        assert np.array_equal(vectors(reply), llm.embed([*TEXTS, TOO_LONG], truncate=True))
