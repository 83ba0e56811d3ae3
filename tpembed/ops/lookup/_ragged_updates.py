"""Noticing that activation checkpointing recomputes a lookup whose batch has been updated since its forward pass.

Autograd's sequence numbers tell whether an update came before or after the node that is being recomputed.
"""

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

# Returns the autograd node that is running, or `None` outside a backward pass.
running_node = torch._C._current_autograd_node
# Each batch's last update, keyed by its metadata tensor, since operators get tensors. A copied batch has no history.
_updated_at = WeakTensorKeyDictionary()


def note_update(batch_metadata: Tensor) -> None:
    node = running_node()
    # An update that is itself recomputed belongs to the time of its forward pass.
    _updated_at[batch_metadata] = torch.autograd._get_sequence_nr() if node is None else node._sequence_nr()


def refuse_stale_recomputation(batch_metadata: Tensor) -> None:
    if (node := running_node()) is not None and node._sequence_nr() < _updated_at.get(batch_metadata, 0):
        raise RuntimeError(
            "the RaggedBatch was updated after the forward pass that is now being recomputed, which would give wrong "
            "gradients; update it after the backward pass, or build a batch for each forward pass"
        )
