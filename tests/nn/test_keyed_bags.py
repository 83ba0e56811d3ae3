import pytest
import torch
import torch.nn.functional as F

from support import assert_rounds_to, seeded_mesh, whole
from tpembed import KeyedEmbeddingBag
from tpembed.testing import run_ranks

ROWS = 9


def matches_embedding_bag(device, dtype, sizes, width, mode, weighted, sparse, mesh=None, wrap=lambda module: module):
    """Row 3 is the padding key's, and the last id is an unknown key, which counts as a row of zeros."""
    keys, values = torch.arange(ROWS + 1) << 40, torch.randn(ROWS, width).to(dtype)
    options = {"mode": mode, "padding_idx": 3 << 40, "missing": "zeros", "sparse": sparse}
    module = KeyedEmbeddingBag.from_rows(keys[:ROWS], values, mesh=mesh, device=device, **options)
    if isinstance(sizes, tuple):
        ids, offsets = torch.randint(ROWS + 1, sizes), None
    else:
        ids, offsets = torch.randint(ROWS + 1, (sum(sizes),)), torch.tensor([0, *sizes[:-1]]).cumsum(0)
    scales = torch.randn(ids.shape).to(dtype) if weighted else None
    exact_rows = F.pad(values.double(), (0, 0, 0, 1)).requires_grad_()
    exact_scales = scales.double().requires_grad_() if weighted else None
    exact = F.embedding_bag(ids, exact_rows, offsets, mode=mode, per_sample_weights=exact_scales, padding_idx=3)
    scales = scales.detach().to(device).requires_grad_() if weighted else None
    out = wrap(module)(keys[ids].to(device), None if offsets is None else offsets.to(device, torch.int32), scales)
    upstream = torch.randn(exact.shape).to(dtype)
    out.mul_(1).backward(upstream.to(device))
    exact.backward(upstream.double())
    assert out.dtype == dtype and module.weight.grad.is_sparse == sparse
    assert_rounds_to(out.cpu(), exact)
    assert_rounds_to(whole(module.weight.grad.to_dense()).cpu(), exact_rows.grad[:ROWS])
    if weighted:
        assert_rounds_to(scales.grad.cpu(), exact_scales.grad)


CASES = [
    # Bags that end at, before and after the edges of the kernel's chunks, and one that spans several.
    ([0, 64, 1, 0, 62, 2, 200, 0], 5, "sum", True, True),
    ([3, 0, 70], 520, "sum", True, False),
    ((4, 3), 16, "mean", False, True),
    ([0, 1, 1, 1, 1, 1, 1, 1, 1, 9], 1, "mean", False, False),
    # Equal bags that fit the chunks, and ones that do not.
    ((5, 32), 4, "sum", True, True),
    ((4, 40), 4, "sum", False, True),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_on_one_device(case, device, dtype):
    matches_embedding_bag(device, dtype, *case)


def compiled(module):
    torch.compiler.reset()
    return torch.compile(module, fullgraph=not module.sparse, backend="aot_eager")


def on_a_mesh():
    mesh, device = seeded_mesh()
    for case in CASES:
        matches_embedding_bag(device, torch.bfloat16, *case, mesh)
    matches_embedding_bag(device, torch.float32, *CASES[1], mesh, compiled)


@pytest.mark.ranks
def test_on_a_mesh():
    run_ranks(on_a_mesh, 4)


@pytest.mark.parametrize("case", CASES[1:4], ids=str)
def test_compiled(case):
    matches_embedding_bag("cuda" if torch.cuda.is_available() else "cpu", torch.float32, *case, wrap=compiled)


def test_one_key_in_thousands_of_places(device):
    """More spills than one tile of them, and more items than one block of runs."""
    module = KeyedEmbeddingBag(3, 256, missing="insert", sparse=True, device=device)
    keys = torch.tensor([5] * 1300 + [6, 7], device=device)
    out = module(keys, torch.tensor([0, 1301], device=device))
    out.sum().backward()
    assert_rounds_to(out[0], 1300 * module.weight[0].double() + module.weight[1], roundings=4)
    assert module.weight.grad.to_dense().unique(dim=1).flatten().tolist() == [1300, 1, 1]


def test_a_batch_of_over_a_million_keys(backend, device, monkeypatch):
    """A program then numbers several blocks of runs. The interpreter gets smaller blocks instead."""
    count = 1 << 20
    if device == "cpu":
        count = 64
        if backend != "torch":
            from tpembed_kernels.lookup import runs

            monkeypatch.setattr(runs, "_BLOCK", 8)
            monkeypatch.setattr(runs, "_launch", runs.Launcher(runs._runs_kernel, BLOCK=8))
    table = KeyedEmbeddingBag.from_rows(
        torch.arange(count), torch.zeros(count, 2), missing="zeros", sparse=True, device=device
    )
    keys = torch.randint(count + count // 8, (count // 2 + 3, 5), dtype=torch.int32)
    table(keys.to(device)).sum().backward()
    rows, uses = keys[keys < count].unique(return_counts=True)
    grad = table.weight.grad.cpu()
    assert torch.equal(grad._indices()[0], rows.long()) and torch.equal(grad._values()[:, 1], uses.float())


@pytest.mark.parametrize("shape", [(0, 3), (2, 0)])
def test_no_keys(shape, device):
    module = KeyedEmbeddingBag(3, 4, mode="mean", sparse=True, device=device)
    out = module(torch.zeros(shape, dtype=torch.long, device=device))
    out.sum().backward()
    assert out.shape == (shape[0], 4) and not out.any() and module.weight.grad._nnz() == 0


@pytest.mark.parametrize(
    ("options", "arguments", "error", "message"),
    [
        ({}, ([1, 2], [1]), ValueError, "must start at 0"),
        ({}, ([1, 2], [0, 2, 1]), ValueError, "not decrease"),
        ({}, ([1, 2], [0, 3]), ValueError, "not exceed the number of keys, which is 2"),
        ({"include_last_offset": True}, ([1, 2], [0, 1]), ValueError, "end at the number"),
        ({}, ([1, 2],), ValueError, r"\(2,\) without offsets"),
        ({}, ([[1, 2]], [0]), ValueError, r"\(1, 2\) with offsets"),
        ({}, ([1, 2], [0.0]), TypeError, "offsets must be int32"),
        ({}, ([1, 2], [0], [1.0]), ValueError, "shape of the keys"),
        ({"mode": "mean"}, ([1], [0], [1.0]), NotImplementedError, "need mode='sum'"),
        ({"mode": "max"}, (), ValueError, "mode must be"),
        ({"dtype": torch.int8}, (), TypeError, "cannot be pooled"),
    ],
)
def test_bad_input_inserts_nothing(options, arguments, error, message):
    module = None
    with pytest.raises(error, match=message):
        module = KeyedEmbeddingBag(4, 2, missing="insert", **options)
        module(*map(torch.tensor, arguments))
    assert module is None or module.num_keys == 0
