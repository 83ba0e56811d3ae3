"""The autograd operation of a loss that is a weighted sum over tokens, and the steps that all sweeps share."""

import math
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist

from tpembed.distributed._collectives import (
    all_gather_sequence,
    check_sequence_parts,
    check_sequence_splits,
    reduce,
    refuse_second_derivative,
)
from tpembed.distributed._layout import Layout
from tpembed.ops import _dispatch
from tpembed.ops._checks import check_float, check_numbers
from tpembed.ops._dispatch import as_rows, needs_grad
from tpembed.ops.loss._sweep import Results, Wanted

Tensor = torch.Tensor


class LossReport(NamedTuple):
    """What a loss saw on its way, with no gradient. Each is a mean, a sum or one for each token, as the loss is."""

    #: Of the predicted distribution, in nats.
    entropy: Tensor
    #: Whether the label has the largest logit. Distillation has neither this nor a z-loss.
    accuracy: Tensor | None = None
    #: The part of the loss that `z_loss` adds.
    z_loss: Tensor | None = None


class Sweeps(Protocol):
    """A loss's settings, through which `ReducedLoss` runs its sweep."""

    def sweep(
        self, x: Tensor, shard: Tensor, bias: Tensor | None, weights: Tensor, wanted: Wanted, layout: Layout, *rest: Any
    ) -> Results:
        """Call the loss's operator. `rest` are the `targets` that `ReducedLoss` was given."""

    def without_report(self) -> "Sweeps":
        """The settings for a sweep in the backward pass, whose report is not read."""


class ReducedLoss(torch.autograd.Function):
    """A scalar loss's gradients are known up to one factor, so the forward pass computes them while it has the logits.

    The backward pass sweeps again where that cannot be: for a loss `per_token`, for a second pass through a retained
    graph, and in fp16, where gradients underflow unless the loss scale is applied before they are rounded.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        shard: Tensor,
        bias: Tensor | None,
        weights: Tensor,
        per_token: bool,
        options: Sweeps,
        layout: Layout,
        partial_gradient: bool,
        wanted: Wanted,
        *targets: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        ctx.options, ctx.layout, ctx.wanted = options.without_report(), layout, wanted
        ctx.summed_over = Layout() if partial_gradient else layout
        early = any(wanted) and not per_token and x.dtype != torch.float16
        results = options.sweep(x, shard, bias, weights, wanted if early else Wanted(), layout, *targets)
        ctx.save_for_backward(x, shard, bias, weights, *targets)
        ctx.gradients = gradients_of(results) if early else None
        ctx.mark_non_differentiable(results.report)
        losses = results.losses.view(weights.shape) * weights
        return losses if per_token else losses.sum(), results.report

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("the fused loss")
        x, shard, bias, weights, *targets = ctx.saved_tensors
        # Dividing by a count of 0 gives ignored tokens a gradient that is not finite.
        grad = grad.where(weights != 0 if grad.ndim else weights.any(), 0)
        if (gradients := take_gradients(ctx)) is None:
            results = ctx.options.sweep(x, shard, bias, weights * grad, ctx.wanted, ctx.layout, *targets)
            gradients, grad = gradients_of(results), grad.new_ones(())
        shape = (*weights.shape, x.shape[-1])
        return *finish_gradients(gradients, grad, shape, ctx.wanted, ctx.summed_over), *[None] * (6 + len(targets))


def gradients_of(results: Results) -> list[Tensor]:
    return [results.grad_x, results.row_factors, results.grad_weight, results.grad_bias]


def take_gradients(ctx: Any) -> list[Tensor] | None:
    """Those that the forward pass has computed, if it has."""
    gradients = ctx.gradients
    if not torch.compiler.is_compiling():
        # They are scaled in place and handed to autograd, which keeps a tensor that no one else holds.
        ctx.gradients = None
    return gradients


def finish_gradients(
    gradients: list[Tensor], factor: Tensor, shape: tuple[int, ...], wanted: Wanted, layout: Layout
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The gradients of the input, whose whole sequence has this `shape`, of the weight and of the bias."""
    grad_x, row_factors, grad_weight, grad_bias = gradients
    return (
        reduce(_rescale(grad_x, factor, row_factors).view(shape), layout) if wanted.x else None,
        _rescale(grad_weight, factor, None) if wanted.weight else None,
        grad_bias * factor if wanted.bias else None,
    )


def _rescale(matrix: Tensor, factor: Tensor, row_factors: Tensor | None) -> Tensor:
    if _dispatch.uses_kernels(matrix) and not _dispatch.is_traced():
        from tpembed_kernels.loss.rescale import rescale_

        return rescale_(matrix, factor, row_factors)
    factor = factor.view(1, 1) if row_factors is None else row_factors[:, None] * factor
    return (matrix * factor).to(matrix.dtype) if torch.compiler.is_compiling() else matrix.mul_(factor)


def wanted_gradients(x: Tensor, shard: Tensor, bias: Tensor | None) -> Wanted:
    return Wanted(x=needs_grad(x), weight=needs_grad(shard), bias=needs_grad(bias))


def all_rows(x: Tensor, layout: Layout) -> Tensor:
    """The input as the sweep takes it."""
    return as_rows(all_gather_sequence(x, layout)).contiguous()


def group_name(layout: Layout) -> str | None:
    """An operator takes a process group by name, as PyTorch's functional collectives do."""
    return layout.group.group_name if layout.size > 1 else None


def other_shards(name: str | None, vocab_size: int) -> dict[str, Any]:
    """The arguments that tell a `Sweep` about the other shards."""
    group = None if name is None else dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]
    return {"group": group, "longest_shard": -(-vocab_size // (1 if group is None else group.size()))}


def reduced(per_token: Tensor, counted: Tensor, reduction: str) -> Tensor:
    """A report's row, which is 0 at the tokens that do not count."""
    if reduction == "none":
        return per_token.view(counted.shape)
    return per_token.sum() / counted.sum().clamp(min=1) if reduction == "mean" else per_token.sum()


def token_shape(x: Tensor, layout: Layout) -> tuple[int, ...]:
    return (*x.shape[:-2], x.shape[-2] * layout.size) if layout.splits_sequence else tuple(x.shape[:-1])


def check_one_for_each_token(name: str, values: Tensor, x: Tensor, layout: Layout) -> None:
    check_sequence_splits(values.shape[-1] if values.ndim else None, layout)
    check_sequence_parts(x, layout)
    if values.shape != (tokens := token_shape(x, layout)):
        raise ValueError(f"{name} must have shape {tokens}, one for each token, not {tuple(values.shape)}")


def check_reduction(reduction: str) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")


def check_whole_head(weight: Tensor, bias: Tensor | None, owner: str = "the") -> None:
    check_float(f"{owner} weight", weight)
    if weight.ndim != 2 or weight.shape[0] == 0:
        raise ValueError(f"{owner} weight must be a matrix with a row a class, but its shape is {tuple(weight.shape)}")
    if bias is not None:
        check_float(f"{owner} bias", bias)
        if bias.shape != weight.shape[:1]:
            raise ValueError(f"{owner} bias must have shape ({weight.shape[0]},), not {tuple(bias.shape)}")


def logit_transform(logit_scale: float, softcap: float | None, temperature: float = 1.0) -> tuple[float, float | None]:
    """Check the scale and the cap, and return them as floats. Dividing both divides the logits, by `temperature`."""
    check_numbers(logit_scale=logit_scale, softcap=softcap, temperature=temperature)
    if not -math.inf < logit_scale < math.inf:
        raise ValueError(f"logit_scale must be finite, not {logit_scale}")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap must be positive and finite, or None, not {softcap}")
    if not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be positive and finite, not {temperature}")
    return float(logit_scale / temperature), None if softcap is None else float(softcap / temperature)
