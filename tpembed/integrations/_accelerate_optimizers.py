"""Optimizers and schedulers that were built with no thought of sharding."""

import functools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from accelerate.scheduler import AcceleratedScheduler
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakTensorKeyDictionary

from tpembed.distributed._data_parallel import data_parallel
from tpembed.integrations._accelerate_mesh import check_sharded_on


class Replication:
    """Makes models data-parallel, and gives optimizers the parameters that this puts in the place of their own."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self._mesh = mesh
        self._replacements = WeakTensorKeyDictionary()

    def apply(self, model: nn.Module) -> None:
        before = dict(model.named_parameters())
        if not any(parameter.requires_grad for parameter in before.values()):
            return
        check_sharded_on(model, self._mesh)
        if not isinstance(model, FSDPModule):
            for name, parameter in data_parallel(model, self._mesh).named_parameters():
                if parameter is not before[name]:
                    self._replacements[before[name]] = parameter
                    vars(before[name])["_tpembed_replaced"] = True
                    _watch_all_optimizers()

    def current(self, parameters: torch.Tensor | Iterable[torch.Tensor]) -> list[torch.Tensor]:
        """A list from before `apply` has parameters that never get a gradient. These are their replacements."""
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else parameters
        return [self._replacements.get(old, old) for old in parameters]

    def update(self, optimizer: Optimizer, models: list[nn.Module]) -> None:
        known = {id(parameter) for model in models for parameter in model.parameters()}
        for old in (parameter for group in optimizer.param_groups for parameter in group["params"]):
            new = self._replacements.get(old, old)
            if id(new) not in known:
                raise ValueError(
                    f"the optimizer has a parameter of shape {tuple(old.shape)} that no prepared model does; build the "
                    "optimizer after tpembed.parallelize, and prepare it with its model or after it"
                )
            if new is not old and optimizer.state.get(old):
                raise ValueError(
                    f"this {type(optimizer).__name__} already has state for parameters that data parallelism "
                    "replaces; call tpembed.data_parallel(model, mesh) before the optimizer is built"
                )
        for group in optimizer.param_groups:
            group["params"] = self.current(group["params"])


@functools.cache
def _watch_all_optimizers() -> None:
    """No other hook sees an optimizer that was never prepared."""
    register_optimizer_step_pre_hook(_refuse_replaced_parameters)


def _refuse_replaced_parameters(optimizer: Optimizer, *_: object) -> None:
    if any(hasattr(each, "_tpembed_replaced") for group in optimizer.param_groups for each in group["params"]):
        raise ValueError(
            f"this {type(optimizer).__name__} would update nothing, since preparing the model replaced its "
            "parameters; pass the optimizer to accelerator.prepare too"
        )


class StepByMesh:
    """Fused and foreach steps refuse a group that mixes meshes, so groups are split, but only during a step.

    Schedulers and checkpoints then see the user's own groups, whatever the layout.
    """

    @classmethod
    def install(cls, optimizer: Optimizer) -> None:
        # A second pair of hooks would put back the first pair's split groups.
        if "_tpembed_step_by_mesh" not in vars(optimizer):
            vars(optimizer)["_tpembed_step_by_mesh"] = cls(optimizer)

    def __init__(self, optimizer: Optimizer) -> None:
        self._parts: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._groups: list[dict[str, Any]] | None = None
        optimizer.register_step_pre_hook(self._split)
        optimizer.register_step_post_hook(self._join)

    def _split(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        # A step that raised has left them split.
        self._join(optimizer, args, kwargs)
        self._groups, self._parts = optimizer.param_groups, []
        for group in self._groups:
            by_mesh = defaultdict(list)
            for parameter in group["params"]:
                by_mesh[parameter.device_mesh if isinstance(parameter, DTensor) else None].append(parameter)
            self._parts += [(group, {**group, "params": parameters}) for parameters in by_mesh.values()]
        optimizer.param_groups = [part for _, part in self._parts]

    def _join(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if self._groups is None:
            return
        # Some optimizers count their steps in the group.
        for group, part in self._parts:
            group.update(part, params=group["params"])
        optimizer.param_groups, self._groups = self._groups, None


class ReplicaScheduler(AcceleratedScheduler):
    """Accelerate advances a schedule once for each process, as each reads a batch. Here only each replica does."""

    def __init__(self, stock: AcceleratedScheduler, replicas: int) -> None:
        super().__init__(stock.scheduler, stock.optimizers, stock.step_with_optimizer, split_batches=True)
        self._repeats = replicas if stock.step_with_optimizer and not stock.split_batches else 1

    def step(self, *args: Any, **kwargs: Any) -> None:
        for _ in range(self._repeats if self.gradient_state.sync_gradients else 1):
            # Padded last batches can carry OneCycleLR past its end, where it raises.
            if not hasattr(self.scheduler, "total_steps") or self.scheduler.last_epoch < self.scheduler.total_steps:
                super().step(*args, **kwargs)
