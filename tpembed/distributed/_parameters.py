"""Creating, copying and initialising sharded parameters, never holding more than a shard of one."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Shard

from tpembed.distributed._layout import Layout, local, wrap_like
from tpembed.distributed._ranks import Ranks
from tpembed.distributed.agreement._peers import check_peers_agree
from tpembed.distributed.agreement._writes import note_write

# The size of a separately seeded block. Changing it changes every layer's initial weights for a given seed.
_BLOCK_ELEMENTS = 1 << 18


def empty_parameter(
    shape: tuple[int, ...], dim: int | None, layout: Layout, device: torch.device, dtype: torch.dtype | None
) -> nn.Parameter:
    """A parameter that is sharded along `dim`, or replicated and plain if that is `None`."""
    if dim is None:
        # The initial values will be broadcast, which would hang if only some ranks were on the meta device.
        check_peers_agree("a replicated parameter", layout, device=device.type)
    local_shape = [layout.span(size)[1] if index == dim else size for index, size in enumerate(shape)]
    data = torch.empty(local_shape, device=device, dtype=dtype)
    return nn.Parameter(data if dim is None else layout.wrap(data, shape, dim))


@torch.no_grad()
def copy_parameter(
    source: torch.Tensor, dim: int | None, layout: Layout, device: torch.device, dtype: torch.dtype | None
) -> nn.Parameter:
    """As `empty_parameter`, with the values that `source` has on the first TP rank."""
    check_peers_agree(
        "a parameter to copy",
        layout,
        shape=source.shape,
        dtype=dtype or source.dtype,
        requires_grad=source.requires_grad,
        device=device.type,
    )
    peers = Ranks.tp_peers(layout)
    if dim is None:
        data = source.to(device, dtype, copy=True, memory_format=torch.contiguous_format)
        peers.broadcast_(data)
        return nn.Parameter(data, source.requires_grad)
    for rank in range(layout.size):
        part = source.narrow(dim, *layout.span(source.shape[dim], rank))
        part = part.to(device, dtype, copy=True, memory_format=torch.contiguous_format)
        peers.broadcast_(part)
        if rank == layout.rank:
            shard = part
    return nn.Parameter(layout.wrap(shard, tuple(source.shape), dim), source.requires_grad)


@torch.no_grad()
def initialize(
    parameter: torch.Tensor,
    draw: Callable[[torch.Tensor, torch.Generator], object],
    source: torch.Generator | None = None,
) -> None:
    """Fill `parameter` with the same full values however it is sharded, from one draw of the `source` generator.

    Blocks of whole rows each get their own seed, so a rank draws only the blocks that it has a part of.
    """
    shard = local(parameter)
    if shard.is_meta:
        return
    seed = int(torch.randint(1 << 62, (), generator=source, device="cpu" if source is None else source.device))
    if shard.numel() == 0:
        return
    (top, *offsets), (rows, *row_shape) = shard_offsets(parameter), parameter.shape
    columns = [slice(start, start + size) for start, size in zip(offsets, shard.shape[1:], strict=True)]
    bottom = top + len(shard)
    block_rows = max(_BLOCK_ELEMENTS // math.prod(row_shape), 1)
    generator = torch.Generator(shard.device)
    for first in range(top // block_rows * block_rows, bottom, block_rows):
        last = min(first + block_rows, rows)
        block = torch.empty(last - first, *row_shape, device=shard.device, dtype=torch.float32)
        draw(block, generator.manual_seed(seed + first // block_rows))
        start, stop = max(first, top), min(last, bottom)
        shard[start - top : stop - top] = block[(slice(start - first, stop - first), *columns)]


@torch.no_grad()
def zero_row(parameter: torch.Tensor, row: int) -> None:
    """`parameter[row].zero_()`, without gathering the table."""
    shard = local(parameter)
    row -= shard_offsets(parameter)[0]
    if 0 <= row < len(shard):
        shard[row] = 0


def shard_offsets(tensor: torch.Tensor) -> list[int]:
    """Where this rank's part starts in the full tensor, in each dimension."""
    offsets, sizes = [0] * tensor.ndim, list(tensor.shape)
    if isinstance(tensor, DTensor):
        # Innermost first: FSDP shards what tensor parallelism has left on a rank.
        for mesh_dim, placement in reversed(list(enumerate(tensor.placements))):
            if not placement.is_replicate():
                assert isinstance(placement, Shard) or hasattr(placement, "dim")
                mesh, dim = tensor.device_mesh, placement.dim
                start, sizes[dim] = Layout(None, mesh.get_local_rank(mesh_dim), mesh.size(mesh_dim)).span(sizes[dim])
                offsets[dim] += start
    return offsets


def own_part(full: torch.Tensor, like: DTensor) -> torch.Tensor:
    """A view of the part of `full` that this rank holds of `like`."""
    for dim, (start, length) in enumerate(zip(shard_offsets(like), like._local_tensor.shape, strict=True)):
        full = full.narrow(dim, start, length)
    return full


def shard_like(full: torch.Tensor, like: DTensor) -> DTensor:
    """This rank's part of `full`, laid out as `like` is."""
    return wrap_like(own_part(full.detach(), like).clone(memory_format=torch.contiguous_format), like)


def take_own_parts(module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: object) -> None:
    """A `load_state_dict` pre-hook that lets the module's sharded parameters load whole tensors."""
    for name, parameter in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        value: Any = state_dict.get(prefix + name)
        whole = isinstance(value, torch.Tensor) and not isinstance(value, DTensor)
        if whole and isinstance(parameter, DTensor) and value.shape == parameter.shape:
            state_dict[prefix + name] = shard_like(value, parameter)
            note_write(parameter)
