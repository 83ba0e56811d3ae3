"""Checking the arguments of a pooled lookup, and finding each key's bag."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tpembed.ops._checks import check_float, check_ids, check_same_device


class Bags(NamedTuple):
    # For each key, its bag. They do not decrease.
    of_key: Tensor
    # For each key, what its row is multiplied by.
    weights: Tensor | None
    number: int
    # The number of keys in every bag of a matrix, or 0.
    length: int = 0
    # With offsets: each bag's first key, and then the number of keys.
    bounds: Tensor | None = None

    def sizes(self, keys: Tensor, padding_key: int | None) -> Tensor:
        """The number of keys in each bag, without the padding key."""
        if padding_key is None:
            return keys.new_full((self.number,), self.length) if self.bounds is None else self.bounds.diff()
        counted = keys.long() != padding_key
        if self.bounds is None:
            return counted.view(self.number, self.length).sum(1)
        return F.pad(counted.cumsum(0), (1, 0))[self.bounds].diff()


def find_bags(
    keys: Tensor, offsets: Tensor | None, weights: Tensor | None, include_last_offset: bool, may_wait: bool
) -> Bags:
    """The bags of `nn.EmbeddingBag`'s arguments. On a GPU, bad offsets assert on the device unless `may_wait`."""
    if weights is not None:
        check_float("per_sample_weights", weights)
        check_same_device("per_sample_weights", weights, "the keys", keys)
        if weights.shape != keys.shape:
            shapes = f"{tuple(keys.shape)}, not {tuple(weights.shape)}"
            raise ValueError(f"per_sample_weights must have the shape of the keys, {shapes}")
        weights = weights.reshape(-1)
    if keys.ndim == 2 and offsets is None:
        number, length = keys.shape
        of_key = torch.arange(number, dtype=torch.int32, device=keys.device).repeat_interleave(length)
        return Bags(of_key, weights, number, length)
    if keys.ndim != 1 or offsets is None:
        given = f"the shape {tuple(keys.shape)} {'without' if offsets is None else 'with'} offsets"
        raise ValueError(f"bags are a vector of keys with offsets, or a matrix without, not {given}")
    bounds = _bounds(keys, offsets, include_last_offset, may_wait)
    places = torch.arange(keys.numel(), device=keys.device)
    of_key = torch.searchsorted(bounds[1:], places, right=True, out_int32=True)
    return Bags(of_key, weights, bounds.shape[0] - 1, 0, bounds)


def _bounds(keys: Tensor, offsets: Tensor, include_last_offset: bool, may_wait: bool) -> Tensor:
    check_ids("offsets", offsets)
    check_same_device("offsets", offsets, "the keys", keys)
    if offsets.ndim != 1 or (include_last_offset and offsets.shape[0] == 0):
        raise ValueError(f"offsets must be a vector with each bag's start, but its shape is {tuple(offsets.shape)}")
    count = keys.shape[0]
    bounds = offsets.to(torch.int64, copy=True) if include_last_offset else F.pad(offsets.long(), (0, 1), value=count)
    valid = (bounds[0] == 0) & (bounds[-1] == count) & (bounds.diff() >= 0).all()
    problem = f"offsets must start at 0, not decrease, and {'end at' if include_last_offset else 'not exceed'} the"
    if torch.compiler.is_compiling() or (keys.is_cuda and not may_wait):
        torch._assert_async(valid, f"tpembed: {problem} number of keys")
    elif not valid:
        raise ValueError(f"{problem} number of keys, which is {count}")
    return bounds
