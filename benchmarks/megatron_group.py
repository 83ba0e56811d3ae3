"""Process groups for Megatron's layers, which will not run without one."""

from functools import cache

import torch.distributed as dist

from benchmarks import link

WORLD_SIZE = 8


def first_rank_of(size: int) -> dist.ProcessGroup:
    """Rank 0 of a group whose collectives do nothing, which leaves exactly that rank's local work."""
    if not dist.is_initialized() or dist.get_backend() != "fake":
        _first_rank_of.cache_clear()
    return _first_rank_of(size)


@cache
def _first_rank_of(size: int) -> dist.ProcessGroup:
    # Importing this registers the backend.
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if dist.is_initialized() and dist.get_backend() != "fake":
        dist.destroy_process_group()
    if not dist.is_initialized():
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=WORLD_SIZE)
    group = dist.new_group(list(range(size)))
    assert isinstance(group, dist.ProcessGroup)
    return group


def close() -> None:
    """Make way for a real process group."""
    if dist.is_initialized() and dist.get_backend() in ("fake", link.BACKEND):
        dist.destroy_process_group()
