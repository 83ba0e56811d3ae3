"""Batches of random text for a whole model, laid out as transformers' collators do."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from benchmarks import data
from benchmarks.cases.loss import IGNORED


class Batch(NamedTuple):
    # Each is a sequence of its own, which attends to no other.
    documents: Sequence[Tensor]
    # What a user passes to the model.
    inputs: dict[str, Any]
    # The same tokens, with the arguments and the attention function that are fastest for the peers.
    tuned_inputs: dict[str, Any]
    is_packed: bool = False


def whole_rows(rows: int, length: int, vocab: int, device: torch.device) -> Batch:
    ids = data.skewed_ids(rows * length, vocab, device).view(rows, length)
    inputs = {"input_ids": ids, "labels": ids}
    return Batch(ids.unbind(), inputs, inputs)


def padded_rows(rows: int, length: int, vocab: int, device: torch.device) -> Batch:
    """Half of it is padding, on the right. No counted token attends to that, so the peers may leave out the mask."""
    lengths = torch.linspace(length / 16, length * 15 / 16, rows).round().long()[torch.randperm(rows)].tolist()
    documents = data.skewed_ids(sum(lengths), vocab, device).split(lengths)
    labels = pad_sequence([*documents, documents[0].new_zeros(length)], batch_first=True, padding_value=IGNORED)[:-1]
    unmasked = {"input_ids": labels.clamp(min=0), "labels": labels}
    return Batch(documents, unmasked | {"attention_mask": (labels != IGNORED).long()}, unmasked)


def packed_row(tokens: int, shortest: int, longest: int, vocab: int, device: torch.device) -> Batch:
    """As from `DataCollatorWithFlattening`. The peers also get what its `return_flash_attn_kwargs` adds."""
    lengths: list[int] = []
    while (left := tokens - sum(lengths)) > longest:
        lengths.append(int(torch.randint(shortest, min(longest, left - shortest) + 1, ())))
    lengths.append(left)
    ids = data.skewed_ids(tokens, vocab, device)[None]
    positions = torch.cat([torch.arange(each, device=device) for each in lengths])[None]
    inputs = {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, IGNORED)}
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
    hints = {"cu_seq_lens_q": offsets, "max_length_q": max(lengths)}
    return Batch(ids[0].split(lengths), inputs, inputs | hints, is_packed=True)
