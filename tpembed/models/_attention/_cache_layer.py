"""A layer of a cache that stores this rank's heads, and shows all of them to whoever reads it.

The sharded way and the layer's own methods, such as `crop`, work on what is stored. Any other use of the values gathers
the heads in place, which makes it an ordinary layer again.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from tpembed.distributed.agreement._arrival import await_peers
from tpembed.models._attention._cache import ONLY_OWN_HEADS, Share, gather_heads
from tpembed.nn._way import is_sharded_way, run_on_way
from tpembed.ops.loss._deferred import DeferredTensor

_STORED = {"keys": "_own_keys", "values": "_own_values"}
# Their arguments are keys and values, and so have all heads unless the sharded way passes them.
_TAKE_HEADS = ("update", "lazy_initialization")
_READING = "reading or saving a cache's keys and values"


def show_whole(layer: Any, share: Share) -> None:
    """For a layer that the sharded way has just filled."""
    if isinstance(layer, _OwnHeads) or torch.compiler.is_compiling():
        return
    state: dict[str, Any] = vars(layer)
    stock: Any = type(layer)
    state.update({stored: state.pop(name) for name, stored in _STORED.items()}, _share=share)
    layer.__class__ = _with_own_heads(stock)


def make_whole(layer: Any, share: Share) -> None:
    """Give the layer all the heads, in place. Call it on all TP peers, and on the sharded way."""
    if _is_partial(layer.keys, share):
        if share.is_offloaded or "Quantized" in type(layer).__name__:
            raise NotImplementedError(ONLY_OWN_HEADS)
        layer.keys, layer.values = (
            gather_heads(each, share) if _is_partial(each, share) else each for each in (layer.keys, layer.values)
        )
        if hasattr(layer, "num_heads"):
            layer.num_heads = share.total
    if isinstance(layer, _OwnHeads) and not torch.compiler.is_compiling():
        layer.__class__, state = type(layer).__bases__[0], vars(layer)
        state.update({name: state.pop(stored) for name, stored in _STORED.items()})
        del state["_share"]


def _is_partial(tensor: object, share: Share) -> bool:
    return isinstance(tensor, torch.Tensor) and tensor.ndim == 4 and tensor.shape[1] != share.total


def _gather_for_reader(layer: Any, share: Share) -> None:
    await_peers(share.layout, _READING)
    # Whatever mode the reader is in, the cache keeps its gradient.
    with torch.enable_grad():
        run_on_way(True, make_whole, layer, share)


def _whole(name: str) -> property:
    stored = _STORED[name]

    def read(layer: Any) -> Any:
        own, share = getattr(layer, stored), layer._share
        if is_sharded_way() or torch.compiler.is_compiling() or not _is_partial(own, share):
            return own

        def gather() -> torch.Tensor:
            if vars(layer).get(stored) is own:
                _gather_for_reader(layer, share)
                return getattr(layer, name)
            # The layer has moved on since it was read.
            await_peers(share.layout, _READING)
            return gather_heads(own, share)

        if own.requires_grad:
            return gather()
        # Deferred, so that asking for the shape costs nothing, and one rank can do it alone.
        return DeferredTensor(gather, (own.shape[0], share.total, *own.shape[2:]), own.dtype, own.device)

    def write(layer: Any, value: Any) -> None:
        if not (is_sharded_way() or torch.compiler.is_compiling()) and isinstance(value, torch.Tensor):
            value = value.value() if isinstance(value, DeferredTensor) else value
            # After compiled code has run, torch 2.11 makes its assignments of this rank's heads here.
            is_whole = isinstance(layer, _OwnHeads) and not _is_partial(value, layer._share)
            if is_whole and _is_partial(layer._own_keys, layer._share):
                _gather_for_reader(layer, layer._share)
        setattr(layer, stored if isinstance(layer, _OwnHeads) else name, value)

    return property(read, write)


class _OwnHeads:
    keys, values = _whole("keys"), _whole("values")
    _share: Share
    _own_keys: Any

    def __copy__(self) -> Any:
        result = object.__new__(type(self))
        vars(result).update(vars(self))
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        result = memo[id(self)] = object.__new__(type(self))
        vars(result).update(copy.deepcopy(vars(self), memo))
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        _gather_for_reader(self, self._share)
        return self.__reduce_ex__(protocol)


@functools.cache
def _with_own_heads(stock: type) -> type:
    methods = {
        name: _on_stored(method)
        for name in dir(stock)
        if inspect.isfunction(method := inspect.getattr_static(stock, name))
        and not (name.startswith("_") or name in _TAKE_HEADS)
    }
    # transformers would register a subclass that has a `_layer_type` in place of its own class.
    kind: Any = type(stock)(stock.__name__, (stock, _OwnHeads), {**methods, "_layer_type": None})
    del kind._layer_type
    return kind


def _on_stored(method: Callable[..., Any]) -> Callable[..., Any]:
    def on_stored(*args: Any, **kwargs: Any) -> Any:
        return run_on_way(True, method, *args, **kwargs)

    return on_stored
