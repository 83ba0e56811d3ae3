"""The sharded matmul under sequence parallelism, with collectives that run beside other tokens' work.

A function here waits for the all-gather of its input, or starts the reduce-scatter of its output, or both. It keeps the
gathered input, so the backward pass gathers only gradients.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tpembed.distributed._collectives import refuse_second_derivative
from tpembed.distributed._transfers import InFlight, Transfer, token_gradient
from tpembed.ops.matmul._precision import PRECISIONS
from tpembed.ops.matmul._sharded import Gradients, Prepared, TwoStageStep, padded_parameters

Tensor = torch.Tensor


def padded_once(prepared: Prepared) -> Prepared:
    """Pad the parameters for their precision now, and not for each part of the tokens."""
    if prepared.step.precision == "native":
        return prepared
    return prepared._replace(parameters=padded_parameters(prepared.parameters, prepared.step.precision))


def gathered_matmul(prepared: Prepared, gathered: InFlight) -> Tensor:
    """A column split of the rows that are being gathered."""
    parameters = _parameters(prepared, gathered.transfer.unread().shape[0])
    out = _OneStage.apply(prepared.step, gathered.transfer, None, gathered.token, *parameters)
    return out if out.shape[1] == prepared.out_features else out[:, : prepared.out_features].contiguous()


def scattered_matmul(prepared: Prepared, x: Tensor, scatter: Transfer) -> InFlight:
    """A row split of the matrix `x`, whose sum over the ranks is then on its way."""
    x = PRECISIONS[prepared.step.precision].padded(x, 1)
    return InFlight(scatter, _OneStage.apply(prepared.step, None, scatter, x, *_parameters(prepared, x.shape[0])))


def both_matmuls(prepared: Prepared, gathered: InFlight, between: Callable[[], None], scatter: Transfer) -> InFlight:
    """A column split and then a row split, as in an MLP. What `between` does lies between them in both passes."""
    parameters = _parameters(prepared, gathered.transfer.unread().shape[0])
    step: Any = prepared.step
    return InFlight(scatter, in_two_stages(step, gathered.token, parameters, between, gathered.transfer, scatter))


def in_two_stages(
    step: TwoStageStep,
    x: Tensor,
    parameters: Sequence[Tensor | None],
    between: Callable[[], None],
    source: Transfer | None = None,
    sink: Transfer | None = None,
) -> Tensor:
    """Run the step as two autograd nodes. Given a `source`, `x` is its token. Given a `sink`, so is the result."""
    shared = _Shared(step)
    token = _FirstStage.apply(shared, source, x, *parameters)
    between()
    return _SecondStage.apply(shared, sink, token)


def _parameters(prepared: Prepared, tokens: int) -> Sequence[Tensor | None]:
    if not prepared.adapters:
        return prepared.parameters
    return *prepared.parameters, *padded_parameters(prepared.masks(tokens), prepared.step.precision)


def _finish(gradients: Gradients, source: Transfer | None, wants_x: bool) -> tuple[Tensor | None, ...]:
    """The input's gradient travels during the matmuls for the parameters'."""
    grad_x = gradients.of_input() if wants_x else None
    if grad_x is not None and source is not None:
        grad_x = source.start_backward(grad_x)
    return grad_x, *gradients.of_parameters()


class _OneStage(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: Any, source: Transfer | None, sink: Transfer | None, x: Tensor, *others: Any) -> Tensor:
        x = x if source is None else source.wait()
        out, *saved = step.forward(x, others)
        ctx.save_for_backward(x if step.needs_input(ctx.needs_input_grad[4:]) else None, *others, *saved)
        ctx.step, ctx.source, ctx.sink = step, source, sink
        return out if sink is None else sink.start(out)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("a tpembed layer")
        (wants_x, *wanted), (x, *tensors) = ctx.needs_input_grad[3:], ctx.saved_tensors
        grad = grad.contiguous() if ctx.sink is None else ctx.sink.wait()
        gradients = ctx.step.backward(grad, x, tensors[: len(wanted)], tensors[len(wanted) :], wanted)
        return None, None, None, *_finish(gradients, ctx.source, wants_x)


class _Shared:
    """What one stage leaves for the other. Each pass empties it, since autograd must own whatever is kept."""

    def __init__(self, step: TwoStageStep) -> None:
        self.step = step
        self.wanted: Sequence[bool] = ()
        self.left: Any = None

    def take(self) -> Any:
        left, self.left = self.left, None
        return left


class _FirstStage(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shared: _Shared, source: Transfer | None, x: Tensor, *parameters: Any) -> Tensor:
        x, shared.wanted = x if source is None else source.wait(), ctx.needs_input_grad[3:]
        finish = shared.step.start_forward(x, parameters)
        shared.left = finish, x if shared.step.needs_input(shared.wanted) else None, parameters
        ctx.shared, ctx.source = shared, source
        return x.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_finish(ctx.shared.take(), ctx.source, ctx.needs_input_grad[2])


class _SecondStage(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shared: _Shared, sink: Transfer | None, _: Tensor) -> Tensor:
        finish, x, parameters = shared.take()
        out, *saved = finish()
        ctx.save_for_backward(x, *parameters, *saved)
        ctx.shared, ctx.sink = shared, sink
        return out if sink is None else sink.start(out)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor]:
        refuse_second_derivative("a tpembed layer")
        shared, (x, *tensors) = ctx.shared, ctx.saved_tensors
        grad, count = grad.contiguous() if ctx.sink is None else ctx.sink.wait(), len(shared.wanted)
        shared.left = shared.step.backward(grad, x, tensors[:count], tensors[count:], shared.wanted)
        return None, None, token_gradient(grad.device, grad.dtype)
