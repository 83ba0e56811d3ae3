"""How a batch's tokens form sequences: whole rows, packed rows, or padded rows whose padding is left out."""

import torch

from tpembed.ops.attention._causal import PackedSequences, causal_mask

# The tokens that are kept are a multiple of this, if there is enough padding, which spares the matmuls a remainder.
_MULTIPLE = 64
# With less padding than this share, all on the right, whole rows are faster, since their attention kernel is.
_LEAST_PADDING = 1 / 16


class Unpadding:
    """Takes some tokens of a padded batch as one row, and puts results back in their places."""

    def __init__(self, places: torch.Tensor, shape: torch.Size) -> None:
        self._places, self._shape = places, shape

    def take(self, x: torch.Tensor) -> torch.Tensor:
        """`x` is `[batch, length, ...]`, or has one row for all."""
        return x.expand(*self._shape, *x.shape[2:]).flatten(0, 1).index_select(0, self._places).unsqueeze(0)

    def put_back(self, row: torch.Tensor) -> torch.Tensor:
        """The other places get zeros."""
        flat = row.new_zeros(self._shape.numel(), *row.shape[2:]).index_copy_(0, self._places, row.squeeze(0))
        return flat.unflatten(0, self._shape)


class CausalMask:
    """What the fused decoder gives a layer in place of a square mask."""

    def __init__(
        self, sequences: PackedSequences | None, unpadding: Unpadding | None, window: int | None, is_cached: bool
    ) -> None:
        self.sequences, self.unpadding, self.window, self.is_cached = sequences, unpadding, window, is_cached

    def square(self, x: torch.Tensor) -> torch.Tensor:
        """For a layer that has been changed since the decoder looked at it."""
        return causal_mask(x.shape[0], x.shape[1], self.sequences, self.window, x.device)


class PaddedBatch:
    """A batch with an attention mask. Making one waits for the device.

    Args:
        read: Where the caller reads the decoder's output.
    """

    def __init__(self, mask: torch.Tensor, read: torch.Tensor) -> None:
        self._mask, read = torch.stack((mask.bool(), read.to(mask.device).reshape(mask.shape))).cpu()
        self.reads_padding = bool((read & ~self._mask).any())
        self.has_padding = not self._mask.all()

    def pads_only_right(self) -> bool:
        """Such padding needs no mask, since no real token comes after it."""
        return not (self._mask[:, 1:] & ~self._mask[:, :-1]).any()

    def runs_as_whole_rows(self) -> bool:
        real = int(self._mask.sum())
        return (real == 0 or real > (1 - _LEAST_PADDING) * self._mask.numel()) and self.pads_only_right()

    def has_gaps(self) -> bool:
        """Whether padding lies between a row's tokens, where it counts towards a window."""
        mask = self._mask
        return bool((mask[:, 0] + (mask[:, 1:] & ~mask[:, :-1]).sum(1) > 1).any())

    def without_padding(self, device: torch.device) -> tuple[PackedSequences, Unpadding]:
        flat = self._mask.flatten()
        real = flat.nonzero().flatten()
        # They form one more sequence, which nobody reads.
        filler = (~flat).nonzero().flatten()[: -len(real) % _MULTIPLE]
        places = torch.cat((real, filler)).to(device, non_blocking=True)
        return PackedSequences([*self._mask.sum(1).tolist(), len(filler)], device), Unpadding(places, self._mask.shape)
