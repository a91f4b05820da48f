"""A server unloads one model to make room for the next, so closing cannot wait for the garbage collector."""

import gc
import weakref

import pytest

import canter
from canter.devices import memory
from tests.tiny import GGUFS, HERE, encoders

HEADS = HERE.with_name("tiny-heads")
CASES = {
    "dense": (GGUFS["llama"], {}),
    "adapter": (GGUFS["llama"], {"adapters": {"a": HERE.with_name("tiny-adapters") / "llama"}}),
    "draft model": (GGUFS["qwen3"], {"draft": GGUFS["llama"]}),
    "embedder": (encoders.model("bert"), {}),
}
SLOW_CASES = {name: (HEADS / name / "model.gguf", {}) for name in ("qwen35moe", "qwen4moe")}


@pytest.mark.parametrize("case", [*CASES, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_CASES)])
def test_a_closed_model_that_is_still_referred_to_holds_no_memory(case, monkeypatch):
    model, options = (CASES | SLOW_CASES)[case]
    arenas, take = weakref.WeakSet(), memory.Arena.take
    monkeypatch.setattr(memory.Arena, "take", lambda arena, size: arenas.add(arena) or take(arena, size))
    gc.disable()
    try:
        with canter.load(model, threads=1, **options) as llm:
            llm.embed(["Hi"]) if case == "embedder" else llm.generate("Hi", max_tokens=8)
            assert arenas
        assert not arenas
    finally:
        gc.enable()
