"""From a drafter's logits to its guesses."""

from math import inf

from canter.compiler.language import *
from canter.graph.batch import Row
from canter.kernels.logits import Rule, Sampling, each_row, padded
from canter.kernels.math import decay, log
from canter.kernels.noise import Noise
from canter.kernels.scans import Ranked, rank

CONTENDERS = 16  # the likeliest tokens, which nearly always hold the winner


@kernel
def weigh_guesses(
    count: Ptr[i64], rules: Table[Rule], rows: Rows[f32], samplings: Table[Sampling], wanted: Ptr[i64],
    batch: Table[Row], ids: Ptr[i32], guesses: Table[Ranked], *, vocabulary: int, mapped: bool, ahead: int,
) -> None:  # fmt: skip
    """Each row's contenders, with the drafter's belief that the model will choose each.

    They get the very noise that the model's own logits will get, `ahead` positions after the row's. The drafter's
    errors are about as large as a unit of that noise, so a softmax of the result is a fair first estimate.
    With `mapped`, `ids` has the model's id for each logit.
    """
    for row, rule, logits in each_row(count, rules, rows):
        for token in team_loop(vocabulary, padded(vocabulary)):
            logits[token] = -inf
        own = Table(guesses.start + row * (2 * CONTENDERS), Ranked)
        rank(logits, padded(vocabulary), own, full(CONTENDERS, i64))
        noise = Noise(rule.seed, batch[wanted[row]].position + rule.lag + ahead)
        temperature = samplings[row].temperature.to(f32)
        with alone():
            largest, mass = Var(-inf), Var(0.0)
            for index in loop(CONTENDERS):
                token = ids[own[index].token].to(i64) if mapped else own[index].token
                score = own[index].value.to(f32) - temperature * log(noise.wait(token))
                own[index] = token, score
                largest.value = maximum(score, largest.value)
            for index in loop(CONTENDERS):
                mass.value += decay(own[index].value.to(f32) - largest.value)
            for index in loop(CONTENDERS):
                own[index] = own[index].token, decay(own[index].value.to(f32) - largest.value) / mass.value
