"""The check that a lookup's table is this rank's part: the gather reads any row that it lacks as another rank's."""

from torch import Tensor

from tpembed.distributed._layout import Layout


def shard_start(name: str, shard: Tensor, total: int, layout: Layout) -> int:
    """The first row of `shard` in a table of `total` rows, once it is known to have the right length."""
    start, length = layout.span(total)
    if shard.shape[0] != length:
        raise ValueError(
            f"{name} has {shard.shape[0]} rows on this rank, but the module's part of {total} rows is {length}; "
            "a table that replaces a module's own must have the same size and sharding"
        )
    return start
