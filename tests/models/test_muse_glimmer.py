"""The ways in which Muse Glimmer's published files differ from the tiny one."""

import json

import numpy as np
import pytest

from canter.errors import UnsupportedError
from tests.checkpoint.editing import edited_folder, edited_gguf
from tests.models.test_published_files import logits
from tests.tiny import GGUFS, MODELS

NAME = "muse-glimmer"
TEXT = json.loads((MODELS[NAME] / "config.json").read_text())["text_config"]


def test_a_gguf_may_give_its_pattern_of_windows_as_a_period(tmp_path):
    path = edited_gguf(tmp_path, NAME, {f"{NAME}.attention.sliding_window_pattern": 3})
    assert np.array_equal(logits(path), logits(GGUFS[NAME]))


def test_a_layer_with_a_base_of_zero_does_not_rotate(tmp_path):
    def with_bases(*bases):
        return logits(edited_folder(tmp_path, NAME, text_config=TEXT | {"layer_rope_theta": bases}))

    assert np.array_equal(with_bases(500.0, 500, 0.0), logits(MODELS[NAME]))
    assert not np.array_equal(with_bases(500.0, 0, 0), logits(MODELS[NAME]))
    with pytest.raises(UnsupportedError, match="layer_rope_theta"):
        with_bases(500.0, 90.0, 0)


def test_the_older_flat_config_is_refused(tmp_path):
    flat = TEXT | {"model_type": "muse_glimmer", "qk_scale_factor": 43.78, "output_soft_cap_temp": 20.0}
    with pytest.raises(UnsupportedError, match="output_soft_cap_temp"):
        logits(edited_folder(tmp_path, NAME, without=["text_config"], **flat))
