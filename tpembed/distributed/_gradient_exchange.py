"""Keeping a model's replicated weights bit-equal across the TP ranks.

Each rank computes the whole gradient of a replicated weight, but nondeterministic kernels can change its last bits, and
the copies would then drift apart. So at the end of a backward pass, all ranks take the first one's gradients.
"""

import weakref
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.autograd import Variable
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves

from tpembed.distributed._collectives import broadcast
from tpembed.distributed._layout import Layout, local, tp_shards
from tpembed.distributed._ranks import Ranks
from tpembed.distributed.agreement._output_gradients import OutputGradients


class GradientExchange:
    """Broadcasts a model's replicated gradients in buckets, after any backward pass through a watched tensor.

    It looks for the parameters each time, so it needs no hook on them, and finds those that FSDP, a cast or the user
    has put in since.
    """

    def __init__(self, model: nn.Module, layout: Layout) -> None:
        # Weakly, since the layers refer to this, and a layer that is kept must not keep the whole model.
        self._model, self._layout = weakref.ref(model), layout
        #: Cleared by a training engine that takes the gradients away during the backward pass, and broadcasts them.
        self.enabled = True
        self._output_gradients = OutputGradients(layout)
        #: Set during a call of the model, whose decoder's outputs the user does not get.
        self.is_within_model = False
        self._queued: weakref.ref[Any] | None = None
        with torch.inference_mode(False):
            self._signal = torch.empty(0, device=layout.device(None), requires_grad=True)
        # Weakly too: Python cannot collect a cycle through a tensor's hooks.
        self._signal.register_hook(partial(_call_weakly, weakref.WeakMethod(self._queue)))

    def __deepcopy__(self, memo: dict[int, Any]) -> "GradientExchange":
        """The layers refer to this, so copying a part of the model must give an exchange for that part alone."""
        outermost = next((memo[id(module)] for module in self._modules() if id(module) in memo), None)
        return self if outermost is None else GradientExchange(outermost, self._layout)

    def __reduce__(self) -> Any:
        """Refused, with the layout's message."""
        return self._layout.__reduce__()

    def watch(self, out: torch.Tensor) -> torch.Tensor:
        """Returns `out`, such that a backward pass through it ends with the exchange."""
        if not (self.enabled and out.requires_grad):
            return out
        if torch.compiler.is_compiling():
            # A compiled backward pass runs no Python, but autograd still calls the hook of this empty input.
            return out + self._signal.sum().to(out.dtype)
        if out.grad_fn is not None:
            out.grad_fn.register_prehook(self._queue)
        return out

    def watch_outputs(self, module: nn.Module, args: object, output: object) -> None:
        """A forward hook for the model and its decoder, for a backward pass that reaches none of tpembed's layers."""
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            if self._model() is None:
                # The user has kept only the decoder.
                self._model = weakref.ref(module)
            outputs = [self.watch(leaf) for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor)]
            if module is self._model() or not self.is_within_model:
                self._output_gradients.watch(outputs)
                self.is_within_model = False

    def _precede_early_steps(self, parameters: list[nn.Parameter]) -> None:
        """An optimizer that steps inside the backward pass cannot wait for its end, so its gradients go one by one."""
        for parameter in parameters:
            hooks = parameter._post_accumulate_grad_hooks
            if hooks and self._broadcast_now not in hooks.values():
                others = dict(hooks)
                hooks.clear()
                parameter.register_post_accumulate_grad_hook(self._broadcast_now)
                hooks.update(others)

    def _queue(self, _: object) -> None:
        # Autograd drops its callbacks when a backward pass ends or fails. Reentrant checkpointing nests passes, and
        # the outermost one's callback serves them all.
        if self._queued is not None and self._queued() is not None:
            return
        self._precede_early_steps(parameters := self._parameters())
        # False under `autograd.grad`, whose results never reach `.grad`.
        accumulates = torch.autograd._is_checkpoint_valid()
        handles = [] if accumulates else [torch.Tensor.register_hook(each, self._first_ranks) for each in parameters]

        def finish() -> None:
            self._queued = None
            for handle in handles:
                handle.remove()
            # Queued again to come after FSDP's callback, which waits for the replicas' averages.
            Variable._execution_engine.queue_callback(self._broadcast_all)

        self._queued = weakref.ref(finish)
        Variable._execution_engine.queue_callback(finish)

    @torch.no_grad()
    def _broadcast_all(self) -> None:
        # Again, since FSDP shows its own parameters only now.
        self._precede_early_steps(parameters := self._parameters())
        gradients = [_dense(each.grad) for each in parameters if each.grad is not None]
        Ranks.tp_peers(self._layout).broadcast_in_buckets_(gradients)

    def _broadcast_now(self, parameter: Any) -> None:
        if self.enabled and parameter.grad is not None:
            Ranks.tp_peers(self._layout).broadcast_(_dense(parameter.grad))

    def _first_ranks(self, grad: torch.Tensor) -> torch.Tensor:
        return broadcast(_dense(grad), self._layout) if type(grad) is torch.Tensor else grad

    def _modules(self) -> list[nn.Module]:
        """As `modules()`, with repeats, in a fraction of its time. A parent comes before its children."""
        modules = [] if (model := self._model()) is None else [model]
        for each in modules:
            modules += [child for child in each._modules.values() if child is not None]
        return modules

    def _parameters(self) -> list[nn.Parameter]:
        found = (each for module in self._modules() for each in module._parameters.values() if each is not None)
        return list({id(each): each for each in found if self._is_replicated(each) and each.requires_grad}.values())

    def _is_replicated(self, parameter: nn.Parameter) -> bool:
        # Asking a mesh for its size takes several times as long.
        if isinstance(parameter, DTensor) and parameter._spec.mesh is self._layout.mesh:
            return parameter._spec.placements[0].is_replicate()
        return tp_shards(parameter) == 1


def _call_weakly(reference: Any, grad: torch.Tensor) -> None:
    if method := reference():
        method(grad)


def _dense(grad: torch.Tensor) -> torch.Tensor:
    if grad.is_sparse:
        raise NotImplementedError("sparse gradients of replicated parameters cannot be combined over TP ranks")
    return local(grad.detach())
