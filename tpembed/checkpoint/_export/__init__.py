"""Writing a Hugging Face folder from a checkpoint, a block at a time."""

import json
import os
import re
import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tpembed.checkpoint import _background, _model
from tpembed.checkpoint._export import _format
from tpembed.checkpoint._export._tokenizer import TokenizerChoice
from tpembed.checkpoint._save import Saving
from tpembed.checkpoint._source import remembered_tokenizer, source_of
from tpembed.checkpoint._storage._claim import claim
from tpembed.checkpoint._storage._files import Outgoing, Progress, read_header, write_json, write_tensors
from tpembed.checkpoint._storage._folder import absolute
from tpembed.checkpoint._storage._reader import Reader
from tpembed.checkpoint._storage._stored import Stored
from tpembed.checkpoint._storage._swap import Swap
from tpembed.checkpoint._storage._views import View
from tpembed.distributed.agreement._protocol import agree
from tpembed.distributed.agreement._store import StoreGroup

WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG = "config.json", "generation_config.json", "adapter_config.json"
# The shards of transformers' distributed checkpoints, which it loads in preference to any other weights.
DISTRIBUTED_SHARDS = "shard-?????-model-?????-of-?????.safetensors"
# transformers builds a model in no other dtype.
MODEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
MAX_FILE_BYTES = 5_000_000_000
_STAGE, _HEAD = ".tpembed-export", "lm_head.weight"
# Keys of quantized, keyed, parametrized and adapted layers, for which transformers would draw random weights.
_REPLACED_LAYER = re.compile(r"(torch8|torch4|paddle8)_table$|\.row_keys$|\.parametrizations\.|\.base_layer\.")
_OUR_SHARD = re.compile(r"model-[0-9]+-of-[0-9]+-tpembed-[0-9a-f]{16}\.safetensors")


def export_hf(
    path: str | os.PathLike[str],
    model: nn.Module,
    *,
    dtype: torch.dtype | None = None,
    tokenizer: Any = None,
    max_file_bytes: int = MAX_FILE_BYTES,
) -> None:
    """Write a folder with a model and its tokenizer, which transformers loads without tpembed. Call it on every rank.

    It replaces an earlier export whole or not at all, and never a model that something else wrote.

    Args:
        dtype: For the floating-point weights, except those that transformers keeps in fp32. By default, their own.
        tokenizer: A tokenizer, or a folder with one. By default the one that you saved in `path`, or else the one
            from where the model was loaded.
        max_file_bytes: Start another file where one would grow larger. A tensor is never split.
    """
    _background.wait()
    ranks = _model.store_group("checkpoint.export_hf", model)

    def check() -> None:
        absolute(path)
        check_options(dtype, max_file_bytes)
        if not _model.is_transformers_model(_model.unwrapped(model)):
            raise TypeError(f"export_hf needs a transformers model, not a {type(model).__name__}")
        if not (isinstance(tokenizer, str | os.PathLike | None) or hasattr(tokenizer, "save_pretrained")):
            raise TypeError(f"tokenizer must be transformers' or a folder, not a {type(tokenizer).__name__}")

    agree(ranks, check)
    plain = _model.unwrapped(model)
    choice = TokenizerChoice(tokenizer, source_of(plain), remembered_tokenizer(plain))
    with Export(ranks, path, choice) as export:
        # Save a temporary checkpoint and join the shards from disk, so that no rank has to gather the model.
        Saving(ranks, lambda: export.stage, model, None, None).write()
        agree(ranks, lambda: export.plan(Reader(export.stage), dtype, max_file_bytes, plain))
        export.write(ranks.heartbeat)


def check_options(dtype: torch.dtype | None, max_file_bytes: int) -> None:
    if dtype is not None and dtype not in MODEL_DTYPES:
        raise ValueError(f"dtype must be a floating-point torch.dtype of 16 bits or more, not {dtype!r}")
    if type(max_file_bytes) is not int or max_file_bytes < 1:
        raise ValueError(f"max_file_bytes must be a positive integer, not {max_file_bytes!r}")


class Export:
    """One export in progress. Files are written in a hidden subfolder, and swapped in when all are complete."""

    def __init__(self, ranks: StoreGroup, path: str | os.PathLike[str], tokenizer: TokenizerChoice) -> None:
        self._ranks, self._tokenizer = ranks, tokenizer
        self._folder = absolute(path)
        self.stage = self._folder / _STAGE
        self._swap = Swap(self.stage, keystone=CONFIG)
        self._held = ExitStack()

    def __enter__(self) -> "Export":
        with ExitStack() as on_error:
            on_error.push(self._held)
            agree(self._ranks, lambda: None, lambda _: self._make_stage())
            on_error.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._held.close()

    def plan(
        self, reader: Reader, dtype: torch.dtype | None, max_file_bytes: int, model: nn.Module | None = None
    ) -> None:
        self._settings = reader.index["transformers"]
        # That key would point transformers to the source's name for its weights.
        self._config = {key: value for key, value in self._settings["config"].items() if key != "transformers_weights"}
        files = _format.current(self._config, model)
        tensors, keys = {}, self._without_ties(reader.model_tensors(), files.ties())
        exceptions = {} if dtype is None else files.dtype_exceptions(dtype)
        for key, name in keys.items():
            if _REPLACED_LAYER.search(key):
                raise ValueError(f"transformers cannot load {key}; put the plain layer back before exporting")
            tensor = reader.tensor(name)
            casts = dtype is not None and tensor.dtype.is_floating_point
            tensors[key] = _cast(key, tensor, exceptions.get(key, dtype)) if casts else tensor
        floats = (each.dtype for each in tensors.values() if each.dtype.is_floating_point)
        self._config["dtype"] = str(dtype or next(floats, torch.float32)).removeprefix("torch.")
        groups: list[list[Outgoing]] = []
        room = 0
        for key, tensor in files.converted(tensors).items():
            outgoing = Outgoing(key, tensor.dtype, tensor.shape, tensor.blocks())
            if not groups or outgoing.bytes > room:
                groups.append([])
                room = max_file_bytes
            groups[-1].append(outgoing)
            room -= outgoing.bytes
        # This export's unique token in the names keeps its files apart from those of the export that it replaces.
        names = [
            f"model-{n + 1:05}-of-{len(groups):05}-tpembed-{self._ranks.token}.safetensors" for n in range(len(groups))
        ]
        self._files = dict(zip([WEIGHTS] if len(groups) == 1 else names, groups, strict=True))
        self.bytes = sum(tensor.bytes for group in groups for tensor in group)

    def write(self, progress: Progress) -> None:
        def write_own_files() -> None:
            # On every rank, since NFS may have cached that the folder is missing.
            self._swap.new.mkdir(parents=True, exist_ok=True)
            for name in list(self._files)[self._ranks.rank :: self._ranks.size]:
                write_tensors(self._swap.new / name, self._files[name], progress)

        agree(self._ranks, write_own_files, lambda _: self._publish(progress))

    def _without_ties(self, names: dict[str, str], ties: dict[str, str] | None) -> dict[str, str]:
        """Leave out the keys that loading ties to another. Any other tie needs both copies."""
        if ties is None:
            twins = (key for key in names if key != _HEAD and names[key] == names.get(_HEAD))
            ties = {_HEAD: next(twins, "")} if self._config.get("tie_word_embeddings") else {}
        if all(names.get(key) == names.get(source) for key, source in ties.items() if key in names):
            return {key: name for key, name in names.items() if key not in ties}
        # A server that trusts the config would drop the head.
        self._config["tie_word_embeddings"] = False
        if "tie_word_embeddings" in (text := self._config.get("text_config") or {}):
            self._config["text_config"] = {**text, "tie_word_embeddings": False}
        return names

    def _make_stage(self) -> None:
        self._held.enter_context(claim(self._folder))
        # First what a killed export left, and in the end what this one leaves.
        self._swap.finish()
        if self.stage.exists():
            shutil.rmtree(self.stage)
        self._held.callback(self._swap.finish)
        _check_replaceable(self._folder)
        self.stage.mkdir()

    def _publish(self, progress: Progress) -> None:
        documents = {CONFIG: self._config}
        if WEIGHTS not in self._files:
            weight_map = {tensor.name: name for name, group in self._files.items() for tensor in group}
            metadata = {"total_size": self.bytes, "writer": "tpembed"}
            documents[WEIGHTS_INDEX] = {"metadata": metadata, "weight_map": weight_map}
        if self._settings.get("generation_config") is not None:
            documents[GENERATION_CONFIG] = self._settings["generation_config"]
        obsolete = self._tokenizer.stage(self._folder, self._swap.new, self._config, progress)
        for name, document in documents.items():
            write_json(self._swap.new / name, document)
        obsolete += [WEIGHTS, WEIGHTS_INDEX, GENERATION_CONFIG, *filter(_OUR_SHARD.fullmatch, os.listdir(self._folder))]
        self._swap.commit(name for name in obsolete if (self._folder / name).exists())
        # Before the other ranks return, which may read or write the folder at once.
        self._held.close()


def _cast(key: str, source: Stored, dtype: Any) -> Stored:
    def read(target: torch.Tensor, offset: list[int]) -> None:
        block = source.part(offset, target.shape)
        if (overflowed := target.copy_(block).isinf()).any():
            finite = [value for value in block[overflowed].double().unique().tolist() if abs(value) < torch.inf]
            if finite:
                raise ValueError(f"{key} holds {finite[-1]:g}, too large for {dtype}; export in a wider dtype")

    return source if source.dtype == dtype else View.of(source, source.shape, read, dtype)


def _check_replaceable(folder: Path) -> None:
    if (folder / ADAPTER_CONFIG).exists():
        raise FileExistsError(
            f"{folder} has an adapter, which transformers would apply on top of the export; export to another folder"
        )
    present = [folder / name for name in (WEIGHTS, WEIGHTS_INDEX) if (folder / name).exists()]
    foreign = [*(path for path in present if not _is_ours(path)), *folder.glob(DISTRIBUTED_SHARDS)]
    if not present:
        foreign += [folder / name for name in (CONFIG, GENERATION_CONFIG) if (folder / name).exists()]
    if foreign:
        raise FileExistsError(f"{foreign[0]} was not written by tpembed; export to another folder")


def _is_ours(path: Path) -> bool:
    try:
        metadata = read_header(path)[1] if path.name == WEIGHTS else json.loads(path.read_bytes())["metadata"]
        return metadata["writer"] == "tpembed"
    except (ValueError, LookupError, TypeError, RecursionError):
        return False
