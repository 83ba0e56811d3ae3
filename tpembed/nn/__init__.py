"""The layers."""

from tpembed.nn._embedding import VocabParallelEmbedding
from tpembed.nn._head import VocabParallelLMHead
from tpembed.nn._keyed import KeyedEmbedding
from tpembed.nn._mlp import SwiGLUMLP
from tpembed.nn._quantized import QuantizedEmbedding
from tpembed.nn._ragged import RaggedEmbedding
from tpembed.ops._ragged_batch import RaggedBatch

__all__ = [
    "KeyedEmbedding",
    "QuantizedEmbedding",
    "RaggedBatch",
    "RaggedEmbedding",
    "SwiGLUMLP",
    "VocabParallelEmbedding",
    "VocabParallelLMHead",
]
