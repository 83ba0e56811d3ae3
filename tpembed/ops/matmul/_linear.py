"""One rank's part of a linear layer, and the backward steps that the MLP shares with it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from tpembed._dtypes import as_dtype, bias_gradient, gradient_dtype, matmul_dtype
from tpembed.distributed._collectives import check_sequence_splits
from tpembed.ops._checks import check_hidden_states
from tpembed.ops._dispatch import as_rows, operator
from tpembed.ops.matmul._gemm import is_regular
from tpembed.ops.matmul._precision import PRECISIONS, choose_precision
from tpembed.ops.matmul._sharded import Edges, Gradients, Prepared, sharded_matmul

Tensor = torch.Tensor


def sharded_linear(x: Tensor, weight: Tensor, bias: Tensor | None, fp8: bool, edges: Edges) -> Tensor:
    """`F.linear` with this rank's `weight`. Where the ranks' outputs are summed, `bias` is whole and is added once."""
    check_hidden_states(x, weight, bias)
    x = as_dtype(x, matmul_dtype(x, weight, bias))
    step = _Linear(choose_precision(fp8, x))
    if not edges.leaves:
        return sharded_matmul(step, edges, x, (weight, bias), None, weight.shape[0])
    check_sequence_splits(x.shape[-2] if x.ndim > 1 else None, edges.layout)
    return sharded_matmul(step, edges, x, (weight, None), bias, weight.shape[0])


def joined_linear(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Any], fp8: bool, edges: Edges) -> Tensor:
    """The outputs of several column splits side by side, from one matmul. All of them have a bias, or none."""
    for weight, bias in zip(weights, biases, strict=True):
        check_hidden_states(x, weight, bias)
    x = as_dtype(x, matmul_dtype(x, *weights, *biases))
    step, parameters, features, _ = prepare_linear(weights, biases, choose_precision(fp8, x))
    return sharded_matmul(step, edges, x, parameters, None, features)


def prepare_linear(weights: Sequence[Tensor], biases: Sequence[Any], precision: str) -> Prepared:
    """The step for one or more weights that share an input. All of them have a bias, or none."""
    weights, bias = joined_parameters(weights, biases, precision)
    step = _Linear(precision) if len(weights) == 1 else _Joined(precision)
    return Prepared(step, (*weights, bias), sum(weight.shape[0] for weight in weights))


def joined_parameters(
    weights: Sequence[Tensor], biases: Sequence[Any], precision: str
) -> tuple[Sequence[Tensor], Tensor | None]:
    """The weights as one matmul takes them, and one bias for all."""
    if len(weights) == 1:
        return weights, biases[0]
    bias = None if biases[0] is None else torch.cat(list(biases))
    if precision != "native" and any(PRECISIONS[precision].pads(weight) for weight in weights):
        # Padding each weight would leave gaps between the outputs.
        return [torch.cat(list(weights))], bias
    return weights, bias


class _Linear(NamedTuple):
    precision: str

    @property
    def is_linear(self) -> bool:
        return self.precision == "native"

    def needs_input(self, wanted: Sequence[bool]) -> bool:
        return wanted[0]

    def forward(self, x: Tensor, parameters: Sequence[Any]) -> Sequence[Tensor]:
        weight, bias = parameters
        return _forward(x, weight, bias, self.precision)

    def backward(
        self, grad: Tensor, x: Any, parameters: Sequence[Any], saved: Sequence[Tensor], wanted: Sequence[bool]
    ) -> Gradients:
        weight, (wants_weight, wants_bias), scales = parameters[0], wanted, list(saved)
        cast = PRECISIONS[self.precision].cast_gradient(grad, scales)

        def of_parameters() -> tuple[Tensor | None, ...]:
            dtype = gradient_dtype(grad.dtype, weight.dtype)
            grad_weight = weight_gradient(cast, x, scales, dtype, None, self.precision) if wants_weight else None
            return grad_weight, bias_gradient(grad) if wants_bias else None

        return Gradients(lambda: input_gradient(cast, [weight], scales, grad.dtype, self.precision), of_parameters)


class _Joined(NamedTuple):
    """Its parameters are the weights, and one bias for all. Each pass stacks the weights, so no copy is kept."""

    precision: str

    @property
    def is_linear(self) -> bool:
        return False

    def needs_input(self, wanted: Sequence[bool]) -> bool:
        return any(wanted[:-1])

    def forward(self, x: Tensor, parameters: Sequence[Any]) -> Sequence[Tensor]:
        *weights, bias = parameters
        return _forward(x, stack_weights(weights, x.dtype), bias, self.precision)

    def backward(
        self, grad: Tensor, x: Any, parameters: Sequence[Any], saved: Sequence[Tensor], wanted: Sequence[bool]
    ) -> Gradients:
        weights, scales, precision = list(parameters[:-1]), list(saved), self.precision
        cast = PRECISIONS[precision].cast_gradient(grad, scales)

        def of_input() -> Tensor:
            return input_gradient(cast, [stack_weights(weights, grad.dtype)], scales, grad.dtype, precision)

        def of_parameters() -> list[Tensor | None]:
            found: list[Any] = [None] * len(weights)
            if any(wanted[:-1]):
                joined = weight_gradient(cast, x, scales, gradient_dtype(grad.dtype, weights[0].dtype), None, precision)
                found = list(joined.split_with_sizes([weight.shape[0] for weight in weights]))
            found.append(bias_gradient(grad) if wanted[-1] else None)
            return [each if wants else None for each, wants in zip(found, wanted, strict=True)]

        return Gradients(of_input, of_parameters)


def _empty_stack(weights: list[Tensor], dtype: torch.dtype) -> Tensor:
    return weights[0].new_empty((sum(weight.shape[0] for weight in weights), weights[0].shape[1]), dtype=dtype)


@operator("stack_weights", fake=_empty_stack)
def stack_weights(weights: list[Tensor], dtype: torch.dtype) -> Tensor:
    is_cast = any(weight.dtype != dtype for weight in weights)
    return torch.cat(weights, out=_empty_stack(weights, dtype)) if is_cast else torch.cat(weights)


def _fake_forward(x: Tensor, weight: Tensor, bias: Tensor | None, precision: str) -> list[Tensor]:
    scales = PRECISIONS[precision].empty_scales(as_rows(x), weight.shape[0])
    return [x.new_empty((*x.shape[:-1], weight.shape[0])), *scales]


@operator("linear_forward", fake=_fake_forward)
def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, precision: str) -> list[Tensor]:
    """The output, then the scales."""
    if precision == "native" and bias is None and x.ndim > 1 and x.is_contiguous() and is_regular(x, weight.shape[0]):
        return [F.linear(x, as_dtype(weight, x.dtype))]
    return multiply(x, PRECISIONS[precision].cast_input(as_rows(x)), weight, bias, precision)


def multiply(like: Tensor, x: Sequence[Tensor], weight: Tensor, bias: Tensor | None, precision: str) -> list[Tensor]:
    """The output for a cast input, with the dtype and leading dimensions of `like`, and then the scales."""
    steps = PRECISIONS[precision]
    # Not a view, so that the caller may add a residual in place.
    out = like.new_empty((*like.shape[:-1], weight.shape[0]), dtype=steps.result_dtype(like.dtype))
    scales = steps.forward(as_rows(out), x, (weight,), (bias,))
    return [out if out.dtype == like.dtype else out.to(like.dtype), *scales]


def _fake_input_gradient(grad: list[Tensor], weights: list[Tensor], _: Any, dtype: torch.dtype, __: str) -> Tensor:
    return grad[0].new_empty((grad[0].shape[0], weights[0].shape[1]), dtype=dtype)


@operator("input_gradient", fake=_fake_input_gradient)
def input_gradient(
    grad: list[Tensor], weights: list[Tensor], scales: list[Tensor], dtype: torch.dtype, precision: str
) -> Tensor:
    return PRECISIONS[precision].input_gradient(grad, weights, scales, dtype)


def _fake_weight_gradient(grad: list[Tensor], x: Tensor, _: Any, dtype: torch.dtype, rows: Any, __: str) -> Tensor:
    return x.new_empty((grad[0].shape[1] if rows is None else rows[1] - rows[0], x.shape[1]), dtype=dtype)


@operator("weight_gradient", fake=_fake_weight_gradient)
def weight_gradient(
    grad: list[Tensor], x: Tensor, scales: list[Tensor], dtype: torch.dtype, rows: list[int] | None, precision: str
) -> Tensor:
    """The gradient of the stacked weights, or only of the `rows` from one number up to another."""
    steps = PRECISIONS[precision]
    return steps.weight_gradient(grad, steps.recast_input(x, scales), dtype, None if rows is None else slice(*rows))
