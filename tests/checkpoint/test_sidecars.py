"""A draft head in a file of its own: beside a local GGUF, or in its repository on a hub on the loopback address."""

import shutil

import pytest

from canter.checkpoint.hub.sidecars import choose_sidecar
from canter.errors import ModelError
from canter.models import Head, Model, open_draft, open_model, own_head
from tests.checkpoint import test_hub
from tests.models.guessing import changed_gguf
from tests.tiny import GGUFS, MODELS
from tests.tiny.heads import HEADS

hub = test_hub.hub
SIDECAR = HEADS / "mtp-qwen35.gguf"
HEAD_FILES = [f"MTP/mtp-Big-9B-{format}.gguf" for format in ("BF16", "Q2_K", "Q4_0", "Q8_0")]


@pytest.fixture
def headless(tmp_path):
    (tmp_path / "models").mkdir()
    return changed_gguf(tmp_path / "models" / "tiny-Q8_0.gguf", HEADS / "qwen35" / "model.gguf", without=r"^blk\.2\.")


@pytest.fixture
def repository(hub, headless):
    heads = {f"MTP/mtp-tiny-{format}.gguf": SIDECAR.read_bytes() for format in ("BF16", "Q4_0", "Q8_0")}
    hub.repositories["a/headed"] = heads | {headless.name: headless.read_bytes()}
    return hub.repositories["a/headed"]


@pytest.mark.parametrize(
    ("model", "others", "chosen"),
    [
        ("Big-9B-Q8_0.gguf", HEAD_FILES, "MTP/mtp-Big-9B-Q8_0.gguf"),
        ("Big-9B-UD-Q2_K-00001-of-00002.gguf", HEAD_FILES, "MTP/mtp-Big-9B-Q2_K.gguf"),
        ("Big-9B-UD-IQ3_XXS.gguf", HEAD_FILES, "MTP/mtp-Big-9B-Q4_0.gguf"),
        ("Big-9B-Q4_0.gguf", ["mtp-Big-9B-F16.gguf", "mtp-Big-9B.gguf"], "mtp-Big-9B.gguf"),
        ("Big-9B.Q4_0.gguf", ["mtp-Big-27B-Q4_0.gguf", "mtp-Big-9B-Q8_0.gguf"], "mtp-Big-9B-Q8_0.gguf"),
        ("Big-9B-Q4_0.gguf", ["mtp-Big-27B-Q4_0.gguf", "Big-27B-Q8_0.gguf"], None),
        (
            "model.gguf",
            ["mtp-head-00002-of-00002.gguf", "mtp-head-00001-of-00002.gguf"],
            "mtp-head-00001-of-00002.gguf",
        ),
        ("model.gguf", ["eagle3-model.gguf", "mmproj-F16.gguf", "model-MTP-Q8_0.gguf", "mtp-notes.txt"], None),
    ],
)
def test_which_sidecar_is_chosen(model, others, chosen):
    assert choose_sidecar([model, *others], model) == chosen


@pytest.mark.parametrize("place", ["mtp-tiny.gguf", "MTP/mtp-tiny.gguf"])
def test_a_sidecar_beside_a_local_file(headless, place):
    assert own_head(open_model(headless)) is None
    (headless.parent / "MTP").mkdir()
    shutil.copy(SIDECAR, headless.parent / place)
    model = open_model(headless)
    head = own_head(model)
    assert head.name == "mtp-tiny" and head.weights["output.weight"] is model.weights["token_embd.weight"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [(SIDECAR.read_bytes()[:-999], "cut off"), (GGUFS["llama"].read_bytes(), "mtp-tiny is not a draft head for")],
    ids=["cut off", "a model"],
)
def test_a_bad_sidecar_is_named_and_spares_its_model(headless, data, cause):
    headless.with_name("mtp-tiny.gguf").write_bytes(data)
    model = open_model(headless)
    with pytest.raises(ModelError, match=cause):
        own_head(model)


def test_a_sidecar_comes_from_its_models_commit_and_then_from_the_cache(hub, repository):
    model = open_model("a/headed")
    assert hub.fetched == {"tiny-Q8_0.gguf"}
    hub.requests.clear()
    assert own_head(model).name == "mtp-tiny-Q8_0"
    assert set(hub.requests) == {f"/a/headed/resolve/{test_hub.COMMIT}/MTP/mtp-tiny-Q8_0.gguf"}
    hub.requests.clear()
    assert own_head(open_model("a/headed")).name == "mtp-tiny-Q8_0"
    assert hub.requests == []


def test_a_cached_model_asks_for_no_sidecar_but_takes_one_that_was_named(hub, repository):
    open_model("a/headed")
    hub.requests.clear()
    model = open_model("a/headed")
    assert own_head(model) is None and hub.requests == []
    assert isinstance(open_draft("a/headed:MTP/mtp-tiny-Q4_0.gguf", model), Head)
    assert own_head(open_model("a/headed")).name == "mtp-tiny-Q4_0"


def test_a_model_that_holds_its_head_fetches_no_sidecar(hub, repository):
    repository["tiny-Q8_0.gguf"] = (HEADS / "qwen35" / "model.gguf").read_bytes()
    assert own_head(open_model("a/headed")) and hub.fetched == {"tiny-Q8_0.gguf"}


def test_a_sidecar_that_the_hub_refuses_is_named(hub, repository):
    model = open_model("a/headed")
    hub.refusal = 404
    with pytest.raises(ModelError, match=r"404 .* a/headed:MTP/mtp-tiny-Q8_0\.gguf"):
        own_head(model)


def test_a_heads_repository_needs_no_tokenizer(hub):
    hub.repositories["a/eagle"] = test_hub.contents(HEADS / "speculators")
    model = open_model(HEADS / "qwen3.gguf")
    assert open_draft("a/eagle", model).name == "a/eagle"
    assert hub.fetched == {"config.json", "model.safetensors"}
    hub.requests.clear()
    assert isinstance(open_draft("a/eagle", model), Head) and hub.requests == []


def test_a_draft_model_comes_with_its_tokenizer(hub):
    assert isinstance(open_draft("a/sharded", open_model(MODELS["llama"])), Model)
    assert "tokenizer.json" in hub.fetched


def test_a_repository_of_sidecars_lists_them(hub, repository):
    del repository["tiny-Q8_0.gguf"]
    with pytest.raises(ModelError, match=r"no whole model; name a file, as in a/headed:MTP/mtp-tiny-BF16\.gguf"):
        open_draft("a/headed", open_model(MODELS["qwen35"]))
