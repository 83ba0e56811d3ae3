"""The fp64 reference, and the distance from it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from benchmarks.data import gradient

REFERENCE_TOKENS = 1024
COMPARED_ELEMENTS = 1 << 26


def fp64_forward_backward(
    function: Callable[..., Tensor],
    x: Tensor,
    weights: Sequence[Tensor],
    upstream: Tensor,
    per_token: Sequence[Tensor] = (),
) -> list[Tensor]:
    """The output of `function(x, *weights, *per_token)`, then the gradients of `x` and of each weight.

    `function` must treat tokens independently: they go through it in chunks, so that fp64 logits fit in memory.
    """
    wide_weights = [weight.detach().double().requires_grad_() for weight in weights]
    outputs, x_grads = [], []
    chunks = (tensor.detach().split(REFERENCE_TOKENS) for tensor in (x, upstream, *per_token))
    for x_chunk, upstream_chunk, *per_token_chunks in zip(*chunks, strict=True):
        wide_x = x_chunk.double().requires_grad_()
        output = function(wide_x, *wide_weights, *per_token_chunks)
        output.backward(upstream_chunk.double())
        outputs.append(output.detach())
        x_grads.append(gradient(wide_x))
    return [torch.cat(outputs), torch.cat(x_grads), *map(gradient, wide_weights)]


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """`|actual - expected| / |expected|`, in the Euclidean norm."""
    if actual.shape != expected.shape:
        raise ValueError(f"got shape {tuple(actual.shape)}, expected {tuple(expected.shape)}")
    pieces = (tensor.detach().flatten().split(COMPARED_ELEMENTS) for tensor in (actual, expected))
    distances = [(got.double() - wanted).norm() for got, wanted in zip(*pieces, strict=True)]
    return (torch.stack(distances).norm() / expected.norm()).item()
