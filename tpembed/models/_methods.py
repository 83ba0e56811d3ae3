"""The methods of a model that sharding changes. They are set on the model and its decoder, not on each layer."""

from collections.abc import Callable, Iterator
from functools import partial
from types import MethodType
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor

from tpembed.checkpoint._export import MAX_FILE_BYTES, export_hf
from tpembed.checkpoint._full_state import write_full_state
from tpembed.checkpoint._model import is_transformers_model
from tpembed.distributed._layout import Layout
from tpembed.models import _adapters, _generation, _initialization
from tpembed.models._decoder import REPLAYER, Splitting, decoder_forward
from tpembed.models._fused_forward import fused_forward
from tpembed.models._patches import override, state_with_overrides, surround
from tpembed.models._plan import ModelPlan
from tpembed.models._resizing import resize_token_embeddings
from tpembed.models._vocabulary import keep_tie_on_assignment
from tpembed.nn._base import ShardedModule

_EXPORT_OPTIONS = {"save_directory", "is_main_process", "max_shard_size", "safe_serialization", "save_function"}


def install(model: Any, plan: ModelPlan, layout: Layout) -> None:
    if plan.loss is not None:
        _override(model, "forward")
    if plan.decoder is not None and plan.layer is not None and plan.fuse_layers:
        decoder = model.get_submodule(plan.decoder)
        if "forward" not in vars(decoder):
            _override(decoder, "forward")
            vars(decoder)[REPLAYER] = plan.cuda_graphs and not plan.layer.has_experts
            if plan.attentions and not plan.layer.has_own_decoder and plan.sequence_parallel is not False:
                vars(decoder)["_tpembed_splitting"] = Splitting(layout, always=bool(plan.sequence_parallel))
    if plan.embedding is not None and plan.head is not None:
        _override(model, "_load_from_state_dict")
    for part in filter(is_transformers_model, model.modules()):
        _override(part, "_init_weights", "resize_token_embeddings", "save_pretrained")
    if layout.mesh is not None:
        for holder in _holders_of_shards(model):
            _adapt_to_mesh(holder, layout, is_outermost=holder is model)


def bound(module: nn.Module, name: str) -> MethodType:
    """One of the methods that a model gets with or without a mesh."""
    if name != "forward":
        return override(module, _OVERRIDES[name])
    from transformers import GenerationMixin

    return override(module, (fused_forward if isinstance(module, GenerationMixin) else decoder_forward)(type(module)))


def _override(module: nn.Module, *names: str) -> None:
    vars(module).update({name: bound(module, name) for name in (*names, "__getstate__")})


def _holders_of_shards(model: nn.Module) -> Iterator[nn.Module]:
    for module in model.modules():
        if not isinstance(module, ShardedModule) and any(isinstance(each, DTensor) for each in module.parameters()):
            yield module


def _adapt_to_mesh(holder: Any, layout: Layout, is_outermost: bool) -> None:
    """A transformers decoder layer has none of these methods but `apply`, and keeps that as it is."""
    for name in _initialization.INITIALIZERS:
        surround(holder, name, partial(_initialization.from_one_seed, layout))
    _generation.adapt(holder, layout)
    if is_outermost or is_transformers_model(holder):
        surround(holder, "apply", _initialization.on_whole_tensors)
    if is_transformers_model(holder):
        # Of the class as it is now. FSDP's subclass would count as custom code, of which `init_weights` skips some.
        vars(holder)["is_custom_code"] = holder.is_custom_code
        for side in ("input", "output"):
            surround(holder, f"set_{side}_embeddings", partial(_set_only_sharded_embeddings, side))


def _set_only_sharded_embeddings(
    side: str, model: Any, set_embeddings: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """A plain layer could not be tied to a sharded one, and would differ between ranks with different seeds."""
    replaces_a_shard = isinstance(getattr(model, f"get_{side}_embeddings")(), ShardedModule)
    if replaces_a_shard and not any(isinstance(each, ShardedModule) for each in (*args, *kwargs.values())):
        raise NotImplementedError(
            f"call set_{side}_embeddings before tpembed.parallelize, or pass it a tpembed layer on the same mesh"
        )
    return set_embeddings(*args, **kwargs)


def _save_pretrained(self: Any, *args: Any, state_dict: dict[str, Any] | None = None, **kwargs: Any) -> Any:
    state = self.state_dict() if state_dict is None else state_dict
    if not any(isinstance(value, DTensor) for value in state.values()):
        return type(self).save_pretrained(self, *args, state_dict=state, **kwargs)
    if state_dict is None and has_own_adapter(self):
        return save_own_adapter(self, *args, **kwargs)
    from transformers.utils.hub import convert_file_size_to_int

    options = dict(zip(("save_directory", "is_main_process", "more"), args, strict=False), **kwargs)
    # An export is of a whole model without adapters, as it is now.
    is_whole = state_dict is None and "_tpembed_state" in vars(self) and not _adapters.library.configs(self)
    if not is_whole or options.keys() - _EXPORT_OPTIONS or not options.get("safe_serialization", True):
        raise NotImplementedError(
            "save_pretrained cannot write a sharded model in part, with adapters, or with these arguments; call "
            "tpembed.checkpoint.export_hf(path, model) on every rank"
        )
    size = convert_file_size_to_int(options.get("max_shard_size", MAX_FILE_BYTES))
    return export_hf(options["save_directory"], self, max_file_bytes=size)


def has_own_adapter(model: nn.Module) -> bool:
    """Whether transformers' `add_adapter` or `load_adapter` gave the model one. `peft_config` can outlast a merge."""
    return getattr(model, "_hf_peft_config_loaded", False)


def save_own_adapter(model: Any, *args: Any, **kwargs: Any) -> None:
    """transformers picks such an adapter out of the whole state."""
    save = partial(type(model).save_pretrained, model, *args, **kwargs)
    write_full_state("save_pretrained", model, lambda state: save(state_dict=state))


def _load_keeping_the_tie(self: Any, state_dict: dict[str, Any], prefix: str, metadata: Any, *args: Any) -> None:
    if metadata.get("assign_to_params_buffers"):
        keep_tie_on_assignment(self, self._tpembed_state.plan, state_dict, prefix)
    type(self)._load_from_state_dict(self, state_dict, prefix, metadata, *args)


# Pickles store these names.
_OVERRIDES: dict[str, Callable[..., Any]] = {
    "__getstate__": state_with_overrides,
    "_init_weights": _initialization.init_weights,
    "_load_from_state_dict": _load_keeping_the_tie,
    "resize_token_embeddings": resize_token_embeddings,
    "save_pretrained": _save_pretrained,
}
