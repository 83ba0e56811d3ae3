"""What an accelerator must do differently when TP peers share a batch, with or without DeepSpeed."""

from dataclasses import replace
from typing import Any

import accelerate
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tpembed.checkpoint._full_state import full_state_dict
from tpembed.checkpoint._model import unwrapped
from tpembed.distributed._layout import Layout
from tpembed.integrations.accelerate import _private, _settings
from tpembed.integrations.accelerate._counts import CountsReplicas
from tpembed.integrations.accelerate._data import SharedBatches, samples_a_round
from tpembed.integrations.accelerate._mesh import barrier
from tpembed.integrations.accelerate._metrics import gather_over_replicas, real_samples
from tpembed.integrations.accelerate._scheduler import ReplicaScheduler
from tpembed.integrations.accelerate._streams import dispatched
from tpembed.models._scope import attributes


class PeerAware(CountsReplicas):
    mesh: DeviceMesh
    dataloader_config: accelerate.DataLoaderConfiguration

    @property
    def _layout(self) -> Layout:
        return Layout.of(self.mesh)

    def prepare_scheduler(self, scheduler: Any) -> Any:
        if isinstance(scheduler, ReplicaScheduler):
            return scheduler
        stock = super().prepare_scheduler(scheduler)
        prepared = ReplicaScheduler(stock, self.num_processes, self._samples_a_step)
        _private.replace_scheduler(self, stock, prepared)
        return prepared

    def _samples_a_step(self) -> int | None:
        """By the first prepared loader, which is taken for that of training."""
        size = next(map(samples_a_round, _private.prepared_loaders(self)), None)
        return size and size * self.gradient_accumulation_steps

    def prepare_data_loader(
        self, data_loader: Any, device_placement: bool | None = None, slice_fn_for_dispatch: Any = None
    ) -> Any:
        """Prepare a loader that gives replicas different batches, and TP peers the same ones."""
        if isinstance(data_loader, SharedBatches):
            return data_loader
        _settings.check_loader_options(self.dataloader_config, self.num_processes)
        _settings.check_sampler(data_loader, self._layout.size)
        config = self.dataloader_config
        is_stream = isinstance(data_loader.dataset, torch.utils.data.IterableDataset)
        # A stateful loader saves the position of its own reading.
        dispatches = is_stream and config.dispatch_batches is None and not config.use_stateful_dataloader
        if dispatches and self.num_processes > 1 and not _private.is_prepared(data_loader):
            places = self.device_placement if device_placement is None else device_placement
            data_loader = dispatched(data_loader, self.mesh, config, self.device if places else None)
            _private.mark_prepared(data_loader)
        with (
            # Accelerate's own dispatcher would split a batch among TP peers.
            attributes(self, dataloader_config=replace(config, dispatch_batches=False)),
            # The stock method finds the replicas by itself, from the mesh.
            self._counting_ranks(),
        ):
            return SharedBatches(super().prepare_data_loader(data_loader, device_placement), self._layout)

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        rest = super().skip_first_batches(dataloader, num_batches)
        return SharedBatches(rest, self._layout) if isinstance(dataloader, SharedBatches) else rest

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """Gather each sample once, leaving out the TP peers' copies and the samples that pad the last batch."""
        counts = real_samples(self.gradient_state, self.num_processes)
        return gather_over_replicas(input_data, self.mesh, use_gather_object, counts)

    def split_between_processes(self, inputs: Any, apply_padding: bool = False) -> Any:
        if self._layout.size > 1:
            raise NotImplementedError(
                "split_between_processes would give TP peers different inputs; take "
                "inputs[accelerator.process_index :: accelerator.num_processes], and collect the results with "
                "accelerator.gather_for_metrics, since accelerate.utils.gather_object has a copy from each peer"
            )
        return super().split_between_processes(inputs, apply_padding)

    def wait_for_everyone(self) -> None:
        barrier(self.mesh)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        """Whole CPU tensors on the main process, and an empty dict on the others. Call it on every rank."""
        return full_state_dict(unwrapped(model), rank0_only=True)
