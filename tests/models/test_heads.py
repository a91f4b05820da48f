"""A wrong draft head fails in silence, so each is held to llama.cpp's logits, for first and later guesses."""

import pytest

from canter.models import open_draft, open_model, own_head
from tests.models.guessing import head_logits
from tests.tiny import mean_kl
from tests.tiny.heads import FIRST_GUESSES, HEAD_TOKENS, HEADS, LATER_GUESSES, expected_guesses

LIMIT = 1e-4
MTP = ["qwen35", "qwen35moe", "glm-flash"]
KINDS = ["", "model.gguf"]


def assert_guesses(name, model, head):
    expected, actual = expected_guesses(name), head_logits(model, head, HEAD_TOKENS, LATER_GUESSES)
    if head.tokens is not None:
        expected = expected[:, head.tokens]
    for rows in (slice(FIRST_GUESSES), slice(FIRST_GUESSES, None)):
        assert mean_kl(expected[rows], actual[rows]) < LIMIT


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", MTP)
def test_a_models_own_head(name, kind):
    model = open_model(HEADS / name / kind)
    assert_guesses(name, model, own_head(model))


@pytest.mark.parametrize("kind", KINDS)
def test_a_sidecar_named_as_the_draft(kind):
    model = open_model(HEADS / "qwen35" / kind)
    assert_guesses("qwen35", model, open_draft(HEADS / "mtp-qwen35.gguf", model))
