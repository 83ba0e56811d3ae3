"""Adding an adapter to a model that is already sharded.

Every way to add one, whether `get_peft_model`, `add_adapter` or `load_adapter`, ends in `inject_adapter` of PEFT's
`LoraModel`. So the one that holds a parallelized model gets a further base class, which wraps that method.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.modules.module import register_module_module_registration_hook

from tpembed.distributed._ranks import Ranks
from tpembed.distributed.agreement._arrival import await_peers
from tpembed.distributed.agreement._settings import ranks_agree
from tpembed.integrations.peft import _layers
from tpembed.integrations.peft._lora import LoraProjection, ShardedLora
from tpembed.integrations.peft._mixin import PeftMixin
from tpembed.integrations.peft._vocabulary import LoraEmbedding, LoraHead
from tpembed.models._configs import config_settings
from tpembed.models._scope import attributes
from tpembed.models._state import ParallelState
from tpembed.nn import VocabParallelEmbedding, VocabParallelLMHead
from tpembed.nn._base import ShardedModule


class ShardedTuner(PeftMixin):
    peft_config: dict[str, Any]

    def inject_adapter(self, model: nn.Module, adapter_name: str, *args: Any, **options: Any) -> None:
        """Call it on every rank. All start from the first TP rank's adapter, and a refusal changes nothing."""
        state: Any = ParallelState.of(model)
        config, layout = self.peft_config[adapter_name], state.layout
        try:
            await_peers(layout, "adding an adapter")
            with ranks_agree("the new adapter", Ranks.tp_peers(layout)) as settings:
                _check(model, state, config, options)
                settings.update(config_settings(None, {adapter_name: config}))
            with undone_on_error(model):
                with _open_to_peft(model):
                    super().inject_adapter(model, adapter_name, *args, **options)  # type: ignore[misc]
                _layers.check_sharded(model, self.peft_config, layout)
        except Exception:
            del self.peft_config[adapter_name]
            raise
        _layers.shard_new_parameters(model)
        # PEFT gives the model its first config only after this call.
        with attributes(model, peft_config=self.peft_config):
            state.replicate_the_rest(model)


def _check(model: nn.Module, state: Any, config: Any, options: dict[str, Any]) -> None:
    if any(isinstance(module, FSDPModule) for module in model.modules()):
        raise ValueError("add the adapter before tpembed.data_parallel, or its gradients would not be averaged")
    # DeepSpeed is shown plain shards, through a mapping of another class.
    if any(type(module._parameters) is not dict for module in model.modules() if isinstance(module, ShardedModule)):
        raise ValueError("add the adapter before DeepSpeed takes the model, or it would not be trained")
    if config.layer_replication:
        raise NotImplementedError("layer_replication is not supported on a parallelized model")
    if options.get("low_cpu_mem_usage") and state.layout.size > 1:
        raise NotImplementedError("low_cpu_mem_usage is not supported on a sharded model")


@contextmanager
def _open_to_peft(model: nn.Module) -> Iterator[None]:
    """Let PEFT wrap the sharded layers, which otherwise refuse that, and have it size its factors for whole ones."""
    for module in model.modules():
        if isinstance(module, ShardedModule):
            vars(module)["_takes_adapters"] = lambda: True
    try:
        with register_module_module_registration_hook(_prepare_lora_layer):
            yield
    finally:
        # PEFT's copies have it too.
        for module in model.modules():
            vars(module).pop("_takes_adapters", None)


def _prepare_lora_layer(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """A LoRA layer's constructor begins by storing the layer that it wraps."""
    from peft.tuners import lora

    # By identity, since a layer that has been prepared already has a class that equals these.
    is_stock = type(parent) is lora.Linear or type(parent) is lora.Embedding
    if name == "base_layer" and isinstance(child, ShardedModule) and is_stock:
        kind: type[ShardedLora] = LoraEmbedding if isinstance(child, VocabParallelEmbedding) else LoraProjection
        (LoraHead if isinstance(child, VocabParallelLMHead) else kind).put_on(parent, child._layout)


@contextmanager
def undone_on_error(model: nn.Module) -> Iterator[None]:
    """PEFT freezes and replaces as it goes, and most refusals come to light only afterwards."""
    tables: list[Any] = [vars(module) for module in model.modules()]
    tables += [each for table in tables for each in table.values() if isinstance(each, dict | set)]
    before = [(table, table.copy()) for table in tables]
    parameters = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    try:
        yield
    except Exception:
        for table, contents in before:
            table.clear()
            table.update(contents)
        for parameter, requires_grad in parameters:
            parameter.requires_grad_(requires_grad)
        raise
