"""A text file as batches of tokens."""

from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

import tpembed


class ByteTokenizer:
    def encode(self, text: str, verbose: bool = False) -> list[int]:
        return list(text.encode())

    def decode(self, ids: list[int]) -> str:
        return bytes(token for token in ids if token < 256).decode(errors="replace")


def read_tokens(path: Path | None, tokenizer: Any, seq_len: int) -> torch.Tensor:
    try:
        text = "\n\n".join(topics.values()) if path is None else path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from error
    if not text.strip():
        raise ValueError(f"{path} is empty")
    tokens = torch.tensor(tokenizer.encode(text, verbose=False))
    if len(tokens) < seq_len:
        raise ValueError(f"{path or 'the text'} is too short: {len(tokens)} tokens, and --seq-len is {seq_len}")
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
