"""A checkpoint's folder: which files are tpembed's, and the atomic rename of the manifest that commits a save."""

import json
import logging
import os
import re
from pathlib import Path
from typing import Any

from tpembed.checkpoint._files import make_folder, sync_folder, write_json

VERSION = 1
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
    """The folder that a user's path names, with `~` expanded."""
    text = os.fspath(path)
    if not text:
        raise ValueError("path must not be empty")
    if _URL.match(text):
        raise ValueError(f"{text} is a URL, but tpembed needs a folder; mount the storage, or copy the files yourself")
    return Path(os.path.expanduser(text)).absolute()


def data_file_name(token: str, section: str, rank: int) -> str:
    return f"tpembed-{token}-{section}-{rank:05}.safetensors"


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    if not path.is_file():
        raise FileNotFoundError(f"{folder} is not a complete checkpoint: {path} is missing")
    try:
        manifest = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    match manifest:
        case {"format": "tpembed-checkpoint", "version": int(version)} if version > VERSION:
            raise NewerFormatError(
                f"{path} has format version {version}, but this tpembed reads up to {VERSION}; upgrade tpembed"
            )
        case {"format": "tpembed-checkpoint", "version": 1, "index": str(index), "files": dict(files)}:
            if index in files and all(_is_record(name, record) for name, record in files.items()):
                return manifest
    raise ValueError(f"{path} is damaged: it does not list a checkpoint's files")


def check_sizes(folder: Path, files: dict[str, Any]) -> None:
    for name, record in files.items():
        path = folder / name
        if not path.is_file():
            raise FileNotFoundError(f"{path} is missing")
        if (size := path.stat().st_size) != record["bytes"]:
            raise ValueError(f"{path} is damaged: it has {size} bytes, but {MANIFEST} says {record['bytes']}")


def prepare(folder: Path) -> None:
    """Create the folder and delete leftovers of failed saves. A checkpoint that is there stays loadable."""
    make_folder(folder)
    try:
        read_manifest(folder)
    except NewerFormatError:
        raise
    except (FileNotFoundError, ValueError):
        pass
    sweep(folder)


def commit(folder: Path, token: str, index: dict[str, Any], files: dict[str, Any]) -> None:
    try:
        check_sizes(folder, files)
    except FileNotFoundError as error:
        raise FileNotFoundError(f"{error}; all ranks must save to one shared filesystem") from error
    index_name, staged = f"tpembed-{token}-index.json", folder / f"tpembed-{token}-manifest.json"
    files = {index_name: write_json(folder / index_name, index, indent=None), **files}
    write_json(staged, {"format": _FORMAT, "version": VERSION, "index": index_name, "files": files})
    sync_folder(folder)
    os.replace(staged, folder / MANIFEST)
    sync_folder(folder)


def sweep(folder: Path) -> None:
    """Delete the files of failed and replaced saves. If the manifest is unreadable, keep all: any may be needed."""
    try:
        needed = read_manifest(folder)["files"] if (folder / MANIFEST).exists() else {}
        for path in folder.iterdir():
            if _OUR_FILE.fullmatch(path.name) and path.name not in needed:
                path.unlink()
    except ValueError:
        pass
    except OSError as error:
        _logger.warning("tpembed: could not delete unused files in %s: %s", folder, error)


def delete(folder: Path) -> None:
    """Delete the checkpoint, and the folder too unless it holds anything else."""
    (folder / MANIFEST).unlink(missing_ok=True)
    sweep(folder)
    if not any(folder.iterdir()):
        folder.rmdir()


def has_our_files(folder: Path) -> bool:
    return any(path.name == MANIFEST or _OUR_FILE.fullmatch(path.name) for path in folder.iterdir())


def _is_record(name: str, record: Any) -> bool:
    match record:
        case {"bytes": int(), "sha256": str()}:
            # The pattern also keeps an untrusted manifest from naming a file outside the folder.
            return _OUR_FILE.fullmatch(name) is not None
    return False
