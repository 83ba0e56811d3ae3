"""Keeping a model's replicated weights bit-equal across the TP ranks.

Each rank computes the whole gradient of a replicated weight, but nondeterministic kernels can change its last bits, and
the copies would then drift apart. So at the end of a backward pass, all ranks take the first one's gradients.
"""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.autograd import Variable

from tpembed.distributed._collectives import broadcast
from tpembed.distributed._layout import Layout, local, tp_shards
from tpembed.distributed._ranks import Ranks


class GradientExchange:
    """Broadcasts a model's replicated gradients in buckets, after any backward pass through a watched tensor.

    It looks for the parameters each time, so it needs no hook on them, and finds those that FSDP, a cast or the user
    has put in since.
    """

    def __init__(self, model: nn.Module, layout: Layout) -> None:
        self._model, self._layout = model, layout
        #: Cleared by a training engine that takes the gradients away during the backward pass, and broadcasts them.
        self.enabled = True
        self._queued: weakref.ref[Any] | None = None
        with torch.inference_mode(False):
            self._signal = torch.empty(0, device=layout.device(None), requires_grad=True)
        self._signal.register_hook(_Trigger(self, holds=False))

    def __deepcopy__(self, memo: dict[int, Any]) -> "GradientExchange":
        """The layers refer to this, so copying a part of the model must give an exchange for that part alone."""
        outermost = next((memo[id(module)] for module in self._model.modules() if id(module) in memo), None)
        return self if outermost is None else GradientExchange(outermost, self._layout)

    def watch(self, out: torch.Tensor) -> torch.Tensor:
        """Returns `out`, such that a backward pass through it ends with the exchange."""
        if not (self.enabled and out.requires_grad):
            return out
        if torch.compiler.is_compiling():
            # A compiled backward pass runs no Python, but autograd still calls the hook of this empty input.
            return out + self._signal.sum().to(out.dtype)
        if out.grad_fn is not None:
            out.grad_fn.register_prehook(_Trigger(self, holds=True))
        return out

    def precede_early_steps(self) -> None:
        """An optimizer that steps inside the backward pass cannot wait for its end, so its gradients go one by one."""
        for parameter in self._parameters() if self.enabled else ():
            hooks = parameter._post_accumulate_grad_hooks
            if hooks and self._broadcast_now not in hooks.values():
                others = dict(hooks)
                hooks.clear()
                parameter.register_post_accumulate_grad_hook(self._broadcast_now)
                hooks.update(others)

    def _queue(self) -> None:
        # Autograd drops its callbacks when a backward pass ends or fails. Reentrant checkpointing nests passes, and
        # the outermost one's callback serves them all.
        if self._queued is not None and self._queued() is not None:
            return
        # False under `autograd.grad`, whose results never reach `.grad`.
        accumulates = torch.autograd._is_checkpoint_valid()
        handles = [] if accumulates else [each.register_hook(self._first_ranks) for each in self._parameters()]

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
        gradients = [_dense(each.grad) for each in self._parameters() if each.grad is not None]
        Ranks.tp_peers(self._layout).broadcast_in_buckets_(gradients)

    def _broadcast_now(self, parameter: Any) -> None:
        if self.enabled and parameter.grad is not None:
            Ranks.tp_peers(self._layout).broadcast_(_dense(parameter.grad))

    def _first_ranks(self, grad: torch.Tensor) -> torch.Tensor:
        return broadcast(_dense(grad), self._layout) if type(grad) is torch.Tensor else grad

    def _parameters(self) -> list[nn.Parameter]:
        found = _all_parameters(self._model)
        return list({id(each): each for each in found if each.requires_grad and tp_shards(each) == 1}.values())


class _Trigger:
    """An autograd hook that queues the exchange.

    It `holds` the exchange at most until it has run, since Python cannot collect a cycle through autograd's graph.
    """

    def __init__(self, exchange: GradientExchange, holds: bool) -> None:
        self._exchange, self._held = weakref.ref(exchange), exchange if holds else None

    def __call__(self, grad: object) -> None:
        if exchange := self._exchange():
            exchange._queue()
        self._held = None


def _all_parameters(module: nn.Module) -> Iterator[nn.Parameter]:
    """As `module.parameters()`, with repeats, in a fraction of its time."""
    modules = [module]
    for each in modules:
        modules += [child for child in each._modules.values() if child is not None]
        yield from (parameter for parameter in each._parameters.values() if parameter is not None)


def _dense(grad: torch.Tensor) -> torch.Tensor:
    if grad.is_sparse:
        raise NotImplementedError("sparse gradients of replicated parameters cannot be combined over TP ranks")
    return local(grad.detach())
