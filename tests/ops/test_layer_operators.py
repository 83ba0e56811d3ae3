"""PyTorch's own checks of the layers' operators and gradients."""

import pytest
import torch
from torch.func import functional_call

import tpembed
from support import ACTIVATIONS
from support.layer_problems import VARIANTS, variant
from support.operator_calls import Calls
from tpembed.distributed._layout import Layout
from tpembed.functional import linear_cross_entropy, sharded_embedding, swiglu
from tpembed.ops.matmul._factors import Adapter, Matmul, Projection, enter
from tpembed.ops.matmul._lora import adapted_linear
from tpembed.ops.matmul._sharded import Edges
from tpembed.ops.mlp._lora import adapted_mlp

MODULES = tuple(f"tpembed.ops.{name}" for name in ("activation", "loss", "matmul", "mlp", "lookup._rows"))
# On the CPU these are plain PyTorch, with no operator.
ONLY_KERNELS = ("tpembed.ops.attention", "tpembed.ops.norm")


def run_adapters(device, fp8, recompute):
    def leaf(*shape):
        return torch.randn(shape, device=device, requires_grad=True)

    def mask(shape, device):
        return torch.rand(shape, device=device) < 0.5

    def projection(inputs, outputs):
        adapter = Adapter(leaf(2, inputs), leaf(outputs, 2), 0.5, None if recompute else mask)
        return Projection([adapter], ((0, inputs),), ((0, outputs),))

    gate, up, down = (torch.randn(shape, device=device) for shape in ((7, 8), (7, 8), (8, 7)))
    adapters, edges = (projection(8, 7), projection(8, 7), projection(7, 8)), Edges(Layout(), False, False)
    x = adapted_mlp(leaf(1, 3, 8), (gate, up, down), [None] * 3, adapters, "silu", recompute, fp8, edges)
    x, (factors,) = enter(x, [Matmul(adapters[:1], 8, [7])], Layout())
    adapted_linear(x, [gate], [None], factors, fp8, edges).sum().backward()


def test_every_operator_passes_opcheck(backend, device, monkeypatch):
    # Triton's interpreter rounds fp8 wrongly.
    with_fp8 = backend == "torch" or device == "cuda"
    with monkeypatch.context() as patch, Calls() as calls:
        patch.setattr("tpembed.ops._dispatch.is_traced", lambda: True)
        for name in [name for name in VARIANTS if with_fp8 or "fp8" not in name]:
            problem = variant(name, device)
            problem.results(problem.upstream())
            # Other dtypes, no tokens and fewer gradients all change what an operator returns.
            problem = variant(name, device, batch=(0,) if name in ("embedding", "mlp") else (3,))
            if name in ("mlp, recomputed", "mlp, fp8", "mean loss"):
                problem.module.requires_grad_(False)
            problem.results(problem.upstream(), torch.autocast(device, torch.float16)(problem.forward))
        run_adapters(device, with_fp8, recompute=False)
        run_adapters(device, False, recompute=True)
        x, (scale, amax) = torch.randn(6, 3, device=device).T, torch.ones(2, 1, device=device)
        swiglu(x.requires_grad_(), out_dtype=torch.float16).sum().backward()
        swiglu(x.detach(), out_dtype=torch.float8_e4m3fn, scale=scale, amax=amax)
        x, head = torch.randn(3, 8, device=device), tpembed.VocabParallelLMHead(8, 7, device=device)
        found = head(x, statistics=["entropy"], score_ids=torch.ones(3, 2, dtype=torch.long, device=device))
        (found.entropy.sum() + found.score_log_probs.sum() + head(x, teacher=head(-x, as_teacher=True))).backward()
        for trains in (True, False):
            norm = tpembed.RMSNorm(8, device=device).requires_grad_(trains)
            attention = tpembed.SelfAttention(8, 2, 1, qk_norm=trains, device=device)
            x = torch.randn(1, 3, 8, device=device, requires_grad=True)
            hidden = norm(x.half(), x)[0] if trains else norm(x)
            attention(hidden, tuple(torch.randn(2, 3, 4, device=device))).sum().backward()

    modules = MODULES + ONLY_KERNELS * (backend == "triton")
    registered = {
        name
        for name, definition in torch._library.custom_ops.OPDEFS.items()
        if definition._init_fn.__module__.startswith(modules) and (with_fp8 or "fp8" not in name)
    }
    assert {operator.name() for operator, _ in calls.seen} == registered
    # opcheck compares inputs with this, which lacks fp8.
    allclose = torch.allclose
    monkeypatch.setattr(torch, "allclose", lambda a, b, **options: allclose(a.double(), b.double(), **options))
    not_yet_traced = {name for name in registered if backend == "torch" or "rotary" in name or "norm" in name}
    for (operator, _), (args, kwargs) in calls.seen.items():
        checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
        # This one is slow, and the same for every backend.
        checks += ["test_aot_dispatch_dynamic"] if operator.name() in not_yet_traced else []
        not_yet_traced.discard(operator.name())
        torch.library.opcheck(operator, args, kwargs, test_utils=checks)


def gradcheck(backend, function, *inputs):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    assert torch.autograd.gradcheck(function, inputs, fast_mode=backend == "triton")


@pytest.mark.parametrize("name", [name for name in VARIANTS if "fp8" not in name])
def test_gradcheck_of_a_layer(backend, device, name):
    problem = variant(name, device, torch.float64, batch=(4,), width=3, rows=5)
    keys, parameters = zip(*problem.module.named_parameters(), strict=True)

    def forward(x, *parameters):
        return functional_call(problem.module, dict(zip(keys, parameters, strict=True)), x, problem.options)

    if problem.x.is_floating_point():
        gradcheck(backend, forward, problem.x, *parameters)
    else:
        # The padding row, which is 1, changes the output but gets no gradient.
        gradcheck(backend, lambda weight: forward(torch.tensor([4, 0, 4], device=device), weight), *parameters)


def test_gradcheck_of_the_functions(backend, device):
    x, weight = torch.randn(2, 3, 4, device=device, dtype=torch.float64)
    ids = torch.tensor([2, 0, 2], device=device)
    gradcheck(backend, lambda weight: sharded_embedding(ids, weight, 1), weight)
    gradcheck(
        backend, lambda x, weight: linear_cross_entropy(x, weight, ids, reduction="sum", ignore_index=0), x, weight
    )
    for activation in ACTIVATIONS:
        gradcheck(backend, lambda x, activation=activation: swiglu(x, activation=activation), x)
