"""Which attention heads each rank computes."""

from itertools import pairwise
from typing import NamedTuple


class Heads(NamedTuple):
    """One rank's heads. Each of its key-value heads serves equally many of its query heads."""

    queries: range
    key_values: range
    # Whether this is the first rank that computes these key-value heads. A sum over all heads counts them only there.
    first_sharer: bool = True
    # With more ranks than heads, a spare rank repeats a head, since a model's code cannot run with none. Its result is
    # dropped.
    spare: bool = False


def split_heads(heads: int, key_value_heads: int, ranks: int) -> list[Heads]:
    """Each rank's heads, as evenly as whole groups allow. A group is a key-value head with its query heads."""
    group = heads // key_value_heads
    if key_value_heads >= ranks:
        return [Heads(range(own.start * group, own.stop * group), own) for own in _split(key_value_heads, ranks)]
    # Each group gets some ranks, which share its key-value head and divide its query heads.
    split = []
    for index, sharers in enumerate(_split(ranks, key_value_heads)):
        first, shared = index * group, range(index, index + 1)
        for place, own in enumerate(_split(group, len(sharers))):
            queries = range(first + own.start, first + own.stop) if own else range(first, first + 1)
            split.append(Heads(queries, shared, first_sharer=place == 0, spare=not own))
    return split


def _split(count: int, parts: int) -> list[range]:
    """Consecutive ranges whose lengths differ by at most one, the longer ones first."""
    length, longer = divmod(count, parts)
    starts = [part * length + min(part, longer) for part in range(parts + 1)]
    return [range(start, stop) for start, stop in pairwise(starts)]
