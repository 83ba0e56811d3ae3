"""Every private name of TRL that the trainers override or use.

TRL's methods gather, seed, load models and reach the head through functions that their modules import, which no
subclass can override. So those methods run here with other globals. TRL's own classes and modules stay as they are.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import datasets
import torch
from torch import nn
from trl.extras.profiling import profiling_decorator

from tpembed.distributed._mesh import data_rank
from tpembed.integrations.accelerate._mesh import mesh_from_config, mesh_of
from tpembed.integrations.accelerate._metrics import real_samples
from tpembed.integrations.transformers._evaluation import RealSamplesLoss
from tpembed.integrations.transformers._subclasses import _beyond, _check_data
from tpembed.integrations.trl import _models, _ranks, _settings
from tpembed.models._scope import attributes

# The classes here are mixed with TRL's, whose attributes a type checker cannot see from here.
_TRLTrainer: Any = object


class Sharded(_TRLTrainer):
    # The evaluation and the number of its batch that `prediction_step` last saw.
    _last_step: object = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(super().__init__).bind(*args, **kwargs).arguments
        _settings.check_options(type(self).__name__, given)
        teachers = given.get("teacher_model")
        named = [
            given["model"],
            given.get("ref_model"),
            *(teachers.values() if isinstance(teachers, dict) else [teachers]),
        ]
        models = [each for each in named if isinstance(each, nn.Module)]
        mesh = next((each for each in map(mesh_of, models) if each is not None), None)
        if mesh is None:
            device = {"device_type": "cpu"} if getattr(given.get("args"), "use_cpu", False) else {}
            mesh = mesh_from_config(getattr(given.get("args"), "parallelism_config", None), **device)
        self._mesh = mesh
        for model in models:
            _models.put_on_mesh(model, mesh)
        self._rebound(super().__init__)(*args, **kwargs)

    def _replacements(self) -> dict[str, Any]:
        """By their names in TRL's modules."""
        return {
            "add_fused_lm_head": _models.add_statistics,
            "create_model_from_path": partial(_models.load, self._mesh, self),
            "gather": lambda tensor: self.accelerator.gather(tensor),
            "gather_object": partial(_ranks.gather_lists, self._mesh),
            "global_then_local_main_first": partial(_ranks.first_ranks_first, self._mesh),
            "hash_module": _ranks.fingerprint,
            "set_seed": partial(_ranks.set_seed, self._mesh),
        }

    def _rebound(self, method: Any) -> Callable[..., Any]:
        """One of TRL's methods, without its decorators, that sees `_replacements` among its globals."""
        function = inspect.unwrap(method.__func__)
        if not function.__module__.startswith("trl.trainer."):
            raise TypeError(
                f"{function.__qualname__} comes between tpembed's trainer and TRL's; put its class before tpembed's "
                "among the bases"
            )
        names = {**function.__globals__, **self._replacements()}
        copy = FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
        copy.__kwdefaults__ = function.__kwdefaults__
        return MethodType(copy, self)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """`RealSamplesLoss` repeats a step on the samples that are not padding. TRL must not log that twice."""
        step = vars(self).get("prediction_step")
        if isinstance(step, RealSamplesLoss):
            if self._last_step == (step, step.calls):
                with attributes(self, _metrics=defaultdict(lambda: defaultdict(list))):
                    return self._repeat_step(super().prediction_step, model, inputs, *args, **kwargs)
            self._last_step = step, step.calls
        result = super().prediction_step(model, inputs, *args, **kwargs)
        self._last_loss = result[0]
        return result

    def _repeat_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return step(*args, **kwargs)


class _Tokenizing(Sharded):
    def _prepare_dataset(self, *args: Any, **kwargs: Any) -> Any:
        return self._rebound(super()._prepare_dataset)(*args, **kwargs)


class Supervised(_Tokenizing):
    def _replacements(self) -> dict[str, Any]:
        def add_statistics(*args: Any, **kwargs: Any) -> None:
            _models.add_statistics(*args, **kwargs, summed=self.args.loss_type == "nll")

        return {**super()._replacements(), "add_fused_lm_head": add_statistics}


class Preference(_Tokenizing):
    def _precompute_ref_logps(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        # The main process writes a file for all to read. For a dataset in memory, each process names one of its own.
        is_shared = datasets.is_caching_enabled() and getattr(dataset, "cache_files", None)
        with nullcontext() if is_shared else attributes(self, accelerator=_ranks.MainEverywhere(self.accelerator)):
            return super()._precompute_ref_logps(dataset, *args, **kwargs)


class Paired(Preference):
    def _repeat_step(self, step: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """A batch has all chosen rows and then all rejected ones, which `RealSamplesLoss` cannot cut."""
        counts = real_samples(self.accelerator.gradient_state, self.accelerator.num_processes)
        pairs, count = len(inputs["input_ids"]) // 2, max(filter(None, counts))

        def cut(value: Any) -> Any:
            if not isinstance(value, torch.Tensor) or value.shape[:1] not in ((pairs,), (2 * pairs,)):
                return value
            return value.unflatten(0, (-1, pairs))[:, :count].flatten(0, 1)

        return step(model, {name: cut(value) for name, value in inputs.items()}, *args, **kwargs)


class _Sampling(Sharded):
    def _generate_and_score_completions(self, *args: Any, **kwargs: Any) -> Any:
        return self._rebound(super()._generate_and_score_completions)(*args, **kwargs)

    def _repeat_step(self, *args: Any, **kwargs: Any) -> Any:
        """A repeat would sample other completions, and a part of a batch may not hold whole groups."""
        return self._last_loss, None, None


class Rewarded(_Sampling):
    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        replicas = self.accelerator.num_processes
        _settings.fit_generation_batch(self.args, replicas)
        if self.args.eval_strategy != "no":
            _settings.check_evaluation_batch(self.args, replicas)
        # `Trainer`'s check of a subclass's samplers is satisfied by the method below, so repeat it for a user's own.
        if (peers := self._mesh["tp"].size()) > 1:
            ours = next(kind for kind in type(self).__mro__ if kind.__module__ == __package__)
            _check_data(_beyond(type(self), ours), [], peers)

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        _settings.check_evaluation_batch(self.args, data_rank(self._mesh)[1])
        return super().get_eval_dataloader(*args, **kwargs)

    @profiling_decorator
    def _calculate_rewards(self, *args: Any, **kwargs: Any) -> Any:
        return self._rebound(super()._calculate_rewards)(*args, **kwargs)


class Distilling(_Sampling):
    def _replacements(self) -> dict[str, Any]:
        def divergence(*args: Any, **kwargs: Any) -> Any:
            with self.accelerator.autocast():
                return self._divergence.loss(*args, **kwargs)

        return {**super()._replacements(), "_chunked_divergence_loss": divergence}

    def _compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        with attributes(self, _divergence=_models.Divergence()):
            return self._rebound(super()._compute_loss)(*args, **kwargs)

    def _get_last_hidden_state(
        self, model: Any, input_ids: torch.Tensor, attention_mask: torch.Tensor, logits_to_keep: int, **more: Any
    ) -> Any:
        with self.accelerator.autocast():
            inputs = {"input_ids": input_ids, "attention_mask": attention_mask, **more}
            return self._divergence.hidden_states(model, logits_to_keep, **inputs)
