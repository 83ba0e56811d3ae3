"""A text file as batches of tokens."""

from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import tpembed


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from error
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text: it has zero bytes, as UTF-16 and binary files do")
    if not text.strip():
        raise ValueError(f"{path} is empty")
    return text


def read_tokens(path: Path | None, tokenizer: Any, seq_len: int) -> torch.Tensor:
    """Call it on every rank. All get the first one's text or error, since other nodes may have another file."""
    outcome: list[Any] = [None]
    if dist.get_rank() == 0:
        try:
            outcome[0] = "\n\n".join(topics.values()) if path is None else read_text(path)
        except ValueError as error:
            outcome[0] = error
    dist.broadcast_object_list(outcome, src=0)
    if isinstance(outcome[0], ValueError):
        raise outcome[0]
    tokens = torch.tensor(tokenizer.encode(outcome[0], verbose=False))
    if len(tokens) < seq_len:
        raise ValueError(f"{path or 'the text'} is too short: {len(tokens)} tokens, and a sequence takes {seq_len}")
    return tokens


def batches(
    tokens: torch.Tensor, size: int, seq_len: int, generator: torch.Generator, mesh: DeviceMesh
) -> Iterator[torch.Tensor]:
    """Random windows of the text: the same for TP peers, and different for each replica."""
    replica, replicas = tpembed.data_rank(mesh)
    windows = tokens.unfold(0, seq_len, 1)
    while True:
        starts = torch.randint(len(windows), (replicas, size), generator=generator)
        yield windows[starts[replica]].to(mesh.device_type)
