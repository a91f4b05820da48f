"""The real huggingface_hub client, against a hub on the loopback address."""

import errno
import hashlib
import json
import os
import re
import subprocess
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
from huggingface_hub import constants, hf_api, hf_hub_download

from canter.checkpoint import open_text
from canter.checkpoint.adapters import open_adapter
from canter.checkpoint.hub.names import matching_ggufs
from canter.errors import ModelError, UnsupportedError
from canter.models import open_model
from tests.checkpoint.editing import edited_gguf
from tests.tiny import GGUFS, HERE, MODELS

COMMIT = "c0ffee" * 6 + "abcd"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        owner, name, action, *rest = [*path.removeprefix("/api/models")[1:].split("/"), ""]
        files, file = hub.repositories.get(f"{owner}/{name}"), "/".join(rest[1:-1])
        if name.isdigit() or (action == "resolve" and hub.refusal):
            self.reply(hub.refusal or int(name), message=hub.reason)
        elif files is None:
            self.reply(401, code="RepoNotFound")
        elif action != "resolve":
            listing = {"id": f"{owner}/{name}", "sha": hub.commit, "siblings": [{"rfilename": key} for key in files]}
            self.reply(200, json.dumps(listing).encode())
        elif name == "gated":
            self.reply(403, code="GatedRepo")
        elif file not in files:
            self.reply(404, code="EntryNotFound")
        elif hub.ranges and (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            self.reply(206, files[file][int(wanted[1]) : int(wanted[2]) + 1])
        else:
            hub.fetched.add(file)
            self.reply(200, files[file], sent=hub.cut_at)

    do_HEAD = do_GET

    def reply(self, status, body=b"", code="", sent=None, message=""):
        self.send_response(status)
        headers = {"X-Repo-Commit": self.server.commit, "ETag": hashlib.sha256(body).hexdigest()}
        headers |= {"X-Error-Code": code, "X-Error-Message": message}
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # a reader of headers hangs up
                self.wfile.write(body[:sent])

    def log_message(self, *_):
        pass


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.requests, server.fetched, server.cut_at = [], set(), None
    server.commit, server.ranges, server.refusal, server.reason = COMMIT, True, None, ""
    gguf = GGUFS["llama"].read_bytes()
    tags = ["Q4_K", "Q4_K_M", "IQ4_XS", "BF16", "F16"]
    server.repositories = {
        "a/sharded": contents(MODELS["mistral"]) | {"pytorch_model.bin": b"no", "modeling.py": b"no"},
        "a/gated": contents(MODELS["llama"]),
        "a/many": {f"tiny-{tag}.gguf": gguf for tag in tags} | {"mmproj-F16.gguf": b"no"},
        "a/one": {"tiny.gguf": gguf},
    }
    endpoint = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
    for key, value in {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, key, value)
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    yield server
    server.shutdown()
    server.server_close()


def test_only_the_needed_files_are_fetched(hub, capfd):
    opened = open_model("a/sharded")
    assert (opened.name, opened.config) == ("a/sharded", open_model(MODELS["mistral"]).config)
    weights = {path.name for path in MODELS["mistral"].glob("model*")}
    assert hub.fetched == weights | {"config.json", "tokenizer.json", "tokenizer_config.json"}
    assert capfd.readouterr() == ("", "")


def test_progress_goes_to_standard_error(hub, capfd, monkeypatch):
    monkeypatch.setenv("TQDM_POSITION", "-1")  # draw it though this is no terminal
    open_model("a/one", progress=True)
    output, errors = capfd.readouterr()
    assert output == "" and "tiny.gguf" in errors and "100%" in errors


@pytest.mark.parametrize("model", ["a/sharded", "a/many:Q4_K_M", "a/one"])
def test_a_cached_model_makes_no_request(hub, model):
    first = open_model(model)
    hub.requests.clear()
    assert open_model(model).config == first.config
    assert hub.requests == []


def test_a_cached_model_does_not_import_the_client(hub):
    open_model("a/sharded")
    code = "import sys, canter.models as m; m.open_model('a/sharded'); print(*sys.modules)"
    environment = os.environ | {"HF_HUB_CACHE": constants.HF_HUB_CACHE, "HF_HUB_OFFLINE": "1"}
    modules = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).split()
    assert not {"huggingface_hub.file_download", "gguf"} & set(modules)


def test_text_fetches_no_weights_and_an_unfinished_download_goes_on(hub):
    folder = open_text("a/sharded").folder
    assert not any(name.startswith("model") for name in hub.fetched)
    open_model("a/sharded")
    shard = sorted(folder.glob("*.safetensors"))[-1]
    shard.unlink()
    open_model("a/sharded")
    assert shard.exists()


def test_a_transfer_that_breaks_is_one_message_and_the_next_try_works(hub, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between the client's retries
    hub.cut_at = 1000
    with pytest.raises(ModelError, match="a/one"):
        open_model("a/one")
    hub.cut_at = None
    assert open_model("a/one").config == open_model(GGUFS["llama"]).config


@pytest.mark.parametrize("error", [RuntimeError("CAS service error"), OSError(errno.ENOSPC, "No space left")])
def test_a_failure_of_the_transport_or_the_disk_is_named(hub, monkeypatch, error):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", Mock(side_effect=error))
    with pytest.raises(ModelError, match=f"cannot download a/one to .*{error.args[-1]}"):
        open_model("a/one")


@pytest.mark.parametrize("site", ["https://huggingface.co/", "hf.co/"])
def test_an_id_may_be_pasted_with_its_site(hub, site):
    assert open_model(f"{site}a/many:F16").name == "a/many:F16"


@pytest.mark.parametrize("tag", ["Q4_K", "q4_k_m", "F16", "BF16", "IQ4_XS"])
def test_a_tag_picks_one_file(hub, tag):
    open_model(f"a/many:{tag}")
    assert hub.fetched == {f"tiny-{tag.upper()}.gguf"}


def test_a_tag_fetches_every_part(hub, tmp_path):
    (parts := tmp_path / "parts").mkdir()
    edited_gguf(parts, split_max_tensors=8)
    files = {f"Q8_0/{name}": data for name, data in contents(parts).items()}
    hub.repositories["a/many"] |= files
    assert len(open_model("a/many:Q8_0").weights) == 20
    assert hub.fetched == files.keys()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("a/many", "several GGUF files.*: BF16, F16, IQ4_XS, Q4_K, Q4_K_M$"),
        ("a/many:Q4_XS", "no GGUF file for Q4_XS.*: BF16, F16, IQ4_XS, Q4_K, Q4_K_M$"),
        ("a/sharded:Q4_0", "no GGUF files"),
        ("a/misspelt", "no such model: check the spelling"),
        ("a/gated", "is gated: accept its terms"),
        ("a/403", "answered 403 .*: check the spelling"),
        ("a/503", "answered 503 .*: try again later"),
    ],
)
def test_mistakes_are_explained(hub, model, message):
    with pytest.raises(ModelError, match=message):
        open_model(model)


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub):
    hub.repositories["a/sharded"]["config.json"] = b'{"model_type": "mamba"}'
    with pytest.raises(UnsupportedError, match="mamba"):
        open_model("a/sharded")
    assert not any(name.startswith("model") for name in hub.fetched)


def test_offline_mode_is_named(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match=r"cannot reach the hub.*HF_HUB_OFFLINE"):
        open_model("a/one")


def test_a_hub_that_hangs_up_is_named(hub, monkeypatch):
    monkeypatch.setattr(Handler, "do_GET", lambda self: None)
    with pytest.raises(ModelError, match="cannot reach the hub, and a/one is not in the cache"):
        open_model("a/one")


def test_a_tiktoken_file_stands_in_for_tokenizer_json(hub):
    files = contents(MODELS["moonlight"])
    del files["tokenizer.json"]
    hub.repositories["a/tiktoken"] = files | {"tiktoken.model": b"IQ== 0"}
    assert (open_model("a/tiktoken").text.folder / "tiktoken.model").read_bytes() == b"IQ== 0"
    hub.requests.clear()
    assert open_model("a/tiktoken").family.architecture == "deepseek2"
    assert not hub.requests


@pytest.mark.parametrize("draft", ["mtp-tiny", "dflash-tiny", "eagle3-tiny", "dspark-tiny", "MTP/tiny", "tiny-mtp"])
def test_a_draft_head_is_not_taken_for_the_model(draft):
    files = [f"{draft}-Q8_0.gguf", "tiny-Q8_0.gguf"]
    assert matching_ggufs(files, "Q8_0") == matching_ggufs(files, None) == ["tiny-Q8_0.gguf"]


def test_a_format_that_only_a_draft_head_has_is_not_offered(hub):
    hub.repositories["a/many"]["mtp-tiny-Q4_0.gguf"] = b"no"
    with pytest.raises(ModelError, match=r"no GGUF file for Q4_0.*: BF16, F16, IQ4_XS, Q4_K, Q4_K_M$"):
        open_model("a/many:Q4_0")


def test_a_model_may_have_its_draft_head_in_its_name():
    assert matching_ggufs(["tiny-MTP-Q8_0.gguf", "mtp-tiny-Q8_0.gguf"], "Q8_0") == ["tiny-MTP-Q8_0.gguf"]


@pytest.mark.parametrize("folder", ["", "split/"])
def test_a_whole_file_and_its_split_copy_are_one_model(hub, folder):
    hub.repositories["a/many"] |= {f"{folder}tiny-F16-0000{part}-of-00002.gguf": b"no" for part in (1, 2)}
    open_model("a/many:F16")
    assert hub.fetched == {"tiny-F16.gguf"}


@pytest.mark.parametrize("model", ["a/sharded", "a/one"])
def test_a_download_reads_one_revision(hub, model):
    open_model(model)
    assert {path.split("/")[4] for path in hub.requests if "/resolve/" in path} == {COMMIT}


def test_files_of_two_commits_both_start_offline(hub):
    open_model("a/many:F16")
    hub.commit = "b" * 40
    open_model("a/many:Q4_K")
    hub.requests.clear()
    assert open_model("a/many:F16").config == open_model("a/many:Q4_K").config
    assert hub.requests == []
    assert hub.commit in hf_hub_download("a/many", "tiny-Q4_K.gguf", local_files_only=True)


def test_another_branch_in_the_cache_is_not_the_model(hub):
    hf_hub_download("a/many", "tiny-F16.gguf", revision="early")
    hub.commit = "b" * 40
    open_model("a/many:Q4_K")
    hub.fetched.clear()
    open_model("a/many:F16")
    assert hub.fetched == {"tiny-F16.gguf"}


@pytest.mark.parametrize("has_template", [True, False])
def test_a_template_that_another_tool_left_behind_is_asked_for_once(hub, monkeypatch, has_template):
    files = hub.repositories["a/sharded"]
    files["tokenizer_config.json"] = b"{}"
    for name in files:
        hf_hub_download("a/sharded", name)
    files |= {"chat_template.jinja": b"words"} if has_template else {}

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    template = open_model("a/sharded").text.folder / "chat_template.jinja"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    open_model("a/sharded")
    assert template.exists() == has_template
    hub.requests.clear()
    open_model("a/sharded")
    assert hub.requests == []


def test_an_adapter_is_fetched_once_as_either_kind(hub):
    hub.repositories["a/tuned"] = contents(HERE.with_name("tiny-adapters") / "llama")
    for name in "a/tuned", "a/tuned:adapter":
        assert len(open_adapter(name).pairs) == 14
        hub.requests.clear()
        assert open_adapter(name).pairs and hub.requests == []
    assert hub.fetched == {"adapter_config.json", "adapter_model.safetensors", "adapter.gguf"}
    with pytest.raises(ModelError, match="a/one"):
        open_adapter("a/one")


@pytest.mark.parametrize("has_base", [True, False])
def test_a_repository_with_an_adapter_is_refused(hub, has_base):
    adapter = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"no"}
    hub.repositories["a/tuned"] = adapter | (contents(MODELS["llama"]) if has_base else {})
    hub.repositories["a/tuned"].pop("model.gguf", None)
    with pytest.raises(UnsupportedError, match="a/tuned holds an adapter"):
        open_model("a/tuned")
    assert not hub.fetched


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"extra": {"a": (np.zeros((1, 292), np.uint8), "Q8_K")}}, "format Q8_K"),
        ({"extra": {"a": (np.zeros((1, 292), np.uint8), "Q8_K")}, "split_max_tensors": 8}, "format Q8_K"),
        ({"changes": {"general.architecture": "mamba", "general.description": "long" * 100_000}}, "'mamba'"),
        ({"changes": {"llama.expert_count": 8}}, "expert_count = 8"),
    ],
)
def test_a_gguf_is_refused_from_its_header(hub, tmp_path, edit, message, ranges):
    (folder := tmp_path / "files").mkdir()
    edited_gguf(folder, **edit)
    hub.repositories["a/odd"], hub.ranges = contents(folder), ranges
    with pytest.raises(UnsupportedError, match=message):
        open_model("a/odd")
    assert not (tmp_path / "cache" / "models--a--odd").exists()
    assert not (ranges and hub.fetched)


@pytest.mark.parametrize("status", [402, 429])
@pytest.mark.parametrize("model", ["a/{}", "a/one", "a/sharded"])
def test_a_refusal_gives_the_hubs_own_reason(hub, monkeypatch, model, status):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between the client's retries
    hub.refusal, hub.reason = status, "The owner is over a quota"
    with pytest.raises(ModelError, match=rf"answered {status} \(The owner is over a quota\)") as caught:
        open_model(model.format(status))
    assert "try again later" not in str(caught.value)
