"""Loss scaling for fp16. It overrides one private method of PyTorch's scaler, `_unscale_grads_`."""

from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from tpembed.distributed._layout import local


class GradScaler(torch.amp.GradScaler):
    """`torch.amp.GradScaler` for any mix of sharded and plain parameters. Use it on every rank of the job.

    An overflow on one rank skips the step, and lowers the scale, on all of them.
    """

    def _unscale_grads_(
        self, optimizer: torch.optim.Optimizer, inv_scale: torch.Tensor, found_inf: torch.Tensor, allow_fp16: bool
    ) -> dict[torch.device, torch.Tensor]:
        shards = [_with_local_gradient(parameter) for group in optimizer.param_groups for parameter in group["params"]]
        view: Any = SimpleNamespace(param_groups=[{"params": shards}])
        found = super()._unscale_grads_(view, inv_scale, found_inf, allow_fp16)
        if not found or not dist.is_initialized():
            return found
        anywhere = torch.stack([flag.to(found_inf.device) for flag in found.values()]).max()
        dist.all_reduce(anywhere, dist.ReduceOp.MAX)
        return {anywhere.device: anywhere}


@torch.no_grad()
def _with_local_gradient(parameter: torch.Tensor) -> torch.Tensor:
    """A plain tensor whose `grad` is this rank's part of the parameter's, in the same memory."""
    if not isinstance(parameter.grad, DTensor):
        return parameter
    holder = local(parameter.grad).detach()
    holder.grad = local(parameter.grad)
    return holder
