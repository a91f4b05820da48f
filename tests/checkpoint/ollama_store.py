"""A store as Ollama lays it out."""

import hashlib
import json

import pytest


@pytest.fixture
def store(tmp_path, monkeypatch):
    folder = tmp_path / "ollama"
    (folder / "blobs").mkdir(parents=True)
    monkeypatch.setenv("OLLAMA_MODELS", str(folder))
    return folder


def add_model(store, place, **layers):
    """`place` is its manifest's, such as registry.ollama.ai/library/tiny/latest. A layer is bytes, or else JSON."""
    listed = []
    for kind, value in layers.items():
        data = value if isinstance(value, bytes) else json.dumps(value).encode()
        digest = hashlib.sha256(data).hexdigest()
        (store / "blobs" / f"sha256-{digest}").write_bytes(data)
        media_type = f"application/vnd.ollama.image.{kind}"
        listed.append({"mediaType": media_type, "digest": f"sha256:{digest}", "size": len(data)})
    manifest = store / "manifests" / place
    manifest.parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": listed}))
    return manifest


def everything_in(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}
