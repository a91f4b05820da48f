"""What llguidance's lexer has been through decides no answer."""

import pytest

import canter
from canter.decoding.grammar import shared
from tests.tiny import MODELS

PATTERN = "[a-f]*a[a-f]{9}z"  # its lexer has a state for each way that the last ten letters can be an `a` or not
OPTIONS = {"regex": PATTERN, "max_tokens": 150, "temperature": 1.0}


def answers(lookahead):
    with canter.load(MODELS["llama"], lookahead=lookahead) as llm:
        options = OPTIONS | {"logit_bias": {llm.tokenize("z")[0]: -100}}
        together = llm.generate_many(["a", "b", "c"], seed=1, **options)
        return [result.text for result in (*together, llm.generate("a", seed=1, **options))]


@pytest.mark.parametrize("states", [pytest.param(8, marks=pytest.mark.slow), 60])
@pytest.mark.parametrize("lookahead", ["off", "jacobi"])
def test_a_lexer_that_runs_out_of_states_changes_nothing(monkeypatch, lookahead, states):
    expected, compilations = answers("off"), []
    monkeypatch.setattr(shared, "USUAL", shared.USUAL._replace(states=states))
    is_spent = shared._Source.is_spent
    monkeypatch.setattr(shared._Source, "is_spent", lambda self: compilations.append(1) or is_spent(self))
    assert answers(lookahead) == expected
    assert compilations and min(map(len, expected)) > 100


@pytest.mark.parametrize("lookahead", ["off", "jacobi"])
def test_a_mask_that_no_lexer_can_make_fails_its_answer_and_no_later_one(monkeypatch, lookahead):
    for name in "USUAL", "GENEROUS":
        monkeypatch.setattr(shared, name, shared.USUAL._replace(states=40))
    with canter.load(MODELS["llama"], lookahead=lookahead) as llm:
        options = OPTIONS | {"logit_bias": {llm.tokenize("z")[0]: -100}, "seed": 1}
        with pytest.raises(canter.RequestError, match="too many states"):
            llm.generate("a", **options)
        assert len(llm.generate("a", **options | {"max_tokens": 3}).tokens) == 3
