"""Drawn shapes, strides, dtypes and options against dense PyTorch in fp64, on one device and on 1 to 4 ranks."""

import random

import pytest
import torch

from support import ACTIVATIONS, assert_rounds_to, results_of, seeded_mesh
from support.layer_problems import SIZES, check_drawn, check_restrided, head, mlp, restrided
from tpembed.functional import swiglu, swiglu_backward
from tpembed.testing import run_ranks

KINDS = ["embedding", "mlp", "logits", "loss"]
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def seeds(backend, dtype):
    """Other ones for each dtype, and few where each may compile or interpret a kernel."""
    first = 1000 * DTYPES.index(dtype)
    return range(first, first + (30 if backend == "torch" else 4))


@pytest.mark.parametrize("kind", KINDS)
def test_layer(kind, backend, device, dtype):
    for seed in seeds(backend, dtype):
        check_drawn(kind, seed, device, dtype)


def test_strides_on_the_epilogue_path(device, epilogue, monkeypatch):
    monkeypatch.setattr("tpembed.ops.mlp._mlp.SMALLEST_FOR_EPILOGUE", 1)
    sizes = (2, 5), 16, 24, {"device": device, "dtype": epilogue}
    for seed in range(6):
        check_restrided(mlp(*sizes, biases=[False] * 3, recompute=seed % 2 == 0), random.Random(seed))
        check_restrided(head(*sizes, bias=False, loss={"reduction": ["mean", "none"][seed % 2]}), random.Random(seed))


def test_swiglu(backend, device, dtype):
    for seed in seeds(backend, dtype):
        rng = random.Random(seed)
        batch, width = [rng.choice([0, 1, 2, 3, 5]) for _ in range(rng.randrange(4))], rng.choice([0, *SIZES])
        activation = rng.choice(list(ACTIVATIONS))
        x, upstream = (restrided(torch.randn(*batch, n * width, device=device).to(dtype), rng) for n in (2, 1))
        y, grad = results_of(lambda x, name=activation: swiglu(x, activation=name), x, upstream=upstream)
        a, b = (half.double().requires_grad_() for half in x.tensor_split(2, -1))
        exact = ACTIVATIONS[activation](a) * b
        assert_rounds_to(y, exact)
        assert_rounds_to(grad, torch.cat(torch.autograd.grad(exact, (a, b), upstream.double()), -1))
        assert torch.equal(swiglu_backward(upstream, x, activation=activation), grad)


def drawn_on_a_mesh(kind):
    mesh, device = seeded_mesh()
    dtypes = DTYPES[:3] if kind == "fp8" else [*DTYPES, torch.float64]
    for draw in range(8 if device == "cpu" else 3):
        seed = 101 * mesh.size() + draw
        check_drawn(kind, seed, device, dtypes[seed % len(dtypes)], mesh)


@pytest.mark.ranks
@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
@pytest.mark.parametrize("kind", [*KINDS, "fp8"])
def test_sharded_layer(kind, ranks):
    run_ranks(drawn_on_a_mesh, ranks, args=[kind])
