import time
import tracemalloc

import jinja2
import pytest

from canter.errors import ModelError
from canter.text.template import limits
from canter.text.template.limits import Refusal
from canter.text.template.sandbox import SandboxedTemplate

BIG = "{% set big = 'a' * 500000 %}"


def doubling(start, step):
    return f"{{% set n = namespace(x={start}) %}}{{% for _ in range(64) %}}{{% set n.x = {step} %}}{{% endfor %}}"


@pytest.mark.parametrize(
    "source",
    [
        "{{ ''.__class__.__mro__ }}",
        "{{ raise_exception.__globals__.json }}",
        "{{ '{0.__class__.__mro__}'.format('') }}",
        "{{ messages.append(1) }}",
        "{% include 'other.jinja' %}",
        "{{ lipsum(10**9) }}",
        "{{ 'a' * 10**10 }}",
        "{{ [1] * 10**10 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'a'.ljust(10**10) }}",
        "{{ 'a' | center(10**10) }}",
        "{{ ['a'] | map('center', 10**10) | list }}",
        "{{ 'a' | indent(10**10) }}",
        "{{ '\t'.expandtabs(10**9) }}",
        "{{ (1).to_bytes(10**10, 'big') }}",
        "{{ '%9999999999d' % 1 }}",
        "{{ '%*d' | format(10**10, 1) }}",
        "{{ '%9999999999d' is odd }}",
        "{{ '{:9999999999}'.format(1) }}",
        "{{ '{:{}}'.format(1, 10**10) }}",
        "{{ [[1]] | tojson(indent=10**10) }}",
        BIG + "{{ big.replace('a', big) }}",
        BIG + "{{ big | replace(new=big, old='') }}",
        BIG + "{{ big.join(big) }}",
        BIG + "{{ range(9999) | join(big) }}",
        BIG + "{{ range(9999) | map(attribute='x', default=big) | list }}",
        BIG + "{{ ('b' * 500000).strip(big + 'b') }}",
        BIG + "{% set all %}{% for _ in range(9999) %}{{ big }}{% endfor %}{% endset %}",
        doubling("'a'", "n.x + n.x"),
        doubling("'a'", "n.x ~ n.x"),
        doubling("[]", "[n.x, n.x]") + "{{ n.x }}",
        doubling("[]", "dict(a=n.x, b=n.x)") + "{{ n.x }}",
        "{% macro f(n) %}{{ f(n - 1, a=kwargs, b=kwargs) if n else kwargs | string }}{% endmacro %}{{ f(40) }}",
        doubling("3", "n.x * n.x"),
        "{% for _ in range(99999) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}",
        "{% set r = range(9999) %}" + "{% for _ in r %}" * 2 + "{% for _ in r if 0 %}" + "{% endfor %}" * 3,
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(50) }}",
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
        "{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}",
        "{% if %}",
        " " * 1000000,
    ],
    ids=lambda source: source[-50:],
)
def test_a_hostile_template_is_stopped_in_bounded_time_and_memory(monkeypatch, source):
    monkeypatch.setattr(limits, "MAX_SECONDS", 0.2)
    start = time.process_time()
    tracemalloc.start()
    try:
        with pytest.raises((ModelError, Refusal)):
            SandboxedTemplate(source).render({"messages": []})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 100e6
    assert time.process_time() - start < 3


@pytest.mark.parametrize(
    "source",
    [
        "{{ '%s-%03d' % ('a', 7) }} {{ '%s' | format(2) }} {{ '{}:{x:>4}'.format(1, x=2) }} {{ 2 ** 10 - 7 % 4 }}",
        "{{ rows | join(', ', attribute='a') }} {{ rows | map(attribute='a') | select('odd') | list }} {{ '-' * 3 }}",
        "{% for a, b in rows[0] | items %}{{ loop.cycle(a, b) ~ loop.last }}{% endfor %}{{ rows[::-1][0].a }}",
        "{{ 'a\nb' | indent(2) | replace('a', 'c') }}{{ ','.join(rows | map('string')) }}{{ 'upper' is filter }}",
        "{% filter upper %}a{% endfilter %}{% set x | trim %} b {% endset %}{{ x }}{{ [1, 2] | sum }}",
        "{% for row in rows if row.a > 1 %}{{ row }}{% else %}none{% endfor %}{{ rows | batch(2) | list }}",
    ],
)
def test_metering_changes_no_result(source):
    variables = {"rows": [{"a": 1}, {"a": 2}, {"a": 3}]}
    assert SandboxedTemplate(source).render(variables) == jinja2.Template(source).render(variables)


def test_the_limits_grow_with_the_conversation():
    source = "{% for m in messages %}{{ '<' + m.content + '>' }}{{ messages[loop.index:] | length }}{% endfor %}"
    assert len(SandboxedTemplate(source).render({"messages": [{"content": "a" * 10000}] * 2000})) > 20_000_000
