"""The operations on plain tensors, with no process group."""

from tpembed.ops.activation._swiglu import swiglu, swiglu_backward
from tpembed.ops.lookup._embedding import sharded_embedding
from tpembed.ops.lookup._quantized import dequant_embedding
from tpembed.ops.lookup._ragged import ragged_embedding
from tpembed.ops.loss._cross_entropy import linear_cross_entropy

__all__ = [
    "dequant_embedding",
    "linear_cross_entropy",
    "ragged_embedding",
    "sharded_embedding",
    "swiglu",
    "swiglu_backward",
]
