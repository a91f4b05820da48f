import io
import json
from pathlib import Path

import numpy as np
import pytest

import canter
from canter.cli import perplexity
from canter.graph import reference
from canter.models import open_model, trace
from tests.checkpoint.editing import edited_gguf
from tests.text.vocabularies import byte_level, sentence_piece
from tests.tiny import MODELS, log_softmax

MODEL = Path(__file__).parents[1] / "tiny" / "llama"
TEXT = "The café ab opens at nine,\nand ab shuts at five. " * 9


def test_perplexity_scores_the_second_half_of_each_whole_window(canter_command, tmp_path):
    path = tmp_path / "a text.txt"
    path.write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    ids, graph = canter.load_tokenizer(MODEL).encode(TEXT), trace(open_model(MODEL), 64)
    windows = np.reshape(ids[: len(ids) // 64 * 64], (-1, 64)).tolist()
    losses = [-log_softmax(reference.logits(graph, one))[range(32, 63), one[33:]] for one in windows]
    result = json.loads(canter_command("perplexity", MODEL, path, "--context", 64, "--json").out)
    assert (result["windows"], result["tokens"]) == (len(windows), 31 * len(windows))
    assert np.log(result["perplexity"]) == pytest.approx(np.mean(losses), abs=2e-3)  # keys are kept as float16


@pytest.mark.parametrize("tokenizer", [byte_level(), sentence_piece()])
def test_a_file_read_in_blocks_gives_the_whole_texts_windows(monkeypatch, tokenizer):
    monkeypatch.setattr(perplexity, "_BLOCK", 50)
    stream = io.StringIO(TEXT)
    stream.name = "text"
    ids = tokenizer.encode(TEXT, add_special=True)
    expected = [[tokenizer.bos, *ids[start + 1 : start + 32]] for start in range(0, len(ids) - 31, 32)]
    assert list(perplexity.windows(tokenizer, stream, 32)) == expected


@pytest.mark.parametrize(
    ("contents", "words"), [(None, "cannot read"), (b"", "too little"), (b"caf\xe9 ", "not UTF-8")]
)
def test_perplexity_names_what_is_wrong_with_a_file(canter_command, tmp_path, contents, words):
    if contents is not None:
        (tmp_path / "text").write_bytes(contents)
    result = canter_command("perplexity", MODEL, tmp_path / "text")
    assert result.status == 1
    assert words in result.err


def test_bench_reports_each_test_that_is_asked_for(canter_command, monkeypatch):
    monkeypatch.setattr("canter.runtime.read_bandwidth", lambda threads: 4e10)
    flags = ("-n", 4, "--depth", 40, "--streams", 2, "--repeats", 2)
    facts = json.loads(canter_command("bench", MODEL, "-p", 0, *flags, "--json").out)
    assert facts["prefill_tokens_per_second"] is None
    assert facts["decode_tokens_per_second"] == pytest.approx(np.mean(facts["decode_samples"]))
    assert facts["resident_bytes"] > facts["weight_bytes"] > 0
    table = canter_command("bench", MODEL, "-p", 16, *flags).out
    assert all(words in table for words in ("16 tokens in 2 streams", "4 tokens after 40", "40.0 GB/s"))
    assert "the context has 512" in canter_command("bench", MODEL, "--depth", 600).err


@pytest.mark.parametrize("name", ["llama", "qwen3moe"])
def test_bench_counts_only_the_experts_that_a_token_chooses(canter_command, monkeypatch, name):
    monkeypatch.setattr("canter.runtime.read_bandwidth", lambda threads: 4e10)
    facts = json.loads(canter_command("bench", MODELS[name], "-p", 0, "-n", 2, "--repeats", 1, "--json").out)
    model = open_model(MODELS[name])
    experts = model.config.layers[0].experts
    all_bytes = sum(weight.nbytes for key, weight in model.weights.items() if "_exps" in key)
    unchosen = all_bytes * (experts.count - experts.chosen) // experts.count if experts else 0
    assert facts["step_weight_bytes"] == facts["weight_bytes"] - unchosen


def test_inspect_says_what_a_model_is_and_whether_it_fits(canter_command, monkeypatch):
    folder, gguf = (json.loads(canter_command("inspect", path, "--json").out) for path in (MODEL, MODEL / "model.gguf"))
    layer = 2 * 64 + 64 * (64 + 32 + 32 + 64) + 3 * 64 * 32
    assert folder["parameters"] == gguf["parameters"] == 288 * 64 + 2 * layer + 64
    assert (folder["architecture"], folder["runs"], folder["chat_template"]) == ("llama", True, True)
    monkeypatch.setattr("canter.devices.machine.available_memory", lambda: 1000)
    assert "no: the weights need" in canter_command("inspect", MODEL).out


def test_inspect_quantizes_only_float_weights(canter_command, tmp_path):
    for model, format in (MODEL, "Q4_0"), (edited_gguf(tmp_path, quantize="Q8_0"), "Q8_0"):
        assert f"kB as {format}" in canter_command("inspect", model, "--quantize", "q4_0").out


@pytest.mark.parametrize(("prompt_tokens", "max_tokens", "steps"), [(40, 0, 1), (0, 4, 4)], ids=["prefill", "decode"])
def test_profile_accounts_for_a_step_and_writes_a_timeline_and_listings(
    canter_command, monkeypatch, tmp_path, prompt_tokens, max_tokens, steps
):
    monkeypatch.setattr("canter.runtime.ceilings.READ_BYTES", 1 << 22)
    monkeypatch.setattr("canter.runtime.ceilings.TURNS", 100)
    flags = ("--timeline", tmp_path / "timeline.json", "--dump", tmp_path / "kernels", "--quantize", "q4_0")
    result = canter_command("profile", MODEL, "-p", prompt_tokens, "-n", max_tokens, "--depth", 3, *flags)
    assert result.status == 0
    _, table = result.out.split("\n\n")
    assert all(words in table for words in (f"{steps} steps", "matmul Q4_0", "attend", "Python", "% of "))
    events = json.loads((tmp_path / "timeline.json").read_text())["traceEvents"]
    names = [event["name"] for event in events]
    assert "attend" in names and names.count("Python") == steps - 1 and all(event["dur"] > 0 for event in events)
    # The timeline begins and ends by the wall clock, and the table's rows must account for all the time between.
    microseconds = max(event["ts"] + event["dur"] for event in events) - min(event["ts"] for event in events)
    *parts, whole = (float(line[34:44]) for line in table.splitlines()[1:])
    assert whole == pytest.approx(microseconds / 1e3 / steps, abs=0.001)
    assert sum(parts) == pytest.approx(microseconds / 1e3 / steps, abs=0.001 * len(parts))
    assert all(any((tmp_path / "kernels").glob(f"*-product.{suffix}")) for suffix in ("ll", "s"))


def test_inspect_judges_by_the_memory_that_it_is_given(canter_command):
    facts = json.loads(canter_command("inspect", MODEL, "--memory", "1KB", "--json").out)
    assert (facts["available_bytes"], facts["runs"]) == (1000, False)
