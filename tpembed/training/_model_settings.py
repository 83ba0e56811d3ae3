"""Describing a model's modules and tensors, so that the ranks can check that they were given the same model."""

import re
import zlib
from collections.abc import Container

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from tpembed.distributed._ranks import Ranks
from tpembed.distributed.agreement._settings import ranks_agree
from tpembed.nn._base import ShardedModule

_PYTORCHS_DESCRIPTIONS = {kind.extra_repr for kind in vars(nn).values() if hasattr(kind, "extra_repr")}


def check_models_agree(subject: str, model: nn.Module, ranks: Ranks) -> None:
    with ranks_agree(subject, ranks) as settings:
        if not isinstance(model, nn.Module):
            raise TypeError(f"{subject} takes an nn.Module, not {type(model).__name__}")
        settings.update(model_settings(model))


def model_settings(model: nn.Module, buffers: Container[int] | None = None) -> dict[str, object]:
    """Describe what must match between the ranks' models, apart from values. `buffers` picks buffers by their ids."""
    settings: dict[str, object] = {}
    first_names: dict[int, str] = {}
    counted = [it for it in model.named_buffers(remove_duplicate=False) if buffers is None or id(it[1]) in buffers]
    for name, tensor in (*model.named_parameters(remove_duplicate=False), *counted):
        first_name = first_names.setdefault(id(tensor), name)
        settings[name] = _describe_tensor(tensor) if name == first_name else f"tied to {first_name}"
    for path, module in model.named_modules():
        settings[f"the module {path}" if path else "the model"] = _describe_module(module)
    # The order must match too, since tensors are broadcast in this order.
    settings["a checksum of the order of the names"] = zlib.crc32(" ".join(settings).encode())
    return settings


def _describe_tensor(tensor: torch.Tensor) -> str:
    """Describe a tensor, as in `frozen torch.float32 [3, 4] on the meta device`."""
    if nn.parameter.is_lazy(tensor):
        return "not initialised yet"
    frozen = "frozen " if isinstance(tensor, nn.Parameter) and not tensor.requires_grad else ""
    placements = f" as {', '.join(map(repr, tensor.placements))}" if isinstance(tensor, DTensor) else ""
    place = " on the meta device" if tensor.is_meta else ""
    return f"{frozen}{tensor.dtype} {list(tensor.shape)}{placements}{place}"


def _describe_module(module: nn.Module) -> str:
    # Trust only tpembed's and PyTorch's `extra_repr`: others may print what rightly differs, such as their device.
    known = isinstance(module, ShardedModule) or type(module).extra_repr in _PYTORCHS_DESCRIPTIONS
    known &= not isinstance(module, nn.ParameterList | nn.ParameterDict)
    options = re.sub(r", tp_rank=\d+", "", module.extra_repr()) if known else ""
    return f"{type(module).__name__}({options})"
