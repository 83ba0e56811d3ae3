"""Matrices that the unsharded model stores as one, but tpembed splits into several parameters, such as gate and up."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from tpembed.checkpoint._storage._stored import Stored
from tpembed.checkpoint._storage._views import narrowed
from tpembed.nn._base import ShardedModule

# Maps the suffix of a joined matrix's key to the suffixes of its parts' keys, from top to bottom.
Joins = Mapping[str, tuple[str, ...]]


def joins_of(model: nn.Module) -> Joins:
    layers = (module for module in model.modules() if isinstance(module, ShardedModule))
    return {joined: parts for layer in layers for joined, parts in layer._joins().items()}


def grouped(state: dict[str, Any], joins: Joins) -> dict[str, list[Any]]:
    """Group the values by the unsharded model's keys: a joined matrix's parts together, and any other value alone."""
    owners = {}
    for key in state:
        for joined, parts in joins.items():
            if key.endswith(f".{parts[0]}"):
                prefix = key.removesuffix(parts[0])
                owners.update({prefix + part: (prefix + joined, [prefix + each for each in parts]) for part in parts})
    groups = dict(owners.get(key, (key, [key])) for key in state)
    return {key: [state[part] for part in parts] for key, parts in groups.items()}


def join_parts(state: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """Concatenate the parts of joined matrices in a state dict of whole tensors, to get the unsharded model's keys."""
    if not (joins := joins_of(model)):
        return state
    return {key: torch.cat(parts) if len(parts) > 1 else parts[0] for key, parts in grouped(state, joins).items()}


def split_stored(stored: dict[str, Stored], model: nn.Module) -> dict[str, Stored]:
    """Among a Hugging Face file's tensors, replace each joined matrix that the model has split with its parts."""
    stored = dict(stored)
    for key, parts in grouped({key: key for key, _ in model.named_parameters()}, joins_of(model)).items():
        if len(parts) > 1 and key in stored:
            joined, (rows, columns) = stored.pop(key), model.get_parameter(parts[0]).shape
            joined.check_fits(key, torch.empty(len(parts) * rows, columns, device="meta"))
            stored.update({part: narrowed(joined, 0, index * rows, rows) for index, part in enumerate(parts)})
    return stored
