"""The layers."""

from tpembed.nn._attention import SelfAttention
from tpembed.nn._experts import SwiGLUExperts
from tpembed.nn._head import VocabParallelLMHead
from tpembed.nn._linear import ColumnParallelLinear, RowParallelLinear
from tpembed.nn._lookup._embedding import VocabParallelEmbedding
from tpembed.nn._lookup._keyed import KeyedEmbedding, KeyedEmbeddingBag
from tpembed.nn._lookup._quantized import QuantizedEmbedding
from tpembed.nn._lookup._ragged import RaggedEmbedding
from tpembed.nn._mlp import SwiGLUMLP
from tpembed.nn._norm import RMSNorm
from tpembed.ops.attention._causal import PackedSequences
from tpembed.ops.lookup._ragged_batch import RaggedBatch

__all__ = [
    "ColumnParallelLinear",
    "KeyedEmbedding",
    "KeyedEmbeddingBag",
    "PackedSequences",
    "QuantizedEmbedding",
    "RMSNorm",
    "RaggedBatch",
    "RaggedEmbedding",
    "RowParallelLinear",
    "SelfAttention",
    "SwiGLUExperts",
    "SwiGLUMLP",
    "VocabParallelEmbedding",
    "VocabParallelLMHead",
]

# A pickle names a class by this, and must go on loading when a private file moves.
for _name in __all__:
    globals()[_name].__module__ = __name__
