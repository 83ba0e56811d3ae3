"""Loading a checkpoint. All checks pass on all ranks before anything is changed."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from tpembed.checkpoint import _background, _frozen, _model, _optimizer, _rank_state, _runs
from tpembed.checkpoint._engine import EngineLoad, engine_of, sole_optimizer
from tpembed.checkpoint._migration import join_gate_and_up
from tpembed.checkpoint._storage import _folder, _values
from tpembed.checkpoint._storage._files import DTYPES
from tpembed.checkpoint._storage._reader import Reader
from tpembed.checkpoint._storage._stored import Stored, check_layout
from tpembed.distributed.agreement._protocol import agree
from tpembed.distributed.agreement._store import StoreGroup


def load(path: str | os.PathLike[str], model: nn.Module, optimizer: _optimizer.Optimizers = None) -> Any:
    """Restore the model, the optimizer and the random state in place, and return `extra`. Call it on every rank.

    The layout may differ from the one that saved. If the checkpoint is damaged or is another model's, every rank raises
    and nothing has changed. Gradients are dropped. After a save with `trainable_only`, that includes a model whose
    frozen weights are not those that were left out.

    Build a learning-rate scheduler before this call, and restore its state after it.
    Several optimizers are passed as a list, in the order in which they were saved.
    """
    _background.wait()
    ranks = _model.store_group("checkpoint.load", model)
    loading = _Loading(ranks, model, _optimizer.listed(optimizer))
    agree(ranks, lambda: _look_for(_folder.expanded(path)), _check_all_found)
    replicas = agree(ranks, lambda: loading.verify(_folder.expanded(path)), _replicas_of_ranks)
    agree(ranks, lambda: loading.plan(replicas))
    if loading.left_out:
        agree(ranks, loading.shares_of_left_out, loading.check_left_out)
    agree(ranks, loading.apply)
    return loading.extra


def _look_for(folder: Path) -> dict[str, Any]:
    found = (folder / _folder.MANIFEST).is_file()
    if not found and _runs.steps(folder):
        raise FileNotFoundError(f"{folder} is a run folder; load tpembed.checkpoint.latest(run), or one of its steps")
    return {"path": str(folder), "found": found}


def _check_all_found(reports: dict[int, Any]) -> None:
    ranks = {report["found"]: rank for rank, report in reversed(reports.items())}
    if len(ranks) > 1:
        raise FileNotFoundError(
            f"rank {ranks[True]} finds a checkpoint in {reports[ranks[True]]['path']}, but rank {ranks[False]} finds "
            f"none in {reports[ranks[False]]['path']}; all ranks must load one folder on a shared filesystem"
        )


def _replicas_of_ranks(reports: dict[int, Any]) -> list[int]:
    for rank, report in reports.items():
        if report["index"] != reports[0]["index"]:
            raise ValueError(
                f"ranks 0 and {rank} see different checkpoints, in {reports[0]['path']} and {report['path']}"
            )
    return _rank_state.replica_numbers([report["first_tp_peer"] for report in reports.values()])


class _Loading:
    def __init__(self, ranks: StoreGroup, model: nn.Module, optimizers: list[Optimizer]) -> None:
        self._ranks, self._model, self._optimizers = ranks, model, optimizers
        self._optimizer_states: list[tuple[Optimizer, dict[str, Any]]] = []
        self._fills: list[tuple[Stored, torch.Tensor]] = []
        self._engine_load: EngineLoad | None = None
        # For each key that the checkpoint leaves out: its stored name, and the model's own tensor.
        self.left_out: dict[str, tuple[str, torch.Tensor]] = {}

    def verify(self, folder: Path) -> dict[str, Any]:
        """Verify the checksums of this rank's share of the files, and report which checkpoint it sees."""
        self._model = _model.unwrapped(self._model)
        reader = self._reader = Reader(folder)
        largest_first = sorted(reader.files, key=lambda name: -reader.files[name]["bytes"])
        reader.verify(largest_first[self._ranks.rank :: self._ranks.size], self._ranks.heartbeat)
        return {"path": str(folder), "index": reader.index_name, "first_tp_peer": _model.first_tp_peer(self._model)}

    def plan(self, replicas: list[int]) -> None:
        reader = self._reader
        self._plan_model()
        if engine := engine_of(self._model):
            self._engine_load = engine.plan_load(reader, self._model_state, sole_optimizer(self._optimizers))
        elif self._optimizers:
            sections = _optimizer.saved_sections(self._optimizers, reader)
            for optimizer, saved in zip(self._optimizers, sections, strict=True):
                optimizer_state, fills = _optimizer.plan(optimizer, self._model, saved, reader)
                self._optimizer_states.append((optimizer, optimizer_state))
                self._fills += fills
        extra, random = _rank_state.inherit(reader.index["ranks"], replicas, self._ranks.rank)
        self.extra = reader.value(extra)
        self._random = {name: reader.value(state) for name, state in random.items()}
        self._gpu = _model.gpu_of(self._model)
        # Try the random state and then undo that, since only the generators can tell whether it is valid.
        before = _rank_state.random_state(self._gpu)
        try:
            _rank_state.set_random_state(self._random, self._gpu)
        except Exception as error:
            raise ValueError(f"the random state in {reader.folder} cannot be restored: {error!r}") from error
        finally:
            _rank_state.set_random_state(before, self._gpu)

    def _plan_model(self) -> None:
        reader, saved = self._reader, self._reader.index["model"]
        state = self._model_state = self._model.state_dict(keep_vars=True)
        optional = _model.optional_keys(self._model)
        for key in [key for key in state if _model.plain_key(key) in optional - saved.keys()]:
            del state[key]
        own = set(map(_model.plain_key, state))
        join_gate_and_up(reader, own)
        _model.check_same_keys(own, saved.keys() - (optional - own), f"{reader.folder} is of another model")
        _model.check_same_architecture(self._model, reader.index["transformers"])
        sources: dict[int, tuple[str, str]] = {}
        for key, tensor in list(state.items()):
            value = saved[_model.plain_key(key)]
            if not isinstance(tensor, torch.Tensor) or key.rpartition(".")[2] == "_extra_state":
                state[key] = reader.value(value)
                continue
            if (name := _values.tensor_name(value)) is None:
                raise ValueError(f"{key} is a tensor in the model, but not in the checkpoint")
            check_layout(key, tensor)
            first_key, first_name = sources.setdefault(id(tensor), (key, name))
            if first_name != name:
                raise ValueError(f"{first_key} and {key} are tied in the model, but not in the checkpoint")
            if first_key != key:
                state[key] = state[first_key]
                continue
            if reader.checksum(name) is not None:
                if (shape := tuple(reader.index["tensors"][name]["shape"])) != tensor.shape:
                    raise ValueError(f"{key} had shape {shape} at the save, but has {tuple(tensor.shape)} in the model")
                self.left_out[key] = name, tensor
                continue
            stored = reader.tensor(name)
            stored.check_fits(key, tensor)
            # Parameters and DTensors are filled in place. Other buffers go through a copy, since a module's load
            # hooks may check them or compare them with its own.
            if not isinstance(tensor, nn.Parameter | DTensor):
                tensor = state[key] = torch.empty_like(tensor, device="cpu")
            self._fills.append((stored, tensor))

    def shares_of_left_out(self) -> dict[str, list[Any]]:
        return {key: _frozen.own_share(tensor, self._ranks.heartbeat) for key, (_, tensor) in self.left_out.items()}

    def check_left_out(self, shares: dict[int, Any]) -> None:
        for key, (name, tensor) in self.left_out.items():
            if _frozen.checksum_of(key, (each[key] for each in shares.values())) != self._reader.checksum(name):
                dtype = DTYPES[self._reader.index["tensors"][name]["dtype"]]
                cast = "" if dtype == tensor.dtype else f", in {dtype} and not {tensor.dtype}"
                raise ValueError(
                    f"{self._reader.folder} holds only what was trained, and the model has other base weights than "
                    f"that run had: {key} differs. Load the same base model{cast}"
                )

    def apply(self) -> None:
        for stored, tensor in self._fills:
            stored.fill(tensor)
            self._ranks.heartbeat()
        self._model.load_state_dict(self._model_state)
        # They belong to the weights that have just been replaced.
        self._model.zero_grad()
        if self._engine_load is not None:
            self._engine_load.apply(self._ranks.heartbeat)
        for optimizer, state in self._optimizer_states:
            optimizer.load_state_dict(state)
            _optimizer.restore_dtypes(optimizer, self._model, state, self._reader)
        _rank_state.set_random_state(self._random, self._gpu)
