"""Broadcasting tensors and exchanging texts among some of a mesh's ranks."""

import hashlib
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from tpembed.distributed._collectives import all_gather
from tpembed.distributed._layout import Layout, MeshLike
from tpembed.distributed._mesh import DATA_DIMS, mesh_device

_BUCKET_BYTES = 32 << 20
# Neither NCCL nor gloo has int16.
_SENDABLE_BY_SIZE = {1: torch.uint8, 2: torch.float16, 4: torch.int32, 8: torch.int64}


def sendable(tensor: torch.Tensor) -> torch.Tensor:
    """A view of the same bits and shape in a dtype that every backend has. For moving values, not for summing them."""
    return tensor.view(_SENDABLE_BY_SIZE.get(tensor.element_size(), tensor.dtype))


@dataclass(frozen=True)
class Ranks:
    """The ranks along some dimensions of a mesh. As an agreement's `Channel`, they talk through collectives."""

    # This rank's group in each dimension, innermost first. Groups of one rank are left out.
    groups: tuple[dist.ProcessGroup, ...] = ()
    device: torch.device | None = None

    @classmethod
    def tp_peers(cls, layout: Layout) -> "Ranks":
        return cls() if layout.mesh is None or layout.size == 1 else cls((layout.group,), mesh_device(layout.mesh))

    @classmethod
    def replicas(cls, mesh: MeshLike) -> "Ranks":
        if not isinstance(mesh, DeviceMesh):
            return cls()
        groups = [mesh.get_group(dim) for dim in reversed(DATA_DIMS) if dim in (mesh.mesh_dim_names or ())]
        return cls(tuple(group for group in groups if group.size() > 1), mesh_device(mesh))

    @classmethod
    def peers_and_replicas(cls, mesh: MeshLike) -> "Ranks":
        only_replicas = isinstance(mesh, DeviceMesh) and set(mesh.mesh_dim_names or [""]) <= set(DATA_DIMS)
        peers, replicas = cls.tp_peers(Layout.of(None if only_replicas else mesh)), cls.replicas(mesh)
        return cls(peers.groups + replicas.groups, peers.device or replicas.device)

    def __deepcopy__(self, memo: object) -> "Ranks":
        return self

    @property
    def size(self) -> int:
        return math.prod(group.size() for group in self.groups)

    def capturing(self) -> bool:
        """Whether a CUDA graph is being captured, which cannot hold a wait by the host."""
        return self.device is not None and self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    @torch.no_grad()
    def broadcast_(self, tensor: torch.Tensor) -> None:
        """Overwrite a plain tensor, on any device, with the first rank's."""
        if not self.groups or tensor.is_meta or tensor.numel() == 0:
            return
        values = tensor.detach().to(self.device).contiguous()
        for group in self.groups:
            dist.broadcast(sendable(values), group=group, group_src=0)
        tensor.copy_(values)

    @torch.no_grad()
    def broadcast_in_buckets_(self, tensors: Iterable[torch.Tensor]) -> None:
        """As `broadcast_` for each tensor, but small ones of one dtype travel together."""
        for bucket in _buckets(tensors):
            if len(bucket) == 1:
                self.broadcast_(bucket[0])
                continue
            flat = torch._utils._flatten_dense_tensors(bucket)
            self.broadcast_(flat)
            torch._foreach_copy_(bucket, torch._utils._unflatten_dense_tensors(flat, bucket))

    def exchange(self, report: str, decide: Callable[[dict[int, str]], str]) -> str:
        """Every rank gets all the reports, and decides for itself."""
        return decide(self._all_gather_text(report))

    def _all_gather_text(self, text: str) -> dict[int, str]:
        """If all the texts are the same, only a digest travels."""
        data = text.encode()
        digest = int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little", signed=True)
        ranks, lengths, digests = self._gather([dist.get_rank(), len(data), digest], torch.int64).T.tolist()
        if len(set(digests)) == 1:
            return dict.fromkeys(ranks, text)
        rows = self._gather(list(data.ljust(max(lengths))), torch.uint8).numpy()
        return {rank: row[:length].tobytes().decode() for rank, row, length in zip(ranks, rows, lengths, strict=True)}

    def _gather(self, numbers: list[int], dtype: torch.dtype) -> torch.Tensor:
        """A row for each rank, on the CPU."""
        rows = torch.tensor(numbers, dtype=dtype, device=self.device)
        for group in self.groups:
            rows = all_gather(rows, group, group.size())
        return rows.view(-1, len(numbers)).cpu()


def _buckets(tensors: Iterable[torch.Tensor]) -> list[list[torch.Tensor]]:
    buckets: list[list[torch.Tensor]] = []
    # For each dtype and device, the bucket that is being filled and its bytes.
    filling: dict[tuple[torch.dtype, torch.device], tuple[list[torch.Tensor], int]] = {}
    for tensor in tensors:
        bucket, size = filling.get(kind := (tensor.dtype, tensor.device), ([], 0))
        if not bucket or size + tensor.nbytes > _BUCKET_BYTES:
            bucket, size = [], 0
            buckets.append(bucket)
        bucket.append(tensor)
        filling[kind] = bucket, size + tensor.nbytes
    return buckets
