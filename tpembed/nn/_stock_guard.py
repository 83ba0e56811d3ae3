"""Making the stock `Accelerator` and `Trainer` refuse a sharded model. This imports neither package.

They can silently give TP peers different batches, and leave replicas' gradients unaveraged, and they have no hook for
refusing a model. But `prepare` first calls `verify_device_map`, which takes `len(hf_device_map)` of every submodule.
On tpembed's layers, inside any wrapper, that attribute is a `Refusal`, whose `__len__` raises.
"""

from torch import nn


class Refusal:
    def __len__(self) -> int:
        raise NotImplementedError(
            "the stock accelerate.Accelerator and transformers.Trainer would train a model that tpembed has sharded "
            "wrongly; use tpembed.integrations.accelerate.Accelerator or tpembed.integrations.transformers.Trainer, "
            "for TRL the trainers in tpembed.integrations.trl, "
            "or with Accelerate's DeepSpeed plugin, tpembed.integrations.deepspeed.prepare"
        )


def has_device_map(model: nn.Module) -> bool:
    """Accelerate's `verify_device_map`, but ignoring `Refusal`s, for the accelerators that support sharded models."""
    maps = [getattr(module, "hf_device_map", ()) for module in model.modules()]
    return any(not isinstance(each, Refusal) and len(each) > 1 for each in maps)
