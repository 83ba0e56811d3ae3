"""A checkpoint's folder: which files are tpembed's, and the atomic rename of the manifest that commits a save.

A save creates its draft manifest before any other file, and a sweep deletes the drafts before any other file. So a save
that has lost a file to another writer cannot commit, even where the filesystem has no locks to keep the two apart.
"""

import json
import logging
import os
import re
from pathlib import Path
from typing import Any

from tpembed.checkpoint._storage._claim import CLAIM, ClaimedError, blaming_another_writer, claim
from tpembed.checkpoint._storage._files import sync_folder, write_bytes
from tpembed.checkpoint._storage._limits import check_manifest_size, read_json

VERSION = 2
MANIFEST = "tpembed-checkpoint.json"
_FORMAT = "tpembed-checkpoint"
# Each save has a token of its own, so it never writes to a file of the checkpoint that it replaces.
_OUR_FILE = re.compile(r"tpembed-[0-9a-f]{16}-((model|state)-[0-9]+\.safetensors|(index|manifest)\.json)")
# One slash is enough, since `Path` drops the second. A single letter is a drive.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+::)*[A-Za-z][A-Za-z0-9+.-]+:/")
_logger = logging.getLogger("tpembed")


class NewerFormatError(ValueError):
    pass


def absolute(path: str | os.PathLike[str]) -> Path:
    return expanded(path).absolute()


def expanded(path: str | os.PathLike[str]) -> Path:
    """The folder that a user's path names, with `~` expanded."""
    text = os.fspath(path)
    if not text:
        raise ValueError("path must not be empty")
    if _URL.match(text):
        raise ValueError(f"{text} is a URL, but tpembed needs a folder; mount the storage, or copy the files yourself")
    return Path(os.path.expanduser(text))


def data_file_name(token: str, section: str, rank: int) -> str:
    return f"tpembed-{token}-{section}-{rank:05}.safetensors"


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    if not path.is_file():
        raise FileNotFoundError(f"{folder} is not a complete checkpoint: {path} is missing")
    check_manifest_size(path, path.stat().st_size)
    manifest = read_json(path)
    match manifest:
        case {"format": "tpembed-checkpoint", "version": int(version)} if version > VERSION:
            raise NewerFormatError(
                f"{path} has format version {version}, but this tpembed reads up to {VERSION}; upgrade tpembed"
            )
        case {"format": "tpembed-checkpoint", "version": 1 | 2, "index": str(index), "files": dict(files)}:
            abandons = manifest.get("abandons", [])
            lists_names = isinstance(abandons, list) and all(isinstance(name, str) for name in abandons)
            if lists_names and index in files and all(_is_record(name, record) for name, record in files.items()):
                return manifest
    raise ValueError(f"{path} is damaged: it does not list a checkpoint's files")


def check_sizes(folder: Path, files: dict[str, Any]) -> None:
    for name, record in files.items():
        path = folder / name
        if not path.is_file():
            raise FileNotFoundError(f"{path} is missing")
        if (size := path.stat().st_size) != record["bytes"]:
            raise ValueError(f"{path} is damaged: it has {size} bytes, but {MANIFEST} says {record['bytes']}")


def prepare(folder: Path, token: str) -> None:
    """Delete leftovers of failed saves, and start this one. A checkpoint that is there stays loadable."""
    try:
        read_manifest(folder)
    except NewerFormatError:
        raise
    except (FileNotFoundError, ValueError):
        pass
    sweep(folder)
    with blaming_another_writer(folder):
        _draft(folder, token).touch()


def version_for(index: dict[str, Any]) -> int:
    """The earliest format that can hold this index. Version 2 added tensors that are left out."""
    return 2 if any("checksum" in fields for fields in index["tensors"].values()) else 1


def commit(folder: Path, token: str, index: bytes, files: dict[str, Any], fields: dict[str, Any]) -> None:
    """`fields` are the manifest's others: its version, and its place in a run."""
    index_name, draft = f"tpembed-{token}-index.json", _draft(folder, token)
    try:
        check_sizes(folder, files)
        files = {index_name: write_bytes(folder / index_name, [index]), **files}
        manifest = {"format": _FORMAT, **fields, "index": index_name, "files": files}
        text = json.dumps(manifest, indent=2).encode()
        check_manifest_size(folder / MANIFEST, len(text))
        # This mode does not create the draft again if another writer has deleted it.
        write_bytes(draft, [text], "r+b")
        sync_folder(folder)
        os.replace(draft, folder / MANIFEST)
        sync_folder(folder)
    except FileNotFoundError as error:
        if not draft.exists():
            raise ClaimedError(folder) from error
        raise FileNotFoundError(f"{error}; all ranks must save to one shared filesystem") from error


def sweep(folder: Path, token: str = "") -> None:
    """Delete the files of failed and replaced saves, or only of the one with `token`.

    If the manifest is unreadable, keep all but the drafts: any may be needed.
    """

    def listed() -> list[Path]:
        return [path for path in folder.iterdir() if _OUR_FILE.fullmatch(path.name) and token in path.name]

    try:
        found = listed()
        # Listed anew, since a listing may miss a file that is created while it runs, and show a later one.
        for path in listed():
            if path.name.endswith("-manifest.json"):
                path.unlink(missing_ok=True)
        needed = read_manifest(folder)["files"] if (folder / MANIFEST).exists() else {}
        for path in found:
            if path.name not in needed:
                path.unlink(missing_ok=True)
    except (FileNotFoundError, ValueError):
        pass
    except OSError as error:
        _logger.warning("tpembed: could not delete unused files in %s: %s", folder, error)


def delete(folder: Path) -> None:
    """Delete the checkpoint, and the folder too unless it holds anything else."""
    with claim(folder):
        (folder / MANIFEST).unlink(missing_ok=True)
        sweep(folder)
    if not any(folder.iterdir()):
        folder.rmdir()


def has_our_files(folder: Path) -> bool:
    return any(path.name in (MANIFEST, CLAIM) or _OUR_FILE.fullmatch(path.name) for path in folder.iterdir())


def _draft(folder: Path, token: str) -> Path:
    return folder / f"tpembed-{token}-manifest.json"


def _is_record(name: str, record: Any) -> bool:
    match record:
        case {"bytes": int(), "sha256": str()}:
            # The pattern also keeps an untrusted manifest from naming a file outside the folder.
            return _OUR_FILE.fullmatch(name) is not None
    return False
