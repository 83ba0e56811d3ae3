"""Dense PyTorch oracles and comparisons."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor

import tpembed
from support.interpreter import type_comparisons_as_booleans
from tpembed.distributed.tensor._parts import gather

# Here and not in conftest.py, which ranks do not load.
type_comparisons_as_booleans()

ROOT = Path(__file__).parents[2]
ACTIVATIONS = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": lambda a: F.gelu(a, approximate="tanh")}


class DenseMLP(nn.Module):
    def __init__(self, hidden, intermediate, bias=False, activation="silu", **factory):
        super().__init__()
        self.gate_proj = nn.Linear(hidden, intermediate, bias, **factory)
        self.up_proj = nn.Linear(hidden, intermediate, bias, **factory)
        self.down_proj = nn.Linear(intermediate, hidden, bias, **factory)
        self.activation = activation

    def forward(self, x):
        return self.down_proj(ACTIVATIONS[self.activation](self.gate_proj(x)) * self.up_proj(x))


def dense_logits(x, weight, bias=None, logit_scale=1.0, softcap=None):
    logits = F.linear(x, weight, bias)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32)) * logit_scale
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)


def dense_loss(
    x, weight, labels, *, ignore_index=-100, reduction="mean", label_smoothing=0.0, z_loss=0.0, **head_options
):
    logits = dense_logits(x, weight, **head_options).reshape(-1, len(weight))
    flat = labels.reshape(-1).long()
    counted = flat != ignore_index
    losses = F.cross_entropy(logits, flat, ignore_index=ignore_index, reduction="none", label_smoothing=label_smoothing)
    losses = losses + z_loss * logits.logsumexp(-1).square() * counted
    if reduction == "none":
        return losses.view(labels.shape)
    return losses.sum() / (counted.sum().clamp(min=1) if reduction == "mean" else 1)


def whole(tensor):
    return (gather(tensor) if isinstance(tensor, DTensor) else tensor).detach()


def relative_error(actual, exact):
    exact = exact.detach().double()
    return float((whole(actual).double() - exact).norm() / exact.norm().clamp(min=1e-300))


def assert_rounds_to(actual, exact, roundings=1):
    """`actual` is within a few roundings, in its own dtype, of the fp64 result."""
    assert actual.shape == exact.shape
    eps = torch.finfo(actual.dtype).eps
    allowed = roundings * eps * (1 if actual.dtype.itemsize == 2 else 50)
    assert relative_error(actual, exact) <= allowed


def results_of(function, *inputs, upstream=None):
    """The output, then the gradient of each input."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = function(*leaves)
    if upstream is None:
        upstream = torch.ones_like(output)
    return [output.detach(), *torch.autograd.grad(output, leaves, upstream.to(output.dtype))]


def assert_same_gradients(module, dense, **tolerances):
    expected = dict(dense.named_parameters())
    assert [name for name, _ in module.named_parameters()] == list(expected)
    for name, parameter in module.named_parameters():
        if expected[name].grad is None:
            assert parameter.grad is None, name
        else:
            torch.testing.assert_close(
                whole(parameter.grad), expected[name].grad, msg=lambda text, name=name: f"{name}: {text}", **tolerances
            )


def from_every_rank(tensor, group=None):
    copies = [torch.empty_like(tensor) for _ in range(dist.get_world_size(group))]
    dist.all_gather(copies, tensor.detach().contiguous(), group=group)
    return copies


def assert_equal_across_ranks(tensor, group=None):
    assert all(torch.equal(copy, tensor) for copy in from_every_rank(tensor, group))


def own_part(tensor, sequence_parallel=True):
    """This rank's part of the sequence."""
    return tensor.chunk(dist.get_world_size(), dim=-2)[dist.get_rank()] if sequence_parallel else tensor


def torchrun(ranks):
    """The start of a torchrun command whose ranks meet on loopback, at a free port."""
    loopback = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks, *loopback]


def run_python(*arguments):
    return run_as_user([sys.executable, *arguments])


def run_as_user(command, timeout=500, **variables):
    """Run a command as a user would, with the checkout importable and Triton in its default mode."""
    env = {name: value for name, value in os.environ.items() if name not in ("TRITON_INTERPRET", "TRITON_DEBUG")}
    paths = [ROOT, ROOT / "kernels", ROOT / "tests", *filter(None, [env.get("PYTHONPATH")])]
    env.update(PYTHONPATH=os.pathsep.join(map(str, paths)), GLOO_SOCKET_IFNAME="lo", **variables)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(list(map(str, command)), env=env, cwd=ROOT, text=True, **pipes) as process:
        try:
            output = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            # torchrun passes SIGTERM on to its ranks, which SIGKILL would leave running.
            process.terminate()
            pytest.fail("\n".join([f"{command} ran for over {timeout} s", *process.communicate(timeout=60)]))
        finally:
            process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, *output)


def seeded_mesh(*args, **kwargs):
    """In a rank: a mesh and its device, with the same random state on every rank."""
    mesh = tpembed.init_mesh(*args, **kwargs)
    torch.manual_seed(0)
    return mesh, mesh.device_type


# How a function transform can be refused: PyTorch cannot batch a step, or a kernel gets a tensor with no memory.
NO_BATCHING = "Batching rule not implemented|vmap: |Cannot access (data pointer|storage)"
NO_FUNCTORCH = "autograd.Function with functorch transforms"
NO_FORWARD_MODE = "no forward-mode derivative"


def assert_outcome(attempt, oracle, refusal):
    """`attempt` raises with the message `refusal` or, if that is `None`, gives what `oracle` does."""
    if refusal is None:
        torch.testing.assert_close(attempt(), oracle())
    else:
        with pytest.raises(RuntimeError, match=refusal):
            attempt()
