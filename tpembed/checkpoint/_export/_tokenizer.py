"""Which tokenizer an export gets: the one that was passed, the one that the user saved there, or the source's."""

import hashlib
import json
import logging
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tpembed.checkpoint._source import (
    TEMPLATES,
    TOKENIZER_CONFIG,
    Files,
    find_tokenizer,
    read_tokenizer,
    tokenizer_names,
    vocab_size,
)
from tpembed.checkpoint._storage._files import Progress, write_json
from tpembed.checkpoint._storage._folder import absolute

# Has the checksums of the tokenizer files that an export wrote. Any other, or one that has changed, is the user's.
RECORD = ".tpembed-tokenizer.json"
_REMEDY = "export with tokenizer=, or call the tokenizer's save_pretrained on the folder"
# Without any files, AutoTokenizer builds an empty tokenizer for many models, which encodes every text as []. This makes
# it raise instead, with the value in its message. Saving a tokenizer overwrites it.
_PLACEHOLDER = json.dumps({"padding_side": f"none, since this export has no tokenizer; {_REMEDY}"}).encode()
_logger = logging.getLogger("tpembed")


@dataclass(frozen=True)
class TokenizerChoice:
    """What is known of the tokenizer before the export's folder is looked at.

    Args:
        given: A tokenizer, or a folder with one.
        source: From `source_of`.
        remembered: The source's tokenizer, if the model has kept it.
    """

    given: Any = None
    source: dict[str, Any] | None = None
    remembered: Files = field(default_factory=dict)

    def stage(self, folder: Path, new: Path, config: dict[str, Any], progress: Progress) -> list[str]:
        """Write the tokenizer for `folder` in the empty folder `new`, and return the names of the files it replaces."""
        size, record = vocab_size(config), _read_record(folder)
        present = _checksums(folder)
        ours = [name for name, checksum in present.items() if checksum == record["files"].get(name)]
        users = set(present) - set(ours)
        origin = _checksum(json.dumps([self.source and self.source["folder"], size]).encode())
        same_model = self.source is not None and record.get("origin") == origin

        if isinstance(self.given, str | os.PathLike):
            if not (files := read_tokenizer(absolute(self.given))):
                raise FileNotFoundError(f"{self.given} is not a folder with a tokenizer")
            _write(new, _without_legacy_files(files))
        elif self.given is not None:
            self.given.save_pretrained(new)
        elif users - set(tokenizer_names(folder, TEMPLATES)):
            return [RECORD, *(name for name in ours if present[name] == _checksum(_PLACEHOLDER))]
        elif same_model and record.get("given"):
            return []
        elif files := self._of_source(folder, size, progress, quiet=same_model):
            _write(new, {name: content for name, content in files.items() if name not in users})
        elif same_model:
            return []
        else:
            _write(new, {TOKENIZER_CONFIG: _PLACEHOLDER})
            return [RECORD, *ours]
        write_json(new / RECORD, {"origin": origin, "given": self.given is not None, "files": _checksums(new)})
        return ours if self.given is None else list(present)

    def _of_source(self, folder: Path, size: int | None, progress: Progress, quiet: bool) -> Files:
        if self.source is None:
            return {}
        files, old_size = self.remembered, self.source["vocab_size"]
        if not files:
            files, old_size = find_tokenizer(self.source, progress)
        problem = f"none was found in {self.source['name']}"
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            # After `resize_token_embeddings(len(tokenizer))` with no new tokens, the source's is still the right one.
            if files and (size == old_size or size == _length(files)):
                return _without_legacy_files(files)
        if files and size != old_size:
            problem = f"that of {self.source['name']} is for a vocabulary of {old_size}, and the model's has {size}"
        if not quiet:
            _logger.warning("tpembed: %s gets no tokenizer, since %s; %s", folder, problem, _REMEDY)
        return {}


def _read_record(folder: Path) -> dict[str, Any]:
    with suppress(FileNotFoundError, ValueError):
        match json.loads((folder / RECORD).read_bytes()):
            case {"files": dict()} as record:
                return dict(record)
    return {"files": {TOKENIZER_CONFIG: _checksum(_PLACEHOLDER)}}


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _checksums(folder: Path) -> dict[str, str]:
    return {name: _checksum((folder / name).read_bytes()) for name in tokenizer_names(folder)}


def _write(folder: Path, files: Files) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def _length(files: Files) -> int:
    tokenizer = json.loads(files["tokenizer.json"])
    return max([len(tokenizer["model"]["vocab"]), *(token["id"] + 1 for token in tokenizer["added_tokens"])])


def _without_legacy_files(files: Files) -> Files:
    """Fold `special_tokens_map.json` into the config.

    transformers still reads that file but no longer writes it, so it would override a tokenizer that is saved later.
    """
    files = dict(files)
    config = json.loads(files.get(TOKENIZER_CONFIG, "{}"))
    special_tokens = json.loads(files.pop("special_tokens_map.json", "{}"))
    if "added_tokens_decoder" in config:
        # transformers then ignores both files.
        files.pop("added_tokens.json", None)
    elif special_tokens:
        files[TOKENIZER_CONFIG] = json.dumps(config | _as_in_config(special_tokens), indent=2).encode()
    return files


def _as_in_config(value: Any) -> Any:
    match value:
        case {"content": str()}:
            return {**value, "special": True, "__type": "AddedToken"}
        case dict():
            return {key: _as_in_config(item) for key, item in value.items()}
        case list():
            return [_as_in_config(item) for item in value]
    return value
