"""An option's one declaration gives its keyword, its flag and its field, with one range."""

import math
import pydoc
import re
from pathlib import Path

import httpx
import pytest
from typer.testing import CliRunner

import canter
from canter.api.options import LoadOptions, Options
from canter.api.values import Integer, Number, checked, declared
from canter.cli.app import app
from tests.api.scripted import scripted
from tests.server.harness import BODIES, Scripted, running

ROOT = Path(__file__).parents[1]
EXAMPLES = {  # of the options that are not numbers: the value, and the words after its flag
    "stop": (["END"], ["END"]),
    "ignore_eos": (True, []),
    "logit_bias": ({5: 500.0}, ["5=500"]),
    "json_schema": ({"type": "integer"}, ['{"type": "integer"}']),
    "regex": ("1+", ["1+"]),
    "grammar": ('root ::= "1"', ['root ::= "1"']),
    "cache_salt": ("ours", ["ours"]),
}


def ranged(group):
    return {name: option for name, option in declared(group).items() if isinstance(option, Integer | Number)}


def edges(option):
    """Values at the ends of the range, and values just beyond them."""
    ends = [(bound, step) for bound, step in ((option.low, -2), (option.high, 1)) if math.isfinite(bound)]
    return [bound for bound, _ in ends] or [7], [bound + step for bound, step in ends]  # over HTTP, -1 is unset


def cases(name):
    if name in EXAMPLES:
        return [EXAMPLES[name]], []
    inside, outside = edges(declared(Options)[name])
    return [(value, [str(value)]) for value in inside], outside


def flag(name):
    return "--adapter" if name == "adapters" else "--" + name.replace("_", "-")


@pytest.fixture(scope="module")
def served():
    backend = Scripted()
    with running(backend) as address, httpx.Client(base_url=address, trust_env=False) as http:
        yield backend, http


@pytest.mark.parametrize("name", [name for name in declared(Options) if name != "adapter"])  # whose flag loads one
def test_a_sampling_option_is_a_keyword_a_flag_and_a_field_with_one_range(name, served, monkeypatch):
    backend, http = served
    llm, passed = scripted("1"), []
    monkeypatch.setattr(canter, "load", lambda model, **options: scripted("1"), raising=False)
    monkeypatch.setattr("canter.cli.run._answer", lambda llm, prompt, options, quiet: passed.append(options))
    inside, outside = cases(name)
    for value, words in inside:
        assert llm.generate("Hi", **{name: value}).finish_reason
        CliRunner().invoke(app, ["run", "model", "Hi", "--raw", flag(name), *words], catch_exceptions=False)
        assert passed.pop() == checked(Options, {name: value})
        for path, body in BODIES.items():
            assert http.post(path, json=body | {name: value}).status_code == 200
            assert backend.requests[-1].options[name] == value
    for value in outside:
        with pytest.raises(canter.RequestError, match=f"^{name} must be") as refusal:
            llm.generate("Hi", **{name: value})
        result = CliRunner().invoke(app, ["run", "model", "Hi", flag(name), str(value)])
        assert declared(Options)[name].values in str(refusal.value)
        assert result.exception.field == name and declared(Options)[name].values in str(result.exception)
        for path, body in BODIES.items():
            reply = http.post(path, json=body | {name: value})
            assert reply.status_code == 400 and f"{name}: " in reply.text


@pytest.mark.parametrize("name", ranged(LoadOptions))
def test_a_load_option_has_one_range_as_a_keyword_and_as_a_flag(name):
    for value in edges(declared(LoadOptions)[name])[1]:
        with pytest.raises(canter.RequestError, match=name) as refusal:
            canter.load("no such model", **{name: value})
        result = CliRunner().invoke(app, ["run", "no such model", "Hi", flag(name), str(value)])
        assert str(result.exception) == str(refusal.value)


def test_every_load_option_is_in_the_help_of_the_function_and_of_the_commands():
    function = pydoc.render_doc(canter.load)
    commands = [CliRunner().invoke(app, [command, "--help"]).output for command in ("run", "serve", "bench")]
    for name, option in declared(LoadOptions).items():
        assert f"{name}: {option.help}" in function
        assert all(flag(name) in text for text in commands)


def test_a_sampling_option_is_named_only_in_the_files_of_the_recipe():
    recipe = (ROOT / "docs" / "contributing.md").read_text(encoding="utf-8").partition("### Adding an option")[2]
    package = ROOT / "src" / "canter"
    sources = [path for path in package.rglob("*") if path.suffix in (".py", ".html", ".js")]
    naming = {path.relative_to(package).as_posix() for path in sources if b"min_p" in path.read_bytes()}
    assert naming == set(re.findall(r"^\| `(\S+)` \|", recipe, re.MULTILINE))
