"""Drop-in tensor-parallel layers for PyTorch, on Triton kernels."""

from tpembed import checkpoint, functional, migrate, optim, testing
from tpembed.checkpoint._export import _format
from tpembed.checkpoint._full_state import full_state_dict
from tpembed.distributed._mesh import data_rank, init_mesh
from tpembed.integrations.peft import _library
from tpembed.models import _adapters
from tpembed.models._loading import from_pretrained
from tpembed.models._loading._conversions import SavedFormat
from tpembed.models._parallelize import parallelize
from tpembed.models._state import ParallelState
from tpembed.models._summary import summary
from tpembed.nn import (
    ColumnParallelLinear,
    KeyedEmbedding,
    KeyedEmbeddingBag,
    PackedSequences,
    QuantizedEmbedding,
    RaggedBatch,
    RaggedEmbedding,
    RMSNorm,
    RowParallelLinear,
    SelfAttention,
    SwiGLUExperts,
    SwiGLUMLP,
    VocabParallelEmbedding,
    VocabParallelLMHead,
)
from tpembed.training._check_ranks import check_ranks
from tpembed.training._data_parallel import data_parallel, no_sync
from tpembed.training._gradients import clip_grad_norm_, param_groups
from tpembed.training._moving_average import MovingAverage
from tpembed.training._scaler import GradScaler
from tpembed.training._summed_gradients import sum_gradients_over_tp
from tpembed.training._token_divisor import token_divisor
from tpembed.training._whole_weights import whole_weights

__all__ = [
    "ColumnParallelLinear",
    "GradScaler",
    "KeyedEmbedding",
    "KeyedEmbeddingBag",
    "MovingAverage",
    "PackedSequences",
    "ParallelState",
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
    "check_ranks",
    "checkpoint",
    "clip_grad_norm_",
    "data_parallel",
    "data_rank",
    "from_pretrained",
    "full_state_dict",
    "functional",
    "init_mesh",
    "migrate",
    "no_sync",
    "optim",
    "parallelize",
    "param_groups",
    "sum_gradients_over_tp",
    "summary",
    "testing",
    "token_divisor",
    "whole_weights",
]

_adapters.register(_library)
_format.register(SavedFormat)
