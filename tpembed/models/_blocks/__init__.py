"""Blocks whose own code runs on this rank's units, between column-parallel projections and a row-parallel one."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import nn

from tpembed.distributed._collectives import CopyToShards
from tpembed.distributed._layout import Layout
from tpembed.distributed._random import Seeding
from tpembed.models._blocks import _norms
from tpembed.models._blocks._units import own_settings, spans_of, split_units
from tpembed.models._decoder._stock_code import StockCode
from tpembed.models._initialization import replace_module
from tpembed.models._plan import BlockPlan, Run
from tpembed.nn._block import Block, change_within, mark_fitted
from tpembed.nn._conv1d import sharded_copy
from tpembed.nn._hooks import BlindHook, global_hook, has_patched_forward
from tpembed.nn._mixins import mix_in, unmixed
from tpembed.nn._region import Part, run_region
from tpembed.nn._way import run_on_way
from tpembed.ops.attention._heads import Heads


class SplitBlock(Block):
    """A further base class of a model's block. It makes that one sharded region, with one all-reduce each way."""

    _plan: BlockPlan
    _heads: Heads
    # Attributes such as its number of heads, as its code reads them on the sharded way, and as all other code does.
    _own_settings: dict[str, Any]
    _whole_settings: dict[str, Any]
    # The code as it was when it was tried, and the functions that the module then had as attributes.
    _code: StockCode | None = None
    _functions: dict[str, Any]
    _own_parameters: int
    # The attributes and children that may hold a rate of dropout.
    _dropouts: tuple[str, ...] = ()

    def _change(self) -> str | None:
        if has_patched_forward(self):
            return "it has a patched forward"
        if len(self._parameters) != self._own_parameters:
            return "it has been given a tensor of its own"
        for name, function in self._functions.items():
            if self.__dict__.get(name) is not function:
                return f"{name} has been replaced"
        # A patch may treat the units differently, or keep what it sees.
        return change_within(self._parts()) or global_hook() or (None if self._code is None else self._code.patch())

    def _parts(self) -> dict[str, Any]:
        return self._modules

    @contextmanager
    def _drawing_by_rank(self) -> Iterator[None]:
        """Between the projections, each rank has other units, and so draws other random numbers."""
        seeding, plan = Seeding(self._layout, sharded=True), self._plan
        with (
            getattr(self, next(reversed(plan.columns))).register_forward_hook(_Calling(seeding.enter, self)),
            getattr(self, plan.output).register_forward_pre_hook(_Calling(seeding.leave)),
        ):
            try:
                yield
            finally:
                seeding.leave()


class _Calling(BlindHook):
    def __init__(self, function: Any, *args: Any) -> None:
        self._function, self._args = function, args

    def __call__(self, *_: object) -> None:
        self._function(*self._args)


def has_dropout(block: Any) -> bool:
    """Whether the block may draw random numbers in training."""
    if not isinstance(block, SplitBlock):
        return False
    for name in block._dropouts:
        value = getattr(block, name, 0)
        if isinstance(rate := getattr(value, "p", value), int | float) and rate > 0:
            return True
    return block._plan.draws


class ShardedFeedForward(SplitBlock):
    """An MLP that `SwiGLUMLP` cannot replace, or a layer that holds an MLP's matrices itself."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._set_way(gathered := self._is_changed())
        if gathered:
            return super().forward(*args, **kwargs)
        if not has_dropout(self):
            return run_on_way(True, self._compute, args, kwargs)
        with self._drawing_by_rank():
            return run_on_way(True, self._compute, args, kwargs)

    def _compute(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        stock_forward = super().forward
        if not args or (len(self._plan.columns) == 1 and not self._plan.partial):
            return stock_forward(*args, **kwargs)
        return run_region(self, lambda x: stock_forward(x, *args[1:], **kwargs), args[0], self._layout)

    def _parts(self) -> dict[str, Any]:
        # Attention within a layer looks after itself.
        return {name: child for name, child in self._modules.items() if not isinstance(child, Block)}


class _SharedFeatures(Part):
    """A replicated projection whose last features every head uses, so that the ranks must sum their gradient."""

    _layout: Layout
    _start: int

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        out = super().forward(x)
        if self._is_whole() or not out.requires_grad:
            return out
        return torch.cat((out[..., : self._start], *CopyToShards.apply(self._layout, out[..., self._start :])), -1)


def shard(block: Any, plan: BlockPlan, layout: Layout, mixin: Any, is_tried: bool) -> None:
    """`is_tried` says that the block's code has just passed its trial, and so is what later patches differ from."""
    split = split_units(plan, layout.size)
    own, output = split[layout.rank], getattr(block, plan.output)
    width = getattr(output, "in_features", None) or output.nx
    for name, runs in {**plan.columns, plan.output: (Run(0, width // plan.units, plan.units),)}.items():
        linear = sharded_copy(getattr(block, name), layout, by_inputs=name == plan.output)
        linear._compute_with(
            [() if name == plan.output and each.spare else spans_of(runs, plan, each) for each in split]
        )
        replace_module(block, name, linear)
    for name in plan.partial:
        _norms.shard_per_head(getattr(block, name), layout)
    for name, source in plan.joint_norms.items():
        counted = not own.spare if plan.columns[source][0].count == plan.units else own.first_sharer
        _norms.shard_over_heads(getattr(block, name), spans_of(plan.columns[source], plan, own), counted, layout)
    for name, start in plan.shared_from.items():
        vars(mix_in(getattr(block, name), _SharedFeatures)).update(_layout=layout, _start=start)
    settings, kind = own_settings(block, plan, own), unmixed(type(block))
    state = {
        "_layout": layout,
        "_plan": plan,
        "_heads": own,
        "_own_settings": settings,
        "_whole_settings": {name: getattr(block, name) for name in settings},
        "_own_parameters": len(block._parameters),
        "_functions": {
            name: value
            for name, value in vars(block).items()
            if inspect.isroutine(value) and not inspect.ismethod(value)
        },
        "_dropouts": tuple(name for name in (*vars(block), *block._modules) if "drop" in name),
        "_code": _code_of(kind) if is_tried else None,
    }
    vars(mix_in(block, _with_settings(mixin, tuple(settings)))).update(state)
    block._claim_projections()
    mark_fitted(each for child in block._parts().values() if child is not None for each in child.modules())


@cache
def _with_settings(mixin: type[SplitBlock], names: tuple[str, ...]) -> type[SplitBlock]:
    return type(mixin.__name__, (mixin,), {name: _setting(name) for name in names})


def _setting(name: str) -> property:
    def read(block: SplitBlock) -> Any:
        # Not from `__dict__`, which the compiler of torch 2.11 would read through this property.
        return (block._whole_settings if block._is_whole() else block._own_settings)[name]

    def write(block: SplitBlock, value: Any) -> None:
        if block._is_whole():
            block.__dict__[name] = block._whole_settings[name] = value
            value = own_settings(block, block._plan, block._heads).get(name, value)
        block._own_settings[name] = value

    return property(read, write)


def _code_of(kind: type[nn.Module]) -> StockCode:
    owner = next(each for each in kind.__mro__ if "forward" in vars(each))
    modeling = sys.modules[owner.__module__]
    functions = getattr(modeling, "ALL_ATTENTION_FUNCTIONS", None)
    return StockCode(modeling, [owner], [] if functions is None else [(functions, "sdpa")], as_it_is=True)
