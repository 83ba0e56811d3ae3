"""Saving and loading the fp32 weights and the optimizer state that ZeRO has partitioned."""

import math
from collections.abc import Callable
from typing import Any

import torch

from tpembed.checkpoint import _optimizer
from tpembed.checkpoint._engine import AddShard, Encoder
from tpembed.checkpoint._model import plain_key
from tpembed.checkpoint._storage import _values
from tpembed.checkpoint._storage._files import row_blocks
from tpembed.checkpoint._storage._reader import Reader
from tpembed.checkpoint._storage._stored import Stored
from tpembed.distributed._layout import local
from tpembed.distributed._parameters import shard_offsets
from tpembed.integrations.deepspeed._partitions import Partitions, Span
from tpembed.integrations.deepspeed._steps import Steps

# State that is never per-element. It is listed by name, since for a scalar parameter the shape would not tell.
_SCALARS = ("step", "mu_product")


class _Save:
    """The state by parameter name. Each tensor is a flattened shard, or `None` if another replica saves it."""

    def __init__(self, partitions: Partitions, with_optimizer: bool) -> None:
        self._partitions = partitions
        self.weights: dict[str, torch.Tensor | None] = {}
        self._state: dict[str, dict[str, torch.Tensor | None]] = {}
        for group, members in enumerate(_members(partitions)):
            flat = partitions.weights(group)
            state = partitions.optimizer.state.get(flat, {}) if with_optimizer else {}
            for name, span in members.items():
                self.weights[name] = partitions.gather(span, flat)
                self._state[name] = {
                    key: partitions.gather(span, state[key]) for key in sorted(state) if _is_flat(state[key])
                }

    def describe_optimizer(
        self,
        add_shard: AddShard,
        encode_state: Encoder,
        encode_option: Encoder,
    ) -> dict[str, Any]:
        optimizer = self._partitions.optimizer
        state: dict[str, Any] = {}
        groups = []
        for group, members in zip(optimizer.param_groups, _members(self._partitions), strict=True):
            groups.append(_optimizer.describe_group(group, list(members), encode_option))
            for name in members:
                for key, value in optimizer.state.get(group["params"][0], {}).items():
                    where = f"optimizer/{name}/{key}"
                    state.setdefault(name, {})[key] = (
                        {"tensor": add_shard(where, name, self._state[name][key])}
                        if _is_flat(value)
                        else encode_state(value, where)
                    )
        engine = encode_option(self._partitions.engine.describe(), "the engine's state")
        return {"class": type(optimizer).__name__, "groups": groups, "state": state, "deepspeed": engine}


class _Load:
    """A load that has been checked. Each rank reads its own partition, so nothing is exchanged."""

    def __init__(self, partitions: Partitions, reader: Reader, model_state: dict[str, Any], optimizer: Any) -> None:
        self._partitions, self._reader = partitions, reader
        self._views = {plain_key(key): value for key, value in model_state.items()}
        self._members = _members(partitions)
        stored = reader.model_tensors()
        self._fills = [
            (reader.tensor(stored[name]), name, span, partitions.weights(span.group))
            for members in self._members
            for name, span in members.items()
        ]
        self._optimizer_state = None
        if optimizer is not None:
            partitions.check_optimizer(optimizer)
            (saved,) = _optimizer.saved_sections([partitions.optimizer], reader)
            groups = _optimizer.saved_groups(partitions.optimizer, self._members, saved, reader)
            self._optimizer_state = {
                "state": {number: state for number in range(len(groups)) if (state := self._plan_state(number))},
                "param_groups": [{**group, "params": [number]} for number, group in enumerate(groups)],
            }
            self._restore_engine = partitions.engine.plan(reader.value(saved.get("deepspeed")))

    def apply(self, progress: Callable[[], None]) -> None:
        for stored, name, span, partition in self._fills:
            _fill(*self._partitions.own_part(span, partition), stored, self._views[name])
            progress()
        if self._optimizer_state is not None:
            self._partitions.optimizer.load_state_dict(self._optimizer_state)
            self._restore_engine()

    def _plan_state(self, group: int) -> dict[str, Any]:
        saved, flat = self._reader.index["optimizer"]["state"], self._partitions.weights(group)
        present = self._partitions.optimizer.state.get(flat, {})
        first = next(iter(self._members[group]))
        state: dict[str, Any] = {}
        for name, span in self._members[group].items():
            values = saved.get(name, {})
            different = values.keys() ^ saved.get(first, {}).keys()
            for key, value in values.items():
                stored_name = _values.tensor_name(value)
                if stored_name is not None and key not in _SCALARS and self._is_elementwise(stored_name, name):
                    if key not in state:
                        state[key] = present[key] if _is_flat(present.get(key)) else torch.zeros_like(flat)
                    self._fills.append((self._reader.tensor(stored_name), name, span, state[key]))
                elif state.setdefault(key, value := self._reader.value(value)) != value:
                    different.add(key)
            if different:
                raise ValueError(
                    f"{first} and {name} were saved with different {min(different)}, "
                    "but ZeRO keeps one for all the parameters of a group"
                )
        return state

    def _is_elementwise(self, stored_name: str, name: str) -> bool:
        shape = self._reader.tensor(stored_name).shape
        if shape and shape != self._views[name].shape:
            raise NotImplementedError(f"{stored_name} does not have the shape of {name}, so ZeRO cannot partition it")
        return shape == self._views[name].shape


def _members(partitions: Partitions) -> list[dict[str, Span]]:
    """Each group's parameters, by name."""
    members: list[dict[str, Span]] = [{} for _ in partitions.optimizer.param_groups]
    for name, parameter in partitions.model.named_parameters():
        if span := partitions.spans.get(parameter):
            members[span.group][plain_key(name)] = span
    return members


def _is_flat(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim == 1


def _fill(first: int, part: torch.Tensor, stored: Stored, like: torch.Tensor) -> None:
    """Read `part`, which starts at `first` in this rank's flattened shard of `like`, a block of rows at a time."""
    if not like.ndim:
        part.copy_(stored.whole())
        return
    shape, (top, *others) = local(like).shape, shard_offsets(like)
    width = math.prod(shape[1:])
    for row, count in row_blocks(shape, stored.dtype):
        start, stop = max(row * width, first), min((row + count) * width, first + len(part))
        if start < stop:
            block = stored.part([top + row, *others], (count, *shape[1:]))
            part[start - first : stop - first] = block.view(-1)[start - row * width : stop - row * width]


class ZeroEngine(Partitions):
    """The partitions as the `Engine` that tpembed's checkpoints save and load."""

    steps: Steps

    def start_save(self, with_optimizer: bool) -> _Save:
        self.steps.take_edits()
        return _Save(self, with_optimizer)

    def plan_load(self, reader: Reader, model_state: dict[str, Any], optimizer: Any) -> _Load:
        return _Load(self, reader, model_state, optimizer)
