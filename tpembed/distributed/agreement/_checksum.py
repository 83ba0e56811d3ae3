"""A checksum of a tensor's bits, so that ranks can compare tensors without sending them."""

import torch

_BLOCK_ELEMENTS = 1 << 22


def checksum(tensor: torch.Tensor) -> torch.Tensor:
    """An int64 checksum on the tensor's device. It depends on every bit and its position, but not on the strides."""
    total = torch.zeros((), dtype=torch.int64, device=tensor.device)
    if tensor.numel() == 0:
        return total
    # `as_strided`, since a one-element tensor counts as contiguous with any stride, which `view` would refuse.
    flat = tensor.detach().contiguous().as_strided((tensor.numel(),), (1,))
    # Sum words of at most 16 bits, since changes to the high bits of wider ones would overflow and cancel.
    words = flat.view(torch.uint8 if tensor.element_size() == 1 else torch.int16)
    for first in range(0, len(words), _BLOCK_ELEMENTS):
        block = words[first : first + _BLOCK_ELEMENTS].long()
        places = torch.arange(first + 1, first + 1 + len(block), device=tensor.device)
        total += ((block + 1) * (places * places * 2654435761 % 2147483647 | 1)).sum()
    return total


def describe_checksum(tensor: torch.Tensor) -> str:
    return f"checksum {int(checksum(tensor)) % 2**64:x}"
