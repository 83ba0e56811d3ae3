"""Making the stock `Accelerator` and `Trainer` refuse a sharded model. This imports neither package.

They have no hook for it. But before `prepare` does anything to a model, its `verify_device_map` takes the length of
`hf_device_map` on every submodule, which finds ours inside any wrapper. All others read that name on the model itself.
"""

import torch.distributed as dist
from torch import nn

from tpembed.distributed._layout import Layout
from tpembed.distributed._replicas import ShardedModule


class _Refusal:
    def __len__(self) -> int:
        raise NotImplementedError(
            "the stock accelerate.Accelerator and transformers.Trainer would train a model that tpembed has sharded "
            "wrongly; use tpembed.integrations.accelerate.Accelerator or tpembed.integrations.transformers.Trainer, "
            "or with Accelerate's DeepSpeed plugin, tpembed.integrations.deepspeed.prepare"
        )


def refuse_stock_accelerator(model: nn.Module, layout: Layout) -> None:
    """It can give TP peers different batches, and leave replicas' gradients unaveraged, without an error."""
    layer = next((module for module in model.modules() if isinstance(module, ShardedModule)), None)
    if layer is not None and layout.mesh is not None and dist.get_world_size() > 1:
        vars(layer)["hf_device_map"] = _Refusal()


def has_device_map(model: nn.Module) -> bool:
    """`verify_device_map` for the accelerators that may prepare a sharded model."""
    maps = [getattr(module, "hf_device_map", ()) for module in model.modules()]
    return any(not isinstance(each, _Refusal) and len(each) > 1 for each in maps)
