"""Whatever is wrong with a file, opening and tracing it either works or raises a CanterError."""

import contextlib
import json
import random

import pytest

from canter.checkpoint.gguf_file import read_gguf
from canter.errors import CanterError, ModelError
from canter.models import open_model, trace
from tests.checkpoint.editing import edit_header, edited_folder, edited_gguf
from tests.tiny import GGUFS, MODELS

ROUNDS = 50
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 269060552\n"
ODD_VALUES = [None, True, 0, -1, 1, 3, 2**31 - 1, 10**400, 0.5, 1e-300, 1e30, float("nan"), "", "yarn", [], [[]], {}]


def refused(model):
    with contextlib.suppress(CanterError):
        opened = open_model(model)
        trace(opened, opened.config.context)
        for weight in opened.weights.values():
            assert weight.read().shape == (weight.rows, weight.nbytes // weight.rows)
        return False
    return True


def spoil(draw, document):
    """Put an odd value somewhere in nested JSON."""
    key = draw.choice(list(document) if isinstance(document, dict) else range(len(document)))
    if isinstance(document[key], dict | list) and document[key] and draw.random() < 0.9:
        spoil(draw, document[key])
    else:
        document[key] = draw.choice(ODD_VALUES)


@pytest.mark.parametrize("file", ["model.gguf", "model.safetensors"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: LFS_POINTER, "Git LFS pointer"),
        (lambda data: b"\n<!DOCTYPE html>\n<html><title>404</title></html>", "HTML page"),
        (lambda data: b"", "empty"),
        (lambda data: data[:3], "cut off"),
        (lambda data: data[:500], "cut off"),
        (lambda data: data[:-40], "cut off"),
    ],
)
def test_a_failed_download_is_recognised(tmp_path, file, damage, message):
    path = edited_folder(tmp_path) / file
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ModelError, match=message):
        open_model(path if file == "model.gguf" else path.parent)


def test_a_file_cut_after_opening_is_an_error(tmp_path):
    path = edited_folder(tmp_path) / "model.gguf"
    weight = open_model(path).weights["blk.1.ffn_up.weight"]
    path.write_bytes(b"GGUF")
    with pytest.raises(ModelError, match="cut off"):
        weight.read()


@pytest.mark.parametrize(
    ("edit", "name", "key", "value"),
    [
        (edited_folder, "lfm2", "conv_L_cache", 20_000),
        (edited_folder, "recurrentgemma", "conv1d_width", 1),
        (edited_folder, "llama", "eos_token_id", [0] * 70_000),
        (edited_gguf, "qwen35", "qwen35.ssm.conv_kernel", 65),
        (edited_gguf, "llama", "llama.attention.head_count_kv", [2, 0]),
    ],
)
def test_a_setting_past_its_limit_is_named(tmp_path, edit, name, key, value):
    changes = {key: value} if edit is edited_folder else {"changes": {key: value}}
    with pytest.raises(ModelError, match=f"{key} in .* (must be|has more than)"):
        open_model(edit(tmp_path, name, **changes))


@pytest.mark.parametrize("changes", [{"rope_pattern": False}, {"sliding_window": 8}, {"head_count_kv": 0}])
def test_latent_attention_refuses_other_architectures_keys(tmp_path, changes):
    changes = {f"deepseek2.attention.{key}": value for key, value in changes.items()}
    assert refused(edited_gguf(tmp_path, "moonlight", changes))


@pytest.mark.parametrize("name", GGUFS)
def test_fuzzed_gguf_headers(tmp_path, name):
    draw, path, original = random.Random(name), tmp_path / "a.gguf", GGUFS[name].read_bytes()
    # The vocabulary is most of the header, and the least interesting part.
    places = [*range(original.index(b"tokenizer.ggml.tokens") + 80)]
    places += range(original.index(b"tokenizer.chat_template"), read_gguf(GGUFS[name]).data_start, 3)
    refusals = 0
    for _ in range(ROUNDS):
        data = bytearray(original)
        for place in draw.sample(places, draw.randint(1, 2)):
            data[place] = draw.choice([0, 1, 8, 9, 0x7F, 0xFF, draw.randrange(256)])
        path.write_bytes(data)
        refusals += refused(path)
    assert 0 < refusals < ROUNDS


@pytest.mark.parametrize("name", MODELS)
def test_fuzzed_configs(tmp_path, name):
    draw, folder, refusals = random.Random(name), edited_folder(tmp_path, name), 0
    for _ in range(ROUNDS):
        config = json.loads((MODELS[name] / draw.choice(["config.json", "config.transformers5.json"])).read_text())
        spoil(draw, config)
        (folder / "config.json").write_text(json.dumps(config))
        refusals += refused(folder)
    assert 0 < refusals < ROUNDS


@pytest.mark.parametrize("name", ["gpt2", "recurrentgemma"])
def test_fuzzed_safetensors_headers(tmp_path, name):
    draw, path, refusals = random.Random(name), edited_folder(tmp_path, name) / "model.safetensors", 0
    for _ in range(ROUNDS):
        path.write_bytes((MODELS[name] / "model.safetensors").read_bytes())
        edit_header(path, lambda header: spoil(draw, header))
        refusals += refused(path.parent)
    assert refusals > ROUNDS // 2
