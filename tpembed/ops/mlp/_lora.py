"""The gated MLP with frozen weights and LoRA, as one step of the sharded matmul. It keeps what the plain one keeps.

Where the activation runs in the Hopper matmul's epilogue, nothing can be added before it. There the adapters are a few
more terms of that matmul's sum: `[x | low]` times `[gate | b]`. Backward, `[grad | grad_low]` multiplies `down` with
`a` below it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from tpembed._dtypes import bias_gradient, matmul_dtype
from tpembed.distributed._layout import Layout
from tpembed.ops._checks import check_hidden_states
from tpembed.ops._dispatch import as_rows, needs_grad, operator
from tpembed.ops.activation._swiglu import activate, check_activation
from tpembed.ops.matmul import _fp8_casts
from tpembed.ops.matmul._alignment import ALIGNMENT, BLOCK
from tpembed.ops.matmul._factors import Matmul, Projection, enter
from tpembed.ops.matmul._gemm import matmul_into
from tpembed.ops.matmul._linear import multiply
from tpembed.ops.matmul._lora import adapted_input_gradient, factor_gradients, low_gradient, to_low_rank
from tpembed.ops.matmul._precision import PRECISIONS, choose_precision
from tpembed.ops.matmul._sharded import Edges, Gradients, Prepared, sharded_matmul
from tpembed.ops.mlp._mlp import check_projections, computed_width, in_epilogue, widened

Tensor = torch.Tensor


def adapted_mlp(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Any],
    projections: Sequence[Projection],
    activation: str,
    recompute: bool,
    fp8: bool,
    edges: Edges,
) -> Tensor:
    """As `swiglu_mlp`, with the adapters of gate, up and down. One projection with two spans may be the first two."""
    check_activation(activation)
    check_hidden_states(x, *weights, *biases, *(each.a for projection in projections for each in projection.adapters))
    check_projections(weights)
    x = x.to(matmul_dtype(x, *weights, *biases))
    factors = [factor for projection in projections for each in projection.adapters for factor in (each.a, each.b)]
    keep, precision = not recompute and needs_grad(x, *factors, *biases), choose_precision(fp8, x)
    x, prepared = prepare_adapted_mlp(x, weights, biases, projections, activation, keep, precision, edges.layout)
    parameters = *prepared.parameters, *prepared.masks(x.shape[:-1].numel())
    return sharded_matmul(prepared.step, edges._replace(enters=False), x, parameters, biases[2], prepared.out_features)


def prepare_adapted_mlp(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Any],
    projections: Sequence[Projection],
    activation: str,
    keep: bool,
    precision: str,
    layout: Layout,
) -> tuple[Tensor, Prepared]:
    """Returns `x` as it has entered the block with the factors, and the step. That suits inputs of about its size."""
    rows, (features, hidden_size) = as_rows(x), weights[0].shape
    width = _fp8_casts.aligned(max(features, 1)) if precision == "fp8" else computed_width(rows, weights[0])
    # With fewer tokens, the wider copies of the weights would cost more than the epilogue saves.
    fuses = 2 * rows.shape[0] >= hidden_size and all(each.draw_mask is None for each in projections[-1].adapters)
    fuses = fuses and in_epilogue(rows, width, biases[0] is not None or biases[1] is not None, precision)
    multiple = BLOCK if fuses else ALIGNMENT
    if len(projections) == 3:
        entering = Matmul(projections[:2], hidden_size, (width, width), multiple)
    else:
        entering = Matmul(projections[:1], hidden_size, (2 * width,), multiple, span_width=width)
    x, (up, down) = enter(x, (entering, Matmul(projections[-1:], width, (hidden_size,), multiple)), layout)
    up_masks = len(up.draws) if any(draw is not None for draw in up.draws) else 0
    step = _AdaptedMLP(precision, activation, keep, fuses, up.bounds, down.bounds, up_masks)
    return x, Prepared(step, (up.a, up.b, down.a, down.b, *weights, *biases[:2]), hidden_size, (up, down))


class _AdaptedMLP(NamedTuple):
    """Its parameters are both matmuls' factors, gate, up and down, the first two's biases, and both matmuls' masks."""

    precision: str
    activation: str
    keep: bool
    # Whether the activation runs in the epilogue.
    fuses: bool
    up_bounds: list[int]
    down_bounds: list[int]
    up_masks: int

    @property
    def is_linear(self) -> bool:
        return False

    def needs_input(self, wanted: Sequence[bool]) -> bool:
        return wanted[0] or not self.keep

    def forward(self, x: Tensor, parameters: Sequence[Any]) -> Sequence[Tensor]:
        return _forward(x, *self._arguments(parameters))

    def start_forward(self, x: Tensor, parameters: Sequence[Any]) -> Callable[[], Sequence[Tensor]]:
        return _start_forward(x, *self._arguments(parameters))

    def _arguments(self, parameters: Sequence[Any]) -> tuple[Any, ...]:
        settings = self.activation, self.keep, self.fuses, self.precision
        return *self._split(parameters), self.up_bounds, self.down_bounds, *settings

    def backward(
        self, grad: Tensor, x: Any, parameters: Sequence[Any], saved: Sequence[Tensor], wanted: Sequence[bool]
    ) -> Gradients:
        (up_a, up_b, down_a, down_b), (gate, up, down), biases, up_masks, down_masks = self._split(parameters)
        (kept, up_low, down_low, *scales), precision = saved, self.precision
        up_scales, down_scales = scales[: len(scales) // 2], scales[len(scales) // 2 :]
        if not self.keep:
            kept = _recompute(x, up_low, up_b, [gate, up], biases, self.activation, self.fuses, precision)
        grad_both, *of_down = _backward_through_down(
            *(grad, down, down_a, down_b, kept, down_low, down_scales, down_masks, self.down_bounds),
            *(self.activation, self.fuses, wanted[0], precision),
        )
        grad_low, width = low_gradient(grad_both, up_b), down_a.shape[1]

        def of_input() -> Tensor:
            weights = [widened(each, 0, width, grad.dtype) for each in (gate, up)]
            return adapted_input_gradient(
                grad_both, weights, up_scales, grad_low, up_a, up_masks, self.up_bounds, precision
            )

        def of_parameters() -> list[Tensor | None]:
            found: list[Any] = [None] * len(parameters)
            if wanted[0]:
                found[:4] = *factor_gradients(grad_both, grad_low, x, up_low, up_masks, self.up_bounds), *of_down
            if wanted[7] or wanted[8]:
                found[7:9] = [half[: gate.shape[0]] for half in bias_gradient(grad_both).tensor_split(2)]
            return [each if wants else None for each, wants in zip(found, wanted, strict=True)]

        return Gradients(of_input, of_parameters)

    def _split(self, parameters: Sequence[Any]) -> tuple[list[Any], ...]:
        every, masks_end = list(parameters), 9 + self.up_masks
        return every[:4], every[4:7], every[7:9], every[9:masks_end], every[masks_end:]


def _joined(first: Tensor, thin: Tensor, dim: int) -> Tensor:
    """Both along `dim`, in the dtype of the second, which may be empty."""
    if not thin.shape[dim]:
        return first.to(thin.dtype)
    shape = list(first.shape)
    shape[dim] += thin.shape[dim]
    return torch.cat((first, thin), dim, out=thin.new_empty(shape))


def _project_up(
    x: Tensor,
    low: Tensor,
    b: Tensor,
    weights: list[Tensor],
    biases: list[Any],
    activation: str,
    keep: bool,
    fuses: bool,
    precision: str,
) -> tuple[Tensor, list[Tensor]]:
    """The matrix to keep, or from the epilogue only h if not `keep`, and the scales."""
    steps, width = PRECISIONS[precision], len(b) // 2
    if fuses:
        from tpembed_kernels.matmul import swiglu_matmuls

        gate, up = (_joined(each, half[: len(each)], 1) for each, half in zip(weights, b.chunk(2), strict=True))
        return swiglu_matmuls.project_up(_joined(x, low, 1), gate, up, activation, keep, width), []
    weights, biases = ([widened(each, 0, width, x.dtype) for each in kind] for kind in (weights, biases))
    both = x.new_empty((len(x), 2 * width), dtype=steps.result_dtype(x.dtype))
    scales = steps.forward(both, steps.cast_input(x), weights, biases)
    return matmul_into(both.to(x.dtype), low, b.T, accumulate=True), scales


def _fake_forward(x: Tensor, factors: list[Tensor], *others: Any) -> list[Tensor]:
    (up_a, up_b, down_a, down_b), rows, (*_, keep, _fuses, precision) = factors, as_rows(x), others
    tokens, steps = rows.shape[0], PRECISIONS[precision]
    return [
        x.new_empty(x.shape),
        x.new_empty((tokens, up_b.shape[0]) if keep else 0),
        *(x.new_empty((tokens, each.shape[0])) for each in (up_a, down_a)),
        *steps.empty_scales(rows, up_b.shape[0]),
        *steps.empty_scales(rows, down_b.shape[0]),
    ]


@operator("adapted_mlp_forward", fake=_fake_forward)
def _forward(
    x: Tensor,
    factors: list[Tensor],
    weights: list[Tensor],
    biases: list[Tensor | None],
    up_masks: list[Tensor | None],
    down_masks: list[Tensor | None],
    up_bounds: list[int],
    down_bounds: list[int],
    activation: str,
    keep: bool,
    fuses: bool,
    precision: str,
) -> list[Tensor]:
    """This rank's part of the output, the kept matrix or an empty one, both inputs at the low rank, and the scales."""
    settings = up_bounds, down_bounds, activation, keep, fuses, precision
    return _start_forward(x, factors, weights, biases, up_masks, down_masks, *settings)()


def _start_forward(
    x: Tensor,
    factors: list[Tensor],
    weights: list[Tensor],
    biases: list[Tensor | None],
    up_masks: list[Tensor | None],
    down_masks: list[Tensor | None],
    up_bounds: list[int],
    down_bounds: list[int],
    activation: str,
    keep: bool,
    fuses: bool,
    precision: str,
) -> Callable[[], list[Tensor]]:
    (up_a, up_b, down_a, down_b), rows, width = factors, as_rows(x), factors[2].shape[1]
    up_low = to_low_rank(rows, up_a, up_masks, up_bounds)
    kept, up_scales = _project_up(rows, up_low, up_b, weights[:2], biases, activation, keep, fuses, precision)
    hidden = kept[:, -width:] if fuses else activate(kept, activation, x.dtype, None)
    if not keep:
        kept = x.new_empty(0)

    def finish() -> list[Tensor]:
        operand, down = PRECISIONS[precision].cast_input(hidden), widened(weights[2], 1, width, x.dtype)
        out, *down_scales = multiply(x, operand, down, None, precision)
        down_low = to_low_rank(hidden, down_a, down_masks, down_bounds)
        matmul_into(as_rows(out), down_low, down_b.T, accumulate=True)
        return [out, kept, up_low, down_low, *up_scales, *down_scales]

    return finish


@operator("adapted_mlp_recompute", fake=lambda x, _, b, *others: x.new_empty((x.shape[0], b.shape[0])))
def _recompute(
    x: Tensor,
    low: Tensor,
    b: Tensor,
    weights: list[Tensor],
    biases: list[Tensor | None],
    activation: str,
    fuses: bool,
    precision: str,
) -> Tensor:
    return _project_up(x, low, b, weights, biases, activation, True, fuses, precision)[0]


def _fake_backward_through_down(grad: Tensor, _: Any, a: Tensor, b: Tensor, kept: Tensor, *others: Any) -> list[Tensor]:
    return [grad.new_empty(each.shape) for each in ((kept, a, b) if others[-2] else (kept,))]


@operator("adapted_mlp_down_backward", fake=_fake_backward_through_down)
def _backward_through_down(
    grad: Tensor,
    down: Tensor,
    a: Tensor,
    b: Tensor,
    kept: Tensor,
    low: Tensor,
    scales: list[Tensor],
    masks: list[Tensor | None],
    bounds: list[int],
    activation: str,
    fuses: bool,
    wants_factors: bool,
    precision: str,
) -> list[Tensor]:
    """The gradient of the pre-activations, and if wanted those of the down projection's factors."""
    width, grad_low = a.shape[1], low_gradient(grad, b)
    down = widened(down, 1, width, grad.dtype)
    if fuses:
        from tpembed_kernels.matmul import swiglu_matmuls

        operands = _joined(grad, grad_low, 1), _joined(down, a, 0)
        grad_both, hidden = swiglu_matmuls.project_down_backward(*operands, kept, activation), kept[:, width:]
    else:
        grad_hidden = adapted_input_gradient(grad, [down], scales, grad_low, a, masks, bounds, precision)
        # Not fp8's own step, since the factors need the result before its cast.
        (grad_both,), hidden, _ = PRECISIONS["native"].backward_through_activation(
            grad_hidden, kept, activation, (), False
        )
    return [grad_both, *(factor_gradients(grad, grad_low, hidden, low, masks, bounds) if wants_factors else ())]
