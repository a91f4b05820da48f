"""Metrics, the log, the tokenizer's routes and the page's files."""

from dataclasses import replace

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from canter.api.options import Options
from tests.server.harness import BODIES, Scripted, running, wait_until


def test_metrics_count_what_was_served():
    with running(Scripted()) as address, httpx.Client(base_url=address) as client:
        client.post("/v1/completions", json={"prompt": "Four"})
        client.get("/v1/models/a-name-of-the-clients")
        text = client.get("/metrics").text
    samples = {
        sample.name: sample.value for family in text_string_to_metric_families(text) for sample in family.samples
    }
    expected = {
        "prompt_tokens_total": 4,
        "cached_tokens_total": 2,
        "completion_tokens_total": 11,
        "accepted_guesses_total": 5,
        "time_to_first_token_seconds_count": 1,
        "tokens_per_second_sum": 100,
        "sequences_waiting": 0,
    }
    assert {name: samples[f"canter_{name}"] for name in expected} == expected
    assert 'canter_requests_total{route="/v1/completions",status="200"} 1.0' in text
    assert "a-name-of-the-clients" not in text


def test_a_request_is_one_log_line_without_its_text(http, caplog):
    caplog.set_level("INFO", "canter.server")
    http.post("/v1/completions?private", json={"prompt": "private"})
    http.get("/two%0Alines")
    wait_until(lambda: "lines" in caplog.text)
    first, second = [record.getMessage() for record in caplog.records if record.name == "canter.server"][-2:]
    assert first.startswith("POST /v1/completions 200 ") and " prompt=7 cached=2 completion=11 " in first
    assert "private" not in first and "Hello" not in first
    assert second.startswith("GET /two%0Alines 404 ")


def test_tokenize_and_detokenize_take_llama_cpps_bodies(http):
    assert http.post("/tokenize", json={"content": "é", "add_special": True}).json() == {"tokens": [1, 195, 169]}
    assert http.post("/detokenize", json={"tokens": [195, 169]}).json() == {"content": "é"}
    pieces = http.post("/tokenize", json={"content": "aé", "with_pieces": True}).json()["tokens"]
    assert pieces[:2] == [{"id": 97, "piece": "a"}, {"id": 195, "piece": [195]}]


def test_the_servers_defaults_fill_what_a_request_leaves_unset():
    backend = Scripted()
    with running(
        backend, defaults=Options(temperature=0.5, top_k=3, ignore_eos=True, regex="a+", max_tokens=9)
    ) as address:
        httpx.post(f"{address}/v1/responses", json={"input": "Hi", "temperature": 0})
        httpx.post(f"{address}/v1/completions", json={"prompt": "Hi", "json_schema": {}, "ignore_eos": False})
    assert [request.options for request in backend.requests] == [
        Options(temperature=0, top_k=3, ignore_eos=True, regex="a+", max_tokens=9),
        Options(temperature=0.5, top_k=3, ignore_eos=False, json_schema={}, max_tokens=9),
    ]


@pytest.mark.parametrize("path", [path for path in BODIES if path != "/v1/messages"])
def test_logprobs_may_be_a_count_as_in_python(http, backend, path):
    assert "top_logprobs" in http.post(path, json=BODIES[path] | {"logprobs": 2}).text
    assert backend.requests[0].options.get("logprobs") == 2


def test_any_name_finds_the_model(http):
    assert http.get("/v1/models").json()["data"][0]["id"] == "scripted"
    assert http.get("/v1/models/owner/name:Q4_0").json()["context_length"] == 4096


def test_a_model_whose_files_name_is_not_unicode_is_listed_and_answers():
    backend = Scripted()
    backend.info = replace(backend.info, name="caf\udce9")
    with running(backend) as address, httpx.Client(base_url=address) as http:
        replies = [http.get(path) for path in ("/v1/models", "/api/tags", "/api/ps", "/v1/models/any")]
        replies += [http.post(path, json=body) for path, body in {"/api/show": {}, **BODIES}.items()]
    assert all('"caf?"' in reply.text for reply in replies)


@pytest.mark.parametrize(("path", "kind"), [("/", "text/html"), ("/page/main.js", "text/javascript")])
def test_the_page_may_load_only_its_own_files(http, path, kind):
    headers = http.get(path).headers
    assert headers["content-type"].startswith(kind)
    assert headers["content-security-policy"].startswith("default-src 'self';")
    assert headers["x-content-type-options"] == "nosniff"


@pytest.mark.parametrize("name", ["missing.js", "..%2Fapp.py", "%00"])
def test_only_the_pages_files_are_served(http, name):
    assert http.get(f"/page/{name}").status_code == 404
