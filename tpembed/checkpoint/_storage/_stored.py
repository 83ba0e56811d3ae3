"""Reading any part of a tensor that is stored in files as rectangular pieces."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties, TensorStorageMetadata
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.tensor import DTensor, Shard

from tpembed.checkpoint._storage._files import Entry, row_blocks
from tpembed.distributed._layout import local, wrap_like
from tpembed.distributed._parameters import shard_offsets


@dataclass(frozen=True)
class Stored:
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    pieces: dict[tuple[int, ...], Entry]  # by offset

    @classmethod
    def in_one_piece(cls, name: str, entry: Entry) -> "Stored":
        return cls(name, entry.dtype, entry.shape, {(0,) * len(entry.shape): entry})

    def check_fits(self, key: str, tensor: torch.Tensor) -> None:
        if self.shape != tuple(tensor.shape):
            raise ValueError(f"{key} has shape {self.shape} in the checkpoint, but {tuple(tensor.shape)} in the model")
        if self.dtype != tensor.dtype and not (self.dtype.is_floating_point and tensor.is_floating_point()):
            raise ValueError(f"{key} is {self.dtype} in the checkpoint, but {tensor.dtype} in the model")

    @torch.no_grad()
    def fill(self, tensor: torch.Tensor) -> torch.Tensor:
        """Overwrite this rank's part of `tensor`, and return `tensor`."""
        self.copy_to(local(tensor.detach()), shard_offsets(tensor))
        return tensor

    def whole(self) -> torch.Tensor:
        return self.fill(torch.empty(self.shape, dtype=self.dtype, device="cpu"))

    def part(self, offset: Sequence[int], shape: Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
        """Read the part of this shape that starts at `offset`, into a new CPU tensor."""
        part = torch.empty(tuple(shape), dtype=dtype or self.dtype, device="cpu")
        self.copy_to(part, offset)
        return part

    def blocks(self) -> Iterator[torch.Tensor]:
        """Yield the whole tensor, a block of rows at a time."""
        if not self.shape:
            yield self.whole()
            return
        for first, count in row_blocks(self.shape, self.dtype):
            yield self.part([first] + [0] * (len(self.shape) - 1), (count, *self.shape[1:]))

    def copy_to(self, target: torch.Tensor, offset: Sequence[int]) -> None:
        """Fill `target` with the part that starts at `offset`."""
        if target.numel() == 0:
            return
        chunks = [ChunkStorageMetadata(torch.Size(at), torch.Size(entry.shape)) for at, entry in self.pieces.items()]
        saved = TensorStorageMetadata(TensorProperties(self.dtype), torch.Size(self.shape), chunks)
        wanted = ChunkStorageMetadata(torch.Size(offset), target.shape)
        for read in create_read_items_for_chunk_list(self.name, saved, [wanted]):
            part = target
            for dim, (start, length) in enumerate(zip(read.dest_offsets, read.lengths, strict=True)):
                part = part.narrow(dim, start, length)
            self.pieces[tuple(read.storage_index.offset or ())].copy_to(part, read.storage_offsets)


def covers_once(shape: Sequence[int], pieces: Sequence[tuple[Sequence[int], Sequence[int]]]) -> bool:
    """Whether the pieces, each an offset and a shape, cut a tensor of this shape into a grid."""
    if math.prod(shape) == 0:
        return not pieces
    if any(len(offset) != len(shape) or len(size) != len(shape) for offset, size in pieces):
        return False
    cells = 1
    for dim, total in enumerate(shape):
        spans = sorted({(offset[dim], offset[dim] + size[dim]) for offset, size in pieces})
        if [start for start, _ in spans] + [total] != [0] + [stop for _, stop in spans]:
            return False
        cells *= len(spans)
    return len({tuple(offset) for offset, _ in pieces}) == len(pieces) == cells


def check_layout(name: str, tensor: torch.Tensor) -> None:
    """Refuse a tensor whose values on this rank are not the rectangle that `shard_offsets` gives."""
    if tensor.is_meta:
        raise ValueError(f"{name} is on the meta device, so it has no values; give the model memory first")
    if tensor.layout != torch.strided:
        raise NotImplementedError(f"{name} has the layout {tensor.layout}, but a checkpoint holds only dense tensors")
    if isinstance(tensor, DTensor):
        splits = [each for dim, each in enumerate(tensor.placements) if tensor.device_mesh.size(dim) > 1]
        outermost_first = [each.dim for each in splits if type(each) is Shard]
        if any(each.is_partial() for each in splits) or len(set(outermost_first)) < len(outermost_first):
            raise NotImplementedError(
                f"{name} has the placements {tensor.placements}, which checkpoints do not support"
            )


def empty_like(tensor: torch.Tensor, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    shard = torch.empty_like(local(tensor.detach()), dtype=dtype, device=device)
    return wrap_like(shard, tensor) if isinstance(tensor, DTensor) else shard
