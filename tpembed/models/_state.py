"""`ParallelState`: all that tpembed keeps on a model, and the checks that run before the model's calls."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from tpembed.distributed._gradient_exchange import GradientExchange
from tpembed.distributed._layout import Layout
from tpembed.distributed._ranks import Ranks
from tpembed.models import _adapters, _methods
from tpembed.models._dropout import seed_replicated_dropout
from tpembed.models._plan import ModelPlan
from tpembed.nn._base import ShardedModule
from tpembed.training._model_settings import check_models_agree
from tpembed.training._peer_checks import check_same_batch, unequal_copy


class ParallelState:
    """What `parallelize` leaves on a model. It is public only so that a pickled model can name it."""

    def __init__(self, layout: Layout, plan: ModelPlan | None = None, logits: str = "auto") -> None:
        # There is no plan for a model that was built by hand from tpembed's layers, and then given to a trainer.
        self.layout, self.plan, self.logits = layout, plan, logits
        # The configs of the adapters that have been dealt with.
        self.adapters: list[Any] = []
        self.compares_batches = False
        self.compares_weights_next_call = False
        self.exchange: GradientExchange | None = None
        self._guard: object = None

    @classmethod
    def of(cls, model: nn.Module) -> "ParallelState | None":
        return vars(model).get("_tpembed_state")

    @classmethod
    def for_trainer(cls, model: nn.Module, layout: Layout, compare_weights: bool = True) -> None:
        """Make the model check its batches, which a trainer's loaders supply, and at the first call its weights."""
        if layout.size == 1:
            return
        if (state := cls.of(model)) is None:
            state = cls(layout)
            state.compares_weights_next_call = compare_weights
            state._attach(model)
        state.compares_batches = True

    @staticmethod
    def method(module: nn.Module, name: str) -> Callable[..., Any]:
        """For unpickling: the method that `parallelize` sets on a module under this name."""
        return _methods.bound(module, name)

    def install(self, model: nn.Module) -> None:
        """Put this state, its hooks and its methods on a model whose plan has just been applied."""
        assert self.plan is not None
        self._attach(model)
        _methods.install(model, self.plan, self.layout)
        if self.layout.size > 1:
            self.exchange, self._guard = GradientExchange(model, self.layout), _adapters.library.guard()
            self.compares_weights_next_call = True
            for path in {"", self.plan.decoder or ""}:
                model.get_submodule(path).register_forward_hook(self.exchange.watch_outputs)
        self.replicate_the_rest(model)

    @torch.no_grad()
    def replicate_the_rest(self, model: nn.Module) -> None:
        """Move what is not sharded to the mesh's device, and give it the first TP rank's values."""
        self.adapters = list(_adapters.library.configs(model).values())
        if self.layout.mesh is None:
            return
        device, peers = self.layout.device(None), Ranks.tp_peers(self.layout)
        check_models_agree("the replicated part of the model", model, peers)
        tensors = (*model.parameters(), *model.buffers())
        plain = [each for each in tensors if type(each) in (nn.Parameter, torch.Tensor) and not each.is_meta]
        for tensor in plain:
            # A copy to overwrite, since the old memory may be a mapped file's, or another model's too.
            tensor.data = tensor.data.to(device, copy=peers.size > 1)
        peers.broadcast_in_buckets_(tensor.data for tensor in plain)
        self._include_new_modules(model)

    def __call__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """The model's forward pre-hook."""
        if self.plan is not None:
            for name, config in _adapters.library.configs(model).items():
                if not any(config is each for each in self.adapters):
                    _adapters.library.accept_late_adapter(name, model, self.plan, self.layout)
                    self._include_new_modules(model)
                    self.adapters = [*self.adapters, config]
        if self.compares_weights_next_call and not torch.compiler.is_compiling():
            self._check_first_call(model)
        # The host waits for the answer, which each step of `generate` should not have to.
        if self.compares_batches and (model.training or kwargs.get("labels") is not None):
            check_same_batch(args, kwargs, self.layout)

    def _attach(self, model: nn.Module) -> None:
        vars(model)["_tpembed_state"] = self
        model.register_forward_pre_hook(self, with_kwargs=True)

    def _check_first_call(self, model: nn.Module) -> None:
        """Check that replicated weights are equal. Earlier would miss modules that are added after `parallelize`."""
        if Ranks.tp_peers(self.layout).capturing():
            return
        if name := unequal_copy(model, self.layout):
            raise ValueError(
                f"{name} is replicated, but differs between ranks {dist.get_process_group_ranks(self.layout.group)}; "
                "give TP peers the same seed wherever they create or initialise a layer that is not sharded"
            )
        self._include_new_modules(model)
        self.compares_weights_next_call = False

    def _include_new_modules(self, model: nn.Module) -> None:
        if self.plan is not None:
            seed_replicated_dropout(model, self.plan, self.layout)
        for module in model.modules() if self.exchange is not None else ():
            if isinstance(module, ShardedModule) and module._layout.mesh is not None:
                module._exchange = self.exchange

    def __getstate__(self) -> dict[str, Any]:
        """Plain data for a pickle. On a mesh only copying works, and that keeps the objects."""
        if self.layout.mesh is not None:
            return vars(self)
        return {"plan": self.plan and asdict(self.plan), "logits": self.logits, "adapters": self.adapters}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "layout" not in state:
            plan = state["plan"] and ModelPlan(**state["plan"])
            state = vars(ParallelState(Layout(), plan, state["logits"])) | {"adapters": state["adapters"]}
        vars(self).update(state)


# A pickle names them by this.
ParallelState.__module__ = ParallelState.method.__module__ = "tpembed"
