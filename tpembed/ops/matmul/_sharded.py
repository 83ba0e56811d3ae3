"""The sharded matmul as an autograd function: the collectives at its edges, around one rank's work.

| Split  | Input           | Output          | Forward           | Backward                        |
| ------ | --------------- | --------------- | ----------------- | ------------------------------- |
| Column | Whole           | A rank's part   |                   | All-reduce the input's gradient |
| Row    | A rank's part   | Whole           | All-reduce        |                                 |

The MLP is a column split and then a row split, so it has both edges.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from tpembed._dtypes import bias_gradient
from tpembed.distributed._collectives import (
    all_gather_sequence,
    broadcast,
    check_sequence_parts,
    reduce,
    refuse_second_derivative,
    start_reduce,
)
from tpembed.distributed._layout import Layout
from tpembed.ops._dispatch import as_rows
from tpembed.ops.matmul._factors import Factors
from tpembed.ops.matmul._precision import PRECISIONS

Tensor = torch.Tensor


class Edges(NamedTuple):
    layout: Layout
    # The input is whole, and every rank adds to its gradient.
    enters: bool
    # Every rank adds to the output, which is whole.
    leaves: bool
    # Whether the output bias's gradient is made bit-equal on the ranks here. A model's exchange does that later.
    broadcasts_bias_gradient: bool = True


NO_COLLECTIVES = Edges(Layout(), enters=False, leaves=False)


class Gradients(NamedTuple):
    """The rest of a backward pass, in two parts, so that the input's all-reduce can run during the second."""

    of_input: Callable[[], Tensor]
    of_parameters: Callable[[], Sequence[Tensor | None]]


class LocalStep(Protocol):
    """One rank's work between the edges. Its `parameters` are its weights, and then their biases."""

    @property
    def precision(self) -> str: ...

    @property
    def is_linear(self) -> bool:
        """Whether it is one plain matmul, whose input matters only to the weight's gradient."""

    def forward(self, x: Tensor, parameters: Sequence[Any]) -> Sequence[Tensor]:
        """The output, and then the tensors to save for `backward`."""

    def backward(
        self, grad: Tensor, x: Any, parameters: Sequence[Any], saved: Sequence[Tensor], wanted: Sequence[bool]
    ) -> Gradients:
        """`grad` and `x` are matrices. `wanted` says which parameters need a gradient."""

    def needs_input(self, wanted: Sequence[bool]) -> bool:
        """Whether `backward` reads `x`."""


class TwoStageStep(Protocol):
    """A step of two matmuls, between which other work can be queued. Its other methods are a `LocalStep`'s."""

    def backward(
        self, grad: Tensor, x: Any, parameters: Sequence[Any], saved: Sequence[Tensor], wanted: Sequence[bool]
    ) -> Gradients: ...

    def needs_input(self, wanted: Sequence[bool]) -> bool: ...

    def start_forward(self, x: Tensor, parameters: Sequence[Any]) -> Callable[[], Sequence[Tensor]]:
        """Run the first matmul. The function returned runs the second, and gives what `forward` does."""


class Prepared(NamedTuple):
    """A step with its parameters, which can serve several inputs."""

    step: LocalStep
    parameters: Sequence[Tensor | None]
    out_features: int
    adapters: Sequence[Factors] = ()

    def masks(self, tokens: int) -> list[Tensor | None]:
        """Draw the adapters' dropout for one input. The masks follow the parameters."""
        return [mask for factors in self.adapters for mask in factors.draw_masks(tokens)]


def sharded_matmul(
    step: LocalStep,
    edges: Edges,
    x: Tensor,
    parameters: Sequence[Tensor | None],
    output_bias: Tensor | None,
    out_features: int,
) -> Tensor:
    """Run `step` on `x`, which is in the dtype of compute. `output_bias` is added once, after the ranks' sum."""
    if edges.enters:
        check_sequence_parts(x, edges.layout)
    saves_x = step.needs_input([each is not None and each.requires_grad for each in parameters])
    if step.precision == "native":
        return _ShardedMatmul.apply(step, edges, saves_x, x, output_bias, *parameters)
    tensors = padded_parameters((output_bias, *parameters), step.precision)
    out = _ShardedMatmul.apply(step, edges, saves_x, PRECISIONS[step.precision].padded(x, 1), *tensors)
    return out if out.shape[-1] == out_features else out[..., :out_features].contiguous()


def padded_parameters(tensors: Sequence[Tensor | None], precision: str) -> list[Tensor | None]:
    return [each if each is None else PRECISIONS[precision].padded(each, each.ndim) for each in tensors]


class _ShardedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: LocalStep, edges: Edges, saves_x: bool, *tensors: Any) -> Tensor:
        # Not named above: PyTorch 2.11 compiles a call wrongly if it has as many arguments as this has parameters.
        (x, output_bias, *parameters), layout = tensors, edges.layout
        out, *saved = step.forward(all_gather_sequence(x, layout) if edges.enters else x, parameters)
        ctx.save_for_backward(x if saves_x else None, *parameters, *saved)
        ctx.step, ctx.edges = step, edges
        if edges.leaves:
            out = reduce(out, layout)
        return out if output_bias is None else out + output_bias.to(out.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        step, edges, layout = ctx.step, ctx.edges, ctx.edges.layout
        wants_x, wants_bias, *wanted = ctx.needs_input_grad[3:]
        x, *tensors = ctx.saved_tensors
        parameters, saved = tensors[: len(wanted)], tensors[len(wanted) :]
        if torch.is_grad_enabled() and step.is_linear and layout.size == 1 and not torch.compiler.is_compiling():
            return None, None, None, *_differentiable_gradients(grad, x, parameters[0], wants_x, wants_bias, *wanted)
        refuse_second_derivative("a tpembed layer")
        whole_grad = all_gather_sequence(grad, layout) if edges.leaves else grad
        grad = as_rows(whole_grad).contiguous()
        if x is not None:
            x = as_rows(all_gather_sequence(x, layout) if edges.enters else x)
        gradients = step.backward(grad, x, parameters, saved, wanted)
        if wants_x:
            grad_x = gradients.of_input()
            if whole_grad.ndim != 2:
                grad_x = grad_x.view(*whole_grad.shape[:-1], grad_x.shape[1])
            wait_for_grad_x = start_reduce(grad_x, layout) if edges.enters else lambda: grad_x

        # The ranks exchange the input's gradient during the matmuls below.
        grad_parameters, grad_bias = gradients.of_parameters(), bias_gradient(grad) if wants_bias else None
        if grad_bias is not None and edges.broadcasts_bias_gradient:
            grad_bias = broadcast(grad_bias, layout)
        return None, None, None, wait_for_grad_x() if wants_x else None, grad_bias, *grad_parameters


def _differentiable_gradients(
    grad: Tensor, x: Any, weight: Tensor, wants_x: bool, wants_output_bias: bool, wants_weight: bool, wants_bias: bool
) -> tuple[Tensor | None, ...]:
    """On one rank a linear layer has a second derivative, as `nn.Linear` does."""
    rows = as_rows(grad)
    return (
        grad @ weight.to(grad.dtype) if wants_x else None,
        rows.sum(0) if wants_output_bias else None,
        rows.T @ as_rows(x) if wants_weight else None,
        rows.sum(0) if wants_bias else None,
    )
