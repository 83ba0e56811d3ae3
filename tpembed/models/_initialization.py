"""Initialising a model after it has been sharded, with code that was written for whole tensors.

This uses transformers' private `_init_weights` and `_is_hf_initialized`.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from tpembed.checkpoint._model import groups_of
from tpembed.distributed._layout import Layout
from tpembed.distributed._parameters import initialize, zero_row
from tpembed.distributed.tensor._sharded_tensor import adopt_parameters
from tpembed.nn import SwiGLUExperts, VocabParallelEmbedding, VocabParallelLMHead
from tpembed.nn._base import ShardedModule
from tpembed.nn._mixins import Origin, inherit_origin, unmixed

INITIALIZERS = ("init_weights", "initialize_weights", "reset_parameters")


@torch.no_grad()
def init_weights(self: Any, module: Any) -> None:
    """In place of a transformers model's `_init_weights`."""
    deviation = getattr(self.config, "initializer_range", None) or getattr(self.config, "init_std", 0.02)
    if isinstance(module, SwiGLUExperts):
        # The stock method knows experts by their class.
        for name, parameter in module.named_parameters():
            _draw_unless_loaded(parameter, 0.0 if name.endswith("_bias") else deviation)
    elif isinstance(module, VocabParallelEmbedding):
        # The stock method would gather the whole table to zero its padding row.
        _draw_unless_loaded(module.weight, deviation, module.padding_idx)
        if module._initial_scale is not None:
            module._set_rounded_scale(module._initial_scale)
    elif not (isinstance(module, VocabParallelLMHead) and module.weight is self.get_input_embeddings().weight):
        type(self)._init_weights(self, module)


def _draw_unless_loaded(parameter: torch.Tensor, std: float, padding_row: int | None = None) -> None:
    if not getattr(parameter, "_is_hf_initialized", False):
        initialize(parameter, lambda block, generator: block.normal_(std=std, generator=generator))
        if padding_row is not None:
            zero_row(parameter, padding_row)


def mark_loaded(tensor: torch.Tensor) -> None:
    """transformers' initialisers then leave it alone."""
    vars(tensor)["_is_hf_initialized"] = True


def replace_module(model: nn.Module, path: str, replacement: nn.Module) -> None:
    """Put in the copy of the module at `path`."""
    old = model.get_submodule(path)
    for name, module in replacement.named_modules():
        replaced = old.get_submodule(name)
        # `init_weights` skips marked modules, and would otherwise overwrite pretrained weights.
        if getattr(replaced, "_is_hf_initialized", False):
            module._is_hf_initialized = True  # type: ignore[assignment]
        if isinstance(module, ShardedModule) and not isinstance(replaced, ShardedModule):
            vars(module)["_origin"] = Origin(unmixed(type(replaced)))
            inherit_origin(module)
    model.set_submodule(path, replacement)


def on_whole_tensors(module: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For `apply`, in case the user has called `fully_shard`, which makes bare DTensors."""
    adopt_parameters(module)
    return method(*args, **kwargs)


def from_one_seed(layout: Layout, module: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run an initialiser so that it gives one model, whatever the ranks' seeds.

    After `data_parallel`, the replicas share the seed too, since nothing would make their weights equal later.
    """
    device = layout.device(None)
    seed = torch.randint(1 << 62, (1,), device="cpu").to(device)
    for group in groups_of(module):
        if group.size() > 1:
            dist.broadcast(seed, group=group, group_src=0)
    adopt_parameters(module)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(int(seed))
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(int(seed))
        return method(*args, **kwargs)
