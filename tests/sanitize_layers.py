"""Run as a script under compute-sanitizer: every kernel of the MLP and the loss, on tiles that overhang."""

import torch

from tpembed import SwiGLUMLP, functional
from tpembed.ops import _mlp_steps

torch.set_default_device("cuda")
_mlp_steps.SMALLEST_FOR_EPILOGUE = 1


def leaf(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, requires_grad=True)


for options in ({}, {"bias": True}, {"bias": True, "fp8": torch.cuda.get_device_capability() >= (8, 9)}):
    SwiGLUMLP(80, 208, dtype=torch.bfloat16, **options)(leaf(131, 80)).sum().backward()
for options in ({}, {"label_smoothing": 0.1}):
    functional.linear_cross_entropy(leaf(131, 72), leaf(203, 72), torch.arange(72, 203), **options).backward()
torch.cuda.synchronize()
print("every kernel ran")
