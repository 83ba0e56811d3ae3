"""Optimizers whose groups were built with no thought of sharding."""

from collections import defaultdict
from typing import Any

from torch.distributed.tensor import DTensor
from torch.optim import Optimizer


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
