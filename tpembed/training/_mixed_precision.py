"""`data_parallel`'s `param_dtype` with one replica, where there is nothing to gather or average and so no FSDP.

During a call, and during its backward pass, which may repeat a part of it, the modules hold cast copies of their
parameters. The projections of attention and the MLP, which are most of a model, need none: their matmuls cast the
weights themselves, and write fp32 gradients directly.
"""

import copy
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd import Variable
from torch.distributed.tensor import DTensor
from torch.nn.modules.batchnorm import _NormBase
from torch.utils._pytree import tree_leaves, tree_map_only

from tpembed._dtypes import MIXED_PRECISION
from tpembed.distributed.tensor._sharded_tensor import adopt
from tpembed.nn._block import Block
from tpembed.nn._linear import ShardedLinear
from tpembed.training._model_parts import find_blocks, is_sparse_table, parts_outside

_CALLS = "_tpembed_mixed_precision"
# Larger parameters are cast one by one, so that the backward pass can free each gradient as soon as it has widened it.
_LARGEST_BATCHED = 1 << 20


def compute_in(dtype: torch.dtype, model: nn.Module) -> None:
    """Make the model compute in `dtype`, and also its blocks and other parts when they are called alone."""
    blocks = set(find_blocks(model))
    for module in {model, *blocks, *parts_outside(model, blocks)}:
        calls = vars(module)[_CALLS] = _Calls(module, dtype, is_model=module is model, is_block=module in blocks)
        # Not hooks: none runs after a KeyboardInterrupt, and a head with hooks cannot fuse its loss.
        for name in ("_call_impl", "_compiled_call_impl"):
            if (function := getattr(module, name)) is not None:
                vars(module)[name] = partial(calls.run, function)
    calls = vars(model)[_CALLS]
    model.register_forward_pre_hook(calls.start)
    weakref.finalize(calls, torch.autograd.set_multithreading_enabled, torch.autograd.is_multithreading_enabled())


def has_mixed_precision(module: nn.Module) -> bool:
    return _CALLS in vars(module)


def cast_inputs(dtype: torch.dtype, model: nn.Module, args: Any, kwargs: Any) -> Any:
    """Cast floating-point inputs, except scalars such as `num_items_in_batch`, which FSDP's own cast would round."""

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.ndim and tensor.is_floating_point() else tensor

    return tree_map_only(Tensor, cast, (args, kwargs)) if _has_other_floats((args, kwargs), dtype) else (args, kwargs)


def _has_other_floats(values: Iterable[Any], dtype: torch.dtype) -> bool:
    """In a tenth of the time that `tree_map` takes."""
    for value in values:
        if isinstance(value, tuple | list | dict):
            if _has_other_floats(value.values() if isinstance(value, dict) else value, dtype):
                return True
        elif isinstance(value, Tensor) and value.dtype != dtype and value.ndim and value.is_floating_point():
            return True
    return False


class _Calls:
    """Runs one module's calls."""

    def __init__(self, module: nn.Module, dtype: torch.dtype, is_model: bool, is_block: bool) -> None:
        self.module, self.dtype, self.is_model, self.is_block = module, dtype, is_model, is_block
        # The copies that the module holds now, which may be those of a module around it.
        self.copies: _Copies | None = None
        # While the module is the outermost one in a call: what ends that call.
        self._call: ExitStack | None = None

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.copies is None or self.is_model or self.is_block:
            args, kwargs = cast_inputs(self.dtype, self.module, args, kwargs)
        if self.copies is None:
            return self._run_outermost(function, args, kwargs)
        output = function(*args, **kwargs)
        # A loss may come from a hidden state that is not among the model's outputs.
        return output if torch.compiler.is_compiling() else self.copies.watch(output)

    @torch.compiler.disable(recursive=False)
    def _run_outermost(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with ExitStack() as self._call:
            self._call.callback(setattr, self, "_call", None)
            # The model starts in its pre-hook, so that the hooks that compare the ranks' weights see the real ones.
            if not self.is_model:
                self.start()
            output = function(*args, **kwargs)
            if self.copies is None:
                return output
            self.copies.check_unedited(self.module)
            return self.copies.watch(output)

    @torch.compiler.disable
    def start(self, *_: object) -> None:
        if self.copies is None and self._call is not None:
            # Autograd's own thread for a GPU would clean up a failed pass only after the caller has gone on.
            torch.autograd.set_multithreading_enabled(False)
            _Copies(self.module, self.dtype).put_in(self._call)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Calls":
        return _Calls(copy.deepcopy(self.module, memo), self.dtype, self.is_model, self.is_block)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a model cannot be pickled after data_parallel; call tpembed.checkpoint.save(path, model), or "
            "tpembed.full_state_dict(model) for plain tensors"
        )


class _Copies:
    """One call's cast copies of a module's parameters."""

    def __init__(self, module: nn.Module, dtype: torch.dtype) -> None:
        self._dtype, modules = dtype, list(_modules_with_copies(module))
        self._calls = [calls for each in modules if (calls := each.__dict__.get(_CALLS))]
        self._places: list[tuple[dict[str, Any], str, Tensor]] = [
            (each._parameters, name, parameter)
            for each in modules
            # Batch norm takes narrow inputs, but needs weights in the dtype of its running statistics.
            if not (isinstance(each, _NormBase) and each.track_running_stats) and not is_sparse_table(each)
            for name, parameter in each._parameters.items()
            if parameter is not None and parameter.dtype != dtype and parameter.dtype.is_floating_point
        ]
        # By the parameter's id, so that a tie stays one.
        self._values: dict[int, Tensor] | None = None
        # By the copy's id.
        self._stamps: dict[int, tuple[int, int]] = {}

    def put_in(self, until: ExitStack) -> None:
        """Give the modules the copies, where they hold none yet, until the stack closes."""
        if self._values is None:
            self._values = _cast({id(each): each for *_, each in self._places}.values(), self._dtype)
            self._stamps = {id(each): _stamp(each) for each in self._values.values()}
        values, calls = self._values, [each for each in self._calls if each.copies is None]

        @until.callback
        @torch.compiler.disable
        def take_out() -> None:
            for table, name, parameter in self._places:
                if table.get(name) is values[id(parameter)]:
                    table[name] = parameter
            for each in calls:
                each.copies = None
            MIXED_PRECISION.remove(self._dtype)

        MIXED_PRECISION.append(self._dtype)
        for each in calls:
            each.copies = self
        for table, name, parameter in self._places:
            if table.get(name) is parameter:
                table[name] = values[id(parameter)]

    @torch.compiler.disable
    def check_unedited(self, root: nn.Module) -> None:
        """An edit cannot be passed on to the parameter, since a small one, as of a moving average, is rounded away."""
        edited = {id(each) for each in (self._values or {}).values() if _stamp(each) != self._stamps[id(each)]}
        for prefix, module in root.named_modules() if edited else ():
            for name, value in module.named_parameters(prefix, recurse=False):
                # cuDNN's recurrent layers move their weights into one buffer.
                if id(value) in edited and not isinstance(module, nn.RNNBase):
                    raise RuntimeError(
                        f"{name} was edited during a call, which changes only its {self._dtype} copy; edit it between "
                        "calls, or use torch.autocast in place of data_parallel's param_dtype"
                    )

    @torch.compiler.disable
    def watch(self, output: Any) -> Any:
        """Returns `output`, such that the modules hold the copies again during a backward pass through it."""
        if torch.is_grad_enabled():
            for each in (output,) if isinstance(output, Tensor) else tree_leaves(output):
                # An in-place edit of a view drops the view's own node.
                base = each._base if isinstance(each, Tensor) and each._base is not None else each
                # A hook on a copy's own node would be a cycle that the garbage collector cannot see.
                if isinstance(base, Tensor) and base.grad_fn and id(base) not in self._stamps:
                    base.grad_fn.register_prehook(self._begin_backward)
        return output

    def _drop_values(self) -> None:
        self._values, self._stamps = None, {}

    @torch.compiler.disable
    def _begin_backward(self, _: object) -> None:
        if (present := self._calls[0].copies) is not None:
            if present is not self:
                # Another call's copies serve as well.
                self._drop_values()
            return
        backward = ExitStack()
        # A loss that the user keeps must not keep the copies. Another pass through its graph casts again.
        backward.callback(self._drop_values)

        def finish() -> None:
            close()

        # Autograd drops its callbacks when a pass fails, and that closes the stack too.
        close = weakref.finalize(finish, backward.close)
        close.atexit = False
        Variable._execution_engine.queue_callback(finish)
        with torch.enable_grad():
            self.put_in(backward)


def _stamp(value: Tensor) -> tuple[int, int]:
    """Changes with an edit in place, and with an assignment to `data`."""
    part = value._local_tensor if isinstance(value, DTensor) else value
    has_address = type(part) is Tensor and torch._C._has_storage(part)
    return 0 if value.is_inference() else value._version, part.data_ptr() if has_address else 0


def _modules_with_copies(root: nn.Module) -> Iterator[nn.Module]:
    """All but the projections in blocks. A model's own code may multiply by any other weight, as by a tied one."""
    found = [(root, False)]
    for module, in_block in found:
        if not (in_block and isinstance(module, ShardedLinear)):
            yield module
        if module._modules:
            in_block = in_block or isinstance(module, Block)
            found += [(child, in_block) for child in module._modules.values() if child is not None]


def _cast(parameters: Iterable[Tensor], dtype: torch.dtype) -> dict[int, Tensor]:
    values, batches = {}, defaultdict(list)
    for each in parameters:
        is_small = type(each) is nn.Parameter and each.numel() <= _LARGEST_BATCHED
        # A batch would call a parameter's hooks also in a pass that gives it no gradient.
        if is_small and not (each._backward_hooks or each._post_accumulate_grad_hooks):
            batches[each.device, each.dtype, each.requires_grad].append(each)
        else:
            values[id(each)] = _standing_in(each.to(dtype), each)
    for batch in batches.values():
        values.update(zip(map(id, batch), map(_standing_in, _CastAll.apply(dtype, *batch), batch), strict=True))
    return values


def _standing_in(value: Tensor, parameter: Tensor) -> Tensor:
    """The copy gets the parameter's attributes, such as the one that says that its gradient is summed already."""
    if type(parameter) is nn.Parameter:
        value.__dict__.update(parameter.__dict__)
    return adopt(value)


class _CastAll(torch.autograd.Function):
    """Casts tensors of one dtype and device, in one launch each way."""

    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.dtype = tensors[0].dtype
        ctx.set_materialize_grads(False)
        values = [torch.empty_like(each, dtype=dtype) for each in tensors]
        torch._foreach_copy_(values, tensors)
        return tuple(values)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        # Autograd itself casts those that are left.
        dense = [each for each in grads if each is not None and not each.is_sparse]
        wide = dict(zip(map(id, dense), _CastAll.apply(ctx.dtype, *dense), strict=True)) if dense else {}
        return None, *(wide.get(id(each), each) for each in grads)
