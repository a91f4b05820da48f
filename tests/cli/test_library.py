"""`pull`, `list` and `rm`, against a hub on the loopback address."""

# ruff: noqa: F811 (fixtures are imported)

import json
from pathlib import Path

import pytest
from huggingface_hub import constants

from canter.api.catalog import Catalog
from canter.models import open_model, own_head
from tests.checkpoint.ollama_store import add_model, everything_in, store  # noqa: F401
from tests.checkpoint.test_hub import hub  # noqa: F401
from tests.tiny import GGUFS, HERE

WEIGHTS = GGUFS["llama"].read_bytes()


@pytest.fixture
def cache(hub, store):
    hub.repositories["a/two"] = {"x-Q4_0.gguf": WEIGHTS, "x-Q8_0.gguf": GGUFS["qwen3"].read_bytes()}
    return Path(constants.HF_HUB_CACHE)


def listed(canter_command):
    return {model["name"]: model for model in json.loads(canter_command("list", "--json").out)}


def test_list_shows_both_stores_with_sizes_and_whether_each_runs(cache, store, hub, canter_command):
    assert "no models" in canter_command("list").err
    for name in ("a/sharded", "hf.co/a/one:latest", "a/two:q4_0"):
        assert canter_command("pull", name).status == 0
    add_model(store, "registry.ollama.ai/library/broken/1b", model=b"not a model")
    hub.requests.clear()
    models = listed(canter_command)
    assert {name: model["runs"] for name, model in models.items()} == {
        "a/one": True,
        "a/sharded": True,
        "a/two:Q4_0": True,
        "broken:1b": False,
    }
    assert models["a/one"]["bytes"] == len(WEIGHTS) and hub.requests == []
    table = canter_command("list", "--memory", "1kB").out.splitlines()
    assert table[0].startswith("NAME") and "no: the weights need" in table[1] and "not a GGUF" in table[4]


def test_a_pull_fetches_the_draft_head_of_a_model_that_is_cached_already(cache, hub, canter_command):
    hub.repositories["a/headed"] = {"Q8_0/qwen35-Q8_0.gguf": GGUFS["qwen35"].read_bytes()}
    open_model("a/headed")
    hub.repositories["a/headed"]["mtp-qwen35.gguf"] = (HERE.with_name("tiny-heads") / "mtp-qwen35.gguf").read_bytes()
    assert canter_command("pull", "a/headed").status == 0
    [offer] = Catalog([], {}).offers()
    assert own_head(open_model("a/headed")) and own_head(open_model(offer.path()))


def test_pull_takes_only_hub_ids(cache, canter_command):
    assert "not a hub id" in canter_command("pull", GGUFS["llama"]).err


def test_rm_says_what_it_will_delete_and_asks(cache, canter_command):
    canter_command("pull", "a/one")
    canter_command("pull", "a/sharded")  # of the same commit
    for answer in (b"", b"n\n", b"\n"):
        result = canter_command("rm", "a/one", piped=answer)
        assert result.status == 1 and "models--a--one" in result.err and "118.8 kB" in result.err
    assert list(listed(canter_command)) == ["a/one", "a/sharded"]
    assert canter_command("rm", "a/one", piped=b"y\n").status == 0
    assert list(listed(canter_command)) == ["a/sharded"] and not (cache / "models--a--one").exists()


def test_rm_of_one_gguf_keeps_the_others_and_any_blob_that_they_share(cache, canter_command):
    for name in ("a/two:Q4_0", "a/two:Q8_0", "a/many:F16", "a/many:BF16"):
        canter_command("pull", name)
    for name in ("a/two:Q4_0", "a/many:F16"):
        assert canter_command("rm", name, "--yes").status == 0
    assert {name: model["runs"] for name, model in listed(canter_command).items()} == {
        "a/many:BF16": True,
        "a/two:Q8_0": True,
    }
    assert len(list(cache.glob("models--a--two/blobs/*"))) == 1
    assert "a/two:Q8_0" in canter_command("rm", "a/two:Q4_0", "--yes").err
    canter_command("rm", "a/two:Q8_0", "--yes")
    assert not (cache / "models--a--two").exists()


def test_rm_deletes_nothing_outside_the_cache(cache, store, tmp_path, canter_command):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "mine.gguf").write_bytes(WEIGHTS)
    add_model(store, "registry.ollama.ai/library/tiny/latest", model=WEIGHTS)
    snapshot = Path(canter_command("pull", "a/two:Q8_0").out.strip()).parent
    (snapshot / "x-Q5_0.gguf").symlink_to(outside / "mine.gguf")
    (snapshot / "linked").symlink_to(outside)
    (cache / "models--a--linked").symlink_to(outside)
    before = everything_in(outside), everything_in(store)
    for name, words in (("tiny", "ollama rm"), (outside, "is a path"), ("a/linked", "outside"), ("a/..", "hub id")):
        result = canter_command("rm", name, "--yes")
        assert result.status == 1 and words in result.err
    assert [canter_command("rm", name, "--yes").status for name in ("a/two:Q5_0", "a/two")] == [0, 0]
    assert (everything_in(outside), everything_in(store)) == before
