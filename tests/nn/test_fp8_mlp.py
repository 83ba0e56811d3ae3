import copy

import pytest
import torch
import torch.distributed as dist

from support import DenseMLP, assert_equal_across_ranks, own_part, relative_error, seeded_mesh, whole
from tpembed import SwiGLUMLP
from tpembed.ops.matmul import _fp8_casts
from tpembed.testing import run_ranks

# e4m3 rounds by 2.7% and e5m2 by 5.4%, as a root mean square. The output has 5 such roundings, and a gradient up to 8.
OUTPUT_ERROR, GRADIENT_ERROR = 0.09, 0.15


@pytest.fixture(autouse=True)
def interpreter_rounds_as_a_gpu_does(monkeypatch):
    """Its own casts truncate to bf16, and halve an fp8 value that rounds up to a power of two."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    dtypes = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
    dtypes |= {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}

    def convert(values, source, target, rounding):
        source, target = dtypes[source.name], dtypes[target.name]
        tensor = torch.from_numpy(values.copy()).view(source).float()
        if target.itemsize == 1:
            tensor = tensor.clamp(-torch.finfo(target).max, torch.finfo(target).max)
        return tensor.to(target).view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[target.itemsize]).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", convert)


def run(module, x, upstream):
    x = x.detach().requires_grad_()
    y = module(x)
    y.backward(upstream.to(y.dtype))
    return [y.detach(), x.grad, *(parameter.grad for parameter in module.parameters())]


def assert_fp8_close(results, exact):
    for index, (actual, truth) in enumerate(zip(results, exact, strict=True)):
        assert actual.shape == truth.shape
        assert relative_error(actual, truth) < (GRADIENT_ERROR if index else OUTPUT_ERROR), index
        # Rounding is unbiased, so a wrong scale shows here even if it is small.
        assert abs((whole(actual).double() * truth).sum() / truth.square().sum() - 1) < 0.04, index


@pytest.mark.parametrize(
    ("tokens", "hidden", "intermediate", "activation", "bias", "dtype"),
    [
        (32, 32, 48, "silu", False, torch.float32),
        (67, 32, 48, "gelu_tanh", True, torch.float16),
        (37, 30, 41, "gelu", True, torch.float32),
    ],
)
def test_follows_dense(device, tokens, hidden, intermediate, activation, bias, dtype):
    dense = DenseMLP(hidden, intermediate, bias, activation, device=device, dtype=dtype)
    module = SwiGLUMLP.from_module(dense, fp8=True)
    assert list(module.state_dict()) == list(dense.state_dict())
    x, upstream = torch.randn(2, hidden, tokens, 1, device=device).to(dtype).transpose(1, 3)
    results = run(module, x, upstream)
    assert {result.dtype for result in results} == {dtype}
    assert_fp8_close(results, run(dense.double(), x.double(), upstream))
    assert relative_error(results[0], dense(x.double())) > 0.02, "these are not fp8's roundings"


def test_one_token_and_recomputing_for_the_same_bits():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dense = DenseMLP(512, 1024, device=device)
    x, upstream = torch.randn(2, 512, device=device)
    kept, recomputed = (run(SwiGLUMLP.from_module(dense, fp8=True, recompute=r), x, upstream) for r in (False, True))
    assert all(map(torch.equal, kept, recomputed))
    assert_fp8_close(kept, run(dense.double(), x.double(), upstream))


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "hidden", "intermediate"), [(4099, 1024, 2816), (300, 256, 20000)])
def test_large_in_bf16_with_the_same_bits_twice(tokens, hidden, intermediate):
    dense = DenseMLP(hidden, intermediate, device="cuda", dtype=torch.bfloat16)
    x, upstream = torch.randn(2, tokens, hidden, device="cuda").bfloat16()
    first, second = (run(SwiGLUMLP.from_module(dense, fp8=True), x, upstream) for _ in range(2))
    assert all(map(torch.equal, first, second))
    assert_fp8_close(first, run(dense.double(), x.double(), upstream))


def test_an_outlier_token_costs_the_others_nothing(device):
    dense = DenseMLP(16, 16, device=device)
    module = SwiGLUMLP.from_module(dense, fp8=True)
    x, upstream = torch.randn(2, 24, 16, device=device)
    before = module(x).detach()
    x[7] *= 1000
    x[8] = 0
    y, grad_x, *_ = run(module, x, upstream)
    assert torch.equal(y[9:], before[9:]) and not y[8].any()
    assert relative_error(grad_x[9:], run(dense.double(), x.double(), upstream)[1][9:]) < GRADIENT_ERROR


@pytest.mark.parametrize("size", [1e-12, 1e12])
@pytest.mark.parametrize("zeros", [0, 64], ids=["beyond the guess", "nothing sampled"])
def test_a_gradient_larger_than_its_sample_does_not_saturate(device, size, zeros):
    grad = torch.randn(130, 32, device=device) * size
    grad[:zeros] = 0
    grad[100, 5] = 1e4 * size
    row_scales, col_scales = torch.rand(130, device=device) + 0.1, torch.rand(32, device=device) + 0.1
    values, transposed, scales = _fp8_casts.cast_gradient(grad, row_scales, col_scales)
    torch.testing.assert_close(values.float() * scales[0, 0], grad * col_scales, rtol=0.25, atol=1e-4 * size)
    expected = torch.nn.functional.pad(grad.T * row_scales, (0, 14))
    torch.testing.assert_close(transposed.float() * scales[1, 0], expected, rtol=0.25, atol=1e-4 * size)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_an_overflow_stays_visible_to_a_loss_scaler(device, bad):
    module = SwiGLUMLP(16, 16, fp8=True, device=device)
    x, upstream = torch.randn(2, 10, 16, device=device)
    upstream[9, 3] = bad
    assert not any(gradient.isfinite().all() for gradient in run(module, x, upstream)[1:])
    x[9, 3] = bad
    assert module(x).isfinite().all(1).tolist() == [True] * 9 + [False]


@pytest.mark.parametrize("frozen", ["gate_proj", "down_proj", ""])
def test_frozen_parameters_under_autocast(frozen):
    dense = DenseMLP(32, 48, True)
    dense.get_submodule(frozen).requires_grad_(False)
    module = SwiGLUMLP.from_module(dense, fp8=True)
    x, upstream = torch.randn(2, 64, 32)
    with torch.autocast("cpu", torch.bfloat16):
        results = run(module, x, upstream)
    exact = run(dense.double(), x.double(), upstream)
    assert results[0].dtype == torch.bfloat16 and [r is None for r in results] == [e is None for e in exact]
    assert_fp8_close(*([tensor for tensor in tensors if tensor is not None] for tensors in (results, exact)))


def test_no_tokens_and_an_in_place_residual(device):
    module = SwiGLUMLP(16, 16, fp8=True, device=device)
    y, _, *gradients = run(module, *torch.ones(2, 0, 16, device=device))
    assert y.shape == (0, 16) and not any(gradient.any() for gradient in gradients)
    x = torch.randn(2, 3, 16, device=device)
    module(x).add_(x).sum().backward()
    assert module.up_proj.weight.grad.any()


def test_refuses_fp64():
    with pytest.raises(TypeError, match=r"fp8=True.*not float64"):
        SwiGLUMLP(16, 16, fp8=True).double()(torch.ones(16).double())


@pytest.mark.gpu
def test_a_gpu_without_fp8_gets_a_clear_error(monkeypatch):
    monkeypatch.setattr("tpembed.ops._dispatch.compute_capability", lambda device: (8, 0))
    with pytest.raises(NotImplementedError, match=r"compute capability 8\.9 or more, not 8\.0"):
        SwiGLUMLP(16, 16, fp8=True, device="cuda")(torch.ones(16, device="cuda"))


@pytest.mark.parametrize("fp8", [False, True])
def test_compiles_once_for_all_lengths(fp8):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    module = SwiGLUMLP(32, 64, fp8=fp8, device=device, dtype=torch.bfloat16)
    twin = copy.deepcopy(module)
    torch.compiler.reset()
    twin.compile(fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "aot_eager")
    for length in (5, 16, 7, 129):
        x, upstream = torch.randn(2, 3, length, 32, device=device).bfloat16().unbind()
        with torch.compiler.set_stance("default" if length == 5 else "fail_on_recompile"):
            torch.testing.assert_close(run(twin, x, upstream), run(module, x, upstream), rtol=0, atol=0)


def check_sharded(intermediate, sequence_parallel, compiled):
    mesh, device = seeded_mesh()
    dense = DenseMLP(64, intermediate, True, device=device)
    module = SwiGLUMLP.from_module(dense, fp8=True, sequence_parallel=sequence_parallel, mesh=mesh)
    x, upstream = torch.randn(2, 3, 10 * dist.get_world_size(), 64, device=device)
    parts = own_part(x, sequence_parallel), own_part(upstream, sequence_parallel)
    twin = copy.deepcopy(module)
    results, exact = run(module, *parts), run(dense.double(), x.double(), upstream)
    if compiled:
        twin.compile(fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
        torch.testing.assert_close(list(map(whole, run(twin, *parts))), list(map(whole, results)))
    if not sequence_parallel:
        assert_equal_across_ranks(torch.stack(results[:2]))
    assert_fp8_close(
        results, [own_part(exact[0], sequence_parallel), own_part(exact[1], sequence_parallel), *exact[2:]]
    )


@pytest.mark.ranks
@pytest.mark.parametrize(("intermediate", "sequence_parallel", "compiled"), [(128, False, True), (97, True, False)])
def test_sharded(intermediate, sequence_parallel, compiled):
    run_ranks(check_sharded, 2, args=[intermediate, sequence_parallel, compiled])
