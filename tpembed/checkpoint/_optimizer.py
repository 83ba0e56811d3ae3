"""Saving and loading an optimizer's state by parameter name, since positions and groups change with the layout."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from tpembed.checkpoint._engine import Encoder
from tpembed.checkpoint._model import check_same_keys, plain_key
from tpembed.checkpoint._storage import _values
from tpembed.checkpoint._storage._reader import Reader
from tpembed.checkpoint._storage._stored import Stored, empty_like
from tpembed.distributed.tensor._replaced import update_optimizer
from tpembed.nn._lookup._row_reuse import watch_optimizer
from tpembed.optim._base import RowOptimizer

Optimizers = Optimizer | Sequence[Optimizer] | None

_MEMBERSHIP = ("params", "param_names")
# These options are not restored: they pick an implementation for the hardware at hand.
_IMPLEMENTATION = ("fused", "foreach", "capturable", "differentiable")


def listed(optimizers: Optimizers) -> list[Any]:
    if optimizers is None:
        return []
    return list(optimizers) if isinstance(optimizers, list | tuple) else [optimizers]


def index_sections(optimizers: list[dict[str, Any]]) -> dict[str, Any]:
    """The index's entries for these described optimizers."""
    if len(optimizers) < 2:
        return {"optimizer": optimizers[0] if optimizers else None}
    # A reader that knows only `optimizer` finds a class that matches none, so it loads the weights or refuses.
    classes = _together(each["class"] for each in optimizers)
    stand_in = {"class": classes, "groups": [{"params": [], "options": {}}], "state": {}}
    return {"optimizer": stand_in, "optimizers": optimizers}


def describe(
    optimizer: Optimizer, model: nn.Module, prefix: str, encode_state: Encoder, encode_option: Encoder
) -> dict[str, Any]:
    """The optimizer's section of the index. Its tensors' stored names start with `prefix`."""
    members = _members(optimizer, model)
    packed = optimizer.state_dict()
    state, groups = {}, []
    for group, parameters in zip(packed["param_groups"], members, strict=True):
        groups.append(describe_group(group, list(parameters), encode_option))
        for number, name in zip(group["params"], parameters, strict=True):
            if values := packed["state"].get(number):
                state[name] = {key: encode_state(value, f"{prefix}/{name}/{key}") for key, value in values.items()}
    return {"class": type(optimizer).__name__, "groups": groups, "state": state}


def describe_group(group: dict[str, Any], names: list[str], encode_option: Encoder) -> dict[str, Any]:
    options = {key: encode_option(value, key) for key, value in group.items() if key not in _MEMBERSHIP}
    return {"params": names, "options": options}


def saved_sections(optimizers: list[Optimizer], reader: Reader) -> list[dict[str, Any]]:
    """The index's section for each of these optimizers."""
    saved = reader.optimizers()
    if not saved:
        raise ValueError(f"{reader.folder} was saved without an optimizer")
    stored, given = [each["class"] for each in saved], [type(each).__name__ for each in optimizers]
    if stored != given:
        hint = "; pass a list of the saved optimizers, in that order" if len(saved) > 1 else ""
        raise ValueError(f"{reader.folder} holds the state of {_together(stored)}, not of {_together(given)}{hint}")
    return saved


def saved_groups(
    optimizer: Optimizer, members: list[dict[str, Any]], saved: dict[str, Any], reader: Reader
) -> list[dict[str, Any]]:
    """The optimizer's groups with the saved options, and with names for parameters."""
    options_of = {name: group["options"] for group in saved["groups"] for name in group["params"]}
    names = [name for parameters in members for name in parameters]
    check_same_keys(names, options_of, f"the optimizer in {reader.folder} has other parameters")

    groups = []
    for number, (group, parameters) in enumerate(zip(optimizer.param_groups, members, strict=True)):
        # A group that is empty at this layout still needs its options, for a scheduler.
        own = saved["groups"][min(number, len(saved["groups"]) - 1)]["options"]
        options = _shared_options({name: options_of[name] for name in parameters} or {"": own})
        restored = {key: reader.value(value) for key, value in options.items()}
        for key, value in restored.items():
            if isinstance(value, torch.Tensor) and isinstance(group.get(key), torch.Tensor):
                restored[key] = value.to(group[key].device)
        groups.append({**group, **restored, "params": list(parameters)})
    return groups


def plan(
    optimizer: Optimizer, model: nn.Module, saved: dict[str, Any], reader: Reader
) -> tuple[dict[str, Any], list[tuple[Stored, Any]]]:
    """A state dict for `optimizer`, and the tensors in it that are yet to be filled. Nothing is changed."""
    members = _members(optimizer, model)
    groups = saved_groups(optimizer, members, saved, reader)
    names = [name for parameters in members for name in parameters]
    state: dict[str, Any] = {}
    fills = []
    for name, parameter in (item for parameters in members for item in parameters.items()):
        for key, value in saved["state"].get(name, {}).items():
            stored_name = _values.tensor_name(value)
            stored = None if stored_name is None else reader.tensor(stored_name)
            present = optimizer.state.get(parameter, {}).get(key)
            if stored is not None and isinstance(optimizer, RowOptimizer) and key in optimizer.state_dims:
                value = optimizer.empty_state(parameter, key) if present is None else present
                stored.check_fits(f"{name}'s {key}", value)
                fills.append((stored, value))
            elif stored is not None and stored.shape and stored.shape == parameter.shape:
                value = _room_for(stored, parameter, present)
                fills.append((stored, value))
            else:
                # Such as a step count or Adafactor's factors, which every rank gets whole. `load_state_dict` moves
                # them to the device that the implementation wants.
                value = reader.value(value)
            state.setdefault(name, {})[key] = value
    numbers = {name: number for number, name in enumerate(names)}
    for group in groups:
        group["params"] = [numbers[name] for name in group["params"]]
    return {"state": {numbers[name]: values for name, values in state.items()}, "param_groups": groups}, fills


def restore_dtypes(optimizer: Optimizer, model: nn.Module, loaded: dict[str, Any], reader: Reader) -> None:
    """Undo `load_state_dict`'s cast to the parameter's dtype, for state that was saved in a dtype of its own."""
    stored = reader.model_tensors()
    members = [item for parameters in _members(optimizer, model) for item in parameters.items()]
    for number, values in loaded["state"].items():
        name, parameter = members[number]
        own = reader.tensor(stored[name]).dtype if name in stored else parameter.dtype
        state = optimizer.state[parameter]
        for key, value in values.items():
            if key != "step" and isinstance(value, torch.Tensor) and own != value.dtype != state[key].dtype:
                state[key] = value.to(state[key].device)


def _members(optimizer: Optimizer, model: nn.Module) -> list[dict[str, torch.Tensor]]:
    """Each group's parameters, by name."""
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}")
    update_optimizer(optimizer)
    watch_optimizer(optimizer)
    names = {id(parameter): plain_key(name) for name, parameter in model.named_parameters()}
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if id(parameter) not in names:
                raise ValueError(
                    f"the optimizer has a parameter of shape {tuple(parameter.shape)} that the model does not; "
                    "pass a module that holds all of the optimizer's parameters"
                )
    return [{names[id(parameter)]: parameter for parameter in group["params"]} for group in optimizer.param_groups]


def _together(classes: Iterable[str]) -> str:
    return " + ".join(classes)


def _shared_options(options_of: dict[str, dict[str, Any]]) -> dict[str, Any]:
    (first, options), *others = options_of.items()
    options = {key: value for key, value in options.items() if key not in _IMPLEMENTATION}
    for name, theirs in others:
        if different := [key for key, value in options.items() if theirs.get(key) != value]:
            raise ValueError(
                f"{first} and {name} are in one group of the optimizer, but were saved with different {different[0]}"
            )
    return options


def _room_for(stored: Stored, parameter: torch.Tensor, present: Any) -> torch.Tensor:
    """A tensor to load into, sharded like the parameter. Reuses the optimizer's own if it fits, to save memory."""
    reusable = (
        isinstance(present, torch.Tensor)
        and (present.shape, present.dtype, present.layout) == (parameter.shape, stored.dtype, torch.strided)
        and getattr(present, "placements", None) == getattr(parameter, "placements", None)
    )
    return present if reusable else empty_like(parameter, stored.dtype, parameter.device)
