"""The operations on plain tensors, with no process group."""

from tpembed.ops.activation._swiglu import swiglu, swiglu_backward
from tpembed.ops.attention._causal import causal_attention
from tpembed.ops.attention._rotary import rotary_qkv
from tpembed.ops.lookup._embedding import sharded_embedding
from tpembed.ops.lookup._quantized import dequant_embedding
from tpembed.ops.lookup._ragged import ragged_embedding
from tpembed.ops.loss._cross_entropy import linear_cross_entropy
from tpembed.ops.loss._divergence import Teacher, linear_divergence
from tpembed.ops.loss._reduced import LossReport
from tpembed.ops.loss._statistics import TokenStatistics, linear_token_statistics
from tpembed.ops.norm._rms_norm import add_rms_norm, rms_norm

__all__ = [
    "LossReport",
    "Teacher",
    "TokenStatistics",
    "add_rms_norm",
    "causal_attention",
    "dequant_embedding",
    "linear_cross_entropy",
    "linear_divergence",
    "linear_token_statistics",
    "ragged_embedding",
    "rms_norm",
    "rotary_qkv",
    "sharded_embedding",
    "swiglu",
    "swiglu_backward",
]
