"""Replacing a model's MLPs by `SwiGLUMLP`."""

from typing import Any

from torch import nn

from tpembed.distributed._layout import Layout
from tpembed.models._initialization import replace_module
from tpembed.models._plan import ModelPlan
from tpembed.nn import SwiGLUMLP
from tpembed.nn._mlp_source import mlp_activation


def check(model: nn.Module, plan: ModelPlan) -> dict[str, str]:
    """Refuse an MLP that cannot be reproduced, and return the activation of each by its path."""
    return {path: mlp_activation(model.get_submodule(path), path, projections=plan.projections) for path in plan.mlps}


def shard(model: nn.Module, plan: ModelPlan, layout: Layout, activations: dict[str, str], **options: Any) -> None:
    for path, activation in activations.items():
        source = model.get_submodule(path)
        mlp = SwiGLUMLP.from_module(
            source, activation=activation, projections=plan.projections, mesh=layout.mesh, **options
        )
        _keep_settings(source, mlp)
        replace_module(model, path, mlp)


def _keep_settings(old: nn.Module, mlp: SwiGLUMLP) -> None:
    """The model's initialiser may read these, since the replacement is an instance of the old class."""
    numbers = {name: value for name, value in vars(old).items() if isinstance(value, int | float)}
    vars(mlp).update({name: value for name, value in numbers.items() if not hasattr(mlp, name)})
    # `check` has refused any buffer that is saved.
    for name, buffer in old.named_buffers(recurse=False):
        mlp.register_buffer(name, buffer, persistent=False)
