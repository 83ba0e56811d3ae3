"""The head's matmul and the cross-entropy loss as one autograd operation."""

import math
from numbers import Integral
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from tpembed._dtypes import gradient_dtype, math_dtype, matmul_dtype
from tpembed.distributed._collectives import (
    all_gather_sequence,
    check_sequence_parts,
    check_sequence_splits,
    reduce,
    refuse_second_derivative,
)
from tpembed.distributed._layout import Layout
from tpembed.ops import _dispatch
from tpembed.ops._checks import (
    check_float,
    check_hidden_states,
    check_ids,
    check_in_range,
    check_numbers,
    check_same_device,
)
from tpembed.ops._dispatch import as_rows, needs_grad, operator
from tpembed.ops.loss._chunks import Head
from tpembed.ops.loss._objectives import CrossEntropy
from tpembed.ops.loss._sweep import Results, Sweep, Wanted

Tensor = torch.Tensor


class LossOptions(NamedTuple):
    vocab_size: int
    ignore_index: int
    logit_scale: float
    softcap: float | None
    label_smoothing: float
    z_loss: float


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    """`F.cross_entropy(F.linear(x, weight, bias).float(), labels)`, holding only a bounded chunk of the logits.

    The options are those of `VocabParallelLMHead`. Labels are not shifted. The mean over no counted labels is 0.
    """
    check_float("the weight", weight)
    if weight.ndim != 2 or weight.shape[0] == 0:
        raise ValueError(f"the weight must be a matrix with a row a class, but its shape is {tuple(weight.shape)}")
    if bias is not None:
        check_float("the bias", bias)
        if bias.shape != weight.shape[:1]:
            raise ValueError(f"the bias must have shape ({weight.shape[0]},), not {tuple(bias.shape)}")
    options = LossOptions(
        weight.shape[0], ignore_index, *logit_transform(logit_scale, softcap), label_smoothing, z_loss
    )
    return sharded_cross_entropy(x, weight, bias, labels, reduction, options, Layout())


def logit_transform(logit_scale: float, softcap: float | None) -> tuple[float, float | None]:
    """Check the scale and the cap, and return them as floats."""
    check_numbers(logit_scale=logit_scale, softcap=softcap)
    if not -math.inf < logit_scale < math.inf:
        raise ValueError(f"logit_scale must be finite, not {logit_scale}")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap must be positive and finite, or None, not {softcap}")
    return float(logit_scale), None if softcap is None else float(softcap)


def sharded_cross_entropy(
    x: Tensor, shard: Tensor, bias: Tensor | None, labels: Tensor, reduction: str, options: LossOptions, layout: Layout
) -> Tensor:
    check_hidden_states(x, shard, bias)
    check_ids("labels", labels)
    check_same_device("labels", labels, "the input", x)
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    check_numbers(label_smoothing=options.label_smoothing, z_loss=options.z_loss)
    if not isinstance(options.ignore_index, Integral):
        raise TypeError(f"ignore_index must be an integer, not {options.ignore_index!r}")
    if not 0 <= options.label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, not {options.label_smoothing}")
    if not 0 <= options.z_loss < math.inf:
        raise ValueError(f"z_loss must be finite and not negative, not {options.z_loss}")
    check_sequence_splits(labels.shape[-1] if labels.ndim else None, layout)
    check_sequence_parts(x, layout)
    tokens = (*x.shape[:-2], x.shape[-2] * layout.size) if layout.splits_sequence else tuple(x.shape[:-1])
    if labels.shape != tokens:
        raise ValueError(f"labels must have shape {tokens}, one for each token, not {tuple(labels.shape)}")
    x = x.to(matmul_dtype(x, shard, bias))
    wanted = Wanted(x=needs_grad(x), weight=needs_grad(shard), bias=needs_grad(bias))
    return _Loss.apply(x, shard, bias, labels, reduction, options, layout, wanted)


class _Loss(torch.autograd.Function):
    """A scalar loss's gradients are known up to one factor, so the forward pass computes them while it has the logits.

    The backward pass sweeps again where that cannot be: for `reduction="none"`, for a second pass through a retained
    graph, and in fp16, where gradients underflow unless the loss scale is applied before they are rounded.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        shard: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        reduction: str,
        options: LossOptions,
        layout: Layout,
        wanted: Wanted,
    ) -> Tensor:
        ctx.options, ctx.layout, ctx.wanted = options, layout, wanted
        weights = (labels != options.ignore_index).to(math_dtype(x.dtype))
        if reduction == "mean":
            weights = weights / weights.sum().clamp(min=1)
        early = any(wanted) and reduction != "none" and x.dtype != torch.float16
        results = _sweep(x, shard, bias, labels, weights, wanted if early else Wanted(), options, layout)
        ctx.save_for_backward(x, shard, bias, labels, weights)
        ctx.results = list(results) if early else None
        if reduction == "none":
            return results.losses.view(labels.shape).clone()
        return (results.losses * weights.reshape(-1)).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("the fused loss")
        x, shard, bias, labels, weights = ctx.saved_tensors
        # Dividing by a count of 0 gives ignored tokens a gradient that is not finite.
        grad = grad.where(weights != 0 if grad.ndim else weights.any(), 0)
        wanted, layout = ctx.wanted, ctx.layout
        if ctx.results is None:
            results = _sweep(x, shard, bias, labels, weights * grad, wanted, ctx.options, layout)
            grad = grad.new_ones(())
        else:
            results = Results(*ctx.results)
            if not torch.compiler.is_compiling():
                # They are scaled in place and handed to autograd, which keeps a tensor that no one else holds.
                ctx.results = None
        grad_x = None
        if wanted.x:
            grad_x = reduce(
                _rescale(results.grad_x, grad, results.row_factors).view(*labels.shape, x.shape[-1]), layout
            )
        grad_shard = _rescale(results.grad_weight, grad, None) if wanted.weight else None
        return grad_x, grad_shard, results.grad_bias * grad if wanted.bias else None, *[None] * 5


def _sweep(
    x: Tensor,
    shard: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    token_weights: Tensor,
    wanted: Wanted,
    options: LossOptions,
    layout: Layout,
) -> Results:
    results = _sweep_operator(
        as_rows(all_gather_sequence(x, layout)).contiguous(),
        shard,
        bias,
        labels.reshape(-1).long(),
        token_weights.reshape(-1),
        wanted=list(wanted),
        first_row=layout.span(options.vocab_size)[0],
        group_name=layout.group.group_name if layout.size > 1 else None,
        **options._asdict(),
    )
    return Results(*results)


def _fake_sweep(x: Tensor, weight: Tensor, *_: object, wanted: list[bool], **__: object) -> list[Tensor]:
    return list(Results.empty(x, weight, Wanted(*wanted), gradient_dtype(x.dtype, weight.dtype)))


@operator("cross_entropy_sweep", fake=_fake_sweep)
def _sweep_operator(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    token_weights: Tensor,
    *,
    wanted: list[bool],
    first_row: int,
    vocab_size: int,
    ignore_index: int,
    logit_scale: float,
    softcap: float | None,
    label_smoothing: float,
    z_loss: float,
    group_name: str | None,
) -> list[Tensor]:
    """The sweep with the flat arguments and results that an operator must have."""
    counted = labels != ignore_index
    check_in_range("label", labels, (labels.clamp(0, vocab_size - 1) == labels) | ~counted, vocab_size)
    # The process group travels by name, as in PyTorch's functional collectives.
    group = None if group_name is None else dist.distributed_c10d._resolve_process_group(group_name)  # type: ignore[arg-type]
    sweep = Sweep(
        x=x,
        head=Head(weight, bias, logit_scale, softcap),
        objective=CrossEntropy(vocab_size, label_smoothing, z_loss),
        columns=labels - first_row if first_row else labels.contiguous(),
        counted=counted,
        token_weights=token_weights.contiguous(),
        wanted=Wanted(*wanted),
        group=group,
        longest_shard=-(-vocab_size // (1 if group is None else group.size())),
    )
    return list(sweep.run())


def _rescale(matrix: Tensor, factor: Tensor, row_factors: Tensor | None) -> Tensor:
    if _dispatch.uses_kernels(matrix) and not _dispatch.is_traced():
        from tpembed_kernels.loss.rescale import rescale_

        return rescale_(matrix, factor, row_factors)
    factor = factor.view(1, 1) if row_factors is None else row_factors[:, None] * factor
    return (matrix * factor).to(matrix.dtype) if torch.compiler.is_compiling() else matrix.mul_(factor)
