"""How large a checkpoint's JSON may be. Parsed, it takes many times its size in memory, on every rank."""

import json
import os
from pathlib import Path
from typing import Any

MAX_NESTING = 100
# About 90,000 files, two for each rank.
_MAX_MANIFEST_BYTES = 16 << 20
_INDEX_SETTING = "TPEMBED_MAX_INDEX_MIB"


def check_manifest_size(path: Path, size: int) -> None:
    if size > _MAX_MANIFEST_BYTES:
        raise ValueError(f"{path} takes {size:,} bytes, over a manifest's limit of {_MAX_MANIFEST_BYTES >> 20} MiB")


def check_index_size(folder: Path, size: int, data_files: int) -> None:
    """The limit grows with the job, since the index lists each piece of each file."""
    setting = os.environ.get(_INDEX_SETTING) or str(32 + 2 * data_files)
    if not setting.isdecimal():
        raise ValueError(f"{_INDEX_SETTING} must be a whole number, not {setting!r}")
    if size > int(setting) << 20:
        raise ValueError(
            f"the index of {folder} takes {size:,} bytes, over its limit of {setting} MiB; keep long lists in extra as "
            f"tensors or arrays, or set {_INDEX_SETTING} to a higher limit for both saving and loading"
        )


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except RecursionError:
        raise ValueError(f"{path} is damaged: it is nested more than {MAX_NESTING} deep") from None
    except MemoryError:
        raise ValueError(f"{path} does not fit in this process's memory") from None
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from error
