"""The MLP's two matmuls next to the activation, on Hopper, with the activation or its gradient in their epilogue."""

import struct

import torch

from tpembed_kernels.matmul.hopper import Matmul, aligned, quickest_cols


def project_up(
    x: torch.Tensor, gate: torch.Tensor, up: torch.Tensor, activation: str, keep: bool, width: int
) -> torch.Tensor:
    """`h = activation(a) * (x @ up.T)` for `a = x @ gate.T`, or if `keep`, `[a | h]`.

    a and h have `width` columns, a multiple of 8. Those for which the weights have no row are zero.
    """
    tokens = x.shape[0]
    out = x.new_empty((tokens, 2 * width if keep else width))
    cols = quickest_cols(tokens, 2 * width, x.device)
    matmul = Matmul("matmul/swiglu.cu", f"Up<{activation}, {int(keep)}>", cols, paired_weights=True)
    matmul.launch(x, (gate, up), struct.pack("P", out.data_ptr()), width=width)
    return out


def project_down_backward(grad: torch.Tensor, down: torch.Tensor, kept: torch.Tensor, activation: str) -> torch.Tensor:
    """The gradient of the pre-activations `[a | b]`, from the MLP's output gradient and the `kept` `[a | h]`."""
    kept = aligned(kept)
    out = torch.empty_like(kept)
    cols = quickest_cols(grad.shape[0], down.shape[1], grad.device)
    # With a short inner dimension the epilogue's loads are the bottleneck, so give them a pipeline stage's memory.
    loads_ahead = 7 if grad.shape[1] <= 1024 else 2
    matmul = Matmul("matmul/swiglu.cu", f"DownBackward<{activation}, {loads_ahead}>", cols, weight_transposed=True)
    matmul.launch(grad, (down,), struct.pack("PP", kept.data_ptr(), out.data_ptr()))
    return out
