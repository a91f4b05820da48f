"""Qwen3.8's template takes only some of the reasoning efforts that clients send."""

import pytest

from canter.errors import RequestError
from canter.text.template import ChatTemplate
from tests.text.conversations import say
from tests.text.vocabularies import byte_level

CHOOSY = (
    "{% if reasoning_effort not in ('low', 'medium', 'xhigh') %}{{ raise_exception('no such effort') }}{% endif %}"
    "{{ reasoning_effort }}: {{ messages[0].content }}"
)


@pytest.mark.parametrize(
    ("asked", "given"), [("minimal", "low"), ("low", "low"), ("medium", "medium"), ("high", "xhigh"), ("max", "xhigh")]
)
def test_an_effort_that_the_template_refuses_becomes_the_nearest_that_it_takes(asked, given):
    assert ChatTemplate(CHOOSY, byte_level()).render([say("user", "U")], reasoning_effort=asked).text == f"{given}: U"


def test_a_word_that_is_no_effort_is_still_refused():
    with pytest.raises(RequestError, match="no such effort"):
        ChatTemplate(CHOOSY, byte_level()).render([say("user", "U")], reasoning_effort="much")
