"""Deciding whether another module computes exactly what `SwiGLUMLP` does."""

import copy
from collections.abc import Sequence
from contextlib import suppress

import torch
import torch.nn.functional as F
from torch import nn

from tpembed.nn._source import check_plain, check_unmodified
from tpembed.ops.activation._swiglu import ACTIVATIONS

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
# One projection in place of the first two, whose weight has the gate's rows above the others.
GATE_UP = "gate_up_proj"


def projections_of(module: nn.Module, projections: Sequence[str]) -> tuple[str, ...]:
    """The names of the module's gate, up and down projections, or two names if it holds the first two as one."""
    if isinstance(projections, str) or not len(projections) == len(set(projections)) == 3:
        raise ValueError(f"projections must be three names, for gate, up and down, not {projections!r}")
    is_joined = GATE_UP in module._modules and not hasattr(module, projections[0])
    return (GATE_UP, projections[2]) if is_joined else tuple(projections)


def mlp_activation(module: nn.Module, name: str, claimed: str | None = None, *, projections: Sequence[str]) -> str:
    """Name the activation of a module that computes `down_proj(activation(gate_proj(x)) * up_proj(x))`, or raise."""
    projections = projections_of(module, projections)
    for projection in projections:
        if not hasattr(module, projection):
            raise NotImplementedError(f"{name}, a {type(module).__name__}, has no {projection}")
        check_plain(getattr(module, projection), nn.Linear, f"{projection} of {name}")
    for submodule in module.modules():
        check_unmodified(submodule, name)
        if isinstance(submodule, nn.Dropout) and submodule.p > 0:
            raise NotImplementedError(f"{name} has dropout, which SwiGLUMLP would drop")
    if extra := [key for key in module.state_dict() if key.split(".")[0] not in projections]:
        raise NotImplementedError(f"{name} has {', '.join(extra)}, which SwiGLUMLP would drop")
    if len(list(module.parameters())) < len(list(module.named_parameters(remove_duplicate=False))):
        raise NotImplementedError(f"the projections of {name} share a parameter, a tie that SwiGLUMLP would drop")
    shapes = [tuple(getattr(module, projection).weight.shape) for projection in projections]
    hidden_size, features = shapes[-1]
    rows = features if len(projections) == 3 else 2 * features
    if any(shape != (rows, hidden_size) for shape in shapes[:-1]):
        raise ValueError(f"the projections of {name} do not fit together: {', '.join(map(str, shapes))}")
    return claimed or _observed_activation(module, name, hidden_size, projections)


@torch.no_grad()
def activation_attribute(module: nn.Module, activation: str, projections: Sequence[str]) -> str | None:
    """The name of the child, or of the plain function, by which the module applies its activation."""
    x = torch.linspace(-4, 4, 16, device="cpu")
    for name, child in module.named_children():
        # An activation that cannot be tried on the CPU is left out.
        with suppress(Exception):
            if name not in projections and torch.allclose(child(x.clone()), ACTIVATIONS[activation](x), atol=1e-5):
                return name
    return next((name for name, value in vars(module).items() if value is F.silu or value is F.gelu), None)


class _Probe(nn.Module):
    """Stands in for a projection: records what it is given, and returns fixed values."""

    def __init__(self, output: torch.Tensor) -> None:
        super().__init__()
        self.output = output
        self.inputs: list[torch.Tensor] = []

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        self.inputs.append(x.clone())
        return self.output.clone()


@torch.no_grad()
def _observed_activation(module: nn.Module, name: str, hidden_size: int, projections: Sequence[str]) -> str:
    """Find the activation by running `forward` with stand-in projections, which exposes scaling, clamps and dropout."""

    def values(turn: float) -> torch.Tensor:
        # Both signs, from 0.01 to 10,000 in magnitude.
        steps = torch.arange(max(1024 // hidden_size, 2) * hidden_size, dtype=torch.float64, device="cpu")
        return (torch.sin(steps * turn) * 10 ** (6 * steps / len(steps) - 2)).view(1, -1, hidden_size)

    x = values(1.0)
    gate, up, down = values(1.7), values(2.3), _Probe(values(2.9))
    if len(projections) == 3:
        entering, formula = [_Probe(gate), _Probe(up)], "{2}(activation({0}(x)) * {1}(x))"
    else:
        entering, formula = [_Probe(torch.cat((gate, up), -1))], "{1}(activation(gate) * up) from the halves of {0}(x)"
    probed = copy.copy(module)
    probed._modules = {**module._modules, **dict(zip(projections, (*entering, down), strict=True))}
    probed.training = True
    refusal = f"{name}, a {type(module).__name__}, does not compute {formula.format(*projections)}"
    try:
        with torch.random.fork_rng(devices=[]):
            y = probed.forward(x.clone())
    except Exception as error:
        raise NotImplementedError(f"{refusal} when tried, but raises {error!r}") from error

    def is_only(seen: list[torch.Tensor], expected: torch.Tensor) -> bool:
        return (
            len(seen) == 1
            and seen[0].shape == expected.shape
            and torch.allclose(seen[0].double(), expected, 1e-6, 1e-6)
        )

    if isinstance(y, torch.Tensor) and all(is_only(each.inputs, x) for each in entering) and is_only([y], down.output):
        for activation, function in ACTIVATIONS.items():
            if is_only(down.inputs, function(gate) * up):
                return activation
    raise NotImplementedError(f"{refusal} with silu, gelu or its tanh form")
