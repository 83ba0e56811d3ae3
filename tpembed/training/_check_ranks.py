"""`check_ranks`: debugging hooks that check that TP peers get the same inputs, and that replicated weights match."""

import inspect
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.hooks import RemovableHandle

from tpembed.distributed._layout import MeshLike, local, sharded_over
from tpembed.distributed._ranks import Ranks
from tpembed.distributed.agreement._checksum import describe_checksum
from tpembed.distributed.agreement._settings import disagreement, ranks_agree
from tpembed.nn import RowParallelLinear
from tpembed.nn._base import ShardedModule
from tpembed.nn._hooks import BlindHook
from tpembed.training._model_settings import check_models_agree

_RAGGED_BUFFERS = ("batch_metadata", "seq_metadata", "tokens_to_seq")


class RankCheckHandle:
    """The hooks of one call to `check_ranks`. As a context manager, it removes them at the end of the block."""

    def __init__(self, hooks: list[RemovableHandle]) -> None:
        self._hooks = hooks

    def remove(self) -> None:
        """Stop checking. Call it on every rank."""
        for hook in self._hooks:
            hook.remove()

    def __enter__(self) -> "RankCheckHandle":
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


def check_ranks(model: nn.Module, mesh: MeshLike) -> RankCheckHandle:
    """Make each forward pass raise a `ValueError` if ranks differ where they must not. Call it on every rank.

    TP peers compare the inputs of the model and of each of tpembed's layers, and their replicated weights. In training,
    data-parallel replicas compare their weights too; pass `mesh["tp"]` to leave that out. It is for debugging, since
    the host waits for every comparison. It replaces any earlier checks on the model.
    """
    ranks = Ranks.peers_and_replicas(mesh)
    check_models_agree("check_ranks", model, ranks)
    for module in model.modules():
        for key in [
            key for key, hook in module._forward_pre_hooks.items() if isinstance(hook, _ModelCheck | _LayerCheck)
        ]:
            del module._forward_pre_hooks[key], module._forward_pre_hooks_with_kwargs[key]
    if not ranks.groups:
        return RankCheckHandle([])
    replicas = Ranks.replicas(mesh).groups
    peers = Ranks(tuple(group for group in ranks.groups if group not in replicas), ranks.device)
    # Run before FSDP's hook, after which the weights are visible only as rounded to the compute dtype.
    hooks = [model.register_forward_pre_hook(_ModelCheck(peers, ranks), with_kwargs=True, prepend=True)]
    if peers.groups:
        for path, layer in _layers(model):
            hooks.append(layer.register_forward_pre_hook(_LayerCheck(path, peers), with_kwargs=True))
    return RankCheckHandle(hooks)


def debug_requested() -> bool:
    return os.environ.get("TPEMBED_DEBUG", "").lower() not in ("", "0", "false")


class _LayerCheck(BlindHook):
    def __init__(self, path: str, peers: Ranks) -> None:
        self._subject, self._peers = f"the inputs of {path or 'the layer'}", peers

    @torch.compiler.disable
    def __call__(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # Each rank gives a row-parallel layer other features, and perhaps another number of them.
        if not self._peers.capturing() and not isinstance(layer, RowParallelLinear):
            inputs = _describe_inputs(layer, args, kwargs, floats_differ=_splits_sequence(layer))
            if problem := disagreement(self._subject, inputs, self._peers):
                raise problem


class _ModelCheck(BlindHook):
    def __init__(self, peers: Ranks, everyone: Ranks) -> None:
        self._peers, self._everyone = peers, everyone

    @torch.compiler.disable
    def __call__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._everyone.capturing():
            return
        # The mode decides which ranks take part below, since a replica may evaluate on its own.
        mode = {"training": model.training, "torch.is_grad_enabled()": torch.is_grad_enabled()}
        if problem := disagreement("the mode of the model", mode, self._peers):
            raise problem
        ranks = self._everyone if all(mode.values()) else self._peers
        problems = []
        # Under sequence parallelism any input may be this rank's part, and only the layers know which.
        if self._peers.groups and not any(map(_splits_sequence, model.modules())):
            inputs = _describe_inputs(model, args, kwargs, floats_differ=False)
            problems.append(disagreement("the inputs of the model", inputs, self._peers))
        for group in ranks.groups:
            holders = Ranks((group,), ranks.device)
            problems.append(disagreement("replicated weights", _describe_copies(model, group), holders))
        # Raise on all ranks: each comparison was within one group, and ranks outside it would hang.
        with ranks_agree("the checks of the model", ranks):
            if problem := next(filter(None, problems), None):
                raise problem


def _layers(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield tpembed's layers with their paths, but not the modules inside them."""
    if isinstance(module, ShardedModule):
        yield path, module
        return
    for name, child in module.named_children():
        yield from _layers(child, f"{path}.{name}" if path else name)


def _splits_sequence(module: nn.Module) -> bool:
    return isinstance(module, ShardedModule) and module._layout.splits_sequence


def _describe_inputs(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], floats_differ: bool
) -> dict[str, object]:
    parameters = inspect.signature(module.forward).parameters.values()
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    named = {names[index] if index < len(names) else f"argument {index}": value for index, value in enumerate(args)}
    described: dict[str, object] = {}
    for argument, given in {**named, **kwargs}.items():
        for name, value in _leaves(argument, given):
            if not isinstance(value, torch.Tensor):
                described[name] = value if isinstance(value, int | float | str | None) else type(value).__name__
            elif argument == "out" or sharded_over(value) or (floats_differ and value.is_floating_point()):
                described[name] = f"{value.dtype} {list(value.shape)}"
            else:
                described[name] = _describe_values(value)
    return described


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Flatten containers and ragged batches, but no other objects: a KV cache, say, holds only this rank's heads."""
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(f"{name}[{key!r}]", item)
    elif all(hasattr(value, buffer) for buffer in _RAGGED_BUFFERS):
        yield from ((f"{name}.{buffer}", getattr(value, buffer)) for buffer in _RAGGED_BUFFERS)
    else:
        yield name, value


def _describe_copies(model: nn.Module, group: dist.ProcessGroup) -> dict[str, object]:
    """Checksum the weights, or shards of them, that are replicated over `group`."""
    others = set(dist.get_process_group_ranks(group)) - {dist.get_rank()}
    return {
        name: _describe_values(weight)
        for name, weight in _weights(model)
        if all(others.isdisjoint(dist.get_process_group_ranks(split)) for split in sharded_over(weight))
    }


def _weights(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Parameters, and the keys and tables of lookups. Other buffers, such as running statistics, may differ."""
    for path, module in model.named_modules():
        names = [name for name, _ in module.named_parameters(recurse=False)]
        if isinstance(module, ShardedModule):
            buffers = module.named_buffers(recurse=False)
            names += [name for name, _ in buffers if name not in module._non_persistent_buffers_set]
        # Under DeepSpeed only the attribute is a DTensor, which says how it is sharded.
        yield from ((f"{path}.{name}" if path else name, getattr(module, name)) for name in names)


@torch.no_grad()
def _describe_values(tensor: torch.Tensor) -> str:
    values = local(tensor)
    summed = "no values" if values.is_meta else describe_checksum(values.to_dense())
    return f"{tensor.dtype} {list(tensor.shape)} with {summed}"
