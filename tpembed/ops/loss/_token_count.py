"""Deciding whether so many labels are ignored that the loss should leave their tokens out of its matmuls."""

import torch

Tensor = torch.Tensor

# Leaving tokens out costs a host synchronization, and copies of the other tokens. It must save at least this many
# multiplications in each matmul, and at least one token in _LEAST_SHARE.
LEAST_SAVING = {"cuda": 1 << 36, "cpu": 1 << 24}
_LEAST_SHARE = 16


class TokenCount:
    """The number of tokens whose label counts. It is copied to the host while the device goes on working."""

    def __init__(self, counted: Tensor, most: int) -> None:
        #: Tokens are left out if `total`, which is on the device, is at most `most`.
        self.total, self.most = counted.sum(), most
        self._counted = counted
        self._on_host = self.total.to("cpu", non_blocking=True)
        self._arrival = torch.cuda.current_stream(counted.device).record_event() if counted.is_cuda else None

    @classmethod
    def if_worthwhile(cls, counted: Tensor, weight_size: int) -> "TokenCount | None":
        """Start counting, unless even leaving out half the tokens would save too little.

        Every TP rank must pass the same `weight_size`, so that all decide alike.
        """
        tokens = len(counted)
        fewest_ignored = max(tokens // _LEAST_SHARE, LEAST_SAVING[counted.device.type] // max(weight_size, 1), 1)
        if 2 * fewest_ignored > tokens or (counted.is_cuda and torch.cuda.is_current_stream_capturing()):
            return None
        return cls(counted, tokens - fewest_ignored)

    def leaves_out(self) -> bool:
        """Waits for the count."""
        if self._arrival is not None:
            self._arrival.synchronize()
        return int(self._on_host) <= self.most

    def counted_tokens(self) -> Tensor:
        """Their indices. Call it after `leaves_out`."""
        return torch.nonzero_static(self._counted, size=int(self._on_host)).view(-1)
