"""Pieces that the families build their rivals from."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def forward_backward(
    forward: Callable[[], Tensor], leaves: Sequence[Tensor], upstream: Tensor | None = None
) -> Callable[[int], Sequence[Tensor]]:
    """A step that gives the output, then a fresh gradient for each leaf."""

    def run(_iteration: int) -> Sequence[Tensor]:
        output = forward()
        # backward() would copy a gradient whose memory the rival still holds, and charge it for that.
        return (output, *torch.autograd.grad(output, leaves, upstream))

    return run


def compiled(function: Callable[..., Tensor], *, autotune: bool = False) -> Callable[..., Tensor]:
    mode = "max-autotune-no-cudagraphs" if autotune else None
    return torch.compile(function, fullgraph=True, dynamic=False, mode=mode)


def linear_products(x: Tensor, weight: Tensor, output_grad: Tensor) -> Sequence[Tensor]:
    """The three matrix products of a linear layer's forward and backward."""
    return x @ weight.T, output_grad @ weight, output_grad.T @ x
