"""Moving whole tensors and texts between ranks, for setting a model up and for checking it."""

import hashlib
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from tpembed.distributed._collectives import stack_ranks
from tpembed.distributed._layout import Layout, MeshLike
from tpembed.distributed._mesh import DATA_DIMS, mesh_device

# Neither NCCL nor gloo has int16.
_SENDABLE_BY_SIZE = {1: torch.uint8, 2: torch.float16, 4: torch.int32, 8: torch.int64}


def sendable(tensor: torch.Tensor) -> torch.Tensor:
    """A view of the same bits and shape in a dtype that every backend has. For moving values, not for summing them."""
    return tensor.view(_SENDABLE_BY_SIZE.get(tensor.element_size(), tensor.dtype))


@dataclass(frozen=True)
class Ranks:
    """The ranks along some dimensions of a mesh: this rank's group in each, innermost first, if it has others in it."""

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

    def capturing(self) -> bool:
        """Whether a CUDA graph is being captured, which cannot hold a wait by the host."""
        return self.device is not None and self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    @torch.no_grad()
    def copy_first(self, tensor: torch.Tensor) -> None:
        """Overwrite a plain tensor, on any device, with the first rank's."""
        if not self.groups or tensor.is_meta or tensor.numel() == 0:
            return
        values = tensor.detach().to(self.device).contiguous()
        for group in self.groups:
            dist.broadcast(sendable(values), group=group, group_src=0)
        tensor.copy_(values)

    def exchange(self, text: str) -> dict[int, str]:
        """Every rank's `text`, by its number in the job. If they are all the same, only a digest travels."""
        if not self.groups:
            return {0: text}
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
            rows = stack_ranks(rows, group, group.size())
        return rows.view(-1, len(numbers)).cpu()
