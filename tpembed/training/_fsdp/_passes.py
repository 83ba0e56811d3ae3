"""The forward and backward passes of `data_parallel`, on FSDP2's private interface.

FSDP gathers and casts the weights, and `Averaging` reduces their gradients. FSDP's own reduction keeps unreduced
gradients where `zero_grad` cannot reach them, fixes their dtypes at the first call, and assumes that all replicas have
the same ones. One model's FSDP objects get the subclasses here; FSDP's classes stay as they are.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.autograd import Variable
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.distributed.tensor import DTensor

from tpembed.training._fsdp import _backward_inputs
from tpembed.training._fsdp._averaging import Averaging, Reduction
from tpembed.training._fsdp._buckets import Bucket, Slot
from tpembed.training._fsdp._parameters import HeldParameter, Inventory, outside_inference_mode


def take_over_gradients(
    model: nn.Module, blocks: Sequence[nn.Module], mesh: DeviceMesh, reduce_dtype: torch.dtype | None
) -> "Passes":
    """Call it after `fully_shard` on each of the blocks and on the model."""
    names = {module: name or "the model" for name, module in model.named_modules()}
    states = {module: _state_of(module) for module in (*reversed(blocks), model)}
    # A module with no parameters of its own has no group.
    buckets = {
        group: Bucket(names[module], [_Slot(each) for each in group.fsdp_params])
        for module, state in states.items()
        if (group := state._fsdp_param_group) is not None
    }
    passes = Passes(model, list(states.values()), buckets, Averaging(mesh, list(buckets.values()), reduce_dtype))
    everything = [held for group in buckets for held in group.fsdp_params]
    for held in everything:
        HeldParameter.take_over(held)
    for module, state in states.items():
        group = state._fsdp_param_group
        inventory = Inventory(model, module, [] if group is None else group.fsdp_params, everything)
        state.__class__, state.passes, state.inventory = _State, passes, inventory
        if group is not None:
            group.__class__, group.passes, group.inventory = (
                _RootGroup if module is model else _Group,
                passes,
                inventory,
            )
    model.register_forward_hook(passes.after_forward, always_call=True)
    _backward_inputs.models[passes] = None
    return passes


def averaged_modules(model: nn.Module) -> list[FSDPModule]:
    """The modules that `take_over_gradients` was given."""
    return [each for each in model.modules() if isinstance(each, FSDPModule) and isinstance(_state_of(each), _State)]


def syncs_gradients(module: FSDPModule) -> bool:
    group = _state_of(module)._fsdp_param_group
    return group is None or (group.reduce_grads and group.all_reduce_grads)


def _state_of(module: Any) -> Any:
    return module._get_fsdp_state()


@dataclass(frozen=True, eq=False)
class _Slot:
    held: Any

    @property
    def parameter(self) -> nn.Parameter:
        return self.held.sharded_param

    @property
    def dtype(self) -> torch.dtype:
        return self.held._sharded_param_data.dtype

    @property
    def gathered_shape(self) -> torch.Size:
        return self.held._orig_size

    @property
    def shard_shape(self) -> torch.Size:
        return self.held.sharded_size

    def wrap(self, shard: torch.Tensor) -> DTensor:
        return self.held.to_sharded_dtensor(shard)


class Passes:
    """Ends each of a model's forward and backward passes, also one that fails."""

    def __init__(self, model: nn.Module, states: list[Any], buckets: dict[Any, Bucket], averaging: Averaging) -> None:
        self._model, self._states, self.buckets, self.averaging = model, states, buckets, averaging
        self._root = _state_of(model)
        self._in_backward = self._accumulates = False
        self.reduction: Reduction | None = None
        weakref.finalize(self, torch.autograd.set_multithreading_enabled, torch.autograd.is_multithreading_enabled())

    def set_up(self) -> None:
        """FSDP takes the first module that is called for the root, which here is always the model."""
        for state in self._states:
            if state._fsdp_param_group is None or state._fsdp_param_group.is_sharded:
                self.check(state.inventory)
        FSDPState._lazy_init(self._root)

    def check(self, inventory: Inventory) -> None:
        try:
            inventory.check()
        except RuntimeError:
            self._reset_forward()
            raise

    def is_idle(self) -> bool:
        """Whether no pass has gathered the weights outside the blocks."""
        return self._root._training_state == TrainingState.IDLE

    @torch.compiler.disable(recursive=False)
    def run_gathered(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call the function as if it were the model's `forward`."""
        try:
            args, kwargs = self._root._pre_forward(self._model, args, kwargs)
            output = function(*args, **kwargs)
        except BaseException:
            self._reset_forward()
            if not self.is_idle():
                # Checkpointing ends a recomputation by raising, and the backward pass goes on.
                self._root._post_forward(self._model, args, None)
            raise
        return self._root._post_forward(self._model, args, output)

    def gathered_copies(self, inputs: Sequence[object]) -> list[torch.Tensor]:
        wanted = set(map(id, inputs))
        held = (each for group in self.buckets for each in group.fsdp_params if id(each.sharded_param) in wanted)
        copies = (getattr(each, "_unsharded_param", None) for each in held)
        return [each for each in copies if each is not None and each.requires_grad]

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        self._accumulates = True
        try:
            yield
        finally:
            self._accumulates = False

    def begin_backward(self) -> None:
        if self._in_backward:
            return
        self._in_backward = True
        # False under `autograd.grad`, which gives the parameters nothing, and which one replica may call alone.
        if self._accumulates or torch.autograd._is_checkpoint_valid():
            sync = all(group.reduce_grads and group.all_reduce_grads for group in self.buckets)
            # There are none in a second pass through one graph.
            ran = {bucket for group, bucket in self.buckets.items() if group._post_forward_indices}
            self.reduction = Reduction(self.averaging, sync, ran or set(self.buckets.values()), calls_hooks=sync)

        def finish() -> None:
            on_failure.detach()
            try:
                self._end_backward()
            except BaseException:
                self.reset()
                raise

        # Autograd drops its callbacks when a pass fails. The next call would be too late to clean up: until then,
        # `model.zero_grad()` would find the gathered parameters.
        on_failure = weakref.finalize(finish, self.reset)
        on_failure.atexit = False
        Variable._execution_engine.queue_callback(finish)

    def _end_backward(self) -> None:
        for group in self.buckets:
            # FSDP overlooks a layer's second call under reentrant checkpointing.
            if group.is_unsharded:
                group.post_backward()
                group._training_state = TrainingState.IDLE
        if self.reduction is not None:
            self.reduction.finish()
        self.reduction, self._in_backward = None, False

    @torch.compiler.disable
    def after_forward(self, model: nn.Module, *_: object) -> None:
        root = self._root
        if root._state_ctx.iter_forward_root is None:
            if self.averaging.shards and root._is_root and root._training_state == TrainingState.IDLE:
                self.averaging.shards.check("end a forward pass")
        elif root._state_ctx.iter_forward_root is root:
            # FSDP's own hook has not run, so the pass has raised.
            self._reset_forward()

    def _reset_forward(self) -> None:
        """A recomputation is part of a backward pass, which cleans up by itself if it fails."""
        if torch._C._current_graph_task_id() == -1:
            self.reset()

    def reset(self) -> None:
        """Put the sharded parameters back, and forget the failed pass. FSDP can do this itself only from torch 2.13."""
        if self.reduction is not None:
            self.reduction.abandon()
        self.reduction, self._in_backward = None, False
        for state in self._states:
            state._training_state = TrainingState.IDLE
            # FSDP sets a state up at its first call.
            if state._is_root is None:
                continue
            state._state_ctx.iter_forward_root, state._state_ctx.post_backward_final_callback_queued = None, False
            state._comm_ctx.post_forward_order.clear()
            if (group := state._fsdp_param_group) is not None:
                group._training_state = TrainingState.IDLE
                group.finalize_backward()
                group.reshard()
                group.take_gradients()


class _State(FSDPState):
    passes: Passes
    inventory: Inventory

    def _lazy_init(self) -> None:
        """FSDP calls this before each forward pass of the module."""
        if self._is_root is None:
            self.passes.set_up()
        elif self._fsdp_param_group is None:
            self.passes.check(self.inventory)

    def _register_root_post_backward_final_callback(self) -> None:
        super()._register_root_post_backward_final_callback()
        # Even if FSDP's callback was queued already: models within one FSDP root share that.
        self.passes.begin_backward()


class _Group(FSDPParamGroup):
    passes: Passes
    inventory: Inventory

    def lazy_init(self) -> None:
        with outside_inference_mode():
            super().lazy_init()

    def unshard(self, async_op: bool = False) -> None:
        # Autograd's own thread for a GPU would reset a failed pass only after the caller has gone on with the next.
        torch.autograd.set_multithreading_enabled(False)
        if self._all_gather_result is None and not self.is_unsharded:
            self.passes.check(self.inventory)
            if shards := self.passes.averaging.shards:
                shards.check(f"gather {self.passes.buckets[self].name}", self._training_state)
        super().unshard(async_op)

    def wait_for_unshard(self) -> None:
        with outside_inference_mode():
            super().wait_for_unshard()

    @torch.compiler.disable
    def post_backward(self, *unused: Any) -> None:
        if self.gradient_divide_factor is not None or self._all_reduce_hook is not None:
            raise NotImplementedError(
                "data_parallel takes neither set_gradient_divide_factor nor set_all_reduce_hook; "
                "scale the loss, or call fully_shard yourself"
            )
        self._training_state = TrainingState.POST_BACKWARD
        gradients = self.take_gradients()
        if self.reshard_after_backward:
            self.reshard()
        if self.passes.reduction is not None:
            self.passes.reduction.add(self.passes.buckets[self], gradients)

    def take_gradients(self) -> dict[Slot, torch.Tensor]:
        gradients = {}
        for slot, held in zip(self.passes.buckets[self].slots, self.fsdp_params, strict=True):
            if hasattr(held, "_unsharded_param") and held.unsharded_param.grad is not None:
                gradients[slot] = held.unsharded_grad_data
                held.unsharded_param.grad = None
        return gradients


class _RootGroup(_Group):
    def _register_post_backward_hook(self, args: Any, kwargs: Any) -> Any:
        """Stay gathered until the backward pass ends, since it may go on into the embedding that made an input."""
        return args, kwargs
