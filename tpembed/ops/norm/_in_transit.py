"""The residual add and RMSNorm on a rank's own rows, between their reduce-scatter and their all-gather."""

from typing import Any

import torch

from tpembed.distributed._transfers import InFlight, Transfer, receive, send
from tpembed.ops.norm._rms_norm import Form, _Norm, _takes_kernel, add_and_normalize

Tensor = torch.Tensor


def normalize_in_transit(
    branch: InFlight, residual: Tensor, weight: Tensor, form: Form, scale: float, gather: Transfer
) -> tuple[InFlight, Tensor]:
    """As `add_and_normalize`. With the kernel it is one autograd node in place of three, which spares the host."""
    if not _takes_kernel(residual, weight):
        out, total = add_and_normalize(receive(branch), residual, weight, form, scale)
        return send(out, gather), total
    token, total = _InTransit.apply(branch.token, residual, weight, form, scale, branch.transfer, gather)
    return InFlight(gather, token), total


class _InTransit(torch.autograd.Function):
    """Its tensors come in the order of `_Norm`'s, whose two passes it runs with its own context."""

    @staticmethod
    def forward(
        ctx: Any,
        _: Tensor,
        residual: Tensor,
        weight: Tensor,
        form: Form,
        scale: float,
        scatter: Transfer,
        gather: Transfer,
    ) -> tuple[Tensor, Tensor]:
        out, total = _Norm.forward(ctx, scatter.wait(), residual, weight, form, scale, True)
        ctx.scatter, ctx.gather = scatter, gather
        return gather.start(out), total

    @staticmethod
    def backward(ctx: Any, _: Tensor, grad_total: Tensor) -> tuple[Tensor | None, ...]:
        grad_branch: Any
        grad_branch, grad_residual, grad_weight, *_others = _Norm.backward(ctx, ctx.gather.wait(), grad_total)
        token = ctx.scatter.start_backward(grad_branch) if ctx.needs_input_grad[0] else None
        return token, grad_residual, grad_weight, None, None, None, None
