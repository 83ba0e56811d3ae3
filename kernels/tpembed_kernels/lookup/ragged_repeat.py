"""A fast relaunch of the ragged gather, which precomputes everything that stays the same between decode steps."""

from collections.abc import Callable

import torch

from tpembed_kernels.lookup.gather import plan
from tpembed_kernels.runtime import launcher

Repeater = Callable[[int, int, int, int, int, int, int, int, int], bool]


def repeater(
    id_dtype: torch.dtype,
    table: torch.Tensor,
    position_table: torch.Tensor | None,
    start: int,
    vocab_size: int | None,
    offset: int,
) -> Repeater | None:
    """Build a version of `gather_rows` that takes raw addresses, for tables with these shapes, strides and dtypes.

    Returns `None` until `gather_rows` has compiled the kernel for aligned pointers. The function that is built returns
    whether it could launch. It holds no tensor, so it keeps no memory alive.
    """
    if table.stride(1) != 1 or (position_table is not None and position_table.stride(1) != 1):
        return None
    (owned_rows, width), dtype, index = table.shape, table.dtype, table.device.index
    positions, position_stride = (0, 0) if position_table is None else (len(position_table), position_table.stride(0))
    check_ids = vocab_size is not None
    launch, tile_rows, tiles_across = plan(width, dtype, table.stride(0), position_stride, None, True, check_ids, None)
    position_dtypes = (torch.int32, torch.int32, dtype) if positions else (None, None, None)
    compiled = launch.compiled_for(table.device, (id_dtype, dtype, dtype, torch.int32, *position_dtypes))
    if compiled is None:
        return None
    sizes, last = (start, owned_rows, vocab_size or 0, -1), (positions, offset, *launch.constants)

    def repeat(
        ids: int, rows: int, out: int, counts: int, spans: int, owners: int, places: int, tokens: int, sequences: int
    ) -> bool:
        if (ids | rows | out | counts | spans | owners | places) & 15 or index != torch._C._cuda_getDevice():
            return False
        values: tuple[object, ...]
        if positions:
            values = (ids, rows, out, counts, spans, owners, places, tokens, *sizes, sequences, *last)
        else:
            values = (ids, rows, out, counts, None, None, None, tokens, *sizes, 0, *last)
        launcher.relaunch(compiled, -(-tokens // tile_rows) * tiles_across, index, values)
        return True

    return repeat
