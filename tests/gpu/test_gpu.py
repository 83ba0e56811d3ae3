"""What only a GPU can show."""

import pytest
import torch

from support import DenseMLP, assert_rounds_to, results_of, run_python
from support.loss_problems import assert_as_accurate_as_dense, problem
from tpembed import SwiGLUMLP
from tpembed.functional import linear_cross_entropy
from tpembed.ops.matmul import _gemm

pytestmark = pytest.mark.gpu
ON_GPU = {"device": "cuda", "dtype": torch.bfloat16}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("VocabParallelEmbedding(7, 8, device='cuda')(bad)", "an id is outside"),
        ("VocabParallelEmbedding(7, 8, device='cuda')(-bad)", "an id is outside"),
        ("VocabParallelLMHead(8, 7, device='cuda')(torch.ones(1, 8).cuda(), bad)", "a label is outside"),
    ],
)
def test_a_bad_id_is_a_device_side_assertion(call, message):
    # It ends the CUDA context, so it needs a process of its own.
    run = run_python("-c", f"import torch; from tpembed import *; bad = torch.tensor([7]).cuda(); {call}.cpu()")
    assert run.returncode != 0 and message in run.stdout + run.stderr


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("options", [{}, {"softcap": 5.0, "z_loss": 1e-3}], ids=str)
def test_loss_at_a_real_vocabulary(portable, options, monkeypatch):
    if portable:
        monkeypatch.setattr(_gemm, "has_epilogue_kernels", lambda x: False)
    x, weight, labels = problem(1001, 576, 50257, **ON_GPU)
    assert_as_accurate_as_dense(labels, x, weight, **options)


@pytest.mark.parametrize("portable", [False, True])
def test_mlp_at_a_real_size(portable, monkeypatch):
    if portable:
        monkeypatch.setattr(_gemm, "has_epilogue_kernels", lambda x: False)
    dense, x = DenseMLP(576, 1536, **ON_GPU), torch.randn(4099, 576, **ON_GPU)
    ours = results_of(SwiGLUMLP.from_module(dense), x)
    for actual, exact in zip(ours, results_of(dense.double(), x.double()), strict=True):
        assert_rounds_to(actual, exact)


def test_loss_leaves_out_ignored_tokens_at_a_real_size():
    x, weight, labels = problem(6000, 1024, 50257, **ON_GPU)
    labels[:2500] = -100
    # Left out, they cannot spoil the weight's gradient.
    spoiled = x.index_fill(0, torch.tensor([0], device="cuda"), torch.nan)
    assert all(r.isfinite().all() for r in results_of(lambda x, w: linear_cross_entropy(x, w, labels), spoiled, weight))
    assert_as_accurate_as_dense(labels, x, weight)
