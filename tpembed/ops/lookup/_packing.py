"""The row-wise quantized layouts, in PyTorch. Each row is bytes: its codes, and two floats that scale them.

paddle8: fp32 min, fp32 max, then a byte a column.
torch8: a byte a column, then fp32 step, fp32 bias.
torch4: two columns a byte, the even one in the low half, then fp16 step, fp16 bias.
"""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

# What a layout's width must be a multiple of. Paddle keeps its rows as float32.
_WIDTH_MULTIPLE = {"paddle8": 4, "torch8": 1, "torch4": 2}


def packed_width(width: int, layout: str) -> int:
    """The bytes that a row of `width` columns takes."""
    _check_layout(layout)
    if width % _WIDTH_MULTIPLE[layout]:
        raise ValueError(f"layout {layout!r} needs a width that {_WIDTH_MULTIPLE[layout]} divides, not {width}")
    return width // 2 + 4 if layout == "torch4" else width + 8


def unpacked_width(row_bytes: int, layout: str) -> int:
    return (row_bytes - 4) * 2 if layout == "torch4" else row_bytes - 8


def as_packed_bytes(table: Tensor, layout: str) -> Tensor:
    """Check that `table` fits the layout, and return it as uint8."""
    _check_layout(layout)
    if not isinstance(table, Tensor) or isinstance(table, DTensor):
        raise TypeError(f"the table must be a plain tensor, not {type(table).__name__}")
    if table.dtype != torch.uint8 and (table.dtype, layout) != (torch.float32, "paddle8"):
        allowed = "float32 or uint8" if layout == "paddle8" else "uint8"
        raise TypeError(f"a table in layout {layout!r} must be {allowed}, not {table.dtype}")
    width = unpacked_width(table.shape[1] * table.dtype.itemsize, layout) if table.ndim == 2 else 0
    if width < 1 or width % _WIDTH_MULTIPLE[layout]:
        row = {"paddle8": "8 + D bytes, D a multiple of 4", "torch8": "D + 8 bytes", "torch4": "D / 2 + 4 bytes"}
        raise ValueError(
            f"a table of shape {tuple(table.shape)} does not fit layout {layout!r}: a matrix with rows of {row[layout]}"
        )
    if table.dtype == torch.uint8:
        return table
    return (table if table.stride(1) == 1 else table.contiguous()).detach().view(torch.uint8)


def decode(rows: Tensor, layout: str, dtype: torch.dtype) -> Tensor:
    """Dequantize a matrix of packed rows, computing in `dtype`."""
    if layout == "paddle8":
        bias, top = _read_pair(rows[:, :8], torch.float32, dtype)
        codes, step = rows[:, 8:], (top - bias) / 256
    elif layout == "torch8":
        step, bias = _read_pair(rows[:, -8:], torch.float32, dtype)
        codes = rows[:, :-8]
    else:
        step, bias = _read_pair(rows[:, -4:], torch.float16, dtype)
        codes = torch.stack([rows[:, :-4] & 15, rows[:, :-4] >> 4], dim=2).flatten(1)
    return codes.to(dtype).mul_(step).add_(bias)


def encode(values: Tensor, layout: str, first_row: int) -> Tensor:
    """Quantize a matrix into packed rows. The two torch layouts match PyTorch's own encoders byte for byte."""
    _refuse_rows(values.isfinite(), first_row, "is not finite, so it cannot be quantized")
    values = values.float()
    low, high = values.aminmax(dim=1, keepdim=True)
    if layout == "torch4":
        low = low.half().float()
    span = high - low
    # A tensor, because dividing by or into a Python number multiplies by a rounded reciprocal.
    levels = torch.full_like(span, {"paddle8": 256, "torch8": 255, "torch4": 15}[layout])
    step = span / levels
    if layout == "paddle8":
        pair, codes = torch.cat([low, high], dim=1), (values - low) / step.where(step != 0, 1)
    elif layout == "torch8":
        pair, codes = torch.cat([step, low], dim=1), (values - low) * (levels / (span + 1e-8))
    else:
        step = step.half().float()
        step = step.where(step != 0, 1)
        pair, codes = torch.cat([step, low], dim=1).half(), (values - low) * step.reciprocal()
    _refuse_rows(pair.isfinite() & span.isfinite(), first_row, f"has values too large for layout {layout!r}")
    codes = codes.round_().clamp_(0, 15 if layout == "torch4" else 255).to(torch.uint8)
    if layout == "torch4":
        codes = codes[:, ::2] | (codes[:, 1::2] << 4)
    pair = pair.view(torch.uint8)
    return torch.cat([pair, codes] if layout == "paddle8" else [codes, pair], dim=1)


def _read_pair(pair_bytes: Tensor, stored: torch.dtype, dtype: torch.dtype) -> tuple[Tensor, ...]:
    # Copied, because the bytes need not be aligned.
    return pair_bytes.clone(memory_format=torch.contiguous_format).view(stored).to(dtype).split(1, dim=1)


def _refuse_rows(acceptable: Tensor, first_row: int, problem: str) -> None:
    if not acceptable.all():
        raise ValueError(f"row {first_row + int((~acceptable).any(dim=1).nonzero()[0])} {problem}")


def _check_layout(layout: str) -> None:
    if layout not in _WIDTH_MULTIPLE:
        raise ValueError(f"layout must be 'paddle8', 'torch8' or 'torch4', not {layout!r}")
