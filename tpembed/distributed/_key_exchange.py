"""How the ranks that share a keyed table exchange its keys, rows and gradients, whose number differs between them."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

from tpembed.distributed._collectives import all_gather, all_to_all
from tpembed.distributed._layout import Layout, MeshLike
from tpembed.distributed._mesh import EVERY_RANK, root_mesh
from tpembed.distributed._ranks import Ranks

Groups = Sequence[dist.ProcessGroup]
_COUNT_BITS = 31


@dataclass(frozen=True)
class Replicas:
    """The ranks that hold the same rows and see different data."""

    mesh: DeviceMesh | None = None

    @classmethod
    def of(cls, mesh: MeshLike) -> "Replicas":
        # Use the root mesh, so that a table built on `mesh["tp"]` still finds its replicas.
        return cls(root_mesh(mesh) if isinstance(mesh, DeviceMesh) else None)

    def __deepcopy__(self, memo: object) -> "Replicas":
        return self

    def groups(self) -> Groups:
        """Innermost first, so that `concatenate` gives the order of `data_rank`."""
        groups = Ranks.replicas(self.mesh).groups
        if not groups and (wrapper := DistributedDataParallel._get_active_ddp_module()) is not None:
            return (wrapper.process_group,)
        return groups


def refuse_ddp(weight: torch.Tensor) -> None:
    """Call it for a weight that will get a sparse gradient, which the wrapper expects only of PyTorch's own tables."""
    wrapper = DistributedDataParallel._get_active_ddp_module()
    if wrapper is not None and any(each is weight for each in wrapper._module_parameters):
        raise NotImplementedError(
            "DistributedDataParallel cannot average the gradient of a keyed table with sparse=True; in its place, "
            "call tpembed.data_parallel(model, tpembed.init_mesh(tp=1))"
        )


def concatenate(subject: str, groups: Groups, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """All-gather tensors of one length, which may differ between the ranks, and join each along its first dimension."""
    # The count carries a tag, so that a rank that is at another collective is noticed before any data is mixed up.
    tag = zlib.crc32(subject.encode()) << _COUNT_BITS
    for group in groups:
        own = torch.full((), tag + len(tensors[0]), dtype=torch.int64, device=tensors[0].device)
        counts = [each - tag for each in all_gather(own, group, group.size()).tolist()]
        if not all(0 <= count < 1 << _COUNT_BITS for count in counts):
            raise RuntimeError(
                f"rank {dist.get_rank()} was about to exchange {subject}, but another was not; the ranks that share "
                "a keyed table must call it together and in the same order, and all run its backward pass"
            )
        if any(counts):
            tensors = tuple(_gather(each, counts, group) for each in tensors)
    return tensors


def _gather(tensor: torch.Tensor, counts: list[int], group: dist.ProcessGroup) -> torch.Tensor:
    padded = torch.cat([tensor, tensor.new_zeros(max(counts) - len(tensor), *tensor.shape[1:])])
    return torch.cat([part[:count] for part, count in zip(all_gather(padded, group, len(counts)), counts, strict=True)])


class Route:
    """An all-to-all there and back, for items that are sorted by the rank that they go to."""

    def __init__(self, sorted_ranks: torch.Tensor, layout: Layout) -> None:
        edges = torch.arange(layout.size + 1, device=sorted_ranks.device)
        sent, ones = torch.searchsorted(sorted_ranks, edges).diff(), [1] * layout.size
        self._sent, self._received = torch.stack([sent, all_to_all(sent, ones, ones, layout)]).tolist()
        self._layout = layout

    def there(self, items: torch.Tensor) -> torch.Tensor:
        return all_to_all(items.contiguous(), self._sent, self._received, self._layout)

    def back(self, answers: torch.Tensor) -> torch.Tensor:
        return all_to_all(answers.contiguous(), self._received, self._sent, self._layout)


def over_every_rank(mesh: MeshLike) -> Layout:
    """A layout over all the ranks of a mesh, or of the one that it is a slice of, whatever its dimensions are."""
    if not isinstance(mesh, DeviceMesh):
        if (layout := Layout.of(mesh)).mesh is None:
            return layout
        mesh = layout.mesh
    mesh = root_mesh(mesh)
    if mesh.size() in mesh.shape:
        group = mesh.get_group(mesh.shape.index(mesh.size()))
    elif mesh.size() == dist.get_world_size():
        group = dist.distributed_c10d._get_default_group()
    else:
        raise NotImplementedError("batch_per_rank=True needs a mesh of one dimension, or one of all the job's ranks")
    return Layout.of(DeviceMesh.from_group(group, mesh.device_type, mesh_dim_names=(EVERY_RANK,)))
