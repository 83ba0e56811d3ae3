"""Running initialisers that were written for whole tensors on sharded ones."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from tpembed.distributed._layout import local
from tpembed.distributed._parameters import initialize, shard_offsets

_DRAWS = (torch.ops.aten.normal_.default, torch.ops.aten.uniform_.default)


class WholeTensorWrites(TorchDispatchMode):
    """A context in which random draws and writes to one row act on a DTensor as on the whole tensor.

    Outside it, `normal_` on a CPU gives every rank the same shard, and `weight[1].zero_()` changes only a copy.
    """

    def __init__(self) -> None:
        super().__init__()
        # For each row selected from a DTensor, by id: that copy (kept alive), the shard, and the row's index in it.
        self._copied_rows: dict[int, tuple[DTensor, torch.Tensor, int]] = {}

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not args or not isinstance(tensor := args[0], DTensor) or tensor.ndim not in (1, 2):
            return func(*args, **kwargs)
        if func in _DRAWS and kwargs.get("generator") is None:
            initialize(tensor, lambda block, generator: func(block, *args[1:], generator=generator))
            result = tensor
        else:
            result = func(*args, **kwargs)
        if func is torch.ops.aten.select.int and args[1] == 0 and tensor.ndim == 2:
            if all(placement.is_replicate() for placement in result.placements):
                row = args[2] % len(tensor) - shard_offsets(tensor)[0]
                self._copied_rows[id(result)] = result, local(tensor.detach()), row
        elif func._schema.is_mutable and id(tensor) in self._copied_rows:
            _, shard, row = self._copied_rows[id(tensor)]
            if 0 <= row < len(shard):
                shard[row] = local(tensor.detach())
        return result
