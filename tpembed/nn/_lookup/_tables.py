"""Sharded tables that may hold integers, which casts and collectives must leave exactly as they are."""

from collections.abc import Callable

import torch
from torch import Tensor

from tpembed.distributed._layout import Layout, local
from tpembed.distributed._ranks import Ranks
from tpembed.distributed.agreement._peers import check_peers_agree

_BLOCK_ELEMENTS = 1 << 22


def zero_table(rows: int, width: int, layout: Layout, device: torch.device, dtype: torch.dtype) -> Tensor:
    return layout.wrap(torch.zeros(layout.span(rows)[1], width, device=device, dtype=dtype), (rows, width), 0)


def check_sources_agree(subject: str, layout: Layout, source: Tensor, device: torch.device) -> None:
    """Check that TP peers' `source` and `device` match. Otherwise, broadcasting it would hang or misread its bytes."""
    check_peers_agree(f"the source of {subject}", layout, shape=source.shape, dtype=source.dtype, device=device.type)


@torch.no_grad()
def copy_rows(
    table: Tensor, source: Tensor, layout: Layout, convert: Callable[[Tensor, int], Tensor] = lambda block, _: block
) -> None:
    """Fill the first rows of `table` from the first TP rank's `source`, a bounded block at a time.

    `convert` gets a block and its first row. Every rank converts every block, so that all of them raise or none does.
    """
    shard = local(table)
    if shard.is_meta:
        return
    start, length = layout.span(len(table))
    block_rows = max(_BLOCK_ELEMENTS // source.shape[1], 1)
    for first in range(0, len(source), block_rows):
        block = source[first : first + block_rows].to(shard.device)
        if layout.size > 1:
            block = block.clone(memory_format=torch.contiguous_format)
            Ranks.tp_peers(layout).broadcast_(block)
        block = convert(block, first)
        top, bottom = max(first, start), min(first + len(block), start + length)
        if top < bottom:
            shard[top - start : bottom - start] = block[top - first : bottom - first]


def sparing_integers(convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Wrap `Module._apply`'s function to move integer tensors but never cast them, as `module.type(dtype)` would."""

    def apply(tensor: Tensor) -> Tensor:
        converted = convert(tensor)
        return (
            converted if tensor.is_floating_point() or converted.dtype == tensor.dtype else tensor.to(converted.device)
        )

    return apply
