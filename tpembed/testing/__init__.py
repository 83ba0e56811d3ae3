"""Run a test function on several ranks."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from tpembed.testing._rank_pool import RankPool

__all__ = ["run_ranks"]

_Result = TypeVar("_Result")
_pools: dict[tuple[int, str], RankPool] = {}


def run_ranks(
    fn: Callable[..., _Result],
    world_size: int,
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    device_type: str | None = None,
    timeout: float = 300.0,
) -> list[_Result]:
    """Call `fn(*args, **kwargs)` in each of `world_size` local processes, and return their results in rank order.

    The default process group is open when `fn` starts, so `tpembed.init_mesh()` gives it a mesh. `fn`, its arguments
    and its result must be picklable. The processes are kept for later calls, and replaced after a failure.

    Args:
        device_type: `"cuda"` (NCCL) or `"cpu"` (gloo). By default CUDA if there is a GPU; ranks share GPUs if need be.
        timeout: Seconds to wait for all ranks.

    Raises:
        RuntimeError: A rank raised or died. The message has its traceback or exit code.
        TimeoutError: Some ranks did not finish.
    """
    if not isinstance(world_size, int) or world_size < 1:
        raise ValueError(f"world_size must be a positive integer, not {world_size!r}")
    key = (world_size, device_type or ("cuda" if torch.cuda.is_available() else "cpu"))
    if key in _pools and not _pools[key].is_alive():
        _pools.pop(key).close()
    if key not in _pools:
        _pools[key] = RankPool(*key)
    return _pools[key].call(fn, tuple(args), dict(kwargs or {}), timeout)
