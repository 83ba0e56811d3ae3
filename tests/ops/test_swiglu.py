import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support import ACTIVATIONS, assert_rounds_to, results_of
from tpembed.functional import swiglu, swiglu_backward


def dense(x, activation="silu"):
    a, b = x.tensor_split(2, dim=-1)
    return ACTIVATIONS[activation](a) * b


def assert_matches_dense(x, activation="silu", out_dtype=None):
    before = x.clone()
    upstream = torch.randn_like(dense(x)).to(out_dtype or x.dtype)
    y, grad = results_of(lambda x: swiglu(x, activation=activation, out_dtype=out_dtype), x, upstream=upstream)
    exact_y, exact_grad = results_of(lambda x: dense(x, activation), x.double(), upstream=upstream)
    assert (y.dtype, grad.dtype) == (out_dtype or x.dtype, x.dtype)
    assert_rounds_to(y, exact_y)
    assert_rounds_to(grad, exact_grad)
    assert torch.equal(swiglu_backward(upstream, x, activation=activation), grad)
    assert torch.equal(x, before)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_matches_dense(device, dtype, activation):
    assert_matches_dense(3 * torch.randn(2, 3, 2 * 1100, device=device).to(dtype), activation)


@given(batch=st.lists(st.integers(0, 5), max_size=3), width=st.sampled_from([0, 1, 7, 64]), stride=st.integers(1, 2))
def test_any_shape_and_stride(device, batch, width, stride):
    assert_matches_dense(torch.randn(*batch, 2 * width * stride + 2, device=device)[..., 2::stride])


def test_output_dtype_may_differ(device):
    assert_matches_dense(torch.randn(5, 64, device=device).half(), out_dtype=torch.float32)
    assert_matches_dense(torch.randn(5, 64, device=device), out_dtype=torch.float16)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_large_inputs_stay_finite(device, activation):
    assert_matches_dense(torch.tensor([[-1e4, -200, 200, 1e4, 1, 1, 1, 1]], device=device), activation)


def test_expanded_gradient(device):
    x = torch.randn(4, 16, device=device, requires_grad=True)
    swiglu(x).sum().backward()
    assert_rounds_to(x.grad, results_of(dense, x.double())[1])


@pytest.mark.parametrize("fp8", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_fp8_scales_saturates_and_tracks_amax(device, backend, fp8):
    x = 3 * torch.randn(37, 2 * 96, device=device)
    limit = torch.finfo(fp8).max
    scale, amax = torch.tensor([limit / 4], device=device), torch.zeros(1, device=device)
    y = swiglu(x, out_dtype=fp8, scale=scale, amax=amax)
    exact = dense(x.double())
    assert y.dtype == fp8
    torch.testing.assert_close(amax[0], exact.abs().max().float())
    assert y.float().max() == limit and y.float().min() == -limit
    expected = (exact * scale).clamp(-limit, limit).float().to(fp8)
    # The interpreter rounds fp8 wrongly. Elsewhere only a value on the edge of a step may differ.
    if device == "cuda" or backend == "torch":
        assert (y.float() != expected.float()).float().mean() < 1e-3

    amax.fill_(1e6)
    swiglu(x, out_dtype=fp8, amax=amax)
    assert amax == 1e6
    x[3, 5] = torch.nan
    swiglu(x, out_dtype=fp8, amax=amax)
    assert amax.isnan()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: swiglu(torch.ones(2, 3)), ValueError, "must be even"),
        (lambda: swiglu(torch.ones(2, 4), activation="relu"), ValueError, "'relu'"),
        (lambda: swiglu(torch.ones(4, dtype=torch.int32)), TypeError, "torch.int32"),
        (lambda: swiglu(torch.ones(4), out_dtype=torch.int8), TypeError, "out_dtype"),
        (lambda: swiglu(torch.ones(4), scale=torch.ones(1)), ValueError, "only to an fp8"),
        (lambda: swiglu(torch.ones(4), out_dtype=torch.float8_e5m2, amax=torch.ones(2)), TypeError, "one element"),
        (lambda: swiglu(torch.ones(4).requires_grad_(), out_dtype=torch.float8_e5m2), NotImplementedError, "fp8"),
        (lambda: swiglu_backward(torch.ones(4), torch.ones(4)), ValueError, r"shape \(2,\)"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_second_derivative_is_refused():
    x = torch.ones(4, requires_grad=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.grad(swiglu(x).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        swiglu_backward(torch.ones(2), x).sum().backward()


def test_compiles_without_a_graph_break():
    x = torch.randn(3, 8)
    compiled = torch.compile(swiglu, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(results_of(compiled, x), results_of(dense, x))
    amax = torch.zeros(1)
    compiled(x, out_dtype=torch.float8_e4m3fn, amax=amax)
    assert amax == dense(x).abs().max()
