"""Running PyTorch's operators on sharded tensors as if they were whole.

A plain tensor among the operands counts as whole, and as equal on all ranks.

| Operator                        | How it runs                                                         |
| ------------------------------- | ------------------------------------------------------------------- |
| Elementwise, and optimizers'    | On this rank's parts, with no communication                         |
| A random fill                   | On this rank's part, with other numbers for every block of rows     |
| A norm or a sum of all elements | On this rank's part, and then on all the ranks' results             |
| Any other                       | On all-gathered copies. What it writes to them goes to the shards.  |
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tpembed.distributed._layout import sharded_over
from tpembed.distributed._parameters import initialize, own_part
from tpembed.distributed.agreement._writes import check_same_writes, note_write
from tpembed.distributed.tensor._parts import (
    await_holders,
    is_partial,
    is_replicated,
    replicated,
    same_layout,
    whole,
    with_part,
)
from tpembed.distributed.tensor._reductions import by_layout, reduce_each
from tpembed.distributed.tensor._views import GatheredCopy

aten = torch.ops.aten
Arguments = dict[str, Any]

# Elementwise operators that PyTorch does not tag so, and tagged names that also stand for reductions.
_ALSO_ELEMENTWISE = {"alias", "copy", "detach", "empty_like", "fill", "full_like", "ones_like", "zero", "zeros_like"}
_ALSO_ELEMENTWISE |= {"_fused_adagrad", "_fused_adam", "_fused_adamw", "_fused_sgd", "_pin_memory", "_to_copy"}
_NOT_ELEMENTWISE = {"equal", "max", "min"}
# These read no values, nor do the `new_*` factories.
_NO_VALUES = {"is_pinned", "is_same_size", "record_stream"}
_FILL_OF = {aten.randn_like.default: aten.normal_.default, aten.rand_like.default: aten.uniform_.default}


class WholeTensors(TorchDispatchMode):
    """The context in which operators treat DTensors so."""

    # Whether an operator of the table's last row has run, other than one that makes a single view.
    has_gathered = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not any(issubclass(each, DTensor) for each in types):
            return func(*args, **(kwargs or {}))
        names, written, run = _describe(func)
        arguments = dict(zip(names, args, strict=False), **(kwargs or {}))
        targets = [each for name in written for each in _tensors(arguments.get(name))]
        views = [(copy, each) for each in targets if (copy := GatheredCopy.behind(each)) is not None]
        for value in arguments.values():
            for copy in filter(None, map(GatheredCopy.behind, _tensors(value))):
                copy.before_reading()
        for copy, _ in views:
            copy.before_writing()
        if run is _gathered:
            # In inference mode, operators that are made of others arrive here whole.
            with self:
                result = func.decompose(*args, **(kwargs or {}))
            if result is not NotImplemented:
                return result
        if func.is_view and torch.is_inference_mode_enabled() and not args[0].is_inference():
            # A view shares its base's version counter, which a tensor made in inference mode cannot do.
            with torch.inference_mode(False), torch._C._AutoDispatchBelowADInplaceOrView():
                return run(func, arguments)
        result = run(func, arguments)
        self.has_gathered |= run is _gathered and not (func.is_view and isinstance(result, torch.Tensor))
        for copy, view in views:
            copy.after_writing(view)
        if written and func._schema.returns and func.namespace != "c10d":
            returned = [arguments[name] for name in written]
            return result if func._schema.returns[0].alias_info is None else _one_or_tuple(returned)
        return result


@functools.cache
def _describe(func: Any) -> tuple[list[str], list[str], Callable[[Any, Arguments], Any]]:
    """An operator's arguments, those that it writes to, and the function that runs it."""
    arguments = func._schema.arguments
    written = [each.name for each in arguments if each.alias_info is not None and each.alias_info.is_write]
    if func.namespace == "c10d" and func.overloadpacket.__name__.endswith("_"):
        # A collective writes to its first argument, though its schema does not say so.
        written = [arguments[0].name]
    return [each.name for each in arguments], written, _runner(func)


def is_elementwise(func: Any) -> bool:
    return _describe(func)[2] is _elementwise


def has_tag(name: str, tag: torch.Tag) -> bool:
    """Whether there is an ATen operator of this name, with the tag on any of its overloads."""
    packet = getattr(aten, name, None)
    return isinstance(packet, torch._ops.OpOverloadPacket) and any(
        tag in getattr(packet, each).tags for each in packet.overloads()
    )


def _runner(func: Any) -> Callable[[Any, Arguments], Any]:
    name = func.overloadpacket.__name__.removeprefix("_foreach_").removesuffix("_")
    if func.namespace != "aten":
        return _refuse_sending if func.namespace == "c10d" and name.startswith(("send", "recv")) else _gathered
    if torch.Tag.inplace_view in func.tags:
        return _refuse_reshaping
    if torch.Tag.nondeterministic_seeded in func.tags:
        return _random
    if func in (aten.linalg_vector_norm.default, aten._foreach_norm.Scalar, aten.sum.default):
        return _reduction
    if func is aten._amp_foreach_non_finite_check_and_unscale_.default:
        return _unscale
    if name in _NO_VALUES or name.startswith("new_"):
        return _call
    if name in ("slice", "view", "expand") and func is not aten.view.dtype and func.is_view:
        return _view
    tagged = has_tag(name, torch.Tag.pointwise)
    is_composite = func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    if (name in _ALSO_ELEMENTWISE or (tagged and name not in _NOT_ELEMENTWISE)) and not is_composite:
        return _elementwise
    return _gathered


def _call(func: Any, arguments: Arguments) -> Any:
    return func(**arguments)


def _tensors(value: Any) -> list[Any]:
    return [each for each in (value if isinstance(value, list | tuple) else [value]) if isinstance(each, torch.Tensor)]


def _one_or_tuple(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else tuple(values)


def _elementwise(func: Any, arguments: Arguments) -> Any:
    """An operator on lists is the same as one on each position of the lists."""
    written = _describe(func)[1]
    operands = {name: found for name, value in arguments.items() if (found := _tensors(value))}
    lists = {name: found for name, found in operands.items() if isinstance(arguments[name], list | tuple)}
    columns = lists or operands
    targets = [number for number, name in enumerate(columns) if name in written]
    rows = list(zip(*columns.values(), strict=True))
    likes = [_result_layout(row, targets) for row in rows]
    if any(like is NotImplemented for like in likes):
        return _gathered(func, arguments)
    parts: Arguments = {name: whole(found[0]) for name, found in operands.items() if name not in columns}
    for name, column in columns.items():
        own = [_part_for(tensor, like) for tensor, like in zip(column, likes, strict=True)]
        parts[name] = own if lists else own[0]
    result = _call(func, arguments | parts)
    if written:
        for row, like in zip(rows, likes, strict=True):
            if like is not None and any(not isinstance(each, DTensor) and each.ndim for each in row):
                note_write(like)
        return result
    results = [
        part if like is None else with_part(part, like)
        for part, like in zip(_tensors(result), likes * (1 if lists else len(_tensors(result))), strict=True)
    ]
    if func.is_view and (copy := GatheredCopy.behind(rows[0][0])) is not None:
        copy.mark(results[0])
    return results if lists else _one_or_tuple(results)


def _result_layout(operands: tuple[torch.Tensor, ...], targets: list[int]) -> Any:
    """The DTensor whose layout the result has, `None` if it is plain, or `NotImplemented` if no operand's will do."""
    if targets:
        first = operands[targets[0]]
        like = first if isinstance(first, DTensor) else None
        for other in (operands[each] for each in targets[1:]):
            fits = like is not None and same_layout(like, other) if isinstance(other, DTensor) else like is None
            if not fits and other.ndim:
                return NotImplemented
    else:
        held = [each for each in operands if isinstance(each, DTensor)]
        if (like := next((each for each in held if not is_replicated(each)), None)) is None:
            return NotImplemented if held and len(operands) > 1 else held[0] if held else None
        others = [each.shape for each in operands if each.shape != like.shape and each.ndim]
        if others and torch.broadcast_shapes(like.shape, *others) != like.shape:
            return NotImplemented
    return NotImplemented if like is not None and is_partial(like) else like


def _part_for(tensor: torch.Tensor, like: DTensor | None) -> torch.Tensor:
    """What this rank needs of an operand, to compute its part of a result that is laid out as `like` is."""
    if like is not None and isinstance(tensor, DTensor) and same_layout(tensor, like):
        return tensor._local_tensor
    full = whole(tensor)
    return full if like is None or not full.ndim else own_part(full.broadcast_to(like.shape), like)


def _unscale(func: Any, arguments: Arguments) -> None:
    """`GradScaler`'s step. An overflow in one shard must skip the optimizer's step on all ranks."""
    _elementwise(func, arguments)
    for group in dict.fromkeys(group for each in arguments["self"] for group in sharded_over(each)):
        dist.all_reduce(whole(arguments["found_inf"]), dist.ReduceOp.MAX, group=group)


def _random(func: Any, arguments: Arguments) -> Any:
    """Ranks that have one seed would otherwise fill their shards alike."""
    tensor, *others = [each for value in arguments.values() for each in _tensors(value)]
    if others or not tensor.ndim or not tensor.is_floating_point() or GatheredCopy.behind(tensor):
        return _gathered(func, arguments)
    if func in _FILL_OF:
        tensor = _elementwise(aten.empty_like.default, arguments)
        func, arguments = _FILL_OF[func], {}
    elif not func._schema.is_mutable:
        return _gathered(func, arguments)

    def draw(block: torch.Tensor, generator: torch.Generator) -> None:
        _call(func, arguments | {"self": block, "generator": generator})

    initialize(tensor, draw, arguments.get("generator"))
    return tensor


def _reduction(func: Any, arguments: Arguments) -> Any:
    """A norm of the ranks' norms, or a sum of their sums. Results are DTensors if all operands are, on one mesh."""
    tensors, order = _tensors(arguments["self"]), arguments.get("ord", 2)
    is_simple = order > 0 and arguments.get("dim") is None and not arguments.get("keepdim")
    if not is_simple or not all(
        each.is_floating_point() and not each.is_meta and not is_partial(each) for each in tensors
    ):
        return _gathered(func, arguments)
    results: list[Any] = [None] * len(tensors)
    for numbers, parts in by_layout(tensors):
        first, dtype = tensors[numbers[0]], arguments.get("dtype") or parts[0].dtype
        if isinstance(first, DTensor):
            await_holders(first)
        values = reduce_each(parts, first, None if func is aten.sum.default else order, dtype)
        for number, value in zip(numbers, values.to(dtype).unbind(), strict=True):
            results[number] = value
    if _on_one_mesh(tensors):
        results = [replicated(each, tensors[0]) for each in results]
    return results if func is aten._foreach_norm.Scalar else results[0]


def _view(func: Any, arguments: Arguments) -> Any:
    """A view of the same shape, such as `weight[:]`, needs no other rank's part."""
    tensor = arguments["self"]
    shape = _call(func, arguments | {"self": torch.empty(tensor.shape, device="meta")}).shape
    return _elementwise(aten.alias.default, {"self": tensor}) if shape == tensor.shape else _gathered(func, arguments)


def _gathered(func: Any, arguments: Arguments) -> Any:
    """Results are whole on every rank. They are DTensors if all operands are, on one mesh."""
    # A collective's outputs are a list of lists.
    operands: list[Any] = [each for each in tree_leaves(arguments) if isinstance(each, torch.Tensor)]
    if func.overloadpacket is torch.ops.c10d.broadcast_:
        for group in (group for each in operands if isinstance(each, DTensor) for group in await_holders(each)):
            check_same_writes(group, operands[0].device)
    copies = {id(each): whole(each) for each in {id(each): each for each in operands}.values()}
    result = _call(func, tree_map_only(torch.Tensor, lambda each: copies[id(each)], arguments))
    # NCCL runs a blocking collective on the current stream, and gives nothing to wait for.
    if func.namespace == "c10d" and (work := dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)):
        work.wait()
    for target in tree_leaves([arguments.get(name) for name in _describe(func)[1]]):
        if isinstance(target, DTensor) and copies[id(target)] is not target._local_tensor:
            if is_partial(target):
                _refuse_reshaping(func, arguments)
            target._local_tensor.copy_(own_part(copies[id(target)], target))
    first = operands[0]
    if not _on_one_mesh(operands):
        return result
    result = tree_map_only(torch.Tensor, lambda each: replicated(each, first), result)
    if func.is_view:
        copy = GatheredCopy(first, copies[id(first)]) if sharded_over(first) else GatheredCopy.behind(first)
        if copy is not None:
            for each in _tensors(result):
                copy.mark(each)
    return result


def _on_one_mesh(tensors: list[Any]) -> bool:
    return all(isinstance(each, DTensor) and each.device_mesh == tensors[0].device_mesh for each in tensors)


def _refuse_reshaping(func: Any, arguments: Arguments) -> None:
    raise NotImplementedError(
        f"{func.overloadpacket.__name__} cannot change a sharded tensor in place; edit the weights within "
        "tpembed.whole_weights(module), or call resize_token_embeddings"
    )


def _refuse_sending(func: Any, arguments: Arguments) -> None:
    """A gathered copy has to be waited for at once, and two ranks that both start with `isend` would then hang."""
    raise NotImplementedError(
        "a sharded tensor cannot be sent or received; send its full_tensor(), or its to_local() for this rank's shard"
    )
