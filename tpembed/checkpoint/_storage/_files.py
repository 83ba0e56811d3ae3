"""Durable files, and safetensors files that are read and written a block at a time.

The safetensors package checks the headers. It cannot stream, so the data does not pass through it.
"""

import hashlib
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch

Progress = Callable[[int], None]

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_BLOCK_BYTES = 1 << 22


@dataclass(frozen=True)
class Outgoing:
    """A tensor to write. `blocks` yields its rows in order, a block at a time."""

    name: str
    dtype: torch.dtype
    shape: Sequence[int]
    blocks: Iterable[torch.Tensor]

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Entry:
    """A tensor in a safetensors file."""

    path: Path
    position: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    def copy_to(self, target: torch.Tensor, offset: Sequence[int]) -> None:
        """Fill `target` with the part of this tensor that starts at `offset`, touching only that part of the file."""
        shape, offset, target = self.shape or (1,), offset or (0,), torch.atleast_1d(target)
        row = (*shape[1:], self.dtype.itemsize)
        columns = [slice(start, start + size) for start, size in zip(offset[1:], target.shape[1:], strict=True)]
        for first, count in row_blocks((len(target), *shape[1:]), self.dtype):
            # Map each block separately, since pages that were read count as this process's memory until unmapped.
            position = self.position + (offset[0] + first) * math.prod(row)
            rows = np.memmap(self.path, np.uint8, "r", position, (count, *row))
            block = torch.from_numpy(np.array(rows[(slice(None), *columns)], order="C"))
            target[first : first + count].copy_(block.view(-1).view(self.dtype).view(block.shape[:-1]))


def row_blocks(shape: Sequence[int], dtype: torch.dtype) -> Iterator[tuple[int, int]]:
    """The first row and the number of rows of each block."""
    if math.prod(shape):
        rows = max(_BLOCK_BYTES // (math.prod(shape[1:]) * dtype.itemsize), 1)
        yield from ((first, min(rows, shape[0] - first)) for first in range(0, shape[0], rows))


def blocks_of(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    tensor = torch.atleast_1d(tensor)
    return (tensor[first : first + count] for first, count in row_blocks(tensor.shape, tensor.dtype))


def bytes_of(tensor: torch.Tensor) -> memoryview:
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    flat.view(tensor.shape).copy_(tensor)
    return flat.view(torch.uint8).numpy().data


def read_header(path: Path) -> tuple[dict[str, Entry], dict[str, str]]:
    """A safetensors file's tensors and its metadata."""
    with path.open("rb") as file:
        try:
            with safetensors.safe_open(path, "pt", backend="pread"):
                length = int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(length))
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is damaged: {error}") from error
    metadata = header.pop("__metadata__", None) or {}
    entries = {}
    for name, fields in header.items():
        if fields["dtype"] not in DTYPES:
            raise ValueError(f"{name} in {path} has the unsupported dtype {fields['dtype']}")
        position = 8 + length + fields["data_offsets"][0]
        entries[name] = Entry(path, position, DTYPES[fields["dtype"]], tuple(fields["shape"]))
    return entries, metadata


def write_tensors(path: Path, tensors: Iterable[Outgoing], progress: Progress) -> dict[str, Any]:
    # Widest dtypes first, so that every tensor is aligned.
    tensors = sorted(tensors, key=lambda tensor: -tensor.dtype.itemsize)
    header: dict[str, Any] = {"__metadata__": {"format": "pt", "writer": "tpembed"}}
    start = 0
    for tensor in tensors:
        span = [start, start + tensor.bytes]
        header[tensor.name] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
        start += tensor.bytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)

    def chunks() -> Iterator[bytes | memoryview]:
        yield len(text).to_bytes(8, "little") + text
        for tensor in tensors:
            for block in tensor.blocks:
                yield bytes_of(block)
                progress(block.nbytes)

    return write_bytes(path, chunks())


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, [json.dumps(value, indent=2).encode()])


def sha256_of(path: Path, progress: Progress) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
            progress(len(block))
    return digest.hexdigest()


def make_folder(folder: Path) -> None:
    """Create the folder and its parents, durably."""
    created = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for each in created:
        sync_folder(each.parent)


def sync_folder(folder: Path) -> None:
    """Call fsync on the folder, so that its new and renamed entries survive a power cut."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_bytes(path: Path, chunks: Iterable[bytes | memoryview], mode: str = "xb") -> dict[str, Any]:
    """Write and fsync a file, by default a new one, and return its size and checksum."""
    digest, size = hashlib.sha256(), 0
    try:
        with path.open(mode) as file:
            for chunk in chunks:
                size += file.write(chunk)
                digest.update(chunk)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    return {"bytes": size, "sha256": digest.hexdigest()}
