"""The gated MLP as one step of the sharded matmul, in any precision.

For `h = activation(a) * b`, the forward pass keeps one matrix: `[a | h]` where the activation runs in the Hopper
matmul's epilogue, and `[a | b]` elsewhere. The choice follows from shapes alone, so both passes make the same one.

A width that is not aligned is padded with features that are zero, if there are enough tokens to pay for temporary
copies of the weights. Each half of the kept matrix then has the padded width.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from tpembed._dtypes import as_dtype, gradient_dtype, math_dtype, matmul_dtype
from tpembed.ops._checks import check_hidden_states
from tpembed.ops._dispatch import as_rows, needs_grad, operator
from tpembed.ops.activation._swiglu import check_activation
from tpembed.ops.matmul import _gemm
from tpembed.ops.matmul._alignment import ALIGNMENT, padded, padded_copy, pays_to_pad
from tpembed.ops.matmul._linear import input_gradient, multiply, weight_gradient
from tpembed.ops.matmul._precision import PRECISIONS, choose_precision
from tpembed.ops.matmul._sharded import Edges, Gradients, Prepared, sharded_matmul

Tensor = torch.Tensor

# Tokens times intermediate size. With less, the epilogue kernels' large tiles leave much of the GPU idle.
SMALLEST_FOR_EPILOGUE = 1 << 22


def swiglu_mlp(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Any],
    activation: str,
    recompute: bool,
    fp8: bool,
    edges: Edges,
) -> Tensor:
    """`down(activation(gate(x)) * up(x))`, given this rank's shards in the order gate, up, down."""
    check_activation(activation)
    check_hidden_states(x, *weights, *biases)
    check_projections(weights)
    x = as_dtype(x, matmul_dtype(x, *weights, *biases))
    keep = not recompute and needs_grad(x, *weights, *biases)
    step, parameters, features, _ = prepare_mlp(weights, biases, activation, keep, choose_precision(fp8, x))
    return sharded_matmul(step, edges, x, parameters, biases[2], features)


def prepare_mlp(
    weights: Sequence[Tensor], biases: Sequence[Any], activation: str, keep: bool, precision: str
) -> Prepared:
    """The step of `swiglu_mlp`, which leaves out the down projection's bias."""
    return Prepared(_MLP(precision, activation, keep), (*weights, *biases[:2]), weights[2].shape[0])


def check_projections(weights: Sequence[Tensor]) -> None:
    gate, up, down = weights
    if not gate.shape == up.shape == down.shape[::-1]:
        raise ValueError(f"the MLP's projections do not fit together: {[tuple(each.shape) for each in weights]}")


class _MLP(NamedTuple):
    """Its parameters are gate, up, down, and the biases of gate and up."""

    precision: str
    activation: str
    # Whether the forward pass keeps its matrix. If not, the backward pass computes it again.
    keep: bool

    @property
    def is_linear(self) -> bool:
        return False

    def needs_input(self, wanted: Sequence[bool]) -> bool:
        return wanted[0] or wanted[1] or not self.keep

    def forward(self, x: Tensor, parameters: Sequence[Any]) -> Sequence[Tensor]:
        return _forward(x, list(parameters[:3]), list(parameters[3:]), self.activation, self.keep, self.precision)

    def start_forward(self, x: Tensor, parameters: Sequence[Any]) -> Callable[[], Sequence[Tensor]]:
        return _start_forward(x, list(parameters[:3]), list(parameters[3:]), self.activation, self.keep, self.precision)

    def backward(
        self, grad: Tensor, x: Any, parameters: Sequence[Any], saved: Sequence[Tensor], wanted: Sequence[bool]
    ) -> Gradients:
        precision, activation = self.precision, self.activation
        gate, up, down, gate_bias, up_bias = parameters
        wants_gate, wants_up, wants_down, wants_gate_bias, wants_up_bias = wanted
        kept, *scales = saved
        up_scales, down_scales = scales[: len(scales) // 2], scales[len(scales) // 2 :]
        if not self.keep:
            kept = _recompute(x, [gate, up], [gate_bias, up_bias], activation, precision)
        wants_bias = wants_gate_bias or wants_up_bias
        results = _backward_through_down(
            *(grad, down, kept, up_scales, down_scales, activation, precision),
            biased=gate_bias is not None or up_bias is not None,
            wants_down=wants_down,
            wants_bias=wants_bias,
        )
        cast = len(results) - wants_down - wants_bias
        grad_both, grad_down = results[:cast], results[cast] if wants_down else None

        features, width = gate.shape[0], kept.shape[1] // 2

        def of_input() -> Tensor:
            joined = [gate, up] if width == features else [padded_copy([gate, up], 0, width, grad.dtype).flatten(0, 1)]
            return input_gradient(grad_both, joined, up_scales, grad.dtype, precision)

        def of_parameters() -> list[Tensor | None]:
            dtype = gradient_dtype(grad.dtype, gate.dtype)
            grad_gate = grad_up = grad_gate_bias = grad_up_bias = None
            if wants_gate and wants_up:
                grad_gate, grad_up = weight_gradient(grad_both, x, up_scales, dtype, None, precision).tensor_split(2)
            elif wants_gate:
                grad_gate = weight_gradient(grad_both, x, up_scales, dtype, [0, width], precision)
            elif wants_up:
                grad_up = weight_gradient(grad_both, x, up_scales, dtype, [width, 2 * width], precision)
            if wants_bias:
                grad_gate_bias, grad_up_bias = results[-1].tensor_split(2)
            found = [grad_gate, grad_up, grad_gate_bias, grad_up_bias]
            if width != features:
                found = [None if each is None else each[:features] for each in found]
            found.insert(2, grad_down)
            return [each if wants else None for each, wants in zip(found, wanted, strict=True)]

        return Gradients(of_input, of_parameters)


def in_epilogue(x: Tensor, width: int, biased: bool, precision: str) -> bool:
    if precision != "native" or biased or x.shape[0] * width < SMALLEST_FOR_EPILOGUE:
        return False
    return width % ALIGNMENT == x.shape[1] % ALIGNMENT == 0 and _gemm.has_epilogue_kernels(x)


def computed_width(x: Tensor, gate: Tensor) -> int:
    """The number of features to compute."""
    return padded(gate.shape[0]) if pays_to_pad(x, gate.shape[0]) else gate.shape[0]


def widened(parameter: Any, dim: int, width: int, dtype: torch.dtype) -> Any:
    """The parameter itself, or a padded copy if it has fewer features."""
    fits = parameter is None or parameter.shape[dim] == width
    return parameter if fits else padded_copy([parameter], dim, width, dtype)[0]


def _empty_kept(x: Tensor, gate: Tensor, precision: str) -> Tensor:
    return x.new_empty((x.shape[0], 2 * computed_width(x, gate)), dtype=PRECISIONS[precision].result_dtype(x.dtype))


def _project_up(
    x: Tensor, weights: list[Tensor], biases: list[Any], activation: str, keep: bool, precision: str
) -> tuple[Tensor, Tensor | None, list[Tensor]]:
    """The matrix to keep, h if the epilogue has computed it, and the scales."""
    (gate, up), steps, width = weights, PRECISIONS[precision], computed_width(x, weights[0])
    if in_epilogue(x, width, biases[0] is not None or biases[1] is not None, precision):
        from tpembed_kernels.matmul import swiglu_matmuls

        kept = swiglu_matmuls.project_up(x, as_dtype(gate, x.dtype), as_dtype(up, x.dtype), activation, keep, width)
        return kept, kept[:, -width:], []
    if width != gate.shape[0]:
        weights, biases = ([widened(each, 0, width, x.dtype) for each in kind] for kind in (weights, biases))
    both = _empty_kept(x, gate, precision)
    return both, None, steps.forward(both, steps.cast_input(x), weights, biases)


def _fake_forward(x: Tensor, weights: list[Tensor], _: Any, __: str, keep: bool, precision: str) -> list[Tensor]:
    (gate, _, down), rows, steps = weights, as_rows(x), PRECISIONS[precision]
    scales = *steps.empty_scales(rows, 2 * gate.shape[0]), *steps.empty_scales(rows, down.shape[0])
    return [x.new_empty(x.shape), _empty_kept(rows, gate, precision) if keep else x.new_empty(0), *scales]


@operator("mlp_forward", fake=_fake_forward)
def _forward(
    x: Tensor, weights: list[Tensor], biases: list[Tensor | None], activation: str, keep: bool, precision: str
) -> list[Tensor]:
    """This rank's part of the output, the kept matrix or an empty one, and the scales of both matmuls."""
    return _start_forward(x, weights, biases, activation, keep, precision)()


def _start_forward(
    x: Tensor, weights: list[Tensor], biases: list[Tensor | None], activation: str, keep: bool, precision: str
) -> Callable[[], list[Tensor]]:
    steps = PRECISIONS[precision]
    kept, hidden, up_scales = _project_up(as_rows(x), weights[:2], biases, activation, keep, precision)
    operand = steps.cast_input(kept, activation) if hidden is None else steps.cast_input(hidden)
    if not keep:
        kept = x.new_empty(0)

    def finish() -> list[Tensor]:
        down = widened(weights[2], 1, operand[0].shape[1], x.dtype)
        out, *down_scales = multiply(x, operand, down, None, precision)
        return [out, kept, *up_scales, *down_scales]

    return finish


@operator("mlp_recompute", fake=lambda x, weights, *others: _empty_kept(x, weights[0], others[-1]))
def _recompute(
    x: Tensor, weights: list[Tensor], biases: list[Tensor | None], activation: str, precision: str
) -> Tensor:
    return _project_up(x, weights, biases, activation, True, precision)[0]


def _fake_backward_through_down(grad: Tensor, down: Tensor, kept: Tensor, up_scales: Any, *others: Any) -> list[Tensor]:
    *_, precision, _biased, wants_down, wants_bias = others
    found = PRECISIONS[precision].empty_gradient(kept, up_scales)
    if wants_down:
        found.append(down.new_empty(down.shape, dtype=gradient_dtype(grad.dtype, down.dtype)))
    return [*found, down.new_empty(kept.shape[1], dtype=math_dtype(grad.dtype))] if wants_bias else found


@operator("mlp_down_backward", fake=_fake_backward_through_down)
def _backward_through_down(
    grad: Tensor,
    down: Tensor,
    kept: Tensor,
    up_scales: list[Tensor],
    down_scales: list[Tensor],
    activation: str,
    precision: str,
    biased: bool,
    wants_down: bool,
    wants_bias: bool,
) -> list[Tensor]:
    """The cast gradient of `[a | b]`, and then those that are wanted of the down weight and of the two biases."""
    steps, width, dtype = PRECISIONS[precision], kept.shape[1] // 2, gradient_dtype(grad.dtype, down.dtype)
    cast, features = steps.cast_gradient(grad, down_scales), down.shape[1]
    down = widened(down, 1, width, grad.dtype)
    if in_epilogue(grad, width, biased, precision):
        from tpembed_kernels.matmul import swiglu_matmuls

        grad_both = [swiglu_matmuls.project_down_backward(grad, as_dtype(down, grad.dtype), kept, activation)]
        hidden, grad_biases = kept[:, width:], None
    else:
        grad_both, hidden, grad_biases = steps.backward_through_activation(
            steps.input_gradient(cast, (down,), down_scales, kept.dtype),
            *(kept, activation, (up_scales, down_scales), wants_bias),
        )
    del down
    if wants_down:
        grad_down = steps.weight_gradient(cast, hidden, dtype, None)
        grad_both.append(grad_down if width == features else grad_down[:, :features].contiguous())
    return grad_both if grad_biases is None else [*grad_both, grad_biases]
