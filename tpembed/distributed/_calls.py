"""PyTorch's collectives, under one name in all its versions.

The `start_` functions call the process group's own methods, which take the host less time than the functions in
`torch.distributed`.
"""

from typing import Any

import torch
import torch.distributed as dist

# PyTorch 2.13 renamed these.
_IS_RENAMED = hasattr(dist, "all_gather_single")
all_gather_into = getattr(dist, "all_gather_single" if _IS_RENAMED else "all_gather_into_tensor")
reduce_scatter_into = getattr(dist, "reduce_scatter_single" if _IS_RENAMED else "reduce_scatter_tensor")

_GATHER, _SCATTER, _SUM = dist.distributed_c10d.AllgatherOptions(), dist.ReduceScatterOptions(), dist.AllreduceOptions()
_GATHER.asyncOp = _SCATTER.asyncOp = _SUM.asyncOp = True


def start_all_gather(group: Any, result: torch.Tensor, rows: torch.Tensor) -> dist.Work:
    return (group.all_gather_single if _IS_RENAMED else group._allgather_base)(result, rows, _GATHER)


def start_reduce_scatter(group: Any, result: torch.Tensor, rows: torch.Tensor) -> dist.Work:
    return (group.reduce_scatter_single if _IS_RENAMED else group._reduce_scatter_base)(result, rows, _SCATTER)


def start_all_reduce(group: dist.ProcessGroup, x: torch.Tensor) -> dist.Work:
    return group.allreduce([x], _SUM)
