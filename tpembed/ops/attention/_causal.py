"""Causal attention by PyTorch's fastest kernel for the case, with no square mask where one can be avoided."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F

from tpembed._dtypes import matmul_dtype

Tensor = torch.Tensor

# SDPA may choose cuDNN, which is the fastest, but stalls to build a plan for each new shape. Lengths that are not a
# multiple of this tend to change with every batch, so they take flash attention.
_USUAL_LENGTHS = 128


class PackedSequences:
    """Where each sequence lies among a batch's tokens, which are counted row after row.

    Args:
        lengths: The sequences' lengths, which add up to the number of tokens. Empty ones are left out.
        device: The batch's device.
    """

    def __init__(self, lengths: Sequence[int], device: torch.device | str | None = None) -> None:
        if not all(isinstance(length, int) and length >= 0 for length in lengths):
            raise ValueError("lengths must be Python integers that are not negative")
        self.lengths = [length for length in lengths if length]
        self.tokens, self.longest = sum(self.lengths), max(self.lengths, default=0)
        if self.tokens >= 1 << 31:
            raise ValueError(f"a packed batch must have fewer than 2^31 tokens, not {self.tokens}")
        starts = torch.tensor([0, *accumulate(self.lengths)], dtype=torch.int32, device="cpu")
        #: Where each sequence starts, and then the number of tokens. Others call it `cu_seqlens`.
        self.offsets = starts.to(torch.get_default_device() if device is None else device, non_blocking=True)

    @classmethod
    def from_positions(cls, position_ids: Tensor) -> "PackedSequences":
        """A sequence starts with each row, and wherever a position is not one more than the last. The host waits."""
        positions = position_ids.cpu()
        starts = (positions.diff(prepend=positions[..., :1]) != 1).flatten().nonzero().flatten()
        return cls(starts.diff(append=starts.new_tensor([positions.numel()])).tolist(), position_ids.device)


def causal_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sequences: PackedSequences | None = None,
    *,
    window: int | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Each token attends to itself and to earlier ones of its sequence. Tensors are `[batch, length, heads, dim]`.

    Args:
        key, value: They may have fewer heads, each of which then serves a run of query heads.
        sequences: By default, each row is one sequence.
        window: How many tokens each one sees at most, itself included.
        scale: Multiplies the scores. By default `dim ** -0.5`.
    """
    _check(query, key, value, sequences, window)
    dtype = matmul_dtype(query, key, value)
    heads = query.to(dtype), key.to(dtype), value.to(dtype)
    if window is not None and window >= (query.shape[1] if sequences is None else sequences.longest):
        window = None
    is_plain = sequences is None and window is None
    if not query.numel() or (is_plain and (torch.compiler.is_compiling() or query.shape[1] % _USUAL_LENGTHS == 0)):
        return _by_sdpa(*heads, None, scale, dropout)
    if _has_flash(*heads, dropout):
        return _by_flash(*heads, sequences, window, scale, dropout)
    if sequences is None:
        mask = None if is_plain else causal_mask(query.shape[1], None, window, query.device)
        return _by_sdpa(*heads, mask, scale, dropout)
    rows: list[Any] = [each.flatten(0, 1).unsqueeze(0) for each in heads]
    if torch.compiler.is_compiling():
        # A loop would be compiled again for every batch.
        mask = causal_mask(rows[0].shape[1], sequences, window, query.device)
        return _by_sdpa(rows[0], rows[1], rows[2], mask, scale, dropout).reshape(query.shape)
    parts = zip(*(each.split(sequences.lengths, 1) for each in rows), strict=True)
    results = [causal_attention(*part, window=window, scale=scale, dropout=dropout) for part in parts]
    return torch.cat(results, 1).view(query.shape)


def causal_mask(tokens: int, sequences: PackedSequences | None, window: int | None, device: torch.device) -> Tensor:
    """`[tokens, tokens]`, and true where the row's token sees the column's."""
    places = torch.arange(tokens, device=device)
    first = torch.zeros_like(places)
    if sequences is not None:
        first = sequences.offsets[torch.bucketize(places, sequences.offsets, right=True) - 1]
    if window is not None:
        first = first.clamp(min=places - (window - 1))
    return (places <= places[:, None]) & (places >= first[:, None])


def _check(query: Tensor, key: Tensor, value: Tensor, sequences: PackedSequences | None, window: int | None) -> None:
    fits = query.ndim == key.ndim == 4 and key.shape == value.shape and key.shape[2] > 0
    if not fits or query.shape[:2] != key.shape[:2] or query.shape[3] != key.shape[3] or query.shape[2] % key.shape[2]:
        raise ValueError(
            "query, key and value must be [batch, length, heads, dim], and the number of key heads must divide that "
            f"of query heads, but their shapes are {[tuple(each.shape) for each in (query, key, value)]}"
        )
    if window is not None and window < 1:
        raise ValueError(f"window must be at least 1, not {window}")
    tokens = query.shape[0] * query.shape[1]
    if sequences is not None and (sequences.tokens != tokens or sequences.offsets.device != query.device):
        raise ValueError(
            f"the sequences have {sequences.tokens} tokens on {sequences.offsets.device}, but the batch has "
            f"{tokens} on {query.device}"
        )


def _by_sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Any, scale: float | None, dropout: float) -> Tensor:
    group = query.shape[2] // key.shape[2]
    if group > 1 and query.is_cuda and (mask is not None or query.itemsize > 2):
        # The memory-efficient kernel, which is the one for these cases, takes no shared heads.
        key, value, group = key.repeat_interleave(group, 2), value.repeat_interleave(group, 2), 1
    heads = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    shared: dict[str, Any] = {"enable_gqa": True} if group > 1 else {}
    out = F.scaled_dot_product_attention(*heads, mask, dropout, mask is None, scale=scale, **shared)
    return out.transpose(1, 2)


def _has_flash(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> bool:
    """Whether PyTorch's flash attention is enabled, and takes these. SDPA would pad other head sizes for it."""
    if not query.is_cuda or query.shape[3] % 8:
        return False
    heads = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    call = torch.backends.cuda.SDPAParams(*heads, None, dropout, True, True)
    return torch.backends.cuda.can_use_flash_attention(call)


def _by_flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sequences: PackedSequences | None,
    window: int | None,
    scale: float | None,
    dropout: float,
) -> Tensor:
    """PyTorch's public `varlen_attn` takes no dropout, nor shared heads in 2.11. The operator under it does."""
    (batch, longest), heads = query.shape[:2], [each.flatten(0, 1) for each in (query, key, value)]
    if sequences is None:
        offsets = torch.arange(0, (batch + 1) * longest, longest, dtype=torch.int32, device=query.device)
    else:
        offsets, longest = sequences.offsets, sequences.longest
    # It is only a bound. At 1, the kernel would take a path that is meant for decoding.
    longest = max(longest, 2)
    sides = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
    out, *_ = torch.ops.aten._flash_attention_forward.default(
        *heads, offsets, offsets, longest, longest, dropout, True, False, scale=scale, **sides
    )
    return out.view(query.shape)
