"""What a save writes: each rank's description of its state, and the index that joins the descriptions."""

import hashlib
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from tpembed.checkpoint import _copies, _frozen, _model, _optimizer, _rank_state
from tpembed.checkpoint._engine import EngineSave
from tpembed.checkpoint._storage import _values
from tpembed.checkpoint._storage._files import DTYPE_NAMES, bytes_of
from tpembed.checkpoint._storage._folder import data_file_name
from tpembed.checkpoint._storage._stored import check_layout, covers_once
from tpembed.distributed._layout import local
from tpembed.distributed._parameters import shard_offsets
from tpembed.distributed.agreement._store import StoreGroup


class Contents:
    """This rank's part of every tensor, by stored name."""

    def __init__(self, ranks: StoreGroup, engine: EngineSave | None) -> None:
        self._ranks, self._engine = ranks, engine
        self._fingerprints: dict[str, tuple[str, int]] = {}
        self.shards: dict[str, torch.Tensor] = {}
        self._tensors: dict[str, dict[str, Any]] = {}
        # For each tensor that is left out, this rank's share of its checksum.
        self._shares: dict[str, list[Any]] = {}
        # Stored names by tensor id. The tensors are kept alive too, so that Python cannot reuse an id.
        self._seen: dict[int, tuple[str, torch.Tensor]] = {}

    def describe(
        self, model: nn.Module, optimizers: list[Optimizer], extra: Any, trainable_only: bool
    ) -> dict[str, Any]:
        model = _model.unwrapped(model)
        # `state_dict` comes first, since it makes FSDP put its shards back in place of all-gathered weights.
        state = {_model.plain_key(key): value for key, value in model.state_dict(keep_vars=True).items()}
        random = _rank_state.random_state(_model.gpu_of(model))
        for key, values in self._engine.weights.items() if self._engine else ():
            # An engine's fp32 weights stand in for the model's, which are rounded from them.
            self._seen[id(state[key])] = self._add_flattened(f"model/{key}", state[key], values), state[key]
        left_out = _frozen.keys_to_leave_out(model, optimizers) if trainable_only else ()
        for key, value in state.items():
            if key in left_out:
                self._leave_out(f"model/{key}", value)
        return {
            "model": {key: self._of_model(value, f"model/{key}") for key, value in state.items()},
            "optimizers": self._describe_optimizers(optimizers, model, state),
            "transformers": _model.transformers_files(model),
            "extra": self._own(extra, "extra"),
            "random": {name: self._own(value, name) for name, value in random.items()},
            "first_tp_peer": _model.first_tp_peer(model),
            "tensors": self._tensors,
            "fingerprints": self._fingerprints,
            "shares": self._shares,
        }

    def _describe_optimizers(self, optimizers: list[Optimizer], model: nn.Module, state: dict[str, Any]) -> list[Any]:
        def add_shard(name: str, key: str, values: torch.Tensor | None) -> str:
            return self._add_flattened(name, state[key], values)

        if self._engine is not None and optimizers:
            return [self._engine.describe_optimizer(add_shard, self._shared, self._own)]
        return [
            _optimizer.describe(each, model, f"optimizer{number or ''}", self._shared, self._own)
            for number, each in enumerate(optimizers)
        ]

    def _of_model(self, value: Any, where: str) -> Any:
        # Buffers may rightly differ, as BatchNorm's statistics do. The first rank's are kept, as DDP keeps them.
        return _values.encode(value, where, self._add_compared if isinstance(value, nn.Parameter) else self._add)

    def _shared(self, value: Any, where: str) -> Any:
        """Encode a value that the ranks hold together, as shards or as equal copies."""
        return _values.encode(value, where, self._add_compared)

    def _own(self, value: Any, where: str) -> Any:
        """Encode a value that may differ between ranks."""
        return _values.encode(value, where, self._add_by_content)

    def _add(self, name: str, tensor: torch.Tensor) -> str:
        if id(tensor) not in self._seen:
            _check_storable(name, tensor)
            self._seen[id(tensor)] = name, tensor
            self._add_shard(name, tensor, tensor.dtype, local(tensor.detach()))
        return self._seen[id(tensor)][0]

    def _leave_out(self, name: str, tensor: torch.Tensor) -> None:
        if id(tensor) not in self._seen:
            _check_storable(name, tensor)
            self._seen[id(tensor)] = name, tensor
            self._add_shard(name, tensor, tensor.dtype, None)
            self._shares[name] = _frozen.own_share(tensor, self._ranks.heartbeat)

    def _add_compared(self, name: str, tensor: torch.Tensor) -> str:
        is_new = id(tensor) not in self._seen
        name = self._add(name, tensor)
        if is_new and _copies.has_copies(tensor, self._ranks.size):
            self._fingerprints[name] = tensor.device.type, _copies.fingerprint(tensor, self._ranks.heartbeat)
        return name

    def _add_flattened(self, name: str, like: torch.Tensor, flattened: torch.Tensor | None) -> str:
        self._add_shard(name, like, torch.float32, None if flattened is None else flattened.view(local(like).shape))
        return name

    def _add_shard(self, name: str, like: torch.Tensor, dtype: torch.dtype, shard: torch.Tensor | None) -> None:
        piece = None
        if shard is not None and shard.numel():
            self.shards[name] = shard
            piece = {"offset": shard_offsets(like), "shape": list(shard.shape)}
        self._tensors[name] = {"dtype": DTYPE_NAMES[dtype], "shape": list(like.shape), "piece": piece}

    def _add_by_content(self, where: str, tensor: torch.Tensor) -> str:
        """Add a tensor under a hash of its contents, so that equal tensors are stored once and encode equally."""
        if isinstance(tensor, DTensor):
            raise TypeError(f"{where} is a DTensor; make it a parameter or buffer of the model, or pass full_tensor()")
        _check_storable(where, tensor)
        tensor = tensor.detach().cpu()
        digest = hashlib.sha256(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(bytes_of(tensor))
        return self._add(f"value/{digest.hexdigest()[:32]}", tensor)


def join(descriptions: list[dict[str, Any]], token: str) -> tuple[dict[str, Any], list[dict[str, list[str]]]]:
    """Build the index, and list each rank's files and their tensors. The lowest rank that has a piece writes it."""
    first = descriptions[0]
    tensors: dict[str, dict[str, Any]] = {}
    written = set()
    duties: list[dict[str, list[str]]] = [{} for _ in descriptions]
    for rank, description in enumerate(descriptions):
        _check_alike(first, description, rank)
        for name, fields in description["tensors"].items():
            piece = fields["piece"]
            entry = tensors.setdefault(name, {"dtype": fields["dtype"], "shape": fields["shape"], "pieces": []})
            if (entry["dtype"], entry["shape"]) != (fields["dtype"], fields["shape"]):
                raise ValueError(f"{name} has another shape or dtype on rank {rank} than on rank 0")
            if piece is not None and (place := (name, *piece["offset"], *piece["shape"])) not in written:
                written.add(place)
                file = data_file_name(token, "model" if name.startswith("model/") else "state", rank)
                entry["pieces"].append({"file": file, **piece})
                duties[rank].setdefault(file, []).append(name)
    _check_copies(descriptions)
    for name, entry in tensors.items():
        if name in first["shares"]:
            entry["checksum"] = _frozen.checksum_of(name, (each["shares"][name] for each in descriptions))
        elif not covers_once(entry["shape"], [(piece["offset"], piece["shape"]) for piece in entry["pieces"]]):
            raise ValueError(f"the ranks' shards of {name} do not make up the whole of it")
    replicas = _rank_state.replica_numbers([each["first_tp_peer"] for each in descriptions])
    ranks = [
        {"replica": replica, "extra": each["extra"], "random": each["random"]}
        for replica, each in zip(replicas, descriptions, strict=True)
    ]
    sections = {"model": first["model"], **_optimizer.index_sections(first["optimizers"])}
    return {**sections, "transformers": first["transformers"], "ranks": ranks, "tensors": tensors}, duties


def _check_alike(first: dict[str, Any], other: dict[str, Any], rank: int) -> None:
    """Raise unless this rank describes the model and optimizer as rank 0 does, whose description alone is kept."""
    if bool(first["optimizers"]) != bool(other["optimizers"]):
        raise ValueError(f"only one of ranks 0 and {rank} passed an optimizer")
    if [each["class"] for each in first["optimizers"]] != [each["class"] for each in other["optimizers"]]:
        raise ValueError(f"ranks 0 and {rank} passed different optimizers")
    if odd := first["shares"].keys() ^ other["shares"].keys():
        raise ValueError(f"only one of ranks 0 and {rank} would leave out {min(odd)}, as frozen")
    pairs = [("model", first["model"], other["model"])]
    for ours, theirs in zip(first["optimizers"], other["optimizers"], strict=True):
        pairs.append(("optimizer", ours["state"], theirs["state"]))
    for what, ours, theirs in pairs:
        if different := [key for key in {**ours, **theirs} if ours.get(key) != theirs.get(key)]:
            raise ValueError(f"the {what}'s state differs between ranks 0 and {rank}, at {different[0]}")


def _check_copies(descriptions: list[dict[str, Any]]) -> None:
    """Raise if two ranks hold the same piece with different values. Weights come first, as the likelier cause."""
    holders: dict[tuple[Any, ...], int] = {}
    for of_model in (True, False):
        for rank, description in enumerate(descriptions):
            for name, (device, fingerprint) in description["fingerprints"].items():
                if name.startswith("model/") == of_model and (piece := description["tensors"][name]["piece"]):
                    first = holders.setdefault((name, device, *piece["offset"], *piece["shape"]), rank)
                    if descriptions[first]["fingerprints"][name][1] != fingerprint:
                        tp_peers = descriptions[first]["first_tp_peer"] == description["first_tp_peer"]
                        raise _copies.unequal_copies(name, first, rank, tp_peers)


def _check_storable(name: str, tensor: torch.Tensor) -> None:
    check_layout(name, tensor)
    if tensor.dtype not in DTYPE_NAMES:
        raise TypeError(f"{name} is {tensor.dtype}, which a checkpoint cannot hold")
