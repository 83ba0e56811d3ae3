"""One rank's part of a linear layer with frozen weights and LoRA, and the steps that the MLP shares with it.

| Pass              | Beside the weights' own matmul                      |
| ----------------- | --------------------------------------------------- |
| Forward           | `low = x @ a.T`, `out += low @ b.T`                 |
| Input gradient    | `grad_low = grad @ b`, `grad_x += grad_low @ a`     |
| Factors' gradient | `grad_a = grad_low.T @ x`, `grad_b = grad.T @ low`  |

These thin matmuls are in the input's dtype, also beside fp8. With dropout, each adapter reads its own masked input.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from tpembed._dtypes import bias_gradient
from tpembed.ops._checks import check_hidden_states
from tpembed.ops._dispatch import as_rows, operator
from tpembed.ops.matmul._factors import Factors
from tpembed.ops.matmul._gemm import matmul_into
from tpembed.ops.matmul._linear import input_gradient, joined_parameters, multiply, stack_weights
from tpembed.ops.matmul._precision import PRECISIONS, choose_precision
from tpembed.ops.matmul._sharded import Edges, Gradients, Prepared, sharded_matmul

Tensor = torch.Tensor


def adapted_linear(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Any], factors: Factors, fp8: bool, edges: Edges
) -> Tensor:
    """As `joined_linear`, or `sharded_linear` for one weight. `x` has entered the block with the factors."""
    for weight, bias in zip(weights, biases, strict=True):
        check_hidden_states(x, weight, bias, factors.a)
    x = x.to(factors.a.dtype)
    prepared = prepare_adapted(weights, [None] if edges.leaves else biases, factors, choose_precision(fp8, x))
    parameters = *prepared.parameters, *prepared.masks(x.shape[:-1].numel())
    output_bias = biases[0] if edges.leaves else None
    return sharded_matmul(prepared.step, edges, x, parameters, output_bias, prepared.out_features)


def prepare_adapted(weights: Sequence[Tensor], biases: Sequence[Any], factors: Factors, precision: str) -> Prepared:
    """As `prepare_linear`, with adapters."""
    weights, bias = joined_parameters(weights, biases, precision)
    step = _Adapted(precision, len(weights), factors.bounds)
    return Prepared(step, (factors.a, factors.b, bias, *weights), factors.b.shape[0], (factors,))


class _Adapted(NamedTuple):
    """Its parameters are both factors, the bias, the weights and then the masks."""

    precision: str
    weights: int
    bounds: list[int]

    @property
    def is_linear(self) -> bool:
        return False

    def needs_input(self, wanted: Sequence[bool]) -> bool:
        return wanted[0]

    def forward(self, x: Tensor, parameters: Sequence[Any]) -> Sequence[Tensor]:
        a, b, bias, *others = parameters
        return _forward(
            x, self._weight(others, x.dtype), bias, a, b, others[self.weights :], self.bounds, self.precision
        )

    def backward(
        self, grad: Tensor, x: Any, parameters: Sequence[Any], saved: Sequence[Tensor], wanted: Sequence[bool]
    ) -> Gradients:
        (a, b, _, *others), (low, *scales) = parameters, saved
        masks, grad_low = others[self.weights :], low_gradient(grad, b)

        def of_input() -> Tensor:
            weights = [self._weight(others, grad.dtype)]
            return adapted_input_gradient(grad, weights, scales, grad_low, a, masks, self.bounds, self.precision)

        def of_parameters() -> list[Tensor | None]:
            found = factor_gradients(grad, grad_low, x, low, masks, self.bounds) if wanted[0] else [None, None]
            return [*found, bias_gradient(grad) if wanted[2] else None, *[None] * len(others)]

        return Gradients(of_input, of_parameters)

    def _weight(self, others: list[Tensor], dtype: torch.dtype) -> Tensor:
        return others[0] if self.weights == 1 else stack_weights(others[: self.weights], dtype)


def _adapters(masks: list[Tensor | None], bounds: list[int], tokens: int) -> Iterator[tuple[slice, Tensor | None]]:
    """Each adapter's part of the rank, and its mask without the rows that fp8 may have padded it with."""
    for mask, (start, stop) in zip(masks, pairwise(bounds), strict=True):
        yield slice(start, stop), None if mask is None else mask[:tokens]


def to_low_rank(x: Tensor, a: Tensor, masks: list[Tensor | None], bounds: list[int]) -> Tensor:
    if not masks:
        return matmul_into(x.new_empty((len(x), len(a))), x, a.T)
    low = x.new_zeros((len(x), len(a)))
    for own, mask in _adapters(masks, bounds, len(x)):
        matmul_into(low[:, own], x if mask is None else x * mask, a[own].T)
    return low


def low_gradient(grad: Tensor, b: Tensor) -> Tensor:
    return input_gradient([grad], [b], [], grad.dtype, "native")


def _fake_forward(x: Tensor, weight: Tensor, _: Any, a: Tensor, *others: Any) -> list[Tensor]:
    rows = as_rows(x)
    scales = PRECISIONS[others[-1]].empty_scales(rows, weight.shape[0])
    return [x.new_empty((*x.shape[:-1], weight.shape[0])), x.new_empty((rows.shape[0], a.shape[0])), *scales]


@operator("adapted_forward", fake=_fake_forward)
def _forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    a: Tensor,
    b: Tensor,
    masks: list[Tensor | None],
    bounds: list[int],
    precision: str,
) -> list[Tensor]:
    """The output, the input at the low rank, and the scales."""
    rows = as_rows(x)
    out, *scales = multiply(x, PRECISIONS[precision].cast_input(rows), weight, bias, precision)
    low = to_low_rank(rows, a, masks, bounds)
    matmul_into(as_rows(out), low, b.T, accumulate=True)
    return [out, low, *scales]


@operator("adapted_input_gradient", fake=lambda grad, weights, *_: grad.new_empty((grad.shape[0], weights[0].shape[1])))
def adapted_input_gradient(
    grad: Tensor,
    weights: list[Tensor],
    scales: list[Tensor],
    grad_low: Tensor,
    a: Tensor,
    masks: list[Tensor | None],
    bounds: list[int],
    precision: str,
) -> Tensor:
    steps = PRECISIONS[precision]
    grad_x = steps.input_gradient(steps.cast_gradient(grad, scales), weights, scales, grad.dtype)
    if not masks:
        return matmul_into(grad_x, grad_low, a, accumulate=True)
    for own, mask in _adapters(masks, bounds, len(grad)):
        if mask is None:
            matmul_into(grad_x, grad_low[:, own], a[own], accumulate=True)
        else:
            grad_x.addcmul_(matmul_into(torch.empty_like(grad_x), grad_low[:, own], a[own]), mask)
    return grad_x


def empty_factor_gradients(grad: Tensor, grad_low: Tensor, x: Tensor, *_: Any) -> list[Tensor]:
    return [x.new_empty((grad_low.shape[1], x.shape[1])), x.new_empty((grad.shape[1], grad_low.shape[1]))]


@operator("factor_gradients", fake=empty_factor_gradients)
def factor_gradients(
    grad: Tensor, grad_low: Tensor, x: Tensor, low: Tensor, masks: list[Tensor | None], bounds: list[int]
) -> list[Tensor]:
    grad_a, grad_b = empty_factor_gradients(grad, grad_low, x)
    if masks:
        grad_a[bounds[-1] :].zero_()
        for own, mask in _adapters(masks, bounds, len(x)):
            matmul_into(grad_a[own], grad_low[:, own].T, x if mask is None else x * mask)
    else:
        matmul_into(grad_a, grad_low.T, x)
    return [grad_a, matmul_into(grad_b, grad.T, low)]
