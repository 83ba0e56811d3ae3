"""Making the stock `Accelerator` and `Trainer` refuse a sharded model. This imports neither package.

They can give TP peers different batches, and leave replicas' gradients unaveraged, without an error. They have no hook
for refusing. But before `prepare` does anything to a model, its `verify_device_map` takes the length of `hf_device_map`
on every submodule, which finds that of tpembed's layers inside any wrapper.
"""

from torch import nn


class Refusal:
    def __len__(self) -> int:
        raise NotImplementedError(
            "the stock accelerate.Accelerator and transformers.Trainer would train a model that tpembed has sharded "
            "wrongly; use tpembed.integrations.accelerate.Accelerator or tpembed.integrations.transformers.Trainer, "
            "or with Accelerate's DeepSpeed plugin, tpembed.integrations.deepspeed.prepare"
        )


def has_device_map(model: nn.Module) -> bool:
    """`verify_device_map` for the accelerators that may prepare a sharded model."""
    maps = [getattr(module, "hf_device_map", ()) for module in model.modules()]
    return any(not isinstance(each, Refusal) and len(each) > 1 for each in maps)
