"""Drop-in tensor-parallel layers for PyTorch, on Triton kernels."""

from tpembed import checkpoint, functional, testing
from tpembed.distributed._data_parallel import data_parallel, no_sync, token_divisor
from tpembed.distributed._debug import check_ranks
from tpembed.distributed._gradients import clip_grad_norm_, param_groups
from tpembed.distributed._mesh import data_rank, init_mesh
from tpembed.distributed._replicated import sum_gradients_over_tp
from tpembed.distributed._scaler import GradScaler
from tpembed.distributed._state import full_state_dict
from tpembed.integrations._from_pretrained import from_pretrained
from tpembed.integrations._parallelize import parallelize
from tpembed.integrations._summary import summary
from tpembed.nn import (
    KeyedEmbedding,
    QuantizedEmbedding,
    RaggedBatch,
    RaggedEmbedding,
    SwiGLUMLP,
    VocabParallelEmbedding,
    VocabParallelLMHead,
)

__all__ = [
    "GradScaler",
    "KeyedEmbedding",
    "QuantizedEmbedding",
    "RaggedBatch",
    "RaggedEmbedding",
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
    "no_sync",
    "parallelize",
    "param_groups",
    "sum_gradients_over_tp",
    "summary",
    "testing",
    "token_divisor",
]
