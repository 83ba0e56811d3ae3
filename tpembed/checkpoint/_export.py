"""Writing a Hugging Face folder from a checkpoint, a block at a time."""

import json
import os
import re
import shutil
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tpembed.checkpoint import _background, _model
from tpembed.checkpoint._files import (
    DTYPE_NAMES,
    Outgoing,
    Progress,
    read_header,
    sync_folder,
    write_json,
    write_tensors,
)
from tpembed.checkpoint._folder import absolute
from tpembed.checkpoint._joined import Joins, grouped, joins_of
from tpembed.checkpoint._reader import Reader
from tpembed.checkpoint._save import Saving
from tpembed.distributed.agreement._protocol import agree
from tpembed.distributed.agreement._store import StoreGroup

WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
MAX_FILE_BYTES = 5_000_000_000
_STAGE = ".tpembed-export"
# Keys of quantized, keyed, parametrized and adapted layers, for which transformers would draw random weights.
_REPLACED_LAYER = re.compile(r"(torch8|torch4|paddle8)_table$|\.row_keys$|\.parametrizations\.|\.base_layer\.")
_OUR_SHARD = re.compile(r"model-[0-9]+-of-[0-9]+-tpembed-[0-9a-f]{16}\.safetensors")


def export_hf(
    path: str | os.PathLike[str],
    model: nn.Module,
    *,
    dtype: torch.dtype | None = None,
    max_file_bytes: int = MAX_FILE_BYTES,
) -> None:
    """Write a folder that transformers' `from_pretrained` loads, without tpembed. Call it on every rank.

    It replaces an earlier export, but never a model that something else wrote. Save the tokenizer yourself.

    Args:
        dtype: For the floating-point weights. By default they keep theirs.
        max_file_bytes: Start another file where one would grow larger. A tensor is never split.
    """
    _background.wait()
    ranks = _model.store_group("checkpoint.export_hf", model)

    def check() -> None:
        check_options(dtype, max_file_bytes)
        if not _model.is_transformers_model(_model.unwrapped(model)):
            raise TypeError(f"export_hf needs a transformers model, not a {type(model).__name__}")

    agree(ranks, check)
    joins = joins_of(_model.unwrapped(model))
    with Export(ranks, path) as export:
        # Save a temporary checkpoint and join the shards from disk, so that no rank has to gather the model.
        Saving(ranks, lambda: export.stage, model, None, None).write()
        agree(ranks, lambda: export.plan(Reader(export.stage), joins, dtype, max_file_bytes))
        export.write(ranks.heartbeat)


def check_options(dtype: torch.dtype | None, max_file_bytes: int) -> None:
    if dtype is not None and not (dtype in DTYPE_NAMES and dtype.is_floating_point):
        raise ValueError(f"dtype must be a floating-point torch.dtype, not {dtype!r}")
    if type(max_file_bytes) is not int or max_file_bytes < 1:
        raise ValueError(f"max_file_bytes must be a positive integer, not {max_file_bytes!r}")


class Export:
    """One export in progress. Files are written in a hidden subfolder, and moved out of it when all are complete."""

    def __init__(self, ranks: StoreGroup, path: str | os.PathLike[str]) -> None:
        self._ranks = ranks
        self._folder = absolute(path)
        self.stage = self._folder / _STAGE

    def __enter__(self) -> "Export":
        agree(self._ranks, lambda: None, lambda _: self._make_stage())
        return self

    def __exit__(self, *exception: object) -> None:
        if self._ranks.rank == 0:
            shutil.rmtree(self.stage, ignore_errors=True)

    def plan(self, reader: Reader, joins: Joins, dtype: torch.dtype | None, max_file_bytes: int) -> None:
        self._settings = reader.index["transformers"]
        groups: list[list[Outgoing]] = []
        seen, room = set(), 0
        for key, (name, *lower_parts) in grouped(reader.model_tensors(), joins).items():
            # transformers ties the head to the embedding again if the config says so. Any other tie needs both copies.
            if name in seen and key == "lm_head.weight" and self._settings["config"].get("tie_word_embeddings"):
                continue
            if _REPLACED_LAYER.search(key):
                raise ValueError(f"transformers cannot load {key}; put the plain layer back before exporting")
            seen.add(name)
            parts = [reader.tensor(each) for each in (name, *lower_parts)]
            target = dtype if dtype is not None and parts[0].dtype.is_floating_point else parts[0].dtype
            shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:]) if lower_parts else parts[0].shape
            tensor = Outgoing(key, target, shape, chain(*(part.blocks(target) for part in parts)))
            if not groups or tensor.bytes > room:
                groups.append([])
                room = max_file_bytes
            groups[-1].append(tensor)
            room -= tensor.bytes
        # This export's unique token in the names keeps its files apart from those of the export that it replaces.
        names = [
            f"model-{n + 1:05}-of-{len(groups):05}-tpembed-{self._ranks.token}.safetensors" for n in range(len(groups))
        ]
        self._files = dict(zip([WEIGHTS] if len(groups) == 1 else names, groups, strict=True))
        self.bytes = sum(tensor.bytes for group in groups for tensor in group)

    def write(self, progress: Progress) -> None:
        def write_own_files() -> None:
            for name in list(self._files)[self._ranks.rank :: self._ranks.size]:
                write_tensors(self.stage / name, self._files[name], progress)

        agree(self._ranks, write_own_files, lambda _: self._publish())

    def _make_stage(self) -> None:
        present = [name for name in (WEIGHTS, WEIGHTS_INDEX) if (self._folder / name).exists()]
        foreign = [name for name in present if not _is_ours(self._folder / name)]
        if not present:
            foreign = [name for name in ("config.json", "generation_config.json") if (self._folder / name).exists()]
        if foreign:
            raise FileExistsError(f"{self._folder / foreign[0]} was not written by tpembed; export to another folder")
        if self.stage.exists():
            shutil.rmtree(self.stage)
        self.stage.mkdir(parents=True)

    def _publish(self) -> None:
        tensors = [tensor for group in self._files.values() for tensor in group]
        dtype = next((tensor.dtype for tensor in tensors if tensor.dtype.is_floating_point), torch.float32)
        documents: dict[str, Any] = {}
        if WEIGHTS not in self._files:
            weight_map = {tensor.name: name for name, group in self._files.items() for tensor in group}
            metadata = {"total_size": self.bytes, "writer": "tpembed"}
            documents[WEIGHTS_INDEX] = {"metadata": metadata, "weight_map": weight_map}
        if self._settings.get("generation_config") is not None:
            documents["generation_config.json"] = self._settings["generation_config"]
        documents["config.json"] = {**self._settings["config"], "dtype": str(dtype).removeprefix("torch.")}
        for name, document in documents.items():
            write_json(self.stage / name, document)
        for name in (*self._files, *documents):
            os.replace(self.stage / name, self._folder / name)
        sync_folder(self._folder)
        # Delete the old export's weights. Reverse name order deletes an index before the files that it lists.
        for path in sorted(self._folder.iterdir(), reverse=True):
            is_weights = path.name in (WEIGHTS, WEIGHTS_INDEX) or _OUR_SHARD.fullmatch(path.name)
            if is_weights and path.name not in self._files and path.name not in documents:
                path.unlink()
        shutil.rmtree(self.stage, ignore_errors=True)


def _is_ours(path: Path) -> bool:
    try:
        metadata = read_header(path)[1] if path.name == WEIGHTS else json.loads(path.read_bytes())["metadata"]
        return metadata["writer"] == "tpembed"
    except (ValueError, LookupError, TypeError):
        return False
