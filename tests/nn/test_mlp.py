import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support import ACTIVATIONS, DenseMLP, assert_rounds_to, assert_same_gradients, relative_error
from tpembed import SwiGLUMLP


def run(module, x, upstream):
    x = x.detach().requires_grad_()
    y = module(x)
    y.backward(upstream.to(y.dtype))
    return [y, x.grad, *(parameter.grad for parameter in module.parameters())]


@pytest.mark.parametrize(
    ("activation", "bias", "recompute"), [("silu", False, False), ("gelu_tanh", True, False), ("gelu", True, True)]
)
def test_matches_dense(device, dtype, activation, bias, recompute):
    dense = DenseMLP(16, 37, bias, activation, device=device, dtype=dtype)
    module = SwiGLUMLP.from_module(dense, recompute=recompute)
    assert list(module.state_dict()) == list(dense.state_dict())
    x, upstream = torch.randn(2, 3, 5, 16, device=device).to(dtype).transpose(1, 2)
    for actual, exact in zip(run(module, x, upstream), run(dense.double(), x.double(), upstream), strict=True):
        assert actual.dtype == dtype
        assert_rounds_to(actual, exact, roundings=2)


@pytest.mark.parametrize("shape", [(8,), (0, 8), (2, 0, 8), (1, 1, 1, 8)])
def test_any_batch_shape(device, shape):
    dense = DenseMLP(8, 5, True, device=device)
    x, upstream = torch.randn(2, *shape, device=device)
    torch.testing.assert_close(run(SwiGLUMLP.from_module(dense), x, upstream), run(dense, x, upstream))


@pytest.mark.parametrize("frozen", ["gate_proj", "up_proj", "down_proj", ""])
def test_frozen_parameters(frozen):
    dense = DenseMLP(8, 5, True)
    dense.get_submodule(frozen).requires_grad_(False)
    module = SwiGLUMLP.from_module(dense)
    x, upstream = torch.randn(2, 3, 8)
    torch.testing.assert_close(run(module, x, upstream)[:2], run(dense, x, upstream)[:2])
    assert_same_gradients(module, dense)


@pytest.mark.parametrize("input_dtype", [torch.float32, torch.float16])
def test_autocast(device, input_dtype):
    dense = DenseMLP(64, 96, True, device=device)
    module, exact = SwiGLUMLP.from_module(dense), copy.deepcopy(dense).double()
    x, upstream = torch.randn(2, 32, 64, device=device).to(input_dtype)
    with torch.autocast(device, torch.float16):
        ours, theirs = run(module, x, upstream), run(dense, x, upstream)
    for actual, expected, truth in zip(ours, theirs, run(exact, x.double(), upstream), strict=True):
        assert actual.dtype == expected.dtype
        assert relative_error(actual, truth) <= 2 * relative_error(expected, truth)


@pytest.mark.parametrize(("recompute", "kept"), [(False, 10 * 8 + 2 * 10 * 5), (True, 10 * 8)])
def test_keeps_only_input_and_preactivations(recompute, kept):
    module = SwiGLUMLP(8, 5, recompute=recompute)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        module(torch.randn(10, 8))
    assert sum(tensor.numel() for tensor in saved if not isinstance(tensor, nn.Parameter)) == kept


def test_backward_twice_and_in_place_residual(device):
    dense = DenseMLP(8, 5, device=device)
    module = SwiGLUMLP.from_module(dense)
    x, upstream = torch.randn(2, 2, 3, 8, device=device)
    for mlp in (module, dense):
        y = mlp(x).add_(x)
        y.backward(upstream, retain_graph=True)
        y.backward(upstream)
    assert_same_gradients(module, dense)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_finds_the_activation_without_touching_the_module(activation):
    dense = DenseMLP(4, 6, activation=activation, device="meta")
    state = torch.get_rng_state()
    assert SwiGLUMLP.from_module(dense).activation == activation
    assert type(dense.gate_proj) is nn.Linear and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.down_proj(F.relu(m.gate_proj(x)) * m.up_proj(x)),
        lambda m, x: m.down_proj(F.silu(m.up_proj(x)) * m.gate_proj(x)),
        lambda m, x: m.down_proj(F.silu(m.gate_proj(x).clamp(max=10)) * m.up_proj(x)),
        lambda m, x: 0.999 * DenseMLP.forward(m, x),
        lambda m, x: x + DenseMLP.forward(m, x),
        lambda m, x: F.dropout(DenseMLP.forward(m, x), 0.1, m.training),
    ],
)
def test_refuses_a_module_that_computes_something_else(forward):
    other = type("Other", (DenseMLP,), {"forward": forward})(4, 6).eval()
    with pytest.raises(NotImplementedError, match="Other, does not compute"):
        SwiGLUMLP.from_module(other)


def test_never_skips_a_hook_or_an_adapter():
    dense = DenseMLP(4, 6)
    module = SwiGLUMLP.from_module(dense)
    dense.up_proj.register_forward_hook(lambda *_: None)
    with pytest.raises(NotImplementedError, match="up_proj of the MLP has hooks"):
        SwiGLUMLP.from_module(dense)
    for each in (module, dense):
        each.up_proj.register_forward_hook(lambda _, __, output: output.sin())
        each.gate_proj = nn.Sequential(each.gate_proj, nn.Tanh())
    torch.testing.assert_close(module(torch.ones(4)), dense(torch.ones(4)))


def test_bad_input():
    with pytest.raises(ValueError, match=r"last dimension must be 4.*\(2, 5\)"):
        SwiGLUMLP(4, 6)(torch.ones(2, 5))
    with pytest.raises(TypeError, match=r"input is torch\.float16 but the weights are torch\.float32"):
        SwiGLUMLP(4, 6)(torch.ones(4).half())
    with pytest.raises(ValueError, match="'relu'"):
        SwiGLUMLP(4, 6, activation="relu")
    module = SwiGLUMLP(4, 6)
    module.activation = "relu"
    with pytest.raises(ValueError, match="'relu'"):
        module(torch.ones(4))


def test_refuses_to_untie_projections():
    dense = DenseMLP(4, 6)
    dense.up_proj.weight = dense.gate_proj.weight
    with pytest.raises(NotImplementedError, match="share a parameter"):
        SwiGLUMLP.from_module(dense)


@pytest.mark.parametrize(("bias", "recompute"), [(False, False), (False, True), (True, False)])
def test_both_passes_agree_on_what_is_kept_when_compiled(device, epilogue, bias, recompute, monkeypatch):
    monkeypatch.setattr("tpembed.ops.mlp._mlp.SMALLEST_FOR_EPILOGUE", 20 * 24)
    dense = DenseMLP(16, 24, bias, device=device, dtype=epilogue)
    module = SwiGLUMLP.from_module(dense, recompute=recompute)
    torch.compiler.reset()
    module.compile(fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "aot_eager")
    for tokens in (19, 20):
        x, upstream = (torch.randn(tokens, 16, device=device).to(epilogue) for _ in range(2))
        for actual, exact in zip(run(module, x, upstream), run(dense.double(), x.double(), upstream), strict=True):
            assert_rounds_to(actual, exact, roundings=2)
