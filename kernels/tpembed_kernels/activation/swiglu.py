"""`activation(a) * b` on rows `[a | b]`, and its gradient."""

import torch
import triton
import triton.language as tl

from tpembed_kernels.runtime.launcher import launch
from tpembed_kernels.runtime.tiles import as_matrix, largest_magnitude_bits, math_dtype, tile_indices, tiling


@triton.jit
def _sigmoid(u: tl.tensor) -> tl.tensor:
    # rsqrt squared takes five instructions. With exp and a division it takes far more, which slows a fused epilogue.
    root = tl.rsqrt(1 + tl.exp2(-1.4426950408889634 * u))
    return root * root


@triton.jit
def activate(a: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The activation and its derivative. Every activation here is `a * gate(a)`, for a gate between 0 and 1."""
    if ACTIVATION == "silu":
        gate = _sigmoid(a)
        gate_slope = gate * (1 - gate)
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), with u = sqrt(2 / pi) * (a + 0.044715 a^3).
        gate = _sigmoid(1.5957691216057308 * a * (1 + 0.044715 * a * a))
        gate_slope = gate * (1 - gate) * 1.5957691216057308 * (1 + 0.134145 * a * a)
    else:
        gate = 0.5 * (1 + tl.erf(a * 0.7071067811865476))
        gate_slope = 0.3989422804014327 * tl.exp(-0.5 * a * a)
    return a * gate, gate + a * gate_slope


@triton.jit(do_not_specialize=["tokens"])
def _forward_kernel(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    amax_bits_ptr: tl.tensor,
    tokens: tl.int64,
    width: int,
    x_stride: tl.int64,
    ACTIVATION: tl.constexpr,
    SATURATE_AT: tl.constexpr,
    MATH: tl.constexpr,
    DIVISOR: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    if DIVISOR is not None:
        width, x_stride = width // DIVISOR * DIVISOR, x_stride // DIVISOR * DIVISOR
    rows, cols = tile_indices(width, BLOCK_ROWS, BLOCK_COLS)
    inside = (rows < tokens)[:, None] & (cols < width)[None, :]
    a_ptrs = x_ptr + rows[:, None] * x_stride + cols[None, :]
    a = tl.load(a_ptrs, mask=inside, other=0.0).to(MATH)
    b = tl.load(a_ptrs + width, mask=inside, other=0.0).to(MATH)
    activated, _ = activate(a, ACTIVATION)
    y = activated * b
    if amax_bits_ptr is not None:
        largest = largest_magnitude_bits(y.to(tl.float32))
        tl.atomic_max(amax_bits_ptr, largest, mask=largest > tl.load(amax_bits_ptr), sem="relaxed")
    if scale_ptr is not None:
        y *= tl.load(scale_ptr)
    if SATURATE_AT is not None:
        y = tl.clamp(y.to(tl.float32), -SATURATE_AT, SATURATE_AT, propagate_nan=tl.PropagateNan.ALL)
    tl.store(out_ptr + rows[:, None] * width + cols[None, :], y, mask=inside)


@triton.jit(do_not_specialize=["tokens"])
def _backward_kernel(
    grad_ptr: tl.tensor,
    x_ptr: tl.tensor,
    grad_x_ptr: tl.tensor,
    tokens: tl.int64,
    width: int,
    grad_stride: tl.int64,
    x_stride: tl.int64,
    ACTIVATION: tl.constexpr,
    OUTPUT_OVER_GRAD: tl.constexpr,
    MATH: tl.constexpr,
    DIVISOR: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    if DIVISOR is not None:
        width, x_stride = width // DIVISOR * DIVISOR, x_stride // DIVISOR * DIVISOR
        grad_stride = grad_stride // DIVISOR * DIVISOR
    rows, cols = tile_indices(width, BLOCK_ROWS, BLOCK_COLS)
    inside = (rows < tokens)[:, None] & (cols < width)[None, :]
    a_ptrs = x_ptr + rows[:, None] * x_stride + cols[None, :]
    grad_ptrs = grad_ptr + rows[:, None] * grad_stride + cols[None, :]
    a = tl.load(a_ptrs, mask=inside, other=0.0).to(MATH)
    b = tl.load(a_ptrs + width, mask=inside, other=0.0).to(MATH)
    grad = tl.load(grad_ptrs, mask=inside, other=0.0).to(MATH)
    activated, slope = activate(a, ACTIVATION)
    grad_a_ptrs = grad_x_ptr + rows[:, None] * 2 * width + cols[None, :]
    tl.store(grad_a_ptrs, grad * b * slope, mask=inside)
    tl.store(grad_a_ptrs + width, grad * activated, mask=inside)
    if OUTPUT_OVER_GRAD:
        # The stored value does not depend on `grad`, so nothing else orders this store after its load.
        tl.debug_barrier()
        tl.store(grad_ptrs, activated * b, mask=inside)


def _hidden_divisor(sizes: int) -> int | None:
    """8, if it divides the or-ed `sizes` and 16 does not. That allows wide loads, but Triton looks only for 16."""
    return 8 if sizes % 16 == 8 else None


def swiglu_forward(
    x: torch.Tensor, activation: str, out_dtype: torch.dtype, scale: torch.Tensor | None, amax: torch.Tensor | None
) -> torch.Tensor:
    out = x.new_empty((*x.shape[:-1], x.shape[-1] // 2), dtype=out_dtype)
    x = as_matrix(x)
    tokens, width = x.shape[0], x.shape[1] // 2
    programs, block_rows, block_cols = tiling(tokens, width, tile_size=1024, max_width=1024)
    launch(
        _forward_kernel,
        programs,
        x.device,
        x,
        out,
        scale,
        None if amax is None else amax.view(torch.int32),
        tokens,
        width,
        x.stride(0),
        ACTIVATION=activation,
        SATURATE_AT=torch.finfo(out_dtype).max if out_dtype.itemsize == 1 else None,
        MATH=math_dtype(x.dtype),
        DIVISOR=_hidden_divisor(width | x.stride(0)),
        BLOCK_ROWS=block_rows,
        BLOCK_COLS=block_cols,
    )
    return out


def swiglu_backward(grad: torch.Tensor, x: torch.Tensor, activation: str, output_over_grad: bool) -> torch.Tensor:
    """The gradient of `x`. With `output_over_grad`, also overwrite the contiguous `grad` with the forward output."""
    grad_x = x.new_empty(x.shape)
    grad, x = as_matrix(grad), as_matrix(x)
    tokens, width = grad.shape
    programs, block_rows, block_cols = tiling(tokens, width, tile_size=1024, max_width=1024)
    launch(
        _backward_kernel,
        programs,
        x.device,
        grad,
        x,
        grad_x,
        tokens,
        width,
        grad.stride(0),
        x.stride(0),
        ACTIVATION=activation,
        OUTPUT_OVER_GRAD=output_over_grad,
        MATH=math_dtype(x.dtype),
        DIVISOR=_hidden_divisor(width | x.stride(0) | grad.stride(0)),
        BLOCK_ROWS=block_rows,
        BLOCK_COLS=block_cols,
    )
    return grad_x
