"""Device-side decoding of row-wise quantized tables, for the gather."""

import triton
import triton.language as tl


@triton.jit
def _load_float(byte_ptr: tl.tensor, mask: tl.tensor, DTYPE: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    if ALIGNED:
        value = tl.load(byte_ptr.to(tl.pointer_type(DTYPE)), mask=mask, other=0.0)
    else:
        bits = tl.load(byte_ptr, mask=mask, other=0).to(tl.uint32)
        for byte in tl.static_range(1, DTYPE.primitive_bitwidth // 8):
            bits |= tl.load(byte_ptr + byte, mask=mask, other=0).to(tl.uint32) << (8 * byte)
        if tl.float16 == DTYPE:
            bits = bits.to(tl.uint16)
        value = bits.to(DTYPE, bitcast=True)
    return value


@triton.jit
def decode_rows(
    row_ptr: tl.tensor,
    owned: tl.tensor,
    strip: tl.tensor,
    WIDTH: tl.constexpr,
    LAYOUT: tl.constexpr,
    ALIGNED: tl.constexpr,
    MATH: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    COLS_A_STORE: tl.constexpr,
) -> tl.tensor:
    """Decode one strip of columns of the packed rows at `row_ptr`, a column of pointers. Zeros where not `owned`."""
    CODES_A_BYTE: tl.constexpr = 2 if LAYOUT == "torch4" else 1
    CODE_BYTES: tl.constexpr = WIDTH // CODES_A_BYTE
    BLOCK_BYTES: tl.constexpr = BLOCK_COLS // CODES_A_BYTE
    if LAYOUT == "paddle8":
        bias = _load_float(row_ptr, owned, tl.float32, ALIGNED).to(MATH)
        step = (_load_float(row_ptr + 4, owned, tl.float32, ALIGNED).to(MATH) - bias) * (1 / 256)
        row_ptr += 8
    elif LAYOUT == "torch8":
        step = _load_float(row_ptr + CODE_BYTES, owned, tl.float32, ALIGNED).to(MATH)
        bias = _load_float(row_ptr + CODE_BYTES + 4, owned, tl.float32, ALIGNED).to(MATH)
    else:
        step = _load_float(row_ptr + CODE_BYTES, owned, tl.float16, ALIGNED).to(MATH)
        bias = _load_float(row_ptr + CODE_BYTES + 2, owned, tl.float16, ALIGNED).to(MATH)
    byte = strip * BLOCK_BYTES + tl.arange(0, BLOCK_BYTES)
    # Limit a thread's load to what it stores at once, or threads would exchange codes through shared memory.
    codes_ptr = tl.max_contiguous(row_ptr + byte[None, :], [1, min(COLS_A_STORE // CODES_A_BYTE, BLOCK_BYTES)])
    codes = tl.load(codes_ptr, mask=owned & (byte < CODE_BYTES)[None, :], other=0)
    if LAYOUT == "torch4":
        codes = tl.interleave(codes & 15, codes >> 4)
    return bias + codes.to(MATH) * step
