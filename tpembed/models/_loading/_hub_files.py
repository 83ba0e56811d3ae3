"""Finding the files of a Hugging Face model, in a folder or on the hub, and refusing those past a limit."""

import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tpembed.checkpoint._export import DISTRIBUTED_SHARDS, WEIGHTS, WEIGHTS_INDEX
from tpembed.checkpoint._source import download_tokenizer, tokenizer_names
from tpembed.checkpoint._storage._files import read_header
from tpembed.checkpoint._storage._stored import Stored

HUB_ARGUMENTS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
# Parsed JSON can take 25 times the memory of its text. The largest mixtures of experts have about 140,000 tensors.
_CONFIG_MIB, _INDEX_MIB, _HEADERS_MIB, _MOST_LEVELS = 2, 24, 24, 32
# A config builds a list or a dict of each of these lengths.
_COUNTS, _LARGEST_COUNT = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "num_labels"), 100_000
_logger = logging.getLogger("tpembed")


class HubFiles:
    """The files of one model. Those on the hub are downloaded when first asked for, and all come from one commit."""

    def __init__(self, name_or_path: str | os.PathLike[str], arguments: dict[str, Any]) -> None:
        from huggingface_hub.utils import validate_repo_id

        self.name, self.arguments = os.path.expanduser(name_or_path), dict(arguments)
        self.subfolder = self.arguments["subfolder"] = os.fspath(self.arguments.get("subfolder") or "")
        self._is_local = os.path.isdir(self.name)
        self._root = Path(self.name)
        if not self._is_local:
            try:
                validate_repo_id(self.name)
            except ValueError as error:
                raise FileNotFoundError(
                    f"{self.name} is neither a folder nor the name of a model on the hub"
                ) from error

    @property
    def folder(self) -> Path:
        """Where the files lie, once one has been found."""
        return self._root / self.subfolder

    def find(self, name: str) -> Path | None:
        from transformers.utils import cached_file

        if (
            found := cached_file(self.name, name, _raise_exceptions_for_missing_entries=False, **self.arguments)
        ) is None:
            return None
        if not self._is_local:
            self._root = Path(found).parents[len(Path(self.subfolder, name).parts) - 1]
            self.arguments["revision"] = self._root.name
        return Path(found)

    def missing(self, name: str, message: str) -> FileNotFoundError:
        """The error for a file that `find` did not find, unless transformers raises one, as for an unreachable hub."""
        from transformers.utils import cached_file

        if not self._is_local and self._root == Path(self.name):
            cached_file(self.name, name, **self.arguments)
        return FileNotFoundError(f"{Path(self.name, self.subfolder)} {message}")

    def find_config(self, name: str) -> Path | None:
        """As `find`, but check the limits before transformers reads the file, or any that it refers to."""
        if path := self.find(name):
            for other in read_config(path).get("configuration_files") or ():
                if alternative := self.find(_inside(other, path)):
                    read_config(alternative)
        return path

    def tensors(self, variant: str | None, named_in_config: str | None) -> dict[str, Stored]:
        """The stored tensors, from the files that transformers would choose."""
        from transformers.modeling_utils import _add_variant
        from transformers.utils.hub import cached_files

        usual = [_add_variant(name, variant) for name in (WEIGHTS, WEIGHTS_INDEX)]
        names = [_inside(named_in_config, "the config")] if named_in_config else usual
        if self._is_local and any(self.folder.glob(DISTRIBUTED_SHARDS)):
            raise NotImplementedError(
                f"{self.folder} is a distributed checkpoint of transformers; load it there, and save it as a plain one"
            )
        if (first := next(filter(None, map(self.find, names)), None)) is None:
            wanted = f"no {names[0]}, which its config names" if named_in_config else f"neither {' nor '.join(names)}"
            raise self.missing(names[0], f"has {wanted}; pickled weights are not read")
        paths = [first]
        if first.name.endswith(".json"):
            if not isinstance(file_of := _read_json(first, _INDEX_MIB).get("weight_map"), dict) or not file_of:
                raise ValueError(f"{first} is damaged: it has no weight_map")
            shards = sorted({_inside(file, first) for file in file_of.values()})
            if not self._is_local:
                cached_files(self.name, shards, **self.arguments)
            paths = [self.folder / shard for shard in shards]
        if sum(map(_header_bytes, paths)) > _HEADERS_MIB << 20:
            raise ValueError(f"the headers of the weights in {self.folder} are over the limit of {_HEADERS_MIB} MiB")
        # As in transformers, the index only lists the files, and a later file's tensor replaces an earlier one's.
        return {key: Stored.in_one_piece(key, entry) for path in paths for key, entry in read_header(path)[0].items()}

    def tokenizer_folder(self) -> Path:
        """Download the tokenizer too, so that an export needs no network. The model loads without one."""
        if not self._is_local and not self.arguments.get("local_files_only"):
            options = {key: self.arguments[key] for key in ("cache_dir", "token") if key in self.arguments}
            try:
                download_tokenizer(self.name, self._root.name, ("", self.subfolder), **options)
            except Exception as error:
                _logger.info("tpembed: could not download the tokenizer of %s: %r", self.name, error)
        return self.folder if tokenizer_names(self.folder) else self._root


def read_config(path: Path) -> dict[str, Any]:
    config = _read_json(path, _CONFIG_MIB)
    for fields in (each for level in _levels(config) for each in level if isinstance(each, dict)):
        for name in _COUNTS:
            if isinstance(fields.get(name), int) and fields[name] > _LARGEST_COUNT:
                raise ValueError(f"{name} is {fields[name]:,} in {path}, over the limit of {_LARGEST_COUNT:,}")
    return config


def _read_json(path: Path, most_mib: int) -> dict[str, Any]:
    if (size := path.stat().st_size) > most_mib << 20:
        raise ValueError(f"{path} has {size:,} bytes, over the limit of {most_mib} MiB")
    try:
        document = json.loads(path.read_bytes())
        too_deep = sum(1 for _ in _levels(document)) > _MOST_LEVELS
    except RecursionError:
        too_deep = True
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    if too_deep:
        raise ValueError(f"{path} is nested deeper than the limit of {_MOST_LEVELS} levels")
    if not isinstance(document, dict):
        raise ValueError(f"{path} is damaged: it is not a JSON object")
    return document


def _levels(document: Any) -> Iterator[list[Any]]:
    """The lists and dicts at each depth."""
    level = [document]
    while level := [each for each in level if isinstance(each, dict | list)]:
        yield level
        level = [item for each in level for item in (each.values() if isinstance(each, dict) else each)]


def _inside(name: object, named_by: object) -> str:
    if not isinstance(name, str) or Path(name).anchor or ".." in Path(name).parts:
        raise ValueError(f"{named_by} names {name}, which is not a file of its folder")
    return name


def _header_bytes(path: Path) -> int:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
    # A longer one is damage, such as a Git LFS pointer, which reading the header reports.
    return length if length <= path.stat().st_size else 0
