import pytest
import torch
import torch.nn.functional as F

import tpembed
from support import assert_rounds_to, results_of
from tpembed.functional import add_rms_norm, rms_norm
from tpembed.ops.norm._rms_norm import Form, add_and_normalize


def dense(x, weight, eps=1e-6, offset=0.0):
    return F.rms_norm(x, weight.shape, weight + offset, eps)


def assert_same(ours, theirs, *inputs):
    """In the result, and in every input's gradient."""
    upstream = torch.randn_like(ours(*inputs))
    exact = results_of(theirs, *(each.double() for each in inputs), upstream=upstream)
    for actual, expected in zip(results_of(ours, *inputs, upstream=upstream), exact, strict=True):
        assert_rounds_to(actual, expected, roundings=2)


@pytest.mark.parametrize(
    ("shape", "options"),
    [((2, 5, 2100), {}), ((37, 100), {"offset": 1.0, "eps": 0.25}), ((7,), {"eps": 0.0}), ((0, 8), {})],
    ids=str,
)
def test_matches_dense(device, dtype, shape, options):
    x, residual = torch.randn(2, *shape, device=device).to(dtype)
    weight = torch.randn(shape[-1], device=device).to(dtype)
    assert_same(lambda *args: rms_norm(*args, **options), lambda *args: dense(*args, **options), x, weight)
    assert_same(
        lambda *args: torch.stack(add_rms_norm(*args, **options)),
        lambda x, residual, weight: torch.stack((dense(x + residual, weight, **options), x + residual)),
        *(x, residual, weight),
    )


def test_any_strides(device):
    x, weight = torch.randn(3, 4, 40, device=device), torch.randn(20, device=device)[::2]
    for view in (x[..., 5:15], x[..., ::4], x.transpose(0, 1)[..., :10], x[:1, :, :10].expand(3, 4, 10)):
        assert_same(rms_norm, dense, view, weight)
        assert_same(lambda x, w: add_rms_norm(x, x, w)[0], lambda x, w: dense(2 * x, w), view, weight)


@pytest.mark.parametrize("scale", [1.0, 0.3])
def test_a_narrow_branch_joins_a_wide_stream(device, scale):
    """As under autocast."""
    x, residual = torch.randn(2, 9, 24, device=device)
    form = Form(1e-6, 0.0, torch.float16)

    def ours(x, residual, weight):
        out, total = add_and_normalize(x, residual, weight, form, scale)
        assert (out.dtype, total.dtype) == (torch.float16, torch.float32)
        return out, total

    def theirs(x, residual, weight):
        return dense(x * scale + residual, weight), x * scale + residual

    found = []
    for function, cast in ((ours, torch.clone), (theirs, torch.Tensor.double)):
        leaves = [cast(each).requires_grad_() for each in (x.half(), residual, x[0])]
        outputs = function(*leaves)
        found.append((*outputs, *torch.autograd.grad(outputs, leaves, (x.half(), residual))))
    for actual, exact in zip(*found, strict=True):
        assert_rounds_to(actual.half(), exact, roundings=2)


def test_the_stream_passes_through_the_first_norm(device):
    x, weight = torch.randn(5, 16, device=device), torch.randn(16, device=device)
    form = Form(1e-6, 0.0, torch.float32)
    assert_same(lambda x, w: torch.mul(*add_and_normalize(x, None, w, form)), lambda x, w: dense(x, w) * x, x, weight)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="as long as a row"):
        rms_norm(torch.ones(2, 3), torch.ones(2))
    with pytest.raises(ValueError, match="residual must have the shape"):
        add_rms_norm(torch.ones(2, 3), torch.ones(3), torch.ones(3))
    with pytest.raises(TypeError, match="x must be"):
        rms_norm(torch.ones(2, 3).long(), torch.ones(3))


def test_the_module_copies_each_form():
    pytest.importorskip("transformers")
    from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    x = torch.randn(3, 8)
    for norm in (torch.nn.RMSNorm(8, 0.5), LlamaRMSNorm(8, 0.1), Gemma2RMSNorm(8, 0.2)):
        torch.nn.init.normal_(norm.weight)
        copy = tpembed.RMSNorm.from_module(norm)
        torch.testing.assert_close((copy(x), copy(x, x)), (norm(x), (norm(2 * x), 2 * x)))
    with pytest.raises(NotImplementedError, match="LayerNorm is not an RMSNorm"):
        tpembed.RMSNorm.from_module(torch.nn.LayerNorm(8, bias=False))
