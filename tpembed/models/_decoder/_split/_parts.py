"""Cutting a batch's tokens, counted row after row, into one or two parts.

A part is a matrix with a row for each token, and then rows of zeros until the ranks divide it. Each rank owns an equal
run of those rows, so a collective needs no reordering. The cut lies between two sequences if it can. Otherwise
attention joins the parts again, between its projections.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from tpembed.ops.attention._causal import PackedSequences

Tensor = torch.Tensor

# The smaller part has at least this share of the tokens, or it would hide too little of the other's traffic.
LEAST_SHARE = 1 / 3
# A cut within a sequence lies at a multiple of this, which spares the first part's matmuls a remainder.
_TILE = 128


class Part(NamedTuple):
    tokens: int
    rows: int


class Sequences(NamedTuple):
    """Tokens that attention takes in one call."""

    # The rows and their length.
    shape: tuple[int, ...]
    packed: PackedSequences | None
    # RoPE's cosines and sines for each kind of layer.
    angles: dict[str, Any]


class Cut(NamedTuple):
    parts: Sequence[Part]
    # One for each part, or one for both.
    sequences: Sequence[Sequences]

    def split(self, x: Tensor) -> list[Tensor]:
        """The parts of a matrix with a row for each token."""
        pieces = x.split([part.tokens for part in self.parts]) if len(self.parts) > 1 else [x]
        return [with_padding(piece, part) for piece, part in zip(pieces, self.parts, strict=True)]

    def join(self, matrices: Sequence[Tensor]) -> Tensor:
        """The reverse of `split`."""
        pieces = [without_padding(each, part) for each, part in zip(matrices, self.parts, strict=True)]
        return torch.cat(pieces) if len(pieces) > 1 else pieces[0]


def with_padding(x: Tensor, part: Part) -> Tensor:
    return x if part.rows == part.tokens else F.pad(x, (0, 0, 0, part.rows - part.tokens))


def without_padding(x: Tensor, part: Part) -> Tensor:
    return x if part.rows == part.tokens else x[: part.tokens]


def cut(whole: Sequences, count: int, ranks: int) -> Cut:
    """`count` parts, for this many ranks."""
    (batch, length), packed = whole.shape, whole.packed
    tokens = batch * length

    def parts(*sizes: int) -> list[Part]:
        return [Part(size, -(-size // ranks) * ranks) for size in sizes]

    if count == 1:
        return Cut(parts(tokens), [whole])
    lengths = [length] * batch if packed is None else packed.lengths
    before, first = min(enumerate(accumulate(lengths), 1), key=lambda each: abs(2 * each[1] - tokens))
    if min(first, tokens - first) < LEAST_SHARE * tokens:
        multiple = math.lcm(ranks, _TILE)
        first = tokens // 2 // multiple * multiple or tokens // 2
        return Cut(parts(first, tokens - first), [whole])
    if packed is None:
        halves = [_rows(whole, slice(None, before), before), _rows(whole, slice(before, None), batch - before)]
    else:
        halves = [_run(whole, slice(None, first), lengths[:before]), _run(whole, slice(first, None), lengths[before:])]
    return Cut(parts(first, tokens - first), halves)


def _rows(whole: Sequences, rows: slice, count: int) -> Sequences:
    angles = {
        kind: tuple(each if each.shape[0] == 1 else each[rows] for each in pair) for kind, pair in whole.angles.items()
    }
    return Sequences((count, whole.shape[1]), None, angles)


def _run(whole: Sequences, tokens: slice, lengths: Sequence[int]) -> Sequences:
    """Some packed sequences, as one row."""
    assert whole.packed is not None
    angles = {
        kind: tuple(each.expand(*whole.shape, -1).flatten(0, 1)[None, tokens] for each in pair)
        for kind, pair in whole.angles.items()
    }
    return Sequences((1, sum(lengths)), PackedSequences(lengths, whole.packed.offsets.device), angles)
