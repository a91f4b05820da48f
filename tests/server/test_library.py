"""Several models in one server."""

# ruff: noqa: F811 (fixtures are imported)

import json
import math
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime

import httpx
import ollama
import pytest

import canter
from canter.api.catalog import Catalog, ModelOffer
from canter.server.durations import seconds_in
from canter.server.library import Library
from tests.checkpoint.ollama_store import add_model, everything_in, store  # noqa: F401
from tests.checkpoint.test_hub import hub  # noqa: F401
from tests.server.harness import BODIES, Scripted, running, say, wait_until
from tests.tiny import GGUFS, HERE, encoders


class ScriptedCatalog(Catalog):
    """Each model answers with its own name. There is room for `room` of them."""

    def __init__(self, names="abc", room=3):
        super().__init__([ModelOffer(name, name) for name in names], {})
        self.room, self.open, self.loads, self.gates, self.broken = room, {}, [], {}, set()

    @contextmanager
    def taking_turns(self, make_room):
        self.make_room = make_room
        yield

    def describe(self, offer, *, dialogue):
        return replace(Scripted.info, name=offer.name)

    def load(self, offer):
        self.loads.append(name := offer.name)
        assert name not in self.gates or self.gates[name].wait(20)
        if name in self.broken:
            raise canter.ModelError(f"{name} is damaged")
        while len(self.open) >= self.room:
            assert self.make_room()
        backend = self.open[name] = Scripted([say(name)])
        backend.info = self.describe(offer, dialogue=True)

        def close():
            assert not self.open.pop(name).active

        backend.close = close
        return backend


@contextmanager
def serving(catalog, keep_alive=math.inf, **settings):
    with (
        Library(catalog, keep_alive).open() as library,
        running(library, **settings) as address,
        httpx.Client(base_url=address, trust_env=False, timeout=60) as http,
    ):
        yield http


def ask(http, model, **fields):
    return http.post("/api/generate", json={"model": model, "prompt": "Hi", "stream": False} | fields)


def loaded(http):
    return sorted(model["name"] for model in http.get("/api/ps").json()["models"])


def test_a_name_picks_its_model_in_every_dialect_and_listings_load_nothing(caplog):
    caplog.set_level("INFO", "canter.server")
    with serving(catalog := ScriptedCatalog()) as http:
        assert [model["model"] for model in http.get("/api/tags").json()["models"]] == ["a", "b", "c"]
        assert http.post("/api/show", json={"name": "c"}).json()["capabilities"] and catalog.loads == []
        for path, body in BODIES.items():
            assert http.post(path, json=body | {"model": "B:latest"}).json()["model"] == "b"
            for name, status in (("d", 404), (str(GGUFS["llama"]), 404), ("owner/name", 404), ("", 400)):
                reply = http.post(path, json=body | {"model": name})
                assert reply.status_code == status and "a, b, c" in reply.text
        statuses = [model["status"]["value"] for model in http.get("/v1/models").json()["data"]]
        assert statuses == ["unloaded", "loaded", "unloaded"] and catalog.loads == ["b"]
        metrics = http.get("/metrics").text
    assert 'canter_completion_tokens_total{model="b"} 6.0' in metrics
    assert 'canter_sequences_running{model="b"} 0.0' in metrics and " model=b prompt=" in caplog.text


def test_one_model_answers_any_name_under_its_own(http):
    for path, body in BODIES.items():
        assert http.post(path, json=body | {"model": "gpt-5", "keep_alive": 0}).json()["model"] == "scripted"
    assert http.post("/api/pull", json={"model": "gpt-oss:20b"}).json() == {"status": "success"}
    assert http.request("DELETE", "/api/delete", json={"model": "scripted"}).status_code == 403


def test_an_idle_model_leaves_after_its_keep_alive():
    with serving(catalog := ScriptedCatalog(), keep_alive=0.02) as http:
        for name, keep_alive in (("a", -1), ("b", "1h"), ("c", None)):
            ask(http, name, keep_alive=keep_alive)
        wait_until(lambda: loaded(http) == ["a", "b"])
        client = ollama.Client(str(http.base_url))
        left = [(model.expires_at - datetime.now(UTC)).total_seconds() for model in client.ps().models]
        assert left[0] > 1e9 and 3500 < left[1] <= 3600
        assert [client.generate(name, keep_alive=0).done_reason for name in "ac"] == ["unload"] * 2
        assert list(catalog.open) == ["b"] and catalog.loads == ["a", "b", "c"]
        assert client.chat("a", keep_alive="1m").done_reason == "load" and loaded(http) == ["a", "b"]
        assert "keep_alive" in ask(http, "a", keep_alive="soon").json()["error"]


@pytest.mark.parametrize(
    ("given", "seconds"),
    [(0, 0), ("0", 0), ("90", 90), (1.5, 1.5), ("1h30m", 5400), ("250ms", 0.25), ("-1m", math.inf), (1e300, math.inf)],
)
def test_durations_are_ollamas(given, seconds):
    assert seconds_in(given) == seconds


def test_the_least_recently_used_model_makes_room():
    with serving(ScriptedCatalog(room=2)) as http:
        assert [ask(http, name).json()["response"] for name in "abac"] == list("abac")
        assert loaded(http) == ["a", "c"]


def test_a_model_in_use_is_waited_for_even_when_it_is_asked_to_leave():
    with serving(catalog := ScriptedCatalog(room=1)) as http, ThreadPoolExecutor() as pool:
        ask(http, "a")
        catalog.open["a"].script = [say("slow"), 0.3, say("ly")]
        slow = pool.submit(ask, http, "a")
        wait_until(lambda: catalog.open["a"].active)
        ask(http, "a", prompt="", keep_alive=0)
        assert ask(http, "b").json()["response"] == "b" and slow.result().json()["response"] == "slowly"


def test_a_load_stalls_no_other_model_and_its_failure_fails_only_its_requests():
    catalog = ScriptedCatalog()
    catalog.gates["a"], catalog.broken = threading.Event(), {"a"}
    with serving(catalog) as http, ThreadPoolExecutor() as pool:
        waiting = pool.submit(ask, http, "a")
        wait_until(lambda: catalog.loads)
        assert ask(http, "b").json()["response"] == "b" and not waiting.done()
        catalog.gates["a"].set()
        assert (waiting.result().status_code, waiting.result().json()) == (500, {"error": "a is damaged"})
        assert loaded(http) == ["b"]
        catalog.broken.clear()
        assert ask(http, "a").json()["response"] == "a"


def test_a_request_fails_for_lack_of_memory_only_once_the_other_models_have_left():
    with serving(catalog := ScriptedCatalog()) as http:
        ask(http, "a"), ask(http, "b")
        catalog.open["a"].script = [canter.ResourceError("too little memory")]
        assert ask(http, "a").status_code == 503 and loaded(http) == ["a"]
        assert len(catalog.open["a"].requests) == 2


def test_clients_that_switch_among_three_models_with_room_for_two_get_what_they_would_alone():
    options = {"max_tokens": 24, "ignore_eos": True, "temperature": 1}
    paths = {name: str(GGUFS[name]) for name in ("llama", "qwen3", "qwen2")}
    expected, load = {}, {"threads": 1, "context": 64, "lookahead": "off"}
    weights, caches = [], []
    for name, path in paths.items():
        with canter.load(path, **load) as llm:
            expected[name] = [llm.generate("Hi", seed=seed, **options).text for seed in range(32)]
            weights.append(llm.info.weight_bytes)
            caches.append(llm.engine._cache.account.usual_bytes)
    memory = sum(sorted(weights)[1:]) + max(caches) * 3 // 2 + 2
    assert memory < sum(weights) + min(caches)
    catalog = Catalog([ModelOffer(*pair) for pair in paths.items()], load | {"memory": memory})
    with serving(catalog) as http, ThreadPoolExecutor(32) as pool:

        def client(seed):
            for name in random.Random(seed).choices(list(paths), k=3):
                assert ask(http, name, raw=True, seed=seed, **options).json().get("response") == expected[name][seed]

        list(pool.map(client, range(32)))
        for name in paths:
            ask(http, name, prompt="")
        assert loaded(http) == ["qwen2", "qwen3"]


def test_an_answer_that_outgrows_the_room_which_another_model_leaves_goes_on(monkeypatch):
    monkeypatch.setattr("canter.engine.settings._USUAL_TOKENS", 32)
    path, load = str(GGUFS["llama"]), {"threads": 1, "lookahead": "off"}
    options = {"max_tokens": 400, "ignore_eos": True, "seed": 1}
    with canter.load(path, **load) as llm:
        text, memory = llm.generate("Hi", **options).text, llm.info.weight_bytes * 2 + 100_000
    with serving(Catalog([ModelOffer("a", path), ModelOffer("b", path)], load | {"memory": memory})) as http:
        ask(http, "a", prompt=""), ask(http, "b", prompt="")
        assert loaded(http) == ["a", "b"]
        lines = ask(http, "b", raw=True, stream=True, **options).text.split("\n")
        assert "".join(json.loads(line)["response"] for line in lines[:-1]) == text and loaded(http) == ["b"]


@pytest.mark.parametrize("others", [[], ["qwen3"]])
def test_the_first_models_adapters_are_offered_under_their_names(others):
    load = {"threads": 1, "adapters": {"tuned": HERE.with_name("tiny-adapters") / "llama"}}
    options = {"max_tokens": 12, "temperature": 0}
    with canter.load(GGUFS["llama"], **load) as llm:
        expected = [llm.generate("Hi", adapter=adapter, **options).text for adapter in (None, "tuned")]
        catalog = Catalog([ModelOffer(name, str(GGUFS[name])) for name in ("llama", *others)], load)
        with serving(catalog) if others else running(llm) as server, httpx.Client() as http:
            http.base_url = server.base_url if others else server
            names = [model["id"] for model in http.get("/v1/models").json()["data"]]
            assert (
                names[1:] == ["tuned", *others] == [each["name"] for each in http.get("/api/tags").json()["models"]][1:]
            )
            replies = [ask(http, name, raw=True, **options).json() for name in names]
            assert [reply["model"] for reply in replies] == names
            assert [reply["response"] for reply in replies[:2]] == expected and len(set(expected)) == 2
            assert ask(http, "tuned", adapter="other").status_code == 400


def test_an_embedder_is_described_unloaded_and_runs_beside_a_chat_model():
    offers = [ModelOffer("chat", str(GGUFS["llama"])), ModelOffer("embedder", str(encoders.model("bert")))]
    with serving(Catalog(offers, {"threads": 1})) as http:
        client = ollama.Client(str(http.base_url))
        assert client.show("embedder").capabilities == ["embedding"] and loaded(http) == []
        assert client.generate("chat", "Hi", options={"num_predict": 1}).done
        assert client.embed("embedder:latest", "Hi").model == "embedder" and loaded(http) == ["chat", "embedder"]
        client.embed("embedder", "Hi", keep_alive=0)
        wait_until(lambda: loaded(http) == ["chat"])


def test_a_model_that_could_never_fit_unloads_no_other():
    offers = [ModelOffer("small", str(GGUFS["qwen3"])), ModelOffer("large", str(GGUFS["glm-flash"]))]
    with serving(Catalog(offers, {"threads": 1, "context": 32, "memory": 160_000})) as http:
        assert [ask(http, name, prompt="").status_code for name in ("small", "large")] == [200, 503]
        assert loaded(http) == ["small"]


def test_ollamas_client_manages_the_cache_and_only_reads_ollamas_store(hub, store):
    add_model(store, "registry.ollama.ai/library/tiny/1b", model=GGUFS["llama"].read_bytes())
    add_model(store, "registry.ollama.ai/library/broken/1b", model=b"no")
    before = everything_in(store)
    with serving(Catalog([], {"threads": 1}), manage=True) as http:
        client = ollama.Client(str(http.base_url))
        *_, last_bytes, end = client.pull("hf.co/a/many:q4_k_m", stream=True)
        assert last_bytes.completed == last_bytes.total == GGUFS["llama"].stat().st_size and end.status == "success"
        assert client.pull("a/sharded").status == "success"
        assert sorted(model.model for model in client.list().models) == ["a/many:Q4_K_M", "a/sharded", "tiny:1b"]
        hub.requests.clear()
        assert client.show("tiny:1b").template and client.ps().models == []
        assert client.generate("hf.co/a/many", "Hi", options={"num_predict": 2}).model == "a/many:Q4_K_M"
        assert client.delete("a/many:Q4_K_M").status == "success"
        assert client.ps().models == [] and len(client.list().models) == 2 and hub.requests == []
        for call, name, status in (
            (client.delete, "a/many:Q4_K_M", 404),
            (client.delete, "tiny:1b", 403),
            (client.pull, "a/missing", 400),
            (client.pull, "llama3.2", 404),
            (client.pull, str(GGUFS["llama"]), 404),
            (client.generate, "broken:1b", 500),
        ):
            with pytest.raises(ollama.ResponseError) as refusal:
                call(name)
            assert refusal.value.status_code == status
        with pytest.raises(ollama.ResponseError, match="no such model"):
            list(client.pull("a/missing", stream=True))
    assert everything_in(store) == before


def test_without_manage_no_request_reaches_the_hub_or_deletes(hub, store):
    Catalog([], {}).pull("a/one", lambda *_: None)
    hub.requests.clear()
    with serving(Catalog([ModelOffer("gone", "a/sharded"), ModelOffer("one", "a/one")], {})) as http:
        assert [http.post("/api/pull", json={"model": name}).status_code for name in ("a/many", "one")] == [403, 200]
        assert http.request("DELETE", "/api/delete", json={"model": "one"}).status_code == 403
        assert ask(http, "a/many").status_code == 404 and "canter pull" in ask(http, "gone").text
    assert hub.requests == []


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([GGUFS["llama"], GGUFS["qwen3"]], "two models are called model"),
        ([f"a={GGUFS['llama']}", "b=missing.gguf"], "missing.gguf"),
        (["a", "b", "--replicas", 2], "one model"),
        (["--draft", "c"], "first model"),
        (["a", "--keep-alive", "soon"], "--keep-alive"),
        (["=a"], "NAME=MODEL"),
    ],
)
def test_mistakes_are_reported_before_the_port_opens(arguments, words):
    from typer.testing import CliRunner

    from canter.cli.app import app

    assert words in str(CliRunner().invoke(app, ["serve", "--port", "0", *map(str, arguments)]).exception)


@pytest.mark.slow
@pytest.mark.parametrize("names", [["one"], ["one", "two"]])
def test_the_command_loads_unloads_and_stops_cleanly(names):
    command = [
        sys.executable,
        "-m",
        "canter.cli",
        "serve",
        "--port",
        "0",
        *(f"{name}={GGUFS['llama']}" for name in names),
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            client = ollama.Client(process.stderr.readline().split()[-1])
            for _ in range(2):
                assert client.generate("one", "Hi", options={"num_predict": 2}).model == "one"
                assert [model.name for model in client.ps().models] == ["one"]
                client.generate("one", keep_alive=0)
                assert client.ps().models == []
            client.generate(names[-1])
        finally:
            process.terminate()
        assert process.wait(30) == 0 and "Traceback" not in process.stderr.read()
