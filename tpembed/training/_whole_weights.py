"""`whole_weights`: reading and editing a sharded module's weights as plain tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from tpembed.checkpoint._model import groups_of
from tpembed.distributed._layout import local
from tpembed.distributed._mesh import mesh_device
from tpembed.distributed._parameters import own_part
from tpembed.distributed._ranks import Ranks
from tpembed.distributed.agreement._protocol import agree
from tpembed.distributed.agreement._writes import uncounted_writes
from tpembed.distributed.tensor._parts import whole

_Module = TypeVar("_Module", bound=nn.Module)


@contextmanager
def whole_weights(module: _Module) -> Iterator[_Module]:
    """A context in which the module's sharded parameters are whole, plain ones. Enter it on every rank.

    When it ends, the edits of the first rank that shares the module reach all the shards, and the copies of the
    replicated parameters. If the block raises, the shards stay as they were. Each rank needs memory for all of the
    module's weights, and the module cannot be called meanwhile.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"whole_weights takes a module, such as model.get_input_embeddings(), not a {type(module).__name__}"
        )
    ranks = _ranks_sharing(module)
    owners = {path: owner for path, owner in module.named_modules() if owner._parameters}
    tables = {path: owner._parameters for path, owner in owners.items()}
    # By the id of the stored parameter, so that a tie stays one.
    copies: dict[int, Any] = {}
    with torch.no_grad():
        for table in tables.values():
            for name, stored in table.items():
                if id(stored) not in copies:
                    # Under DeepSpeed, subscripting gives a DTensor for a plain shard.
                    is_sharded = isinstance(table[name], DTensor)
                    copies[id(stored)] = (
                        nn.Parameter(whole(table[name]).clone(), stored.requires_grad) if is_sharded else stored
                    )
                    if is_sharded:
                        vars(copies[id(stored)]).update(vars(stored))
    try:
        for path, table in tables.items():
            vars(owners[path])["_parameters"] = {name: copies[id(stored)] for name, stored in table.items()}
        yield module
        edited = {path: owner._parameters for path, owner in owners.items()}
    finally:
        for path, table in tables.items():
            vars(owners[path])["_parameters"] = table
    agree(ranks, lambda: _check_shapes(tables, edited))
    state = {}
    for path, table in tables.items():
        for name, stored in table.items():
            # Of a tie, the side that was given a new parameter wins.
            if stored is not None and edited[path][name] is not copies[id(stored)]:
                copies[id(stored)] = edited[path][name]
    for path, table in tables.items():
        for name, stored in table.items():
            if stored is not None and not stored.is_meta:
                ranks.broadcast_(value := copies[id(stored)].detach())
                state[_key(path, name)] = value
    with uncounted_writes():
        _load_changes(module, state)


def _key(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _ranks_sharing(module: nn.Module) -> Ranks:
    groups = tuple(group for group in groups_of(module) if group.size() > 1)
    tensors: Iterator[Any] = (owner._parameters[name] for owner in module.modules() for name in owner._parameters)
    meshes: list[DeviceMesh] = [each.device_mesh for each in tensors if isinstance(each, DTensor)]
    return Ranks(groups, mesh_device(meshes[0])) if meshes else Ranks()


def _check_shapes(tables: dict[str, Any], edited: dict[str, Any]) -> None:
    for path, table in tables.items():
        for name in dict.fromkeys([*table, *edited[path]]):
            before, after = (
                getattr(each[name], "shape", None) if name in each else None for each in (table, edited[path])
            )
            if before != after:
                raise ValueError(
                    f"{_key(path, name)} changed its shape within whole_weights, from {before} to {after}, so no edit "
                    "was kept; to change the size of a vocabulary, call resize_token_embeddings"
                )


@torch.no_grad()
def _load_changes(module: nn.Module, state: dict[str, torch.Tensor]) -> None:
    """By `load_state_dict`, which also updates DeepSpeed's own copy. That is more exact, so the rest stays."""
    for key, value in state.items():
        path, _, name = key.rpartition(".")
        owner = module.get_submodule(path)
        present: Any = owner._parameters[name]
        part = own_part(value, present) if isinstance(present, DTensor) else value
        if not torch.equal(part.to(present.device), local(present)):
            owner.load_state_dict({name: value}, strict=False)
