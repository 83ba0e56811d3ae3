"""Collectives that start in one autograd node and end in a later one, so that other work runs between the two.

| Direction | Forward                          | Backward                         |
| --------- | -------------------------------- | -------------------------------- |
| Gather    | All-gather the ranks' own rows   | Reduce-scatter                   |
| Scatter   | Reduce-scatter to their own rows | All-gather                       |

Autograd never sees a tensor that is still being written. The two nodes are joined by an empty *token*, and the values
can only be had from `Transfer.wait`. Autograd runs nodes in the reverse order of their creation, so the backward pass
mirrors the forward pass: it starts a collective where that one waited, and waits where it started.
"""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from tpembed._dtypes import math_dtype
from tpembed.distributed import _recorded
from tpembed.distributed._calls import start_all_gather, start_all_reduce, start_reduce_scatter
from tpembed.distributed._collectives import refuse_second_derivative

Tensor = torch.Tensor


class Transfer:
    """One collective over the rows of a matrix in each pass. It uses the process group's own stream.

    Args:
        is_partial: Whether each rank holds only a term of the whole matrix, or of its gradient if this gathers.
            Otherwise they all hold the same, and scattering needs no collective.
    """

    def __init__(self, group: dist.ProcessGroup, gathers: bool, is_partial: bool = True) -> None:
        self.group, self.gathers, self.is_partial = group, gathers, is_partial
        self._work: Any = None
        # The source is held too, so that the allocator cannot reuse it while it is being read.
        self._source: Tensor | None = None
        self._result: Tensor | None = None

    def start(self, rows: Tensor) -> Tensor:
        """Start the forward pass's collective, and return a token."""
        self._start(rows, self.gathers)
        return rows.new_empty(0)

    def start_backward(self, grad: Tensor) -> Tensor:
        """Start the backward pass's collective, and return the token's gradient."""
        self._start(grad, not self.gathers)
        return token_gradient(grad.device, grad.dtype)

    def wait(self) -> Tensor:
        """The result. On a GPU it is the current stream that waits, and not the host."""
        if self._work is not None:
            self._work.wait()
        result, self._work, self._source, self._result = self._result, None, None, None
        assert result is not None
        return result

    def unread(self) -> Tensor:
        """The forward pass's result, only for its shape, dtype and device."""
        assert self._result is not None
        return self._result

    def _start(self, rows: Tensor, gathers: bool) -> None:
        if self._work is not None:
            # An earlier backward pass has stopped short of the node that waits.
            self.wait()
        group, (count, width) = self.group, rows.shape
        self._source = rows = rows.contiguous()
        if gathers:
            self._result = rows.new_empty(count * group.size(), width)
            self._work = _recorded.start(partial(start_all_gather, group), self._result, rows)
        elif self.is_partial:
            self._result = rows.new_empty(count // group.size(), width)
            self._work = _recorded.start(partial(start_reduce_scatter, group), self._result, rows)
        else:
            self._result = rows.chunk(group.size())[group.rank()].clone()


@cache
def token_gradient(device: torch.device, dtype: torch.dtype) -> Tensor:
    """With `None` in its place, autograd might run the next node on another thread, and so out of order."""
    return torch.empty(0, device=device, dtype=dtype)


class InFlight(NamedTuple):
    """A transfer that has started. Exactly one autograd node must take it up."""

    transfer: Transfer
    token: Tensor


def send(rows: Tensor, transfer: Transfer) -> InFlight:
    return InFlight(transfer, _Send.apply(transfer, rows))


def receive(sent: InFlight) -> Tensor:
    return _Receive.apply(*sent)


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, transfer: Transfer, rows: Tensor) -> Tensor:
        ctx.transfer = transfer
        return transfer.start(rows)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, Tensor]:
        return None, ctx.transfer.wait()


class _Receive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, transfer: Transfer, _: Tensor) -> Tensor:
        ctx.transfer = transfer
        return transfer.wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        refuse_second_derivative("a sharded layer")
        return None, ctx.transfer.start_backward(grad)


class SummedCopies:
    """Stand-ins for replicated parameters that see only this rank's part of the work.

    The backward pass sums all their gradients in one all-reduce. They are at least fp32, so that a 16-bit parameter's
    gradient is rounded once, as in one process.

    Args:
        in_order: Whether the gradients must reach the parameters in a fixed order. Autograd's order among the leaves
            of one node depends on what else is in its queue, so each then gets a node of its own.
    """

    def __init__(self, parameters: Sequence[Tensor], group: dist.ProcessGroup, in_order: bool = False) -> None:
        trained = {id(each): each.view_as(each) if in_order else each for each in parameters if _trains(each)}
        copies = _SumGradients.apply(group, *trained.values()) if trained else ()
        self._copies = dict(zip(trained, copies, strict=True))

    def __call__(self, parameter: Tensor) -> Tensor:
        return self._copies[id(parameter)] if _trains(parameter) else parameter


def _trains(parameter: Tensor) -> bool:
    return parameter.requires_grad and torch.is_grad_enabled()


class _SumGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: dist.ProcessGroup, *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.group, ctx.dtypes = group, [each.dtype for each in parameters]
        # An inactive adapter's parameters must get no gradient, and not one of zeros.
        ctx.set_materialize_grads(False)
        return tuple(_copies(parameters, list(map(math_dtype, ctx.dtypes))))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        used = {index: grad for index, grad in enumerate(grads) if grad is not None}
        if used:
            parts = list(used.values())
            bucket = torch._utils._flatten_dense_tensors(parts)
            # Flattening a lone tensor gives a view, which autograd may share.
            bucket = bucket.clone() if len(parts) == 1 else bucket
            _recorded.start(partial(start_all_reduce, ctx.group), bucket).wait()
            sums = _copies(torch._utils._unflatten_dense_tensors(bucket, parts), [ctx.dtypes[index] for index in used])
            used = dict(zip(used, sums, strict=True))
        return None, *map(used.get, range(len(grads)))


def _copies(tensors: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> list[Tensor]:
    """In one launch."""
    copies = [torch.empty_like(each, dtype=dtype) for each, dtype in zip(tensors, dtypes, strict=True)]
    torch._foreach_copy_(copies, list(tensors))
    return copies
