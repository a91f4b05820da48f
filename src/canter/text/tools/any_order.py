"""A grammar for named values in any order, each at most once.

Holding a model to the schema's order would lose values: once it has skipped an optional one, it could not go back. So
these rules take a parameter (see llguidance's docs/parametric.md), in which one bit says whether each name has come.
There are only 64 bits. Further required names come in later runs of 64, and further optional ones may be repeated.
"""

from collections.abc import Sequence
from typing import NamedTuple

from canter.text.rules import Rules, either

BITS = 64


class Member(NamedTuple):
    """One name and its value, in Lark."""

    start: str  # the name
    more: str  # the value, and what leads to another name
    last: str  # the value, and what ends them all


def any_order(
    rules: Rules,
    required: Sequence[Member],
    optional: Sequence[Member],
    repeatable: Sequence[Member],
    *,
    least: int = 0,
    most: int = BITS,
) -> str:
    """One member or more. `least` and `most` count members, and need a bit for each."""
    runs = [required[start : start + BITS] for start in range(0, len(required), BITS)] or [[]]
    spare_bits = BITS - len(runs[-1]) if len(runs) == 1 else 0
    unlimited = [*optional[spare_bits:], *repeatable]
    before = rules.rule(f"{either(f'{each.start} {each.more}' for each in unlimited)}*") if unlimited else ""
    last = rules.rule(either(f"{each.start} {each.last}" for each in unlimited)) if unlimited else ""
    if not required and not optional:
        return f"{before} {last}"
    start = _last_run(rules, runs[-1], optional[:spare_bits], before, last, least, most)
    for run in reversed(runs[:-1]):
        start = _earlier_run(rules, run, before, then=start)
    return start


def _last_run(
    rules: Rules, required: Sequence[Member], optional: Sequence[Member], before: str, last: str, least: int, most: int
) -> str:
    """`before` is any number of members that have no bit, and `last` is one that ends the list."""
    members = [*required, *optional]
    may_end = f"is_ones([0:{len(required)}])" if required else "bit_count_ge(_, 0)"
    if least:
        may_end = f"and({may_end}, bit_count_ge(_, {least}))"
    has_room = f"bit_count_lt(_, {most})" if most < len(members) else f"not(is_ones([0:{len(members)}]))"
    if_room = "" if before else f"%if {has_room}"
    choice = rules.declare()
    choices = [f"{last} %if {may_end}"] if last else []
    endings: dict[tuple[str, str], str] = {}  # members with the same kind of value share one
    for bit, (start, more, final) in enumerate(members):
        if (more, final) not in endings:
            endings[more, final] = ending = rules.declare()
            rules.define(f"{ending}::_", f"{more} {before} {choice}::_ {if_room} | {final} %if {may_end}")
        may_come = f"bit_clear({bit})"
        if bit >= len(required) and most < len(members):  # room is kept for the required ones
            may_come = f"and({may_come}, bit_count_lt([{len(required)}:{BITS}], {most - len(required)}))"
        choices.append(f"{start} {endings[more, final]}::set_bit({bit}) %if {may_come}")
    rules.define(f"{choice}::_", " | ".join(choices))
    return f"{before} {choice}::0"


def _earlier_run(rules: Rules, required: Sequence[Member], before: str, then: str) -> str:
    choice, after = rules.declare(), rules.declare()
    choices = (
        f"{each.start} {each.more} {after}::set_bit({bit}) %if bit_clear({bit})" for bit, each in enumerate(required)
    )
    rules.define(f"{choice}::_", " | ".join(choices))
    rules.define(f"{after}::_", f"{before} {choice}::_ %if not(is_ones(_)) | {then} %if is_ones(_)")
    return f"{before} {choice}::0"
