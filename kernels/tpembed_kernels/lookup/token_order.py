"""A stable sort of tokens by their row in a table."""

import torch
import triton
import triton.language as tl

from tpembed_kernels.runtime.launcher import Launcher
from tpembed_kernels.runtime.tiles import ceil_div

# Up to this many tokens, comparing all pairs in one launch beats the dozen launches of a radix sort.
_MOST_TOKENS_IN_PAIRS = 16384
_TOKENS_A_PROGRAM = 16


@triton.jit(do_not_specialize=["tokens", "start", "owned_rows"])
def _order_kernel(
    ids_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    order_ptr: tl.tensor,
    tokens: tl.int64,
    start: tl.int64,
    owned_rows: tl.int64,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_OTHERS: tl.constexpr,
) -> None:
    tokens = tokens.to(tl.int32)
    token = tl.program_id(0) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    row = _rows(ids_ptr, token, tokens, start, owned_rows).to(rows_ptr.dtype.element_ty)
    key = row * tokens + token
    smaller = tl.zeros((BLOCK_TOKENS, BLOCK_OTHERS), tl.int32)
    for first in range(0, tokens, BLOCK_OTHERS):
        other = first + tl.arange(0, BLOCK_OTHERS)
        other_key = _rows(ids_ptr, other, tokens, start, owned_rows).to(row.dtype) * tokens + other
        smaller += (other_key[None, :] < key[:, None]).to(tl.int32)
    place = tl.sum(smaller, axis=1)
    tl.store(rows_ptr + place, row, mask=token < tokens)
    tl.store(order_ptr + place, token, mask=token < tokens)


@triton.jit
def _rows(ids_ptr: tl.tensor, token: tl.tensor, tokens: int, start: tl.int64, owned_rows: tl.int64) -> tl.tensor:
    row = tl.load(ids_ptr + token, mask=token < tokens, other=-1).to(tl.int64) - start
    return tl.where((row >= 0) & (row < owned_rows), row, owned_rows)


_order = Launcher(_order_kernel, BLOCK_TOKENS=_TOKENS_A_PROGRAM, BLOCK_OTHERS=512)


def order_by_row(ids: torch.Tensor, start: int, owned_rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Stably sort the rows `ids - start`, and return them and their tokens. Rows outside the shard may be merged."""
    tokens = ids.shape[0]
    if tokens > _MOST_TOKENS_IN_PAIRS:
        rows = ids.long() - start if start else ids
        if rows.dtype != torch.int32 and owned_rows < 2**31:
            # Narrow keys halve the radix sort's passes.
            rows = rows.clamp(-1, owned_rows).int()
        return rows.sort(stable=True)
    narrow = (owned_rows + 1) * tokens + 1024 < 2**31
    rows, order = (
        ids.new_empty(tokens, dtype=torch.int32 if narrow else torch.int64),
        ids.new_empty(tokens, dtype=torch.int64),
    )
    _order(
        ceil_div(tokens, _TOKENS_A_PROGRAM), ids.device, (ids.contiguous(), rows, order), (tokens, start, owned_rows)
    )
    return rows, order
