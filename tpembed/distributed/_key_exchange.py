"""How data-parallel replicas of a keyed table agree on its keys."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

from tpembed.distributed._collectives import all_gather
from tpembed.distributed._layout import MeshLike
from tpembed.distributed._mesh import root_mesh
from tpembed.distributed._ranks import Ranks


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

    def concatenate(self, keys: torch.Tensor) -> torch.Tensor:
        """All-gather the replicas' keys, which may differ in number, in the order of `data_rank`."""
        groups = Ranks.replicas(self.mesh).groups
        if not groups and (wrapper := DistributedDataParallel._get_active_ddp_module()) is not None:
            groups = (wrapper.process_group,)
        for group in groups:
            counts = all_gather(keys.new_full((), len(keys)), group, group.size()).tolist()
            if any(counts):
                parts = all_gather(F.pad(keys, (0, max(counts) - len(keys))), group, group.size())
                keys = torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])
        return keys
