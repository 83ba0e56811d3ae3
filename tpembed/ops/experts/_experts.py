"""The experts as an autograd function: one collective each way, around the work for this rank's experts.

TP peers hold the same tokens, so none has to travel. Each rank computes the choices that fall on its experts, and the
sum over the ranks is the output. The backward pass sums the gradients of the input and of the routing weights together.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from tpembed._dtypes import gradient_dtype, math_dtype, matmul_dtype
from tpembed.distributed._collectives import (
    all_gather_sequence,
    check_sequence_parts,
    reduce,
    refuse_second_derivative,
    start_reduce,
)
from tpembed.distributed._layout import Layout
from tpembed.ops._checks import check_float, check_ids, check_same_device
from tpembed.ops._dispatch import as_rows, needs_grad
from tpembed.ops.experts import _steps
from tpembed.ops.experts._gate import Gate
from tpembed.ops.matmul._overlapped import in_two_stages
from tpembed.ops.matmul._sharded import Gradients

Tensor = torch.Tensor


class Form(NamedTuple):
    """All that a call needs but tensors."""

    num_experts: int
    gate: Gate
    # The weights are `[experts, inputs, outputs]`.
    transposed: bool
    recompute: bool
    layout: Layout


def routed_experts(
    form: Form,
    x: Tensor,
    ids: Tensor,
    scales: Tensor,
    parameters: Sequence[Any],
    between: Callable[[], None] | None = None,
) -> Tensor:
    """`parameters` are this rank's shards of the up and down weights, and then of their biases.

    Given `between`, which runs between the two matmuls, the output and the gradients are only this rank's terms.
    """
    _check(x, ids, scales, parameters, hidden_size=parameters[0].shape[1 if form.transposed else 2])
    check_sequence_parts(x if x.ndim < 2 else as_rows(x), form.layout)
    rows = as_rows(x).to(matmul_dtype(x, *parameters))
    keep = needs_grad(x, scales, *parameters) and not form.recompute
    if between is None:
        out = _Experts.apply(form, keep, rows, as_rows(ids), as_rows(scales), *parameters)
    else:
        out = in_two_stages(_Term(form, keep), rows, (as_rows(ids), as_rows(scales), *parameters), between)
    return out.to(x.dtype) if x.ndim == 2 else out.to(x.dtype).view(x.shape)


def _check(x: Tensor, ids: Tensor, scales: Tensor, parameters: Sequence[Tensor | None], hidden_size: int) -> None:
    check_float("the input", x)
    check_ids("top_k_index", ids)
    check_float("top_k_weights", scales)
    for name, other in (("top_k_index", ids), ("top_k_weights", scales), *(("the weights", p) for p in parameters)):
        if other is not None:
            check_same_device("the input", x, name, other)
    if x.ndim == 0 or x.shape[-1] != hidden_size:
        raise ValueError(f"the input's last dimension must be {hidden_size}, but its shape is {tuple(x.shape)}")
    if ids.ndim != x.ndim or ids.shape[:-1] != x.shape[:-1] or ids.shape != scales.shape or ids.shape[-1] == 0:
        raise ValueError(
            f"top_k_index and top_k_weights must both hold one or more choices for each token of the input "
            f"{tuple(x.shape)}, but their shapes are {tuple(ids.shape)} and {tuple(scales.shape)}"
        )


def _operands(form: Form, dtype: torch.dtype, parameters: Sequence[Any]) -> tuple[Any, ...]:
    """The parameters as the steps take them. Each pass casts them, so that no copy is kept between the two."""
    up, down = (each.to(dtype) for each in parameters[:2])
    biases = [each if each is None else each.to(dtype) for each in parameters[2:]]
    return (up.mT, down.mT, *biases) if form.transposed else (up, down, *biases)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, form: Form, keep: bool, *tensors: Any) -> Tensor:
        (x, ids, scales, *parameters), layout = tensors, form.layout
        up, down, up_bias, down_bias = _operands(form, x.dtype, parameters)
        ctx.form, ctx.scales_dtype = form, scales.dtype
        scales = all_gather_sequence(scales, layout).to(math_dtype(x.dtype)).contiguous()
        first, count = layout.span(form.num_experts)
        order, offsets = _steps.sort_slots(all_gather_sequence(ids, layout), first, count, form.num_experts)
        hidden, pre = _steps.project_up(all_gather_sequence(x, layout), up, up_bias, order, offsets, keep, *form.gate)
        ctx.save_for_backward(x, scales, pre if keep else None, order, offsets, *parameters)
        return reduce(_steps.project_to_tokens(hidden, down, down_bias, scales, order, offsets), layout)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("SwiGLUExperts")
        form, layout = ctx.form, ctx.form.layout
        wants_x, _, wants_scales, *wanted = ctx.needs_input_grad[2:]
        x, scales, pre, order, offsets, *parameters = ctx.saved_tensors
        up, down, up_bias, down_bias = _operands(form, x.dtype, parameters)
        grad = all_gather_sequence(grad, layout)
        if pre is None or wanted[0]:
            x = all_gather_sequence(x, layout)
        if pre is None:
            pre = _steps.project_up(x, up, up_bias, order, offsets, True, *form.gate)[1]
        grad_pre, scaled, grad_scales = _steps.project_down_backward(
            grad, down, down_bias, pre, scales, order, offsets, *form.gate
        )
        wait = _start_sums(
            _steps.project_to_tokens(grad_pre, up.mT, None, None, order, offsets) if wants_x else None,
            grad_scales.to(ctx.scales_dtype) if wants_scales else None,
            layout,
        )

        # The ranks exchange those two gradients during the matmuls below.
        grads = _parameter_gradients(form, parameters, wanted, (x, grad_pre), (scaled, grad), scales, order, offsets)
        grad_x, grad_scales = wait()
        return None, None, grad_x, None, grad_scales, *grads


def _parameter_gradients(
    form: Form,
    parameters: Sequence[Any],
    wanted: Sequence[bool],
    up: tuple[Tensor, Tensor],
    down: tuple[Tensor, Tensor],
    scales: Tensor,
    *slots: Tensor,
) -> tuple[Tensor | None, ...]:
    """`up` and `down` are each matmul's input and its output's gradient. `slots` are the order and the offsets."""
    (x, grad_pre), (scaled, grad), (order, offsets) = up, down, slots
    dtypes = [gradient_dtype(x.dtype, each.dtype) for each in parameters[:2]]
    return (
        _steps.weight_gradient(grad_pre, x, order, offsets, not form.transposed, dtypes[0]) if wanted[0] else None,
        _steps.weight_gradient(scaled, grad, order, offsets, form.transposed, dtypes[1]) if wanted[1] else None,
        _steps.bias_gradient(grad_pre, None, order, offsets) if wanted[2] else None,
        _steps.bias_gradient(grad, scales, order, offsets) if wanted[3] else None,
    )


class _Term(NamedTuple):
    """This rank's term of the output, as a `TwoStageStep`. The ids and the scales come before its parameters."""

    form: Form
    keep: bool

    def needs_input(self, wanted: Sequence[bool]) -> bool:
        return True

    def start_forward(self, x: Tensor, parameters: Sequence[Any]) -> Callable[[], Sequence[Tensor]]:
        (ids, scales, *parameters), form = parameters, self.form
        up, down, up_bias, down_bias = _operands(form, x.dtype, parameters)
        scales = scales.to(math_dtype(x.dtype)).contiguous()
        order, offsets = _steps.sort_slots(ids, *form.layout.span(form.num_experts), form.num_experts)
        hidden, pre = _steps.project_up(x, up, up_bias, order, offsets, self.keep, *form.gate)
        return lambda: (_steps.project_to_tokens(hidden, down, down_bias, scales, order, offsets), pre, order, offsets)

    def backward(
        self, grad: Tensor, x: Any, parameters: Sequence[Any], saved: Sequence[Tensor], wanted: Sequence[bool]
    ) -> Gradients:
        (_, scales, *parameters), (pre, order, offsets), form = parameters, saved, self.form
        up, down, up_bias, down_bias = _operands(form, x.dtype, parameters)
        scales = scales.to(math_dtype(x.dtype)).contiguous()
        if not self.keep:
            pre = _steps.project_up(x, up, up_bias, order, offsets, True, *form.gate)[1]
        grad_pre, scaled, grad_scales = _steps.project_down_backward(
            grad, down, down_bias, pre, scales, order, offsets, *form.gate
        )

        def of_parameters() -> tuple[Tensor | None, ...]:
            operands = (x, grad_pre), (scaled, grad), scales, order, offsets
            grads = _parameter_gradients(form, parameters, wanted[2:], *operands)
            return None, grad_scales if wanted[1] else None, *grads

        return Gradients(lambda: _steps.project_to_tokens(grad_pre, up.mT, None, None, order, offsets), of_parameters)


def _start_sums(grad_x: Tensor | None, grad_scales: Tensor | None, layout: Layout) -> Callable[[], tuple[Any, Any]]:
    """Start summing the two over the ranks, in one collective. The function returned waits for the sums."""
    if layout.size == 1 or (grad_x is None and grad_scales is None):
        return lambda: (grad_x, grad_scales)
    if grad_x is None or grad_scales is None:
        wait = start_reduce(grad_scales if grad_x is None else grad_x, layout)  # type: ignore[arg-type]
        return lambda: (None, wait()) if grad_x is None else (wait(), None)
    # Only one rank has a value for each slot, so the sum rounds nothing. An fp32 gradient therefore arrives whole if it
    # travels beside a bf16 one as three bf16 terms.
    terms, rest = [grad_scales.to(grad_x.dtype)], grad_scales
    for _ in range(2 if grad_scales.dtype.itemsize > grad_x.dtype.itemsize else 0):
        rest = rest - terms[-1]
        terms.append(rest.to(grad_x.dtype))
    width, dtype, count = grad_x.shape[1], grad_scales.dtype, len(terms)
    wait = start_reduce(torch.cat((grad_x, *terms), 1), layout)

    def split() -> tuple[Tensor, Tensor]:
        both = wait()
        return both[:, :width], both[:, width:].unflatten(1, (count, -1)).sum(1, dtype=dtype)

    return split
