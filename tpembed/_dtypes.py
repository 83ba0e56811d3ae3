"""The dtypes in which to compute, with or without autocast."""

import torch

# The `param_dtype` of each model that is computing now. Its matmuls take weights of any dtype, and cast them.
MIXED_PRECISION: list[torch.dtype] = []


def math_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def as_dtype(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`tensor.to(dtype)`, in a fraction of the host's time where that changes nothing."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def matmul_dtype(x: torch.Tensor, *parameters: torch.Tensor | None) -> torch.dtype:
    """The dtype in which `F.linear` would multiply these, after autocast. Raises if their dtypes would differ."""
    dtype, own = _after_autocast(x), x.dtype
    for parameter in parameters:
        if parameter is None or parameter.dtype == own or own in MIXED_PRECISION:
            continue
        if _after_autocast(parameter) != dtype:
            raise TypeError(f"the input is {x.dtype} but the weights are {parameter.dtype}; cast one, or use autocast")
    return dtype


def _after_autocast(tensor: torch.Tensor) -> torch.dtype:
    device_type = tensor.device.type
    if tensor.dtype != torch.float64 and not tensor.is_meta and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return tensor.dtype


def gradient_dtype(compute: torch.dtype, parameter: torch.dtype) -> torch.dtype:
    """The dtype to write a parameter's gradient in: fp32 for fp32 weights, which saves a cast under autocast."""
    return torch.float32 if parameter == torch.float32 else compute


def bias_gradient(grad: torch.Tensor) -> torch.Tensor:
    """Sum `grad` over tokens. The dtype is explicit, since the default is fp32 only if compiled under CUDA autocast."""
    return grad.sum(0, dtype=math_dtype(grad.dtype))
