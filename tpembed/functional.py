"""The operations on plain tensors, with no process group."""

from tpembed.ops._embedding import sharded_embedding
from tpembed.ops._loss import linear_cross_entropy
from tpembed.ops._quantized import dequant_embedding
from tpembed.ops._ragged import ragged_embedding
from tpembed.ops._swiglu import swiglu, swiglu_backward

__all__ = [
    "dequant_embedding",
    "linear_cross_entropy",
    "ragged_embedding",
    "sharded_embedding",
    "swiglu",
    "swiglu_backward",
]
