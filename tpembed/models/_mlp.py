"""Replacing a model's MLPs by `SwiGLUMLP`."""

import copy
from typing import Any

import torch
from torch import nn

from tpembed.distributed._layout import Layout
from tpembed.models._initialization import copy_initialized_marks, replace_module
from tpembed.models._plan import ModelPlan
from tpembed.nn import SwiGLUMLP
from tpembed.nn._mlp_source import mlp_activation
from tpembed.nn._source import check_plain, check_unmodified


def check(model: nn.Module, plan: ModelPlan) -> dict[str, str]:
    """Refuse an MLP that cannot be reproduced, and return the activation of each by its path."""
    return {path: mlp_activation(_source(model, path, plan), path, projections=plan.projections) for path in plan.mlps}


def shard(model: nn.Module, plan: ModelPlan, layout: Layout, activations: dict[str, str], **options: Any) -> None:
    for path, activation in activations.items():
        source = _source(model, path, plan)
        mlp = SwiGLUMLP.from_module(
            source, activation=activation, projections=plan.projections, mesh=layout.mesh, **options
        )
        if isinstance(source, _Halves):
            mlp._joined = plan.joined_gate_up
        _keep_settings(model.get_submodule(path), mlp)
        replace_module(model, path, mlp, source)


def _keep_settings(old: nn.Module, mlp: SwiGLUMLP) -> None:
    """The model's initialiser may read these, since the replacement is an instance of the old class."""
    numbers = {name: value for name, value in vars(old).items() if isinstance(value, int | float)}
    vars(mlp).update({name: value for name, value in numbers.items() if not hasattr(mlp, name)})
    # `check` has refused any buffer that is saved.
    for name, buffer in old.named_buffers(recurse=False):
        mlp.register_buffer(name, buffer, persistent=False)


def _source(model: nn.Module, path: str, plan: ModelPlan) -> nn.Module:
    mlp = model.get_submodule(path)
    return _Halves(mlp, path, plan) if plan.joined_gate_up in mlp._modules else mlp


class _Halves(nn.Module):
    """A view of an MLP that has one projection for gate and up, as an MLP that has two."""

    def __init__(self, mlp: Any, path: str, plan: ModelPlan) -> None:
        super().__init__()
        name, joined = plan.joined_gate_up, mlp._modules[plan.joined_gate_up]
        check_unmodified(mlp, path)
        check_plain(joined, nn.Linear, f"{name} of {path}")
        if joined.bias is not None:
            raise NotImplementedError(f"{name} of {path} has a bias, which cannot be split with it")
        for half_name, rows in zip(plan.projections[:2], joined.weight.detach().chunk(2), strict=True):
            half = nn.Linear(1, 1, bias=False, device="meta").train(joined.training)
            half.weight = nn.Parameter(rows, joined.weight.requires_grad)
            copy_initialized_marks(joined, half)
            self.add_module(half_name, half)
        # The rest stays in view, so that `mlp_activation` can refuse what does not belong.
        self._modules.update({key: child for key, child in mlp._modules.items() if key != name})
        self._parameters, self._buffers, self.training = mlp._parameters, mlp._buffers, mlp.training
        vars(self).update(_mlp=mlp, _plan=plan)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """The MLP's own `forward`, around this view's projections."""
        plan: Any = self._plan
        gate, up = (getattr(self, name) for name in plan.projections[:2])
        view: Any = copy.copy(self._mlp)
        view._modules = {**self._modules, plan.joined_gate_up: lambda x: torch.cat((gate(x), up(x)), -1)}
        view.training = self.training
        return view.forward(x)
