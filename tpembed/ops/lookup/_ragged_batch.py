"""`RaggedBatch`: each token's sequence and position, in a flat batch of many sequences."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from tpembed.ops._checks import check_ids, check_same_device
from tpembed.ops.lookup._ragged_updates import note_update

Counts = Sequence[int] | torch.Tensor
_INT32_LIMIT = 2**31


class RaggedBatch:
    """The sequences of a flat batch of tokens, as DeepSpeed's three int32 buffers. Build one with a `from_` method."""

    def __init__(self, batch_metadata: torch.Tensor, seq_metadata: torch.Tensor, tokens_to_seq: torch.Tensor) -> None:
        named = {"batch_metadata": batch_metadata, "seq_metadata": seq_metadata, "tokens_to_seq": tokens_to_seq}
        for name, buffer in named.items():
            if not isinstance(buffer, torch.Tensor) or buffer.dtype != torch.int32:
                raise TypeError(f"{name} must be an int32 tensor, not {getattr(buffer, 'dtype', type(buffer))}")
            if not buffer.is_contiguous():
                raise ValueError(f"{name} must be contiguous, since it is used without a copy")
            check_same_device(name, buffer, "batch_metadata", batch_metadata)
        if batch_metadata.shape != (2,) or seq_metadata.shape[1:] != (4,) or tokens_to_seq.ndim != 1:
            shapes = ", ".join(str(list(buffer.shape)) for buffer in named.values())
            raise ValueError(f"{', '.join(named)} must have shapes [2], [sequences, 4], [tokens], not {shapes}")
        self._buffers = (batch_metadata, seq_metadata, tokens_to_seq)

    @property
    def batch_metadata(self) -> torch.Tensor:
        """The number of tokens, then of sequences."""
        return self._buffers[0]

    @property
    def seq_metadata(self) -> torch.Tensor:
        """For each sequence: its first token's index, its tokens, the tokens seen before, and an unused entry."""
        return self._buffers[1]

    @property
    def tokens_to_seq(self) -> torch.Tensor:
        """Each token's sequence, or -1 in padding."""
        return self._buffers[2]

    @classmethod
    def from_deepspeed(
        cls, batch_metadata: torch.Tensor, seq_metadata: torch.Tensor, tokens_to_seq: torch.Tensor
    ) -> "RaggedBatch":
        """Wrap DeepSpeed's buffers without copying them: a lookup reads whatever they hold when it runs."""
        return cls(batch_metadata, seq_metadata, tokens_to_seq)

    @classmethod
    def from_lengths(
        cls,
        lengths: Counts,
        seen_tokens: Counts | None = None,
        *,
        pad_to: int | None = None,
        device: torch.device | str | int | None = None,
    ) -> "RaggedBatch":
        """Build a batch of sequences of these lengths, laid end to end.

        Args:
            lengths: Each sequence's tokens in this batch.
            seen_tokens: Each sequence's tokens in earlier batches. Zero by default.
            pad_to: Make room for this many tokens and sequences. Without it, lengths on a GPU are read by the host.
            device: By default that of `lengths`.
        """
        if pad_to is not None and (not isinstance(pad_to, int) or not 0 <= pad_to < _INT32_LIMIT):
            raise ValueError(f"pad_to must be an integer in [0, 2**31), not {pad_to!r}")
        device = _device_for(lengths, device)
        lengths = _as_counts("lengths", lengths)
        if pad_to is None:
            lengths = lengths.cpu()
        # An inference tensor could not be updated outside inference mode.
        with torch.inference_mode(False):
            buffers = _describe(lengths, seen_tokens, pad_to, max(len(lengths), pad_to or 0))
            return cls(*(_moved(buffer, device) for buffer in buffers))

    @classmethod
    def from_cu_seqlens(
        cls,
        cu_seqlens: Counts,
        seen_tokens: Counts | None = None,
        *,
        pad_to: int | None = None,
        device: torch.device | str | int | None = None,
    ) -> "RaggedBatch":
        """As `from_lengths`, from FlashAttention's offsets: 0, then the end of each sequence."""
        offsets = _as_counts("cu_seqlens", cu_seqlens)
        if len(offsets) == 0:
            raise ValueError("cu_seqlens must start at 0, but it is empty")
        if pad_to is None:
            offsets = offsets.cpu()
        _require(offsets[0] == 0, "cu_seqlens must start at 0")
        _require(offsets.diff() >= 0, "cu_seqlens must not decrease: that would be a negative length")
        return cls.from_lengths(offsets.diff(), seen_tokens, pad_to=pad_to, device=_device_for(cu_seqlens, device))

    def update(self, lengths: Counts, seen_tokens: Counts | None = None) -> "RaggedBatch":
        """Write new sequences into the same buffers, so that a captured CUDA graph sees them. Returns `self`."""
        lengths, room = _as_counts("lengths", lengths), len(self.seq_metadata)
        if len(lengths) > room:
            raise ValueError(f"the batch has room for {room} sequences, not {len(lengths)}; raise pad_to")
        contents = _describe(lengths, seen_tokens, len(self.tokens_to_seq), room)
        for buffer, content in zip(self._buffers, contents, strict=True):
            buffer.copy_(_moved(content, buffer.device))
        if not torch.compiler.is_compiling():
            note_update(self.batch_metadata)
        return self

    def __repr__(self) -> str:
        room = f"{len(self.tokens_to_seq)} tokens of {len(self.seq_metadata)} sequences"
        return f"RaggedBatch(room for {room}, device={self.tokens_to_seq.device})"


def _describe(
    lengths: torch.Tensor, seen_tokens: Counts | None, token_room: int | None, sequence_room: int
) -> tuple[torch.Tensor, ...]:
    """Compute a batch's three buffers, on a GPU if either input is there."""
    seen = torch.zeros_like(lengths) if seen_tokens is None else _as_counts("seen_tokens", seen_tokens)
    if len(seen) != len(lengths):
        raise ValueError(f"there are {len(lengths)} lengths but {len(seen)} seen_tokens")
    for name, counts in (("lengths", lengths), ("seen_tokens", seen)):
        _require((counts >= 0) & (counts < _INT32_LIMIT), f"{name} must not be negative, and must fit in int32")
    if token_room is None:
        token_room = min(int(lengths.sum()), _INT32_LIMIT - 1)
    _require(lengths.sum() <= token_room, f"the lengths exceed the batch's room for {token_room} tokens; raise pad_to")
    device = seen.device if seen.is_cuda else lengths.device
    lengths, seen = _moved(lengths, device), _moved(seen, device)
    ends, total, unused = lengths.cumsum(0), lengths.sum(), torch.zeros_like(lengths)
    token = torch.arange(token_room, device=lengths.device)
    tokens_to_seq = torch.searchsorted(ends, token, right=True).masked_fill(token >= total, -1)
    sequences = F.pad(torch.stack([ends - lengths, lengths, seen, unused], 1), (0, 0, 0, sequence_room - len(lengths)))
    return torch.stack([total, torch.full_like(total, len(lengths))]).int(), sequences.int(), tokens_to_seq.int()


def _as_counts(name: str, counts: Counts) -> torch.Tensor:
    if not isinstance(counts, torch.Tensor):
        counts = torch.tensor(counts, device="cpu", dtype=None if len(counts) else torch.int64)
    check_ids(name, counts)
    if counts.ndim != 1:
        raise ValueError(f"{name} must have one dimension, but its shape is {tuple(counts.shape)}")
    return counts.long()


def _device_for(counts: Counts, requested: torch.device | str | int | None) -> torch.device:
    if requested is not None:
        return torch.device(requested)
    return counts.device if isinstance(counts, torch.Tensor) else torch.get_default_device()


def _moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if device.type == "cuda" and tensor.is_cpu and not torch.compiler.is_compiling():
        # Copy from pinned memory, to avoid a host synchronization.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def _require(holds: torch.Tensor, problem: str) -> None:
    if holds.is_cuda or torch.compiler.is_compiling():
        torch._assert_async(holds.all(), f"tpembed: {problem}")
    elif not holds.all():
        raise ValueError(problem)
