"""Stepping optimizers whose parameter groups mix sharded and plain parameters."""

from collections import defaultdict
from typing import Any

from torch.distributed.tensor import DTensor
from torch.optim import Optimizer


class StepByMesh:
    """Splits an optimizer's groups by mesh during each step, since fused and foreach steps refuse a mix of meshes.

    Between steps, schedulers and checkpoints see the user's own groups, whatever the layout.
    """

    @classmethod
    def install(cls, optimizer: Optimizer) -> None:
        # Install only once: a second pair of hooks would restore the first pair's split groups.
        if "_tpembed_step_by_mesh" not in vars(optimizer):
            vars(optimizer)["_tpembed_step_by_mesh"] = cls(optimizer)

    def __init__(self, optimizer: Optimizer) -> None:
        self._parts: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._groups: list[dict[str, Any]] | None = None
        optimizer.register_step_pre_hook(self._split)
        optimizer.register_step_post_hook(self._join)

    def _split(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        # If the last step raised, the groups are still split.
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
        # Copy the options back, since some optimizers count their steps in the group.
        for group, part in self._parts:
            group.update(part, params=group["params"])
        optimizer.param_groups, self._groups = self._groups, None
