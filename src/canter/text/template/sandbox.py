"""Runs a template from an untrusted model file, with the names and filters that transformers gives it.

Jinja's sandbox keeps a template from Python's internals. To bound time and memory as well, each expression that makes
a value is rewritten to charge a `RenderBudget`, and only filters and methods whose cost is known are offered.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from canter.errors import ModelError
from canter.text.template.limits import Refusal, RenderBudget, call_cost, measure, operator_cost

MAX_TEMPLATE = 1 << 17  # characters
_BUDGET = "the budget"  # no template can spell this name

_FILTERS = """abs batch capitalize center count d default dictsort e escape first float indent int items last length
    list lower map max min reject rejectattr replace reverse round safe select selectattr sort string sum title trim
    truncate unique upper wordcount"""
_LOOKUPS = frozenset(["count", "d", "default", "first", "last", "length"])  # they make nothing new
_STRING_METHODS = """capitalize casefold center count endswith find format index isalnum isalpha isascii isdecimal
    isdigit islower isnumeric isspace istitle isupper join ljust lower lstrip partition removeprefix removesuffix
    replace rfind rindex rjust rpartition rsplit rstrip split splitlines startswith strip title upper zfill"""
_METHODS = frozenset([*_STRING_METHODS.split(), "copy", "get", "items", "keys", "values"])


class SandboxedTemplate:
    def __init__(self, source: str) -> None:
        if len(source) > MAX_TEMPLATE:
            raise ModelError(f"The chat template has {len(source):,} characters; the limit is {MAX_TEMPLATE:,}.")
        environment = _Environment()
        try:
            tree = _Metering().visit(environment.parse(source))
            self._template = environment.from_string(tree.set_environment(environment))
        except jinja2.TemplateSyntaxError as error:
            raise ModelError(f"The chat template is not valid, at line {error.lineno}: {error.message}") from error
        except (RecursionError, SyntaxError, MemoryError, ValueError) as error:  # Python's own limits
            raise ModelError(f"The chat template cannot be compiled: {error}") from error

    def render(self, variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render({**variables, _BUDGET: RenderBudget(variables)})
        except ModelError:
            raise
        except (SecurityError, RecursionError, OverflowError) as error:
            raise ModelError(f"The chat template was stopped: {error}") from error
        except Exception as error:  # a template is a program, and can fail as any program can
            raise Refusal(str(error)) from error


class _Metering(NodeTransformer):
    """Sends values through filters that need the context, which also stops Jinja computing them as it compiles."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, (nodes.Output, nodes.Concat)):
            node.nodes = [_through("charge", part) for part in node.nodes]
        if isinstance(node, nodes.For):
            node.iter = _through("tick", node.iter)
            node.body.insert(0, nodes.ExprStmt(_through("tick", nodes.Const(None)), lineno=node.lineno))
        makes_tuple = isinstance(node, nodes.Tuple) and node.ctx == "load"  # and is not being assigned to
        if makes_tuple or isinstance(node, (nodes.List, nodes.Dict, nodes.Concat)):
            return _through("charge", node)
        if isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice):
            return _through("charge_slice", node)
        return _through("tick", node) if isinstance(node, nodes.Compare) else node


def _through(name: str, node: Any) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Namespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # `measure` cannot see inside one


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["+", "-", "*", "**", "%"])

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[_Generation, loopcontrols])
        self.filters = {name: _metered(name, self.filters[name]) for name in _FILTERS.split()}
        self.filters |= {"charge": _charge, "charge_slice": _charge_slice, "tick": _tick}
        self.filters |= {"join": _join, "format": _format, "tojson": _to_json}
        self.tests = {name: _timed(test) for name, test in self.tests.items()}
        self.globals = {"range": self.globals["range"], "dict": lambda *pairs, **named: dict(*pairs, **named)}
        self.globals |= {"namespace": _Namespace, "raise_exception": _raise, "strftime_now": _now}

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        listed = attr in _METHODS or isinstance(obj, (Namespace, LoopContext))
        return listed and super().is_safe_attribute(obj, attr, value)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = context[_BUDGET]
        budget.foresee(operator_cost(operator, left, right))
        return budget.charge(super().call_binop(context, operator, left, right))

    def call(__self, __context: Context, __obj: Any, *args: Any, **kwargs: Any) -> Any:
        budget = __context[_BUDGET]
        method = getattr(__obj, "__wrapped__", __obj)  # the sandbox wraps str.format
        subject = getattr(method, "__self__", None)
        if isinstance(subject, str):
            args = tuple(list(value) if isinstance(value, Iterator) else value for value in args)
        arguments = [*args, *(value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars"))]
        budget.check(arguments)  # a macro can gather them into a new value
        if isinstance(subject, str):
            budget.foresee(call_cost(method.__name__, subject, arguments))
        return budget.charge(super().call(__context, __obj, *args, **kwargs))


def _metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    passes = getattr(getattr(function, "jinja_pass_arg", None), "name", None)

    @jinja2.pass_context
    def metered(context: Context, subject: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget = context[_BUDGET]
        budget.foresee(call_cost(name, subject, [*args, *kwargs.values()]))
        first: dict[str, list[Any]] = {
            "context": [context],
            "eval_context": [context.eval_ctx],
            "environment": [context.environment],
        }
        result = function(*first.get(passes or "", []), subject, *args, **kwargs)
        if isinstance(result, Iterator):
            return (_tick(context, item) if name != "map" else budget.charge(item) for item in result)
        return _tick(context, result) if name in _LOOKUPS else budget.charge(result)

    return metered


def _timed(test: Any) -> Callable[..., Any]:
    @jinja2.pass_context
    def timed(context: Context, /, *args: Any, **kwargs: Any) -> Any:
        if test.__name__ in ("test_odd", "test_even", "test_divisibleby") and isinstance(args[0], str):
            raise TypeError("a string is not a number")  # % would format it
        first = [context.environment] if hasattr(test, "jinja_pass_arg") else []
        return _tick(context, test(*first, *args, **kwargs))

    return timed


@jinja2.pass_context
def _tick(context: Context, value: Any) -> Any:
    context[_BUDGET].tick()
    return value


@jinja2.pass_context
def _charge(context: Context, value: Any) -> Any:
    return context[_BUDGET].charge(value)


@jinja2.pass_context
def _charge_slice(context: Context, value: Any) -> Any:
    context[_BUDGET].spend(len(value))  # its items are shared with the whole
    return value


@jinja2.pass_context
def _join(context: Context, items: Any, d: Any = "", attribute: Any = None) -> Any:
    if attribute is not None:
        items = context.environment.call_filter("map", items, kwargs={"attribute": attribute}, context=context)
    return _Environment.call(context.environment, context, str(d).join, [str(item) for item in items])  # type: ignore[arg-type]


@jinja2.pass_context
def _format(context: Context, pattern: Any, /, *args: Any, **kwargs: Any) -> Any:
    context[_BUDGET].charge([args, kwargs])
    return _Environment.call_binop(context.environment, context, "%", str(pattern), kwargs or args)  # type: ignore[arg-type]


@jinja2.pass_context
def _to_json(
    context: Context,
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> Any:
    """Jinja's own filter escapes HTML."""
    indent_width = indent if isinstance(indent, int) else measure(indent)
    if indent_width > 16 or measure(separators) > 64:
        raise SecurityError("the indent or separators of tojson are too long")
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    parts = [encoder.encode(value)] if indent is None else encoder.iterencode(value)  # indents grow with depth
    return _charge(context, "".join(_charge(context, part) for part in parts))


def _raise(message: Any) -> NoReturn:
    raise Refusal(message)


def _now(pattern: str) -> str:
    if len(pattern) > 256:
        raise SecurityError("the pattern of strftime_now is too long")
    return datetime.now().strftime(pattern)
