"""Keeping the copies of a weight equal at an optimizer's steps, and checking now and then that they are.

An optimizer sees what a model's own hooks cannot: a model that was built by hand, layers that were added late or lie
outside the model, and the moment at which all replicas are at the same point. It also runs uncompiled.
"""

import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tpembed._process_hook import ProcessHook
from tpembed.distributed._layout import Layout, is_spread, local, tp_shards
from tpembed.distributed._ranks import Ranks
from tpembed.distributed.agreement._batches import is_due
from tpembed.distributed.agreement._settings import disagreement
from tpembed.distributed.agreement._weights import check_copies_equal, check_gradients_close, check_replicas_equal
from tpembed.distributed.tensor._replaced import current
from tpembed.distributed.tensor._sharded_tensor import ShardedTensor, adopt_parameters


def watch_steps() -> ProcessHook:
    """Until the result is dropped, watch every optimizer that holds a sharded weight, or one of a `WatchedModel`."""
    return ProcessHook.hold(register_optimizer_step_pre_hook, _before_step)


class WatchedModel:
    """A parallelized model. It keeps its own replicated gradients equal, and knows its replicas."""

    def __init__(self, model: nn.Module, layout: Layout, replicas: Ranks) -> None:
        self.model, self.layout, self.replicas, self._hook = weakref.ref(model), layout, replicas, watch_steps()
        _models[self] = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "WatchedModel":
        copy = memo.get(id(self.model()))
        return self if copy is None else WatchedModel(copy, self.layout, self.replicas)


@dataclass
class _Run:
    """An optimizer's steps since it last got another group."""

    groups: int
    steps: int = 0
    # If no model keeps some of the gradients equal: the TP peers, and all the replicated parameters.
    peers: Ranks = field(default_factory=Ranks)
    replicated: list[torch.Tensor] = field(default_factory=list)


# A dict, since all ranks must go through the models in the same order.
_models: "weakref.WeakKeyDictionary[WatchedModel, None]" = weakref.WeakKeyDictionary()
_runs: "weakref.WeakKeyDictionary[Optimizer, _Run]" = weakref.WeakKeyDictionary()


@torch.compiler.disable
@torch.no_grad()
def _before_step(optimizer: Optimizer, *_: object) -> None:
    run = _runs.get(optimizer)
    if run is None or run.groups != len(optimizer.param_groups):
        run = _runs[optimizer] = _Run(len(optimizer.param_groups))
    if is_due(run.steps + 1):
        _check(optimizer, run)
    run.steps += 1
    # Kernels that are not deterministic would let the copies drift apart. Clipping passes that on to all gradients.
    gradients = (grad for each in run.replicated if (grad := each.grad) is not None and not grad.is_sparse)
    run.peers.broadcast_in_buckets_(map(local, gradients))


def _check(optimizer: Optimizer, run: _Run) -> None:
    parameters = [current(each) for group in optimizer.param_groups for each in group["params"]]
    held, names, layout, replicas = set(map(id, parameters)), {}, None, Ranks()
    for watched in list(_models):
        own = {} if (model := watched.model()) is None else {id(each): name for name, each in model.named_parameters()}
        if model is not None and not held.isdisjoint(own):
            adopt_parameters(model)
            names.update(own)
            layout, replicas = watched.layout, watched.replicas
    is_sharded = any(tp_shards(each) > 1 for each in parameters)
    parameters = [each for each in parameters if not is_spread(each)]
    if layout is None:
        sharded = next((each for each in parameters if isinstance(each, ShardedTensor) and tp_shards(each) > 1), None)
        layout = Layout.of(None if sharded is None else sharded.device_mesh)
    if (peers := Ranks.tp_peers(layout)).capturing() or replicas.capturing() or peers.size == replicas.size == 1:
        return
    # Megatron's mark is for a shard that is a plain tensor.
    weights = {
        names.get(id(each), f"the optimizer's parameter {number}, of shape {tuple(each.shape)},"): each
        for number, each in enumerate(parameters)
        if not getattr(each, "tensor_model_parallel", False)
    }
    check_replicas_equal(weights, replicas)
    if peers.size == 1:
        return
    if is_sharded:
        _check_same_settings(optimizer, peers)
    check_copies_equal(weights, layout, in_full=run.steps == 0)
    replicated = {name: each for name, each in weights.items() if tp_shards(each) == 1}
    if any(id(each) not in names for each in replicated.values()):
        check_gradients_close(replicated, layout)
        run.peers, run.replicated = peers, list(replicated.values())


def _check_same_settings(optimizer: Optimizer, peers: Ranks) -> None:
    """Otherwise each shard of a weight would move by another rule, and no copy would show it."""
    settings = {
        f"{name} of group {number}": value.item() if isinstance(value, torch.Tensor) else value
        for number, group in enumerate(optimizer.param_groups)
        for name, value in group.items()
        if name in optimizer.defaults
        and (isinstance(value, int | float) or (isinstance(value, torch.Tensor) and value.numel() == 1))
    }
    if problem := disagreement("the optimizer's settings", settings, peers):
        raise ValueError(f"{problem}; step a scheduler, or change a setting, on every rank")
