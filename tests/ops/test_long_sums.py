"""cuBLAS can leave out the last terms of a sum whose length is just past a round number. The layers must not."""

import copy
import itertools
import pickle

import pytest
import torch
from torch import nn

from support import DenseMLP, assert_same_gradients, dense_loss, relative_error, results_of
from tpembed import SwiGLUMLP, parallelize
from tpembed.functional import linear_cross_entropy
from tpembed.ops.matmul._gemm import linear_into, matmul_into

BF16 = {"device": "cuda", "dtype": torch.bfloat16}


@pytest.mark.parametrize("depth", [64, 65, 129, 4099])
def test_a_product_in_two_parts_is_the_whole_one(device, depth):
    a, b, start = (torch.randint(-3, 4, shape, device=device).float() for shape in ((5, depth), (depth, 3), (5, 3)))
    assert torch.equal(matmul_into(start.clone(), a, b), a @ b)
    assert torch.equal(matmul_into(start.clone(), a, b, accumulate=True), start + a @ b)
    assert torch.equal(linear_into(start.clone(), a, b.T, start[0]), start[0] + a @ b)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("over_tokens", [True, False])
def test_the_last_term_is_always_added(dtype, over_tokens):
    depths = [base + more for base in (1024, 4096, 7680, 32000, 65792) for more in (0, 1, 2, 5, 8, 16)]
    for rows, cols, depth in itertools.product((8, 256, 1024, 8192), (16, 64, 1024, 4096), depths):
        a = torch.ones((depth, rows) if over_tokens else (rows, -(-depth // 64) * 64), device="cuda", dtype=dtype)
        b = a.new_zeros(depth, cols)
        b[-1] = 1
        out = matmul_into(a.new_empty(rows, cols), a.T if over_tokens else a[:, :depth], b)
        assert out.eq(1).all(), (rows, cols, depth)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "width", "fp8"), [(4097, 512, False), (32769, 512, False), (90128, 64, True)])
def test_the_last_token_reaches_the_mlps_weights(tokens, width, fp8):
    if fp8 and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs fp8")
    dense, x = DenseMLP(64, width, **BF16), torch.randn(tokens, 64, **BF16)
    module = SwiGLUMLP.from_module(dense, fp8=fp8)
    module(x)[-1].sum().backward()
    dense.double()(x[-1].double()).sum().backward()
    for ours, exact in zip(module.parameters(), dense.parameters(), strict=True):
        assert relative_error(ours.grad, exact.grad) < (0.2 if fp8 else 0.02)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "vocab"), [(64, 32001), (1024, 32001), (4097, 1024)])
def test_the_last_class_and_token_reach_the_losss_gradients(tokens, vocab):
    x, weight = torch.randn(tokens, 64, **BF16), torch.randn(vocab, 64, **BF16) / 8
    labels = torch.full((tokens,), -100, device="cuda")
    labels[-1] = vocab - 1
    ours = results_of(lambda *both: linear_cross_entropy(*both, labels), x, weight)
    exact = results_of(lambda *both: dense_loss(*both, labels), x.double(), weight.double())
    assert all(relative_error(actual, expected) < 0.02 for actual, expected in zip(ours, exact, strict=True))


def model_with_plain_layers(hidden, **factory):
    """A parallelized model whose narrow layers, as an adapter's are, stay as they were."""
    conv1d = pytest.importorskip("transformers.pytorch_utils").Conv1D
    layers = [nn.Embedding(50, hidden), nn.Linear(hidden, 16), conv1d(hidden, 16), nn.Linear(hidden, 16, bias=False)]
    dense = nn.Sequential(*layers).to(**factory)
    return parallelize(copy.deepcopy(dense), embedding="0"), dense


@pytest.mark.parametrize("tokens", [64, 65])
def test_plain_linear_layers_give_the_same_results(device, tokens):
    model, dense = model_with_plain_layers(32, device=device)
    ids = torch.randint(50, (1, tokens), device=device)
    for each in (model, dense):
        each(ids).square().mean().backward()
    assert_same_gradients(model, dense)
    restored = pickle.loads(pickle.dumps(model))
    assert [type(layer) for layer in restored[1:]] == [type(layer) for layer in dense[1:]]
    torch.testing.assert_close(restored(ids), dense(ids))


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_the_last_token_reaches_plain_linear_layers(compiled):
    model, dense = model_with_plain_layers(4096, **BF16)
    ids = torch.randint(50, (4097,), device="cuda")
    (torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model)(ids)[-1].sum().backward()
    dense.double()(ids[-1:]).sum().backward()
    for ours, exact in zip(model.parameters(), dense.parameters(), strict=True):
        assert relative_error(ours.grad, exact.grad) < 0.05
