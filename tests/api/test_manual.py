import re
from pathlib import Path

import pytest

import canter


@pytest.mark.parametrize(
    ("page", "printed"),
    [
        ("README", "Paris"),
        ("docs/python", "Paris"),
        ("docs/structured-output", "Rex"),
        ("docs/tools", "get_weather {'city'"),
    ],
)
def test_the_examples_run(real_model, page, printed, capsys):
    text = (Path(__file__).parents[2] / f"{page}.md").read_text(encoding="utf-8")
    names = {"__name__": "example"}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
    assert isinstance(names["llm"], canter.LLM)
    names["llm"].close()
    assert printed in capsys.readouterr().out
