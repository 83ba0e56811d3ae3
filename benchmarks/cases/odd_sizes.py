"""Sizes that are no multiple of 8, each beside the next aligned size. Uneven shards have such sizes all the time."""

from functools import partial

from benchmarks.case import Case
from benchmarks.cases import loss, mlp

# Tokens and hidden size, then the odd size and the aligned one: GPT-2's vocabulary, and an uneven shard of an MLP.
LOSS = (6001, 768, (50257, 50304))
MLP = (8192, 3584, (2367, 2368))


def cases(smoke: bool) -> list[Case]:
    kinds = (
        ("loss with any vocabulary: T={} H={} V={}", loss.build, (33, 16, (75, 80)) if smoke else LOSS),
        ("mlp with any width: T={} H={} I={}", mlp.build, (32, 16, (47, 48)) if smoke else MLP),
    )
    heading = "Odd sizes and aligned ones, forward and backward"
    return [
        Case(name.format(tokens, hidden, size), heading, partial(build, tokens, hidden, size), "sustained")
        for name, build, (tokens, hidden, sizes) in kinds
        for size in sizes
    ]
