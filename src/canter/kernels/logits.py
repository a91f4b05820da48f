"""Logit processors, which work in place, each row by its own settings."""

from collections.abc import Iterator
from math import inf
from typing import NamedTuple

from canter.compiler.language import *
from canter.graph.batch import Row

WORD = 32  # logits are padded with minus infinity to a whole word of the mask
THREADS = 512  # of a GPU, for a row


class Sampling(NamedTuple):
    """The options that kernels read, by the names that users know. Each default leaves the logits as they are."""

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    repetition_window: int = -1  # the three penalties count this many of the last tokens, or all

    @property
    def penalizes(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


class Rule(NamedTuple):
    """What else decides one row's token. An address of 0 means none."""

    mask: int = 0  # the address of a bit for each token
    seed: int = 0
    given: int = -1  # a token to score in place of choosing one
    history: int = 0  # the address of the sequence's tokens, as i32
    history_length: int = 0
    prompt_length: int = 0
    bias: int = 0  # the address of pairs of an i32 token and its f32 bias
    bias_count: int = 0
    logprobs: int = -1  # how many alternatives, or −1 for no logprobs
    lag: int = 0  # for a drafter: how many positions its row is behind the token that it takes


def padded(vocabulary: int) -> int:
    return -(-vocabulary // WORD) * WORD


def each_row(count: Ptr[i64], rules: Table[Rule], logits: Rows[f32]) -> Iterator[tuple[Value, Traced, Ptr[f32]]]:
    for row in parallel(count[0], THREADS):
        yield row, rules[row], logits[row]


@kernel
def apply_bias(count: Ptr[i64], rules: Table[Rule], rows: Rows[f32]) -> None:
    for _, rule, logits in each_row(count, rules, rows):
        for index in team_loop(rule.bias_count):
            logits[pointer(rule.bias, i32)[2 * index]] += pointer(rule.bias, f32)[2 * index + 1]


@kernel
def apply_penalties(
    count: Ptr[i64],
    rules: Table[Rule],
    rows: Rows[f32],
    samplings: Table[Sampling],
    wanted: Ptr[i64],
    batch: Table[Row],
    *,
    vocabulary: int,
) -> None:
    """A guess counts itself and its ancestors as part of the answer."""
    for row, rule, logits in each_row(count, rules, rows):
        sampling = samplings[row]

        def seen() -> Iterator[tuple[Value, Value]]:
            """Each token in the window, and whether it is in the answer."""
            own = batch[wanted[row]]
            window = sampling.repetition_window
            oldest = where(window < 0, 0, maximum(own.position + 1 - window, 0))
            for index in team_loop(oldest, rule.history_length):
                token = pointer(rule.history, i32)[index]
                with when(token < vocabulary):  # a drafter may have only some of the logits
                    yield token, index >= rule.prompt_length
            for index in team_loop(wanted[row] - (own.place - own.trunk_end), wanted[row] + 1):
                with when((batch[index].end > wanted[row]) & (batch[index].position >= oldest)):
                    yield batch[index].token, index >= 0

        with when(rule.history != 0):
            counts = scratch(i32, vocabulary)  # in the answer; −1 once the token has had its penalty
            for token, _ in seen():
                counts[token] = 0
            for token, answered in seen():
                update(counts + token, "add", answered)
            for token, _ in seen():
                times = update(counts + token, "xchg", -1)
                with when(times >= 0):
                    cost = sampling.presence_penalty.to(f32) + times.to(f32) * sampling.frequency_penalty.to(f32)
                    logit, factor = logits[token] - where(times > 0, cost, 0.0), sampling.repetition_penalty.to(f32)
                    logits[token] = where(logit > 0.0, logit / factor, logit * factor)


@kernel
def apply_bitmask(count: Ptr[i64], rules: Table[Rule], rows: Rows[f32], *, vocabulary: int) -> None:
    """Set the logit of every token whose bit is clear to minus infinity."""
    lanes = vector_lanes(WORD)
    for _, rule, logits in each_row(count, rules, rows):
        for token in team_loop(0, where(rule.mask != 0, vocabulary, 0), lanes):
            keep = unpack_bits(pointer(rule.mask, u32)[token // WORD] >> (token % WORD).to(u32))[:lanes]
            logits.store(token, where(keep, logits.load(token, lanes), -inf))
