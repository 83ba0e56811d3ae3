"""The lookup whose backward pass adds straight into the touched rows of an existing gradient."""

from typing import Any

import torch

from tpembed.distributed._collectives import all_gather_sequence, refuse_second_derivative
from tpembed.distributed._layout import local
from tpembed.ops._checks import checked_shard
from tpembed.ops._dispatch import as_rows
from tpembed.ops.lookup._embedding import Lookup, check_lookup, look_up
from tpembed.ops.lookup._rows import scatter, scatter_into


def can_accumulate(weight: torch.Tensor) -> bool:
    return torch.is_grad_enabled() and weight.requires_grad and weight.is_leaf and not torch.compiler.is_compiling()


class AccumulatingEmbedding(torch.autograd.Function):
    """A lookup that adds into `weight.grad`. It takes the DTensor: `to_local` would turn a `None` gradient to zeros."""

    @staticmethod
    def forward(
        ctx: Any, ids: torch.Tensor, weight: torch.Tensor, shape: tuple[int, int], lookup: Lookup
    ) -> torch.Tensor:
        shard = checked_shard("the weight", weight, shape, 0, lookup.layout)
        check_lookup(ids, shard, lookup.layout)
        ctx.save_for_backward(ids)
        ctx.weight, ctx.layout, ctx.settings = weight, lookup.layout, lookup.scatter_settings(shard)
        return look_up(ids, shard, lookup)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        refuse_second_derivative("the embedding")
        weight, ids = ctx.weight, ctx.saved_tensors[0].reshape(-1)
        grad = as_rows(all_gather_sequence(grad, ctx.layout))
        so_far = weight.grad
        rows = None if so_far is None or so_far.is_sparse else local(so_far)
        is_plain = type(grad) is torch.Tensor
        if (
            rows is not None
            and rows.is_contiguous()
            and is_plain
            and _would_only_be_added(weight, ctx.next_functions[1][0])
        ):
            scatter_into(rows, grad, ids, *ctx.settings)
            torch.autograd.graph.increment_version(so_far)
            return (None,) * 4
        return None, ctx.layout.wrap(scatter(grad, ids, *ctx.settings), weight.shape, 0), None, None


def _would_only_be_added(weight: torch.Tensor, accumulator: Any) -> bool:
    """Whether autograd would only add a returned gradient to `weight.grad`, with no hook or caller to see it."""
    if not weight.requires_grad or weight._backward_hooks or weight._post_accumulate_grad_hooks:
        return False
    try:
        return torch._C._will_engine_execute_node(accumulator)  # type: ignore[attr-defined]
    except RuntimeError:
        # PyTorch raises this under `autograd.grad`, which returns the gradient and leaves `.grad` alone.
        return False
