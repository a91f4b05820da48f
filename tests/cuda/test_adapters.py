"""Adapters in the GPU's kernels, emulated."""

import pytest

import canter
from tests.models.test_adapters import BOTH, answers, peft_logits, scores
from tests.tiny import MODELS, TOKENS, mean_kl


@pytest.mark.slow
def test_adapters_give_pefts_logits_and_the_same_bits_in_a_mixed_batch(emulation):
    with canter.load(MODELS["llama"], adapters=BOTH, device="cuda", lookahead="off") as llm:
        for name, folder in BOTH.items():
            expected = peft_logits(folder.name)
            assert mean_kl(expected, llm.logits(TOKENS[: len(expected)], adapter=name)) < 1e-4
        assert scores(answers(llm, [None, *BOTH])[1]) == scores(answers(llm, ["every"])[0])
