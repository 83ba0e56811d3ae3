"""Where a Hugging Face model came from, and the files of the tokenizer that belongs to it."""

import json
import os
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from tpembed.checkpoint._storage._files import Progress

# The contents of files, by their paths from a model's folder.
Files = dict[str, bytes]

TOKENIZER_CONFIG = "tokenizer_config.json"
TEMPLATES = ("chat_template.jinja", "additional_chat_templates/*.jinja")
_VOCABULARIES = (
    "tokenizer.json",
    "tokenizer.[0-9]*.json",
    "tokenizer.model*",
    "vocab.json",
    "vocab.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tekken.json",
    "tiktoken.model",
)
_PATTERNS = (*_VOCABULARIES, *TEMPLATES, TOKENIZER_CONFIG, "merges.txt", "special_tokens_map.json", "added_tokens.json")
_MOST_BYTES = 128 << 20
_ANSWER_SECONDS, _DOWNLOAD_SECONDS = 5, 60


def tokenizer_names(folder: Path, patterns: tuple[str, ...] = _PATTERNS) -> list[str]:
    paths = (path for pattern in patterns for path in folder.glob(pattern))
    return sorted({path.relative_to(folder).as_posix() for path in paths if path.is_file()})


def read_tokenizer(folder: Path) -> Files:
    """The tokenizer's files, or none if the folder has no vocabulary, or they are too large or unreadable."""
    with suppress(OSError):
        names = tokenizer_names(folder) if tokenizer_names(folder, _VOCABULARIES) else []
        if sum((folder / name).stat().st_size for name in names) <= _MOST_BYTES:
            return {name: (folder / name).read_bytes() for name in names}
    return {}


def download_tokenizer(name: str, commit: str, subfolders: tuple[str, ...] = ("",), **options: Any) -> None:
    import huggingface_hub

    patterns = [Path(subfolder, pattern).as_posix() for subfolder in subfolders for pattern in _PATTERNS]
    huggingface_hub.snapshot_download(name, revision=commit, allow_patterns=patterns, **options)


def remember(model: Any, folder: Path) -> None:
    """Keep this folder's tokenizer with a model that was just loaded, since the folder may be gone by its export."""
    source = {"name": model.name_or_path, "folder": str(folder.absolute()), "vocab_size": vocab_size(model.config)}
    model._tpembed_source = source, read_tokenizer(folder)


def source_of(model: Any) -> dict[str, Any] | None:
    """Where the model was loaded from, as JSON. It touches neither the disk nor the network."""
    if remembered := vars(model).get("_tpembed_source"):
        return remembered[0]
    name = str(model.name_or_path or "")
    return {"name": name, "folder": os.path.abspath(name), "vocab_size": None} if name else None


def saved_source(settings: dict[str, Any]) -> dict[str, Any] | None:
    """The source in the `transformers` section of a checkpoint's index. Older checkpoints have none."""
    match settings:
        case {"source": {"name": str(), "folder": str(), "vocab_size": int() | None} as source}:
            return dict(source)
    return None


def remembered_tokenizer(model: Any) -> Files:
    return vars(model).get("_tpembed_source", (None, {}))[1]


def find_tokenizer(source: dict[str, Any], progress: Progress) -> tuple[Files, int | None]:
    """The source's tokenizer as it is now, and the size of its model's vocabulary. A source that is gone has none."""
    with suppress(ImportError, OSError, ValueError):
        folder = Path(source["folder"])
        if not folder.is_dir():
            folder = _snapshot_with_tokenizer(source["name"], progress)
        # The config there says best whom the tokenizer is for, since the folder may have been overwritten.
        config = folder / "config.json"
        size = vocab_size(json.loads(config.read_bytes())) if config.is_file() else source["vocab_size"]
        return read_tokenizer(folder), size
    return {}, None


def vocab_size(config: Any) -> int | None:
    """Of a transformers config, or the contents of its file."""
    fields = config if isinstance(config, dict) else config.to_dict()
    return (fields.get("text_config") or fields).get("vocab_size")


def _snapshot_with_tokenizer(name: str, progress: Progress) -> Path:
    """The hub is asked only about a model in its cache, so never about the name of a folder that was deleted."""
    import huggingface_hub

    if not isinstance(config := huggingface_hub.try_to_load_from_cache(name, "config.json"), str):
        raise FileNotFoundError(name)
    snapshot, downloaded = Path(config).parent, threading.Event()
    if tokenizer_names(snapshot, _VOCABULARIES):
        return snapshot
    deadline = time.monotonic() + _ANSWER_SECONDS

    def download() -> None:
        nonlocal deadline
        with suppress(Exception):
            huggingface_hub.HfApi().model_info(name, revision=snapshot.name, timeout=_ANSWER_SECONDS)
            deadline += _DOWNLOAD_SECONDS
            download_tokenizer(name, snapshot.name)
            downloaded.set()

    # In a thread, since the client's own timeouts and retries can take many minutes.
    thread = threading.Thread(target=download, name="tpembed-tokenizer", daemon=True)
    thread.start()
    while thread.is_alive() and time.monotonic() < deadline:
        thread.join(0.1)
        progress(0)
    if not downloaded.is_set():
        raise TimeoutError(name)
    return snapshot
