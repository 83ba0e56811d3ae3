"""Finding out whether so many labels are ignored that the loss should leave their tokens out of its products."""

import torch

Tensor = torch.Tensor

# Leaving tokens out costs a wait for the device and copies of the others. It must save this many multiplications a
# product, and this share of the tokens.
LEAST_SAVING = {"cuda": 1 << 36, "cpu": 1 << 24}
_LEAST_SHARE = 16


class Census:
    """The number of counted tokens, on its way to the host while the device goes on working."""

    def __init__(self, counted: Tensor, most: int) -> None:
        #: Tokens are left out if `total`, on the device, is at most `most`.
        self.total, self.most = counted.sum(), most
        self._counted = counted
        self._on_host = self.total.to("cpu", non_blocking=True)
        self._arrival = torch.cuda.current_stream(counted.device).record_event() if counted.is_cuda else None

    @classmethod
    def where_it_may_pay(cls, counted: Tensor, weight_size: int) -> "Census | None":
        """Every TP rank must pass the same `weight_size`, so that all decide alike."""
        tokens = len(counted)
        fewest_ignored = max(tokens // _LEAST_SHARE, LEAST_SAVING[counted.device.type] // max(weight_size, 1), 1)
        if 2 * fewest_ignored > tokens or (counted.is_cuda and torch.cuda.is_current_stream_capturing()):
            return None
        return cls(counted, tokens - fewest_ignored)

    def leaves_out(self) -> bool:
        if self._arrival is not None:
            self._arrival.synchronize()
        return int(self._on_host) <= self.most

    def counted_tokens(self) -> Tensor:
        """Their indices. Call it after `leaves_out`."""
        return torch.nonzero_static(self._counted, size=int(self._on_host)).view(-1)
