"""Causal attention by PyTorch's fastest kernel for the case, with no square mask where one can be avoided."""

import operator
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F

from tpembed._dtypes import matmul_dtype
from tpembed.ops._dispatch import needs_grad

Tensor = torch.Tensor

# SDPA may choose cuDNN, which is the fastest, but stalls to build a plan for each new shape. Lengths that are not a
# multiple of this tend to change with every batch, so they take flash attention.
USUAL_LENGTHS = 128
# Flash attention puts the sequences along a dimension of its grid that is no longer.
_MOST_FLASH_SEQUENCES = 65535


class PackedSequences:
    """Where each sequence lies among a batch's tokens, which are counted row after row.

    Args:
        lengths: The sequences' lengths, which add up to the number of tokens. Empty ones are left out.
        device: The batch's device.
    """

    # The length of the batch's rows, if it is known that no sequence runs past the end of one.
    _row_length: int | None = None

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
        sequences = cls(starts.diff(append=starts.new_tensor([positions.numel()])).tolist(), position_ids.device)
        sequences._row_length = positions.shape[-1]
        return sequences

    @cached_property
    def _as_rows(self) -> tuple[list[tuple[int, int]], Tensor, Tensor]:
        """The sequences as a few batches, in each of which the longest is under twice the shortest.

        Returns the batches' shapes, the token for each of their places, and the place of each token.
        """
        with torch.device("cpu"), torch.inference_mode(False):
            lengths = torch.tensor(self.lengths)
            starts, classes = lengths.cumsum(0) - lengths, torch.frexp(lengths.double()).exponent
            shapes, tokens, is_real = [], [], []
            for chosen in (classes == each for each in classes.unique()):
                steps, ends = torch.arange(int(lengths[chosen].max())), lengths[chosen, None]
                shapes.append((len(ends), len(steps)))
                # A row is padded with its last token.
                tokens.append((starts[chosen, None] + steps.minimum(ends - 1)).flatten())
                is_real.append((steps < ends).flatten())
            taken, real = torch.cat(tokens), torch.cat(is_real).nonzero().flatten()
            places = torch.empty_like(real).index_copy_(0, taken[real], real)
            return (
                shapes,
                taken.to(self.offsets.device, non_blocking=True),
                places.to(self.offsets.device, non_blocking=True),
            )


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
    if not query.numel() or (is_plain and (torch.compiler.is_compiling() or query.shape[1] % USUAL_LENGTHS == 0)):
        return _by_sdpa(*heads, None, scale, dropout)
    count = query.shape[0] if sequences is None else sequences.offsets.shape[0] - 1
    # Not `bool(...)`, which `torch.compile` would leave symbolic.
    drops = True if dropout > 0 else False  # noqa: SIM210
    if count <= _MOST_FLASH_SEQUENCES and _has_flash(
        query.device, dtype, operator.index(query.shape[3]), needs_grad(*heads), drops
    ):
        return _by_flash(*heads, sequences, window, scale, dropout)
    if sequences is None or torch.compiler.is_compiling():
        # Batches by length would be compiled again for every call.
        return _with_mask(heads, sequences, window, scale, dropout)
    shapes, taken, places = sequences._as_rows
    parts = [
        each.flatten(0, 1).index_select(0, taken).split([rows * length for rows, length in shapes]) for each in heads
    ]
    results = [
        _with_mask([each.unflatten(0, shape) for each in batch], None, window, scale, dropout).flatten(0, 1)
        for shape, *batch in zip(shapes, *parts, strict=True)
    ]
    return torch.cat(results).index_select(0, places).view(query.shape)


def causal_mask(
    batch: int, length: int, sequences: PackedSequences | None, window: int | None, device: torch.device
) -> Tensor:
    """`[batch or 1, 1, length, length]`, and true where a token sees another. No sequence may leave its row."""
    places = torch.arange(length if sequences is None else batch * length, device=device).view(-1, length)
    first = torch.zeros_like(places)
    if sequences is not None:
        first = sequences.offsets[torch.bucketize(places, sequences.offsets, right=True) - 1]
    if window is not None:
        first = first.clamp(min=places - (window - 1))
    return ((places[:, None] <= places[..., None]) & (places[:, None] >= first[..., None])).unsqueeze(1)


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


def _with_mask(
    heads: Sequence[Tensor], sequences: PackedSequences | None, window: int | None, scale: float | None, dropout: float
) -> Tensor:
    query, key, value = heads
    if sequences is None and (window is None or window >= query.shape[1]):
        return _by_sdpa(query, key, value, None, scale, dropout)
    if sequences is not None and sequences._row_length != query.shape[1]:
        query, key, value = (each.flatten(0, 1).unsqueeze(0) for each in heads)
    mask = causal_mask(query.shape[0], query.shape[1], sequences, window, query.device)
    return _by_sdpa(query, key, value, mask, scale, dropout).reshape(heads[0].shape)


def _by_sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Any, scale: float | None, dropout: float) -> Tensor:
    group = query.shape[2] // key.shape[2]
    if group > 1 and query.is_cuda and (mask is not None or query.itemsize > 2):
        # The memory-efficient kernel, which is the one for these cases, takes no shared heads.
        key, value, group = key.repeat_interleave(group, 2), value.repeat_interleave(group, 2), 1
    heads = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    shared: dict[str, Any] = {"enable_gqa": True} if group > 1 else {}
    out = F.scaled_dot_product_attention(*heads, mask, dropout, mask is None, scale=scale, **shared)
    return out.transpose(1, 2)


@torch.compiler.assume_constant_result
def _has_flash(device: torch.device, dtype: torch.dtype, dim: int, trains: bool, drops: bool) -> bool:
    """Whether PyTorch's flash attention is enabled, and takes such heads. SDPA would pad other sizes for it.

    It takes no tensors, since `torch.compile` cannot trace `SDPAParams`.
    """
    if device.type != "cuda" or dim % 8:
        return False
    probe = torch.empty(1, 1, 2, dim, device=device, dtype=dtype, requires_grad=trains)
    call = torch.backends.cuda.SDPAParams(probe, probe, probe, None, 0.5 * drops, True, False)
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
    heads = [each if each.stride(-1) == 1 else each.contiguous() for each in heads]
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
