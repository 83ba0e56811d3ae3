"""`ParallelState`: all that tpembed keeps on a model, and the checks that run before the model's calls."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
from torch import nn

from tpembed.checkpoint._engine import engine_of
from tpembed.distributed._gradient_exchange import GradientExchange
from tpembed.distributed._layout import Layout, layers_weights
from tpembed.distributed._optimizer_steps import WatchedModel
from tpembed.distributed._random import SharedDraws
from tpembed.distributed._ranks import Ranks
from tpembed.distributed.agreement._arrival import await_group
from tpembed.distributed.agreement._batches import Calls, check_same_batch
from tpembed.distributed.agreement._history import BatchHistory
from tpembed.distributed.agreement._weights import check_copies_equal
from tpembed.distributed.tensor._sharded_tensor import adopt_parameters
from tpembed.models import _adapters, _decoder, _methods
from tpembed.models._dropout import seed_replicated_dropout
from tpembed.models._plan import LayerPlan, ModelPlan
from tpembed.nn._base import ShardedModule
from tpembed.nn._block import agree_on_ways
from tpembed.nn._replicated import guard_plain_linears
from tpembed.training._model_settings import check_models_agree


class ParallelState:
    """What `parallelize` leaves on a model. It is public only so that a pickled model can name it."""

    def __init__(self, layout: Layout, plan: ModelPlan | None = None, logits: str = "auto") -> None:
        # There is no plan for a model that was built by hand from tpembed's layers, and then given to a trainer.
        self.layout, self.plan, self.logits = layout, plan, logits
        # The configs of the adapters that have been dealt with.
        self.adapters: list[Any] = []
        #: Whether every batch is compared between the TP ranks, and not only a few.
        self.compares_batches = False
        self.compares_weights = False
        self._calls = Calls()
        self.history = BatchHistory(layout) if layout.size > 1 else None
        # Whether some TP rank has hooks or changes in a block that another lacks.
        self._blocks_differ = False
        # The model's children when it was last looked over, by id.
        self._children: list[int] | None = None
        self.exchange: GradientExchange | None = None
        self._draws: SharedDraws | None = None
        self._guards: list[object] = [_adapters.library.guard()]
        #: Why the decoder's layers are not fused, if they are not.
        self.unfused: str | None = None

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
            state.compares_weights = compare_weights
            state._attach(model)
        state.compares_batches = True
        if (engine := engine_of(model)) is not None:
            _decoder.split_alike(model, Ranks.replicas(engine.mesh))

    @staticmethod
    def method(module: nn.Module, name: str) -> Callable[..., Any]:
        """For unpickling: the method that `parallelize` sets on a module under this name."""
        return _methods.bound(module, name)

    def install(self, model: nn.Module, replicas: Ranks) -> None:
        """Put this state, its hooks and its methods on a model whose plan has just been applied."""
        assert self.plan is not None
        self._attach(model)
        _methods.install(model, self.plan, self.layout)
        if self.layout.size > 1:
            self.exchange, self.compares_weights = GradientExchange(model, self.layout), True
            for path in {"", self.plan.decoder or ""}:
                model.get_submodule(path).register_forward_hook(self.exchange.watch_outputs)
            self._draws = SharedDraws(self.layout)
            model.register_forward_hook(self._draws.leave, always_call=True)
        if self.layout.size > 1 or replicas.size > 1:
            self._guards.append(WatchedModel(model, self.layout, replicas))
        self.replicate_the_rest(model)

    @torch.no_grad()
    def replicate_the_rest(self, model: nn.Module) -> None:
        """Move what is not sharded to the mesh's device, and give it the first TP rank's values."""
        self.adapters = list(_adapters.library.configs(model).values())
        if self.layout.mesh is None:
            self._include_new_modules(model)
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
                    _adapters.library.accept_late_adapter(name, model, self.layout)
                    self._include_new_modules(model)
                    self.adapters = [*self.adapters, config]
        if not torch.compiler.is_compiling() and self._children != list(map(id, model._modules.values())):
            self._look_over(model)
        if self.history is None:
            return
        if self.exchange is not None and not torch.compiler.is_compiling():
            self.exchange.is_within_model = torch.is_grad_enabled()
        always = self._compares_every_call(model, kwargs)
        # In compiled code, the embedding makes the occasional check.
        is_due = self.plan is not None and not torch.compiler.is_compiling() and self._calls.next_is_due()
        if is_due and not Ranks.tp_peers(self.layout).capturing():
            self._compare_weights(model, in_full=False)
        trains = model.training and torch.is_grad_enabled()
        if always or is_due:
            check_same_batch((args, kwargs), self.layout, trains)
        elif torch.is_grad_enabled() and self.plan is not None and not torch.compiler.is_compiling():
            self.history.record((args, kwargs))
        if is_due or self._blocks_differ:
            self._blocks_differ = agree_on_ways(model, self.layout)
        # Generation has shared the random states already.
        may_draw = not (torch.compiler.is_compiling() or _is_generating(model, kwargs))
        if self._draws is not None and may_draw and not Ranks.tp_peers(self.layout).capturing():
            self._draws.enter(is_due and not torch._C._len_torch_dispatch_stack())

    def _compares_every_call(self, model: nn.Module, kwargs: dict[str, Any]) -> bool:
        """The host waits for the answer, which a training loop and each step of generation should not have to."""
        if self.compares_batches and (model.training or kwargs.get("labels") is not None):
            return True
        if torch.is_grad_enabled() or torch.compiler.is_compiling():
            return False
        # An evaluation's results are used at once, so a later check would come too late.
        return self.plan is not None and not _is_generating(model, kwargs)

    def _compare_weights(self, model: nn.Module, in_full: bool) -> None:
        # The two modes run different collectives.
        await_group(
            self.layout.group,
            f"calling a sharded model in {'training' if model.training else 'eval'} mode",
            "call it on all of them, after the same train() or eval(), and print or write the result on one",
        )
        if self.history is not None and not torch._C._len_torch_dispatch_stack():
            self.history.check()
        check_copies_equal(dict(layers_weights(model)), self.layout, in_full)

    def _attach(self, model: nn.Module) -> None:
        vars(model)["_tpembed_state"] = self
        model.register_forward_pre_hook(self, with_kwargs=True)

    def _look_over(self, model: nn.Module) -> None:
        """At the first call, and when the model gets another child. Earlier would miss layers that the user adds."""
        if Ranks.tp_peers(self.layout).capturing():
            return
        if self.compares_weights:
            self._compare_weights(model, in_full=True)
        self._include_new_modules(model)
        self._children = list(map(id, model._modules.values()))

    def _include_new_modules(self, model: nn.Module) -> None:
        if self.plan is not None:
            _adapters.library.fit(model, self.layout)
            seed_replicated_dropout(model, self.plan, self.layout)
            guard_plain_linears(model)
            adopt_parameters(model)
            if self.plan.layer is not None and self.plan.decoder is not None:
                decoder = model.get_submodule(self.plan.decoder)
                if _decoder.family_of_layers(decoder) is None:
                    self.unfused = _decoder.fuse(decoder, self.plan)
                elif self.unfused is None:
                    _decoder.fuse_new_parts(decoder)
        for module in model.modules() if self.exchange is not None else ():
            if isinstance(module, ShardedModule) and module._layout.mesh is not None:
                module._exchange = self.exchange

    def __getstate__(self) -> dict[str, Any]:
        """Plain data for a pickle. On a mesh only copying works, and that keeps the objects."""
        if self.layout.mesh is not None:
            return {"layout": self.layout, **vars(self)}
        return {"plan": self.plan and asdict(self.plan), "logits": self.logits, "adapters": self.adapters}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "layout" not in state:
            if plan := state["plan"]:
                plan = ModelPlan(**plan | {"layer": plan["layer"] and LayerPlan(**plan["layer"])})
            state = vars(ParallelState(Layout(), plan, state["logits"])) | {"adapters": state["adapters"]}
        vars(self).update(state)


def _is_generating(model: nn.Module, kwargs: dict[str, Any]) -> bool:
    """Within `generate`, or within continuous batching, which passes a paged `cache`."""
    return "_tpembed_generating" in vars(model) or kwargs.get("cache") is not None


# A pickle names them by this.
ParallelState.__module__ = ParallelState.method.__module__ = "tpembed"
