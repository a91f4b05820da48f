import pytest

import canter


@pytest.fixture(scope="module")  # no longer, since it would count against the `memory` of later tests' models
def llm(real_model):
    """The real model, with the default lookahead."""
    with canter.load(real_model, quantize="q8_0") as llm:
        yield llm
