"""The collectives at the two edges of a sharded region, where each rank computes a part of the result.

| Edge     | Forward                  | Backward                 |
| -------- | ------------------------ | ------------------------ |
| Entering | `all_gather_sequence`    | `reduce`                 |
| Leaving  | `reduce`                 | `all_gather_sequence`    |

Without sequence parallelism, `reduce` is an all-reduce and `all_gather_sequence` does nothing. With it, they are a
reduce-scatter and an all-gather along dimension -2.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd import forward_ad

from tpembed.distributed import _recorded
from tpembed.distributed._calls import all_gather_into, reduce_scatter_into, start_all_reduce
from tpembed.distributed._layout import Layout


def all_gather(x: torch.Tensor, group: dist.ProcessGroup, size: int) -> torch.Tensor:
    """Every rank's `x`, stacked along a new first dimension."""
    stacked = x.new_empty(size * x.numel())
    all_gather_into(stacked, x.contiguous().view(-1), group=group)
    return stacked.view(size, *x.shape)


def all_gather_chunks(chunk: torch.Tensor, dim: int, total: int, group: dist.ProcessGroup) -> torch.Tensor:
    """Join the ranks' chunks along `dim`, where the whole has length `total`. The last ones may be short or empty."""
    dim, size = dim % chunk.ndim, group.size()
    # gloo cannot gather uneven parts.
    if missing := -(-total // size) - chunk.shape[dim]:
        chunk = torch.cat([chunk, chunk.new_zeros(*chunk.shape[:dim], missing, *chunk.shape[dim + 1 :])], dim)
    return all_gather(chunk, group, size).movedim(0, dim).flatten(dim, dim + 1).narrow(dim, 0, total).contiguous()


def all_gather_sequence(x: torch.Tensor, layout: Layout) -> torch.Tensor:
    """The whole sequence, of which `x` may be only this rank's part."""
    if not layout.splits_sequence:
        return x
    return all_gather(x, layout.group, layout.size).movedim(0, -3).flatten(-3, -2)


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
        work = reduce_scatter_into(total.view(-1), partial.view(-1), group=layout.group, async_op=True)
    else:
        total = partial
        work = _recorded.start(functools.partial(start_all_reduce, layout.group), total)

    def wait() -> torch.Tensor:
        work.wait()
        return total

    return wait


def _traceable_reduce(partial: torch.Tensor, layout: Layout) -> torch.Tensor:
    # Compiled by PyTorch 2.11, an autograd function that returns a tensor it changed in place gets no gradient.
    collectives, name = torch.ops._c10d_functional, layout.group.group_name
    if layout.sequence_parallel:
        return collectives.wait_tensor(collectives.reduce_scatter_tensor(partial, "sum", layout.size, name))[0]
    # The same goes for the one that `wait_tensor` hands back, under `backend="eager"`.
    return collectives.wait_tensor(collectives.all_reduce(partial, "sum", name)).clone()


def reduce(partial: torch.Tensor, layout: Layout) -> torch.Tensor:
    return partial if layout.size == 1 else start_reduce(partial, layout)()


def all_to_all(rows: torch.Tensor, sent: list[int], received: list[int], layout: Layout) -> torch.Tensor:
    """Send the next `sent[r]` of the contiguous `rows` to rank `r`, and return what the ranks send, in their order."""
    if torch.compiler.is_compiling():
        collectives = torch.ops._c10d_functional
        return collectives.wait_tensor(collectives.all_to_all_single(rows, received, sent, layout.group.group_name))
    result = rows.new_empty((sum(received), *rows.shape[1:]))
    options: dict[str, Any] = {"group": layout.group, "async_op": True}
    _recorded.start(lambda to, x: dist.all_to_all_single(to, x, received, sent, **options), result, rows).wait()
    return result


def broadcast(x: torch.Tensor, layout: Layout) -> torch.Tensor:
    """The first TP rank's `x` on every rank, so that what is replicated stays equal to the bit."""
    if layout.size == 1:
        return x
    if torch.compiler.is_compiling():
        return all_gather(x, layout.group, layout.size)[0]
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
    lengths = all_gather(x.new_full((1,), x.shape[-2], dtype=torch.int64), layout.group, layout.size)
    equal = (lengths == x.shape[-2]).all()
    problem = f"sequence_parallel=True needs a sequence length that the {layout.size} ranks divide into equal parts"
    if x.is_cuda or torch.compiler.is_compiling():
        torch._assert_async(equal, problem)
    elif not equal:
        raise ValueError(f"{problem}, not {int(lengths.sum())} split as {lengths.flatten().tolist()}")


def sum_in_buckets(tensors: Sequence[torch.Tensor], layout: Layout) -> list[torch.Tensor]:
    """Each tensor's sum over the TP ranks, in one all-reduce for each dtype. The tensors are left as they are."""
    sums = list(tensors)
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        members = [index for index, tensor in enumerate(tensors) if tensor.dtype == dtype]
        bucket = reduce(torch.cat([tensors[index].reshape(-1) for index in members]), layout.without_sequence_split())
        for index, total in zip(members, bucket.split([tensors[index].numel() for index in members]), strict=True):
            # A parameter's gradient would otherwise keep the whole bucket in memory.
            sums[index] = (total.clone() if index else total).view(tensors[index].shape)
    return sums


class CopyToShards(torch.autograd.Function):
    """Enter a sharded region with replicated tensors. The backward pass sums their gradients over the ranks."""

    @staticmethod
    def forward(ctx: Any, layout: Layout, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.layout = layout
        # An inactive adapter's parameters must get no gradient, and not one of zeros.
        ctx.set_materialize_grads(False)
        return tuple(tensor.view_as(tensor) for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        refuse_second_derivative("a sharded layer")
        sums = iter(sum_in_buckets([grad for grad in grads if grad is not None], ctx.layout))
        return None, *[None if grad is None else next(sums) for grad in grads]


class ReduceFromShards(torch.autograd.Function):
    """Leave a sharded region: sum the ranks' partial results."""

    @staticmethod
    def forward(ctx: Any, partial: torch.Tensor, layout: Layout) -> torch.Tensor:
        ctx.layout = layout
        return reduce(partial.clone(memory_format=torch.contiguous_format), layout)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        refuse_second_derivative("a sharded layer")
        return all_gather_sequence(grad, ctx.layout), None


class GatherColumns(torch.autograd.Function):
    """Join the shards' columns into `total` columns on every rank. The gradient is this rank's slice."""

    @staticmethod
    def forward(ctx: Any, columns: torch.Tensor, total: int, layout: Layout) -> torch.Tensor:
        ctx.span = layout.span(total)
        whole = all_gather_chunks(columns, -1, total, layout.group)
        # Compiled by PyTorch 2.11, an autograd function gets a zero gradient if its last operation returned its own
        # input, as `contiguous` may.
        return whole.clone() if torch.compiler.is_compiling() else whole

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        refuse_second_derivative("a sharded layer")
        return grad.narrow(-1, *ctx.span), None, None


class SplitColumns(torch.autograd.Function):
    """Keep this rank's columns of a replicated tensor. The backward pass joins the ranks' gradients."""

    @staticmethod
    def forward(ctx: Any, whole: torch.Tensor, layout: Layout) -> torch.Tensor:
        ctx.total, ctx.layout = whole.shape[-1], layout
        return whole.narrow(-1, *layout.span(ctx.total)).clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        refuse_second_derivative("a sharded layer")
        return all_gather_chunks(grad, -1, ctx.total, ctx.layout.group), None


def refuse_second_derivative(operation: str) -> None:
    """Call first in a backward pass. `once_differentiable` would let a gradient penalty silently count as constant."""
    if not torch.compiler.is_compiling() and (torch.is_grad_enabled() or forward_ad._current_level >= 0):
        raise NotImplementedError(
            f"{operation} has no second derivative, so its backward pass cannot run with create_graph=True or under "
            "forward-mode AD; estimate a Hessian-vector product from the difference of two ordinary gradients, or use "
            "PyTorch's own modules for this part of the model"
        )
