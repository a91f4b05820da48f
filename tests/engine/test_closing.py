"""A closed model's memory goes back at once, since the next model's is measured before any collection of garbage."""

import gc
import weakref

import pytest

import canter
from tests.engine.driving import draft_eagerly
from tests.marks import slow_but
from tests.tiny import MODELS, TOKENS
from tests.tiny.heads import HEADS

LOADS = {
    "plain": (MODELS["llama"], "none"),
    "draft model": (MODELS["llama"], MODELS["llama"]),
    "head": (HEADS / "qwen35", "auto"),
    "borrowing head": (MODELS["gemma4"], HEADS / "gemma4-assistant"),
}


@pytest.fixture
def uncollected():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("uncollected")
@pytest.mark.parametrize("name", slow_but(list(LOADS), "plain", "draft model"))
def test_nothing_keeps_a_closed_models_device(monkeypatch, name):
    draft_eagerly(monkeypatch)
    model, draft = LOADS[name]
    with canter.load(model, draft=draft) as llm:
        device = weakref.ref(llm.engine._stepper.runner.device)
        llm.generate(TOKENS[:40], max_tokens=20, ignore_eos=True)
    assert device() is None
