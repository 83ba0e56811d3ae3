"""Making models data-parallel after their optimizers may have been built."""

from collections.abc import Iterable

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakTensorKeyDictionary

from tpembed._process_hook import ProcessHook
from tpembed.integrations.accelerate._mesh import check_sharded_on
from tpembed.training._data_parallel import data_parallel

_replaced = WeakTensorKeyDictionary()


class Replication:
    """Applies `data_parallel` to models, and points optimizers at the new parameters that it creates."""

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
                    # Only a global hook sees an unprepared optimizer. It is removed when the old parameters are freed.
                    _replaced[before[name]] = ProcessHook.hold(register_optimizer_step_pre_hook, _refuse_replaced)

    def current(self, parameters: torch.Tensor | Iterable[torch.Tensor]) -> list[torch.Tensor]:
        """Map parameters from before `apply`, which no longer get gradients, to their replacements."""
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


def _refuse_replaced(optimizer: Optimizer, *_: object) -> None:
    if any(each in _replaced for group in optimizer.param_groups for each in group["params"]):
        raise ValueError(
            f"this {type(optimizer).__name__} would update nothing, since preparing the model replaced its "
            "parameters; pass the optimizer to accelerator.prepare too"
        )
