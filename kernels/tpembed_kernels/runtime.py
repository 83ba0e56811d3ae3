"""What every launcher shares: the launch itself, tile shapes and the dtype of the arithmetic."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from triton.compiler import CompiledKernel

# The versions whose launcher is known to take `relaunch`'s arguments. Others go through `compiled[grid]`.
_KNOWN_LAUNCHER = triton.__version__.startswith(("3.6.", "3.7."))
_KNOBS = triton.knobs.runtime
_UNKNOWN = "an argument that only Triton can classify"
# For each kind of launch seen so far, the compiled kernel and the values of its constant parameters.
_compiled: dict[tuple[object, ...], tuple[CompiledKernel, tuple[object, ...]]] = {}


def launch(kernel: Any, programs: int, device: torch.device, *args: Any, **options: Any) -> CompiledKernel | None:
    """Run `kernel` on a one-dimensional grid, on `device` even if that is not the current one, and return its code.

    Triton takes longer to bind the arguments than a small kernel runs, so a launch like an earlier one skips that.
    """
    if programs == 0:
        return None
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            return launch(kernel, programs, device, *args, **options)
    traits, values = _specialization(args)
    key = (kernel.fn, device.index, *traits, *options.items())
    if known := _compiled.get(key):
        relaunch(known[0], programs, device.index, (*values, *known[1]))
        return known[0]
    compiled = kernel[(programs,)](*args, **options)
    if not isinstance(compiled, CompiledKernel):
        # Triton's interpreter ran it.
        return None
    given, rest = kernel.params[: len(args)], kernel.params[len(args) :]
    constants_by_name = all(p.is_constexpr for p in rest) and not any(p.is_constexpr for p in given)
    if constants_by_name and _UNKNOWN not in traits:
        _compiled[key] = compiled, tuple(options.get(p.name, p.default) for p in rest)
    return compiled


def _specialization(args: Sequence[Any]) -> tuple[list[object], list[Any]]:
    """All that Triton may compile into a kernel about each argument, and the arguments with tensors as addresses."""
    traits: list[object] = []
    values = []
    for value in args:
        kind = type(value)
        if kind is int:
            # One becomes a constant, a multiple of 16 is marked as such, and the size chooses the type.
            fits_int32 = -0x80000000 <= value < 0x80000000
            traits.append((1 if value == 1 else 0 if value & 15 else 16) if fits_int32 else (value >> 63, value & 15))
        elif value is None or kind is float or kind is bool:
            traits.append(kind)
        elif isinstance(value, torch.Tensor) and value.is_cuda:
            dtype, value = value.dtype, value.data_ptr()
            traits.append((dtype, "unaligned") if value & 15 else dtype)
        else:
            traits.append(_UNKNOWN)
        values.append(value)
    return traits, values


def relaunch(compiled: CompiledKernel, programs: int, device_index: int, values: Sequence[Any]) -> None:
    """Run compiled code on the current device's current stream, given a value for every parameter."""
    # Each is a chain of a profiler's hooks, unless a tool has replaced it with one function or with None.
    enter, leave = _KNOBS.launch_enter_hook, _KNOBS.launch_exit_hook
    if not _KNOWN_LAUNCHER or getattr(enter, "calls", enter) or getattr(leave, "calls", leave):
        compiled[programs, 1, 1](*values)
    else:
        stream = torch._C._cuda_getCurrentRawStream(device_index)
        compiled.run(programs, 1, 1, stream, compiled.function, compiled.packed_metadata, None, None, None, *values)


def ceil_div(size: int, block: int) -> int:
    # triton.cdiv costs microseconds on the host.
    return -(-size // block)


def block_width(width: int, limit: int) -> int:
    """The smallest power of two that covers `width`, up to `limit`."""
    return min(1 << max(width - 1, 0).bit_length(), limit)


def tiling(rows: int, width: int, tile_size: int, max_width: int) -> tuple[int, int, int]:
    """Cover a matrix with tiles of `tile_size` elements: the number of tiles, and a tile's rows and columns."""
    tile_width = block_width(width, max_width)
    tile_rows = tile_size // tile_width
    return ceil_div(rows, tile_rows) * ceil_div(width, tile_width), tile_rows, tile_width


def math_dtype(dtype: torch.dtype) -> tl.dtype:
    return tl.float64 if dtype == torch.float64 else tl.float32


def as_matrix(x: torch.Tensor) -> torch.Tensor:
    """`x` as rows of its last dimension. Kernels take any row stride, but adjacent columns."""
    matrix = x.unsqueeze(0) if x.ndim == 1 else x.flatten(0, -2)
    return matrix if matrix.stride(-1) == 1 else matrix.contiguous()
