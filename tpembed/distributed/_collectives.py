"""The collectives at the two edges of a sharded region. Each is the other's backward pass.

`collect` enters: nothing, or under sequence parallelism an all-gather along dimension -2.
`reduce` leaves: an all-reduce, or under sequence parallelism a reduce-scatter along that dimension.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.autograd import forward_ad

from tpembed._dtypes import bias_gradient
from tpembed.distributed._layout import Layout

# PyTorch 2.13 renamed these two.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def stack_ranks(x: torch.Tensor, group: dist.ProcessGroup, size: int) -> torch.Tensor:
    """Every rank's `x`, along a new first dimension."""
    stacked = x.new_empty(size * x.numel())
    _all_gather(stacked, x.contiguous().view(-1), group=group)
    return stacked.view(size, *x.shape)


def collect(x: torch.Tensor, layout: Layout) -> torch.Tensor:
    """The whole sequence, of which `x` may be only this rank's part."""
    if not layout.splits_sequence:
        return x
    return stack_ranks(x, layout.group, layout.size).movedim(0, -3).flatten(-3, -2)


def start_reduce(partial: torch.Tensor, layout: Layout) -> Callable[[], torch.Tensor]:
    """Start summing the ranks' contiguous `partial`, which is overwritten. The function returned waits for the sum."""
    if layout.size == 1:
        return lambda: partial
    if layout.sequence_parallel:
        partial = partial.unflatten(-2, (layout.size, partial.shape[-2] // layout.size)).movedim(-3, 0).contiguous()
    if torch.compiler.is_compiling():
        total = _traceable_reduce(partial, layout)
        return lambda: total
    if layout.sequence_parallel:
        total = partial.new_empty(partial.shape[1:])
        work = _reduce_scatter(total.view(-1), partial.view(-1), group=layout.group, async_op=True)
    else:
        total = partial
        work = dist.all_reduce(total, group=layout.group, async_op=True)

    def wait() -> torch.Tensor:
        work.wait()
        return total

    return wait


def _traceable_reduce(partial: torch.Tensor, layout: Layout) -> torch.Tensor:
    # Compiled by PyTorch 2.11, an autograd function that returns a tensor it changed in place gets no gradient.
    collectives, name = torch.ops._c10d_functional, layout.group.group_name
    if layout.sequence_parallel:
        return collectives.wait_tensor(collectives.reduce_scatter_tensor(partial, "sum", layout.size, name))[0]
    return collectives.wait_tensor(collectives.all_reduce(partial, "sum", name))


def reduce(partial: torch.Tensor, layout: Layout) -> torch.Tensor:
    return start_reduce(partial, layout)()


def from_first_rank(x: torch.Tensor, layout: Layout) -> torch.Tensor:
    """The first TP rank's `x` on every rank, so that what is replicated stays equal to the bit."""
    if layout.size == 1:
        return x
    if torch.compiler.is_compiling():
        return stack_ranks(x, layout.group, layout.size)[0]
    x = x.clone(memory_format=torch.contiguous_format)
    dist.broadcast(x, group=layout.group, group_src=0)
    return x


def check_sequence_splits(length: int | None, layout: Layout) -> None:
    """Check the full length of a sequence that is about to be split. `None` stands for no sequence dimension."""
    if layout.sequence_parallel and length is None:
        raise ValueError("sequence_parallel=True needs input with a sequence dimension")
    if layout.splits_sequence and length is not None and length % layout.size:
        raise ValueError(
            f"sequence_parallel=True needs a sequence length that the {layout.size} ranks divide, not {length}"
        )


def check_sequence_parts(x: torch.Tensor, layout: Layout) -> None:
    """Check that the ranks hold equal parts of a sequence: gathering unequal ones would hang or mix tokens."""
    if x.ndim < 2:
        check_sequence_splits(None, layout)
    if not layout.splits_sequence:
        return
    lengths = stack_ranks(x.new_full((1,), x.shape[-2], dtype=torch.int64), layout.group, layout.size)
    equal = (lengths == x.shape[-2]).all()
    problem = f"sequence_parallel=True needs a sequence length that the {layout.size} ranks divide into equal parts"
    if x.is_cuda or torch.compiler.is_compiling():
        torch._assert_async(equal, problem)
    elif not equal:
        raise ValueError(f"{problem}, not {int(lengths.sum())} split as {lengths.flatten().tolist()}")


class EnterShards(torch.autograd.Function):
    """Hand hidden states to every shard, and sum the shards' gradients."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, layout: Layout) -> torch.Tensor:
        ctx.layout = layout
        return collect(x, layout) if layout.splits_sequence else x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        refuse_second_derivative("a sharded layer")
        return reduce(grad.clone(memory_format=torch.contiguous_format), ctx.layout), None


class LeaveShards(torch.autograd.Function):
    """Sum the shards' partial results, and add the bias that they share."""

    @staticmethod
    def forward(ctx: Any, partial: torch.Tensor, bias: torch.Tensor | None, layout: Layout) -> torch.Tensor:
        ctx.layout = layout
        total = reduce(partial.clone(memory_format=torch.contiguous_format), layout)
        return total if bias is None else total + bias.to(total.dtype)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None, None]:
        refuse_second_derivative("a sharded layer")
        grad = collect(grad, ctx.layout)
        if not ctx.needs_input_grad[1]:
            return grad, None, None
        return grad, from_first_rank(bias_gradient(grad.reshape(-1, grad.shape[-1])), ctx.layout), None


class JoinColumns(torch.autograd.Function):
    """Join the shards' columns into `total` columns on every rank. The gradient is this rank's slice."""

    @staticmethod
    def forward(ctx: Any, columns: torch.Tensor, total: int, layout: Layout) -> torch.Tensor:
        ctx.span = layout.span(total)
        # gloo cannot gather uneven parts.
        padded = F.pad(columns, (0, layout.longest_shard(total) - columns.shape[-1]))
        parts = stack_ranks(padded, layout.group, layout.size)
        return torch.cat([parts[rank, ..., : layout.span(total, rank)[1]] for rank in range(layout.size)], dim=-1)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        refuse_second_derivative("a sharded layer")
        return grad.narrow(-1, *ctx.span), None, None


def refuse_second_derivative(operation: str) -> None:
    """Call first in a backward pass. `once_differentiable` would let a gradient penalty silently count as constant."""
    if not torch.compiler.is_compiling() and (torch.is_grad_enabled() or forward_ad._current_level >= 0):
        raise NotImplementedError(
            f"{operation} has no second derivative, so its backward pass cannot run with create_graph=True or under "
            "forward-mode AD"
        )
