"""What an accelerator must do differently when TP peers share a batch, with or without DeepSpeed."""

from dataclasses import replace
from typing import Any

import accelerate
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tpembed.checkpoint._full_state import full_state_dict
from tpembed.checkpoint._model import unwrapped
from tpembed.distributed._layout import Layout
from tpembed.distributed._mesh import data_rank
from tpembed.integrations.accelerate import _settings
from tpembed.integrations.accelerate._data import SharedBatches
from tpembed.integrations.accelerate._metrics import gather_over_replicas, samples_to_keep
from tpembed.integrations.accelerate._scheduler import ReplicaScheduler


class PeerAware(accelerate.Accelerator):
    mesh: DeviceMesh
    dataloader_config: accelerate.DataLoaderConfiguration

    @property
    def _layout(self) -> Layout:
        return Layout.of(self.mesh)

    @property
    def _replicas(self) -> int:
        return data_rank(self.mesh)[1]

    def prepare_scheduler(self, scheduler: Any) -> Any:
        if isinstance(scheduler, ReplicaScheduler):
            return scheduler
        return ReplicaScheduler(super().prepare_scheduler(scheduler), self._replicas)

    def prepare_data_loader(
        self, data_loader: Any, device_placement: bool | None = None, slice_fn_for_dispatch: Any = None
    ) -> Any:
        """Prepare a loader that gives replicas different batches, and TP peers the same ones."""
        if isinstance(data_loader, SharedBatches):
            return data_loader
        _settings.check_loader_options(self.dataloader_config, self._replicas)
        # Left as `None`, `dispatch_batches` would be on for an iterable dataset.
        self.dataloader_config = replace(self.dataloader_config, dispatch_batches=False)
        return SharedBatches(super().prepare_data_loader(data_loader, device_placement), self._layout)

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        rest = super().skip_first_batches(dataloader, num_batches)
        return SharedBatches(rest, self._layout) if isinstance(dataloader, SharedBatches) else rest

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """Gather each sample once, leaving out the TP peers' copies and the samples that pad the last batch."""
        return gather_over_replicas(input_data, self.mesh, use_gather_object, samples_to_keep(self.gradient_state))

    def split_between_processes(self, inputs: Any, apply_padding: bool = False) -> Any:
        if self._layout.size > 1:
            raise NotImplementedError(
                "split_between_processes would give TP peers different inputs; split by tpembed.data_rank(mesh)"
            )
        return super().split_between_processes(inputs, apply_padding)

    def wait_for_everyone(self) -> None:
        # Accelerate's barrier uses the local rank as the GPU's index, which fails for ranks that share a GPU.
        dist.barrier(device_ids=[torch.cuda.current_device()] if self.mesh.device_type == "cuda" else None)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        """Whole CPU tensors on the main process, and an empty dict on the others. Call it on every rank."""
        return full_state_dict(unwrapped(model), rank0_only=True)
