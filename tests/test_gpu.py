"""What only a GPU can show."""

import pytest
import torch
import torch.nn.functional as F

from support import DenseMLP, assert_rounds_to, results_of, run_python
from test_loss import assert_as_accurate_as_dense, problem
from tpembed import SwiGLUMLP, VocabParallelEmbedding, VocabParallelLMHead
from tpembed.functional import linear_cross_entropy, sharded_embedding, swiglu
from tpembed.ops import _products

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


def training_step():
    embedding, mlp = VocabParallelEmbedding(5003, 256, **ON_GPU), SwiGLUMLP(256, 1000, **ON_GPU)
    head = VocabParallelLMHead(256, 5003, **ON_GPU)
    parameters = [*embedding.parameters(), *mlp.parameters(), *head.parameters()]

    def step(ids):
        loss = head(mlp(embedding(ids)), ids.roll(1))
        return loss.detach(), *torch.autograd.grad(loss, parameters)

    return step


def skewed_ids(count):
    return (5003 ** torch.rand(count, device="cuda")).long().clamp(max=5002)


def test_same_bits_on_every_run_with_no_host_synchronisation():
    step, ids = training_step(), skewed_ids(20000)
    expected = step(ids)
    torch.cuda.set_sync_debug_mode("error")
    try:
        repeats = [step(ids) for _ in range(3)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for repeat in repeats:
        torch.testing.assert_close(repeat, expected, rtol=0, atol=0)


def test_a_cuda_graph_replays_with_other_ids():
    step, ids = training_step(), skewed_ids(1000)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(ids)
    with torch.cuda.graph(graph, stream=stream):
        captured = step(ids)
    ids.copy_(skewed_ids(1000))
    graph.replay()
    torch.testing.assert_close(captured, step(ids), rtol=0, atol=0)


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("options", [{}, {"softcap": 5.0, "z_loss": 1e-3}], ids=str)
def test_loss_at_a_real_vocabulary(portable, options, monkeypatch):
    if portable:
        monkeypatch.setattr(_products, "has_epilogue_kernels", lambda x: False)
    x, weight, labels = problem(1001, 576, 50257, **ON_GPU)
    assert_as_accurate_as_dense(labels, x, weight, **options)


@pytest.mark.parametrize("portable", [False, True])
def test_mlp_at_a_real_size(portable, monkeypatch):
    if portable:
        monkeypatch.setattr(_products, "has_epilogue_kernels", lambda x: False)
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


def test_swiglu_past_32_bit_offsets():
    x = torch.randn(65537, 32768, **ON_GPU).requires_grad_()
    y = swiglu(x)
    (grad,) = torch.autograd.grad(y, x, y)
    last = x[-1].detach().double().requires_grad_()
    exact = F.silu(last[:16384]) * last[16384:]
    assert_rounds_to(y[-1], exact)
    assert_rounds_to(grad[-1], *torch.autograd.grad(exact, last, y[-1].double()))


def test_table_past_32_bit_offsets():
    table = torch.randn(524289, 4096, **ON_GPU).requires_grad_()
    out = sharded_embedding(torch.tensor([524288, 0], device="cuda", dtype=torch.int32), table)
    (grad,) = torch.autograd.grad(out, table, out)
    assert torch.equal(out[0], table[-1]) and torch.equal(grad[-1], table[-1])


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_tensors_gpu():
    x = torch.randn(4, 8, device="cuda:1")
    torch.testing.assert_close(swiglu(x), F.silu(x[:, :4]) * x[:, 4:])
