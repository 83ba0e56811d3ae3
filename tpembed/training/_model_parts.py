"""The modules of a data-parallel model that a user may call without the model."""

from collections import Counter
from collections.abc import Container, Iterator
from itertools import filterfalse
from typing import Any

from torch import nn

from tpembed.nn._base import ShardedModule
from tpembed.nn._lookup._keyed_table import KeyedTable


def is_sparse_table(module: nn.Module) -> bool:
    """Such a table averages its own gradient, and is far too large to gather or cast at each call."""
    return isinstance(module, KeyedTable) and module.sparse


def sparse_tables(model: nn.Module) -> list[Any]:
    return list(filter(is_sparse_table, model.modules()))


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The layers that FSDP gathers one at a time. Tied weights must share a group, so they stay with the root."""
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))

    def within(module: nn.Module) -> Iterator[nn.Module]:
        for child in filterfalse(is_sparse_table, module.children()):
            is_layer = (
                isinstance(module, nn.ModuleList | nn.Sequential) and type(child).forward is not nn.Module.forward
            )
            if is_layer and {uses[id(parameter)] for parameter in child.parameters()} == {1}:
                yield child
            else:
                yield from within(child)

    return list(within(model))


def parts_outside(module: nn.Module, blocks: Container[nn.Module]) -> Iterator[nn.Module]:
    """The submodules with parameters outside the blocks. One of tpembed's layers counts as a whole."""
    for child in module.children():
        if child in blocks or is_sparse_table(child):
            continue
        within = [] if isinstance(child, ShardedModule) else list(parts_outside(child, blocks))
        if within or next(child.parameters(recurse=isinstance(child, ShardedModule)), None) is not None:
            yield child
        yield from within
