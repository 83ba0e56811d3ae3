"""The MLP's two products next to the activation, on Hopper, with the activation or its gradient in their epilogue."""

import struct

import torch

from tpembed_kernels.hopper import Product, address, quickest_cols


def project_up(
    x: torch.Tensor, gate: torch.Tensor, up: torch.Tensor, both: torch.Tensor | None, activation: str
) -> torch.Tensor:
    """`activation(x @ gate.T) * (x @ up.T)`. If `both` is given, the two products are stored in it side by side."""
    tokens, width = x.shape[0], gate.shape[0]
    hidden = x.new_empty((tokens, width))
    epilogue = f"Up<{activation}, {int(both is not None)}>"
    product = Product("swiglu.cu", epilogue, quickest_cols(tokens, 2 * width, x.device), paired_weights=True)
    product.launch(x, (gate, up), struct.pack("PP", address(both), address(hidden)))
    return hidden


def project_down_backward(
    grad: torch.Tensor, down: torch.Tensor, both: torch.Tensor, activation: str
) -> tuple[torch.Tensor, torch.Tensor]:
    """The gradient of the pre-activations `both`, given `grad @ down` as that of their result; and that result."""
    tokens, width = grad.shape[0], down.shape[1]
    grad_both, hidden = torch.empty_like(both), both.new_empty((tokens, width))
    cols = quickest_cols(tokens, width, grad.device)
    product = Product("swiglu.cu", f"DownBackward<{activation}>", cols, weight_transposed=True)
    product.launch(grad, (down,), struct.pack("PPP", *map(address, (both, grad_both, hidden))))
    return grad_both, hidden
