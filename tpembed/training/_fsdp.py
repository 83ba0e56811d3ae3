"""All that `data_parallel` uses of FSDP2 beyond its documented interface.

FSDP gathers and casts the weights, and `Averaging` reduces their gradients. FSDP's own reduction keeps unreduced
gradients where `zero_grad` cannot reach them, fixes their dtypes at the first call, and assumes that all replicas have
the same ones. One model's FSDP objects get the subclasses here; FSDP's classes stay as they are.
"""

import weakref
from collections.abc import Iterator, Sequence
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

from tpembed.training._averaging import Averaging, Bucket, Reduction, Slot


def take_over_gradients(
    model: nn.Module, blocks: Sequence[nn.Module], mesh: DeviceMesh, reduce_dtype: torch.dtype | None
) -> None:
    """Call it after `fully_shard` on each of the blocks and on the model."""
    names = {module: name or "the model" for name, module in model.named_modules()}
    states = {module: _state_of(module) for module in (*reversed(blocks), model)}
    # A module with no parameters of its own has no group.
    buckets = {
        group: Bucket(names[module], [_Slot(each) for each in group.fsdp_params])
        for module, state in states.items()
        if (group := state._fsdp_param_group) is not None
    }
    passes = _Passes(list(states.values()), buckets, Averaging(mesh, list(buckets.values()), reduce_dtype))
    for state in states.values():
        state.__class__, state.passes = _State, passes
    for group in buckets:
        group.__class__, group.passes = _Group, passes
    model.register_forward_hook(passes.after_forward, always_call=True)


def averaged_modules(model: nn.Module) -> list[FSDPModule]:
    """The modules that `take_over_gradients` was given."""
    return [each for each in model.modules() if isinstance(each, FSDPModule) and isinstance(_state_of(each), _State)]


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


class _Passes:
    """Ends each of a model's forward and backward passes, also one that fails."""

    def __init__(self, states: list[Any], buckets: dict[Any, Bucket], averaging: Averaging) -> None:
        self._states, self.buckets, self.averaging = states, buckets, averaging
        self._in_backward = False
        self.reduction: Reduction | None = None
        weakref.finalize(self, torch.autograd.set_multithreading_enabled, torch.autograd.is_multithreading_enabled())

    def begin_backward(self) -> None:
        # Layers that are called without the model each report the start of the pass.
        if self._in_backward:
            return
        self._in_backward = True
        # False under `autograd.grad`, which gives the parameters nothing, and which one replica may call alone.
        if torch.autograd._is_checkpoint_valid():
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
        root = _state_of(model)
        if root._state_ctx.iter_forward_root is None:
            if self.averaging.shards and root._is_root and root._training_state == TrainingState.IDLE:
                self.averaging.shards.check("end a forward pass")
        elif torch._C._current_graph_task_id() == -1 and root._state_ctx.iter_forward_root is root:
            # FSDP's own hook has not run, so the pass has raised.
            self.reset()

    def reset(self) -> None:
        """Put the sharded parameters back, and forget the failed pass. FSDP can do this itself only from torch 2.13."""
        if self.reduction is not None:
            self.reduction.abandon()
        self.reduction, self._in_backward = None, False
        for state in self._states:
            # FSDP sets a state up at its first call.
            if state._is_root is None:
                continue
            state._training_state = TrainingState.IDLE
            state._state_ctx.iter_forward_root, state._state_ctx.post_backward_final_callback_queued = None, False
            state._comm_ctx.post_forward_order.clear()
            if (group := state._fsdp_param_group) is not None:
                group._training_state = TrainingState.IDLE
                group.finalize_backward()
                group.reshard()
                group.take_gradients()


class _State(FSDPState):
    passes: _Passes

    def _register_root_post_backward_final_callback(self) -> None:
        if not self._state_ctx.post_backward_final_callback_queued:
            super()._register_root_post_backward_final_callback()
            self.passes.begin_backward()


class _Group(FSDPParamGroup):
    passes: _Passes

    def lazy_init(self) -> None:
        with _outside_inference_mode():
            super().lazy_init()

    def unshard(self, async_op: bool = False) -> None:
        # Autograd's own thread for a GPU would reset a failed pass only after the caller has gone on with the next.
        torch.autograd.set_multithreading_enabled(False)
        if (shards := self.passes.averaging.shards) and self._all_gather_result is None and not self.is_unsharded:
            shards.check(f"gather {self.passes.buckets[self].name}", self._training_state)
        super().unshard(async_op)

    def wait_for_unshard(self) -> None:
        with _outside_inference_mode():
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


@contextmanager
def _outside_inference_mode() -> Iterator[None]:
    """FSDP keeps the tensors that it allocates in its first call, for training too."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():
            yield
    else:
        yield
