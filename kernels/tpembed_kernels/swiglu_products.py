"""The MLP's two products next to the activation, on Hopper, with the activation or its gradient in their epilogue."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tpembed_kernels.products import TILE_COLS, TILE_DEPTH, TILE_ROWS, halves, multiprocessors, tile_origin
from tpembed_kernels.runtime import ceil_div, launch
from tpembed_kernels.swiglu import activate

# The largest stride that a tensor descriptor holds.
_FARTHEST_BYTES = 1 << 40


@triton.jit(do_not_specialize=["tokens"])
def _up_kernel(
    x: tl.tensor_descriptor,
    weights: tl.tensor_descriptor,
    a_out: tl.tensor_descriptor,
    b_out: tl.tensor_descriptor,
    hidden: tl.tensor_descriptor,
    tokens: int,
    width: int,
    depth: int,
    ACTIVATION: tl.constexpr,
    GATE_FIRST: tl.constexpr,
    PROGRAMS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> None:
    tiles = tl.cdiv(tokens, BLOCK_ROWS) * tl.cdiv(width, BLOCK_COLS)
    # The epilogue counts tiles by itself, which lets the next tile's loads start before it.
    finished_tile = tl.program_id(0) - PROGRAMS
    for tile in tl.range(tl.program_id(0), tiles, PROGRAMS, flatten=True):
        top, left = tile_origin(tile, tokens, width, BLOCK_ROWS, BLOCK_COLS)
        both = tl.zeros((BLOCK_ROWS, 2 * BLOCK_COLS), tl.float32)
        for step in range(tl.cdiv(depth, BLOCK_DEPTH)):
            x_tile = x.load([top, step * BLOCK_DEPTH])
            weight_tile = weights.load([0, left, step * BLOCK_DEPTH]).reshape(2 * BLOCK_COLS, BLOCK_DEPTH)
            both = tl.dot(x_tile, weight_tile.T, both)

        finished_tile += PROGRAMS
        top, left = tile_origin(finished_tile, tokens, width, BLOCK_ROWS, BLOCK_COLS)
        # Rounded first, as the backward pass will see them.
        a, b = halves(both.to(hidden.dtype))
        if not GATE_FIRST:
            a, b = b, a
        if a_out is not None:
            a_out.store([top, left], a)
        activated, _ = activate(a.to(tl.float32), ACTIVATION)
        if b_out is not None:
            b_out.store([top, left], b)
        hidden.store([top, left], (activated * b.to(tl.float32)).to(hidden.dtype))


@triton.jit
def _store_gradients(
    grad: tl.tensor,
    both_ptr: tl.tensor,
    grad_both_ptr: tl.tensor,
    hidden_ptr: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    tokens: int,
    width: int,
    ACTIVATION: tl.constexpr,
) -> None:
    rows = (top + tl.arange(0, grad.shape[0]))[:, None]
    cols = (left + tl.arange(0, grad.shape[1]))[None, :]
    inside = (rows < tokens) & (cols < width)
    start = rows.to(tl.int64) * width
    a = tl.load(both_ptr + 2 * start + cols, mask=inside).to(tl.float32)
    b = tl.load(both_ptr + 2 * start + width + cols, mask=inside).to(tl.float32)
    activated, slope = activate(a, ACTIVATION)
    tl.store(hidden_ptr + start + cols, activated * b, mask=inside)
    tl.store(grad_both_ptr + 2 * start + cols, grad * b * slope, mask=inside)
    tl.store(grad_both_ptr + 2 * start + width + cols, grad * activated, mask=inside)


@triton.jit(do_not_specialize=["tokens"])
def _down_backward_kernel(
    grad: tl.tensor_descriptor,
    down: tl.tensor_descriptor,
    both_ptr: tl.tensor,
    grad_both_ptr: tl.tensor,
    hidden_ptr: tl.tensor,
    tokens: int,
    width: int,
    depth: int,
    ACTIVATION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> None:
    top, left = tile_origin(tl.program_id(0), tokens, width, BLOCK_ROWS, BLOCK_COLS)
    total = tl.zeros((BLOCK_ROWS, BLOCK_COLS), tl.float32)
    for step in range(tl.cdiv(depth, BLOCK_DEPTH)):
        total = tl.dot(grad.load([top, step * BLOCK_DEPTH]), down.load([step * BLOCK_DEPTH, left]), total)
    # A quarter at a time fits in registers.
    first, second = halves(total.to(down.dtype))
    quarters = halves(first) + halves(second)
    for index in tl.static_range(4):
        corner = left + index * (BLOCK_COLS // 4)
        _store_gradients(quarters[index], both_ptr, grad_both_ptr, hidden_ptr, top, corner, tokens, width, ACTIVATION)


def _stacked(gate: torch.Tensor, up: torch.Tensor) -> tuple[TensorDescriptor, bool]:
    """Both weights as one `[2, rows, depth]` descriptor, and whether the gate comes first in it.

    One wide product is far faster than two narrow ones, and a stride of the distance between the weights needs no copy.
    """
    distance = up.data_ptr() - gate.data_ptr()
    if not gate.nbytes <= abs(distance) < _FARTHEST_BYTES:
        return _stacked(*torch.stack((gate, up)))
    strides = [abs(distance) // gate.itemsize, gate.shape[1], 1]
    lower = gate if distance > 0 else up
    return TensorDescriptor(lower, [2, *gate.shape], strides, [2, TILE_COLS // 2, TILE_DEPTH]), distance > 0


def project_up(
    x: torch.Tensor, gate: torch.Tensor, up: torch.Tensor, both: torch.Tensor | None, activation: str
) -> torch.Tensor:
    """`activation(x @ gate.T) * (x @ up.T)`. If `both` is given, the two products are stored in it side by side."""
    (tokens, depth), width = x.shape, gate.shape[0]
    hidden = x.new_empty((tokens, width))
    outputs = (None, None, hidden) if both is None else (*both.tensor_split(2, dim=1), hidden)
    weights, gate_first = _stacked(gate, up)
    programs = multiprocessors(x.device)
    launch(
        _up_kernel,
        programs,
        x.device,
        TensorDescriptor.from_tensor(x, [TILE_ROWS, TILE_DEPTH]),
        weights,
        *(None if out is None else TensorDescriptor.from_tensor(out, [TILE_ROWS, TILE_COLS // 2]) for out in outputs),
        *(tokens, width, depth),
        ACTIVATION=activation,
        GATE_FIRST=gate_first,
        PROGRAMS=programs,
        BLOCK_ROWS=TILE_ROWS,
        BLOCK_COLS=TILE_COLS // 2,
        BLOCK_DEPTH=TILE_DEPTH,
        num_warps=8,
        num_stages=4,
    )
    return hidden


def project_down_backward(
    grad: torch.Tensor, down: torch.Tensor, both: torch.Tensor, activation: str
) -> tuple[torch.Tensor, torch.Tensor]:
    """The gradient of the pre-activations `both`, given `grad @ down` as that of their result; and that result."""
    (tokens, depth), width = grad.shape, down.shape[1]
    grad_both, hidden = torch.empty_like(both), both.new_empty((tokens, width))
    launch(
        _down_backward_kernel,
        ceil_div(tokens, TILE_ROWS) * ceil_div(width, TILE_COLS),
        grad.device,
        TensorDescriptor.from_tensor(grad, [TILE_ROWS, TILE_DEPTH]),
        TensorDescriptor.from_tensor(down, [TILE_DEPTH, TILE_COLS]),
        *(both, grad_both, hidden, tokens, width, depth),
        ACTIVATION=activation,
        BLOCK_ROWS=TILE_ROWS,
        BLOCK_COLS=TILE_COLS,
        BLOCK_DEPTH=TILE_DEPTH,
        num_warps=8,
        num_stages=4,
    )
    return grad_both, hidden
