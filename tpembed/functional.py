"""The operations on plain tensors, with no process group."""

from tpembed.ops._embedding import sharded_embedding
from tpembed.ops._loss import linear_cross_entropy
from tpembed.ops._swiglu import swiglu, swiglu_backward

__all__ = ["linear_cross_entropy", "sharded_embedding", "swiglu", "swiglu_backward"]
