"""The experts' kernels where a layer takes several tiles each way, and where a rank has only some of the experts."""

import json

import pytest
import torch

from support import assert_rounds_to, run_python
from support.dense_experts import DenseExperts, results, routing
from tpembed import SwiGLUExperts
from tpembed.distributed._layout import Layout

pytestmark = pytest.mark.parametrize("backend", ["triton"])


def spoil_new_tensors(monkeypatch):
    """So that reading a row that no kernel wrote gives NaN."""
    new_empty = torch.Tensor.new_empty

    def spoiled(*args, **options):
        tensor = new_empty(*args, **options)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", spoiled)


@pytest.mark.parametrize(
    ("form", "dtype"),
    [
        ("gpt_oss", torch.float64),
        pytest.param("mixtral", torch.float16, marks=pytest.mark.slow),
        pytest.param("llama4", torch.float32, marks=pytest.mark.slow),
        pytest.param("ungated", torch.float64, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_several_tiles(device, form, dtype, monkeypatch):
    spoil_new_tensors(monkeypatch)
    tile = 256 // dtype.itemsize
    # Experts that end before, at and after a tile's edge, one with no rows, and rows with no expert.
    counts = torch.tensor([tile - 1, 0, tile + 2, tile, 5])
    ids = torch.arange(5).repeat_interleave(counts)[torch.randperm(int(counts.sum()))].view(-1, 2).to(device)
    # Hopper's tiles are twice as wide.
    width = 2 * tile if device == "cuda" else tile
    dense = DenseExperts(4, width + 8, width // 2 + 3, form, device=device, dtype=dtype)
    x, upstream = torch.randn(2, len(ids), width + 8, device=device).to(dtype)
    weights = torch.rand(ids.shape, device=device).to(dtype)
    actual = results(SwiGLUExperts.from_module(dense), x, ids, weights, upstream)
    for ours, exact in zip(actual, results(dense.double(), x.double(), ids, weights.double(), upstream), strict=True):
        assert_rounds_to(ours, exact, roundings=2)


def test_the_ranks_parts_sum_to_the_whole(device, monkeypatch):
    """One process stands for each rank in turn. The last has no expert."""
    from tpembed.ops.experts import _experts

    spoil_new_tensors(monkeypatch)
    monkeypatch.setattr(_experts, "reduce", lambda partial, layout: partial)
    monkeypatch.setattr(_experts, "start_reduce", lambda partial, layout: lambda: partial)
    dense = DenseExperts(4, 6, 5, "gpt_oss", device=device)
    (x, upstream), (ids, weights) = torch.randn(2, 9, 6, device=device), routing((9,), 4, 2, device=device)
    exact, parts = results(dense, x, ids, weights, upstream), []
    for rank in range(3):
        form = _experts.Form(4, SwiGLUExperts.from_module(dense)._gate(), True, False, Layout(None, rank, 3))
        leaves = [each.detach().requires_grad_() for each in (x, weights)]
        up, up_bias, down, down_bias = shards = [each[2 * rank : 2 * rank + 2] for each in dense.parameters()]
        y = _experts.routed_experts(form, leaves[0], ids, leaves[1], (up, down, up_bias, down_bias))
        parts.append([y, *torch.autograd.grad(y, leaves + shards, upstream)])
    joined = [sum(each) if index < 3 else torch.cat(each) for index, each in enumerate(zip(*parts, strict=True))]
    torch.testing.assert_close(joined, exact)


def test_a_nan_stays_with_its_token_and_passes_the_clamps(device):
    module, x = (
        SwiGLUExperts.from_module(DenseExperts(2, 4, 5, "gpt_oss", device=device)),
        torch.ones(3, 4, device=device),
    )
    x[1, 2] = torch.nan
    assert module(x, *routing((3,), 2, 1, device=device)).isnan().sum(1).tolist() == [0, 4, 0]


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
def test_every_form_compiles_and_fits_the_smallest_gpu(backend, capability):
    pytest.importorskip("triton")
    run = run_python("tests/support/scripts/compile_kernels.py", capability, "experts")
    assert run.returncode == 0, run.stderr
    shared_memory = json.loads(run.stdout.splitlines()[-1])
    assert len(shared_memory) == 6 and max(shared_memory.values()) <= {80: 99, 90: 227}[capability] << 10
