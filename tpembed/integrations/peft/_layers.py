"""Finding PEFT's layers in a model, refusing those that cannot be sharded, and fitting the rest."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from tpembed._optional import is_instance
from tpembed.checkpoint._model import unwrapped
from tpembed.distributed._layout import Layout
from tpembed.integrations.peft import _experts, _lora, _vocabulary
from tpembed.integrations.peft._vocabulary import slot_of, wrapped_by
from tpembed.models._plan import ModelPlan
from tpembed.nn import (
    ColumnParallelLinear,
    RowParallelLinear,
    SwiGLUExperts,
    VocabParallelEmbedding,
    VocabParallelLMHead,
)
from tpembed.nn._base import ShardedModule
from tpembed.nn._block import Block
from tpembed.nn._mixins import unmixed

_VOCABULARY, _PROJECTIONS = (VocabParallelEmbedding, VocabParallelLMHead), (ColumnParallelLinear, RowParallelLinear)


def is_adapted(module: object) -> bool:
    """Whether this is one of the layers that PEFT puts around a model's own."""
    is_tuner = is_instance(module, "peft.tuners.tuners_utils", "BaseTunerLayer")
    return is_tuner or is_instance(module, "peft.utils.other", "AuxiliaryTrainingWrapper")


def without_wrappers(model: nn.Module) -> Any:
    """The model within PEFT's wrapper, and within an engine, DDP or `torch.compile` around that."""
    plain: Any = unwrapped(model)
    return plain.get_base_model() if hasattr(plain, "get_base_model") else plain


def check_method(config: Any) -> None:
    if config.peft_type != "LORA":
        raise NotImplementedError(f"of PEFT's methods tpembed supports only LoRA, not {type(config).__name__}")


def configs(model: nn.Module) -> dict[str, Any]:
    return getattr(model, "peft_config", {})


def adapted_layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module, Any]]:
    """PEFT's outermost layers, each after its path and its parent."""
    for name, child in module.named_children():
        if is_adapted(child):
            yield prefix + name, module, child
        else:
            yield from adapted_layers(child, f"{prefix}{name}.")


class LayersToShard:
    """PEFT's layers on the parts of a plan that is yet to be applied. Building this refuses those that cannot be."""

    def __init__(self, model: nn.Module, plan: ModelPlan) -> None:
        self._model = model
        self._layers: dict[str, Any] = {}
        if not configs(model):
            return
        for config in configs(model).values():
            check_method(config)
        layers = {path: layer for path, _, layer in adapted_layers(model)}
        projections = plan.linear_layers()
        for path, layer in layers.items():
            if path in projections:
                _lora.check_plain_lora(layer, path)
            elif path in plan.experts:
                _experts.check(layer, path)
            elif path in (*plan.embeddings(), plan.head):
                _vocabulary.check(layer, path, configs(model))
            else:
                continue
            self._layers[path] = layer

    @contextmanager
    def lifted(self) -> Iterator[None]:
        for path, layer in self._layers.items():
            self._model.set_submodule(path, wrapped_by(layer))
        try:
            yield
        finally:
            for path, layer in self._layers.items():
                # Not by assignment, which a sharded layer refuses, since PEFT alone would wrap it in that way.
                children, key = slot_of(layer)
                children[key] = self._model.get_submodule(path)
                self._model.set_submodule(path, layer)
        shard_new_parameters(self._model)


def shard_new_parameters(model: nn.Module) -> None:
    """Lay out what PEFT has copied from the embedding and the head. Call it on every rank."""
    copied: dict[nn.Parameter, nn.Parameter] = {}
    for _, _, layer in adapted_layers(model):
        if isinstance(wrapped_by(layer), _VOCABULARY):
            _vocabulary.shard_copies(layer, copied)
            _vocabulary.make_rows_plain(layer)


def check_sharded(model: nn.Module, adapter_configs: dict[str, Any], layout: Layout) -> None:
    """Refuse what PEFT has put around the layers of a model that was sharded already."""
    for path, parent, layer in adapted_layers(model):
        base = wrapped_by(layer)
        if not any(isinstance(each, ShardedModule) for each in layer.modules()):
            continue
        if isinstance(base, _VOCABULARY) and not any(
            map(is_adapted, layer._modules.get("modules_to_save", {}).values())
        ):
            _vocabulary.check(layer, path, adapter_configs)
        elif "modules_to_save" in layer._modules:
            raise NotImplementedError(
                f"modules_to_save would copy {path}, but the only sharded modules it takes are the embedding and head"
            )
        elif isinstance(base, SwiGLUExperts):
            _experts.check(layer, path)
        else:
            _lora.check_plain_lora(layer, path)
            if not isinstance(base, _PROJECTIONS) or (layout.size > 1 and not isinstance(parent, Block)):
                raise NotImplementedError(f"{path} is a sharded layer of your own, which takes no adapter")
        if _lora.is_plain_lora(layer) and (layer.in_features, layer.out_features) != _lora.whole_features(base):
            raise NotImplementedError(
                f"PEFT sized the adapter on {path} for one shard; pass the PeftModel itself to tpembed.parallelize"
            )


def fit(model: nn.Module, layout: Layout) -> None:
    for _, parent, layer in adapted_layers(model) if configs(model) else ():
        if isinstance(base := wrapped_by(layer), _VOCABULARY):
            _vocabulary.fit(layer, layout)
        elif _experts.wraps_a_parameter(layer):
            for each in _experts.nested(layer):
                (_experts.LoraExperts if isinstance(base, SwiGLUExperts) else _experts.LoraParameter).put_on(
                    each, layout
                )
        elif isinstance(base, _PROJECTIONS) and _lora.is_plain_lora(layer):
            _lora.fit(layer, parent, layout)
        elif unmixed(type(base)) is nn.Linear and _lora.is_plain_lora(layer):
            # Attention that is not sharded fuses its adapters too.
            _lora.FusableLora.put_on(layer, Layout())
