"""The base class by which tpembed knows its own layers."""

import torch.distributed as dist
from torch import nn

from tpembed.distributed._layout import Layout
from tpembed.distributed._stock_guard import Refusal


class ShardedModule(nn.Module):
    """On a mesh, its own backward pass gives each of its parameters a complete gradient, equal on all TP ranks."""

    _layout = Layout()

    @property
    def hf_device_map(self) -> Refusal:
        """Only for the stock `Accelerator` to trip over, where the layer is on a mesh in a job of several ranks."""
        if self._layout.mesh is None or not dist.is_initialized() or dist.get_world_size() == 1:
            raise AttributeError("hf_device_map")
        return Refusal()
