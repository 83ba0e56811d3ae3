"""The layers."""

from tpembed.nn._embedding import VocabParallelEmbedding
from tpembed.nn._head import VocabParallelLMHead
from tpembed.nn._mlp import SwiGLUMLP

__all__ = ["SwiGLUMLP", "VocabParallelEmbedding", "VocabParallelLMHead"]
