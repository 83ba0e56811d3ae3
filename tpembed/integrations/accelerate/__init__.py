"""Hugging Face Accelerate for models that tpembed has sharded."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import accelerate
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tpembed.checkpoint._model import unwrapped
from tpembed.integrations.accelerate import _private, _settings, _state
from tpembed.integrations.accelerate._mesh import choose_mesh, config_of, mesh_from_config, mesh_of
from tpembed.integrations.accelerate._peers import PeerAware
from tpembed.integrations.accelerate._replication import fit_optimizer, replicate
from tpembed.models._scope import attributes
from tpembed.models._state import ParallelState
from tpembed.nn._stock_guard import has_device_map
from tpembed.training._data_parallel import no_sync
from tpembed.training._gradients import clip_grad_norm_
from tpembed.training._scaler import GradScaler

__all__ = ["Accelerator", "mesh_from_config"]


class Accelerator(PeerAware):
    """`accelerate.Accelerator` for tensor-parallel models, on GPUs or CPUs. Shard the model on its `mesh`.

    `num_processes`, `process_index`, `gather` and `reduce` count each replica as one process.

    Args:
        mesh: A mesh from `tpembed.init_mesh`. By default, the one that `parallelism_config` describes.
        parallelism_config: By default, that of `accelerate launch`.
        **options: For `accelerate.Accelerator`.
    """

    def __init__(
        self,
        *,
        mesh: DeviceMesh | None = None,
        parallelism_config: accelerate.ParallelismConfig | None = None,
        **options: Any,
    ) -> None:
        _settings.check_options(options)
        self.mesh = choose_mesh(mesh, parallelism_config, options)
        self._config: accelerate.ParallelismConfig | None = config_of(self.mesh)
        self._saving_state = False
        super().__init__(**{**options, "cpu": self.mesh.device_type == "cpu"}, parallelism_config=self._config)
        # Only now, since the stock constructor compares the config with the number of ranks.
        self._peers = self._layout.size
        if self.mixed_precision == "fp16":
            scaling = {} if self.scaler_handler is None else self.scaler_handler.to_kwargs()
            self.native_amp, self.scaler = True, GradScaler(self.mesh.device_type, **scaling)

    # Overridden because Accelerate reads these two from global state, which the process's first accelerator set.
    @property
    def parallelism_config(self) -> accelerate.ParallelismConfig | None:
        return self._config

    @property
    def torch_device_mesh(self) -> DeviceMesh:
        return self.mesh

    @property
    def multi_device(self) -> bool:
        """True for several CPU ranks too, so that Accelerate accepts a `ParallelismConfig` for them."""
        return self.use_distributed

    def verify_device_map(self, model: nn.Module) -> bool:
        return has_device_map(model)

    def prepare(self, *args: Any, device_placement: list[bool | None] | None = None) -> Any:
        placements = [None] * len(args) if device_placement is None else device_placement
        if len(placements) != len(args):
            raise ValueError(f"device_placement has {len(placements)} entries for {len(args)} objects")
        # An optimizer needs its model's final parameters, and a scheduler its prepared optimizer.
        stages: list[tuple[type, Any]] = [
            (nn.Module, self.prepare_model),
            (torch.utils.data.DataLoader, self.prepare_data_loader),
            (torch.optim.Optimizer, self.prepare_optimizer),
            (torch.optim.lr_scheduler.LRScheduler, lambda scheduler, _: self.prepare_scheduler(scheduler)),
        ]
        prepared = list(args)
        for kind, prepare in stages:
            for number, item in enumerate(args):
                if isinstance(item, kind):
                    prepared[number] = prepare(item, placements[number])
        return prepared[0] if len(prepared) == 1 else tuple(prepared)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        """Prepare a model. One that is to be trained must be sharded already, and gets `tpembed.data_parallel`."""
        if not evaluation_mode:
            replicate(unwrapped(model), self.mesh)
        ParallelState.for_trainer(unwrapped(model), self._layout, compare_weights=mesh_of(model) is not None)
        # Always evaluation mode: it skips only DistributedDataParallel and checks meant for transformers' own sharding.
        return super().prepare_model(model, device_placement, evaluation_mode=True)

    def prepare_optimizer(self, optimizer: torch.optim.Optimizer, device_placement: bool | None = None) -> Any:
        fit_optimizer(optimizer, _private.prepared_models(self))
        prepared = super().prepare_optimizer(optimizer, device_placement)
        _private.mark_prepared(prepared)
        return prepared

    def no_sync(self, model: nn.Module) -> AbstractContextManager[None]:
        return no_sync(model)

    @contextmanager
    def join_uneven_inputs(self, joinables: Any, even_batches: bool | None = None) -> Iterator[None]:
        """There is nothing to join, since replicas always get as many batches."""
        if even_batches is not None:
            config = accelerate.DataLoaderConfiguration(even_batches=even_batches)
            _settings.check_loader_options(config, self.num_processes)
        yield

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> torch.Tensor:
        self.unscale_gradients()
        return clip_grad_norm_(parameters, max_norm, norm_type)

    def clip_grad_value_(self, parameters: Any, clip_value: float) -> None:
        self.unscale_gradients()
        torch.nn.utils.clip_grad_value_(parameters, clip_value, foreach=False)

    def unwrap_model(self, model: nn.Module, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = True) -> Any:
        # The stock method would strip the fused forward along with autocast.
        if not keep_fp32_wrapper:
            _private.remove_autocast(unwrapped(model))
        return super().unwrap_model(model, True, keep_torch_compile)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        return model.state_dict() if self._saving_state else super().get_state_dict(model)

    def save_state(self, output_dir: str | None = None, safe_serialization: bool = True, **options: Any) -> Any:
        """Save models and optimizers as tpembed checkpoints, which load at any layout. Call it on every rank."""

        def save_shards(models: list[nn.Module], weights: list[Any], folder: str) -> None:
            weights.clear()
            _state.save(folder, models, optimizers, self.step)

        with (
            attributes(self, _saving_state=True),
            _private.optimizers_withheld(self) as optimizers,
            self.register_save_state_pre_hook(save_shards),
        ):
            location = super().save_state(output_dir, safe_serialization, **options)
        self.wait_for_everyone()
        return location

    def load_state(self, input_dir: str | None = None, load_kwargs: Any = None, **options: Any) -> None:
        if unknown := sorted(options.keys() - {"map_location"}):
            raise NotImplementedError(f"tpembed's load_state does not support {', '.join(unknown)}")

        def load_shards(models: list[nn.Module], folder: str) -> None:
            models.clear()
            self.step = _state.load(folder, _private.prepared_models(self), optimizers)
            afterwards.callback(_state.keep_random_state(self.device))

        with (
            ExitStack() as afterwards,
            _private.optimizers_withheld(self) as optimizers,
            self.register_load_state_pre_hook(load_shards),
        ):
            super().load_state(input_dir, load_kwargs)
