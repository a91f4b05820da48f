"""Every architecture gives the logits of transformers in float32: in NumPy, and on the compiled kernels."""

import os
from dataclasses import replace

import numpy as np
import pytest

from canter.errors import RequestError
from canter.graph import reference
from canter.models import open_model, trace
from canter.models.families.recurrent_gemma import embedding_scale
from tests.engine.driving import engine_of
from tests.tiny import CONTEXT, GGUFS, HERE, MODELS, TOKENS, expected_logits, log_softmax, mean_kl

LIMIT = 1e-4
FILES = {**MODELS, **{f"{name}.gguf": path for name, path in GGUFS.items()}}


def in_numpy(opened, tokens, context=CONTEXT):
    return reference.logits(trace(opened, context), tokens)


def compiled(opened, tokens, context=CONTEXT):
    with engine_of(trace(opened, context), context, threads=1) as engine:
        return engine.logits(tokens)


def real_kl(name, opened):
    """Over the 64 likeliest tokens and one more outcome that stands for all the rest."""
    saved = np.load(HERE / f"real-{name}.npz")
    logits = compiled(opened, saved["tokens"].tolist())
    ours = np.take_along_axis(log_softmax(logits), saved["top"].astype(int), -1)
    theirs = saved["logprobs"].astype(np.float64)
    return mean_kl(*(np.c_[top, np.log(np.maximum(1 - np.exp(top).sum(-1), 1e-7))] for top in (theirs, ours)))


@pytest.mark.parametrize("run", [in_numpy, compiled])
@pytest.mark.parametrize("file", FILES)
def test_tiny_models(file, run):
    expected = expected_logits(file.removesuffix(".gguf"))
    assert mean_kl(expected, run(open_model(FILES[file]), TOKENS)) < LIMIT


def test_real_smollm2(real_model):
    assert real_kl("smollm2", open_model(real_model)) < LIMIT


@pytest.mark.skipif(not os.environ.get("CANTER_TEST_GPT2"), reason="set CANTER_TEST_GPT2=1 to download its 550 MB")
def test_real_gpt2(real_gpt2):
    assert real_kl("gpt2", open_model(real_gpt2)) < LIMIT


@pytest.mark.parametrize("run", [in_numpy, compiled])
@pytest.mark.parametrize("context", [17, CONTEXT])
@pytest.mark.parametrize("file", ["phi3", "phi3.gguf"])
def test_longrope_takes_its_factors_from_the_length_of_the_text(file, context, run):
    short, opened = np.load(MODELS["phi3"] / "logits.short.npy"), open_model(FILES[file])
    assert mean_kl(short, run(opened, TOKENS[:16], context)) < LIMIT
    assert mean_kl(expected_logits("phi3")[:17], run(opened, TOKENS[:17], context)) < LIMIT


def one_key_more(layer):
    return replace(layer, window=layer.window and layer.window + 1)


def slightly_slower(layer):
    slower = layer.rotary and tuple(0.98 * frequency for frequency in layer.rotary.at(len(TOKENS)))
    return replace(layer, rotary=slower and replace(layer.rotary, frequencies=slower, short_length=None))


@pytest.mark.parametrize(
    ("name", "mistake"),
    [
        (name, one_key_more)
        for name in ("mistral", "gemma2", "gemma3", "gpt-oss", "muse-glimmer", "phi3", "lfm3", "recurrentgemma")
    ]
    + [(name, slightly_slower) for name in MODELS if not name.startswith(("gpt2", "granite4", "nemotron"))],
)
def test_the_references_are_sharp_enough_to_show_a_small_mistake(name, mistake):
    opened = open_model(MODELS[name])
    wrong = replace(opened.config, layers=tuple(map(mistake, opened.config.layers)))
    assert mean_kl(expected_logits(name), in_numpy(replace(opened, config=wrong), TOKENS)) > LIMIT


def test_recurrent_gemmas_embedding_scale_is_rounded_to_bfloat16():
    assert [embedding_scale(width) for width in (2560, 4096, 96)] == [50.5, 64.0, 9.8125]


def test_gpt2_cannot_outrun_its_positions():
    with pytest.raises(RequestError, match="only 512 positions"):
        trace(open_model(MODELS["gpt2"]), CONTEXT + 1)
