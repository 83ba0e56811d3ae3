"""Deciding whether another module computes exactly what `SwiGLUExperts` does, and with which options."""

import copy
import inspect
import math
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from tpembed.nn._source import check_no_gradient_hooks, check_unmodified
from tpembed.ops.experts._gate import ACTIVATIONS, Gate

Tensor = torch.Tensor
# The hidden and intermediate sizes of a stand-in. They differ, so that a wrong layout cannot be multiplied.
_HIDDEN, _INTERMEDIATE = 6, 10
_TOKENS = 48
# transformers' implementations that need a GPU or 16 bits, and compute what its "batched_mm" does.
_ACCELERATED = ("auto", "grouped_mm", "deepgemm", "sonicmoe")


def parameter_shapes(
    experts: int, hidden: int, intermediate: int, gated: bool, transposed: bool
) -> dict[str, tuple[int, ...]]:
    """The names and shapes of the up and down weights, and then of their biases."""
    up, width = ("gate_up_proj", 2 * intermediate) if gated else ("up_proj", intermediate)
    return {
        up: (experts, hidden, width) if transposed else (experts, width, hidden),
        "down_proj": (experts, intermediate, hidden) if transposed else (experts, hidden, intermediate),
        f"{up}_bias": (experts, width),
        "down_proj_bias": (experts, hidden),
    }


class _Sizes(NamedTuple):
    num_experts: int
    hidden_size: int
    intermediate_size: int
    gated: bool
    transposed: bool


def check_experts(module: nn.Module, name: str) -> dict[str, Any]:
    """The arguments with which `SwiGLUExperts` computes what `module` does. It changes nothing and reads no weights.

    Raises:
        NotImplementedError: There are none.
        ValueError: The module is already sharded.
    """
    subject = f"{name}, a {type(module).__name__},"
    candidates = _possible_sizes(module, subject)
    for submodule in module.modules():
        check_unmodified(submodule, name)
    for key, parameter in module.named_parameters():
        if isinstance(parameter, DTensor):
            raise ValueError(f"{name} is already sharded")
        if type(parameter) is not nn.Parameter or not parameter.is_floating_point() or parameter.element_size() < 2:
            raise NotImplementedError(f"{key} of {subject} is quantized or is not a plain parameter")
    check_no_gradient_hooks(module, name)
    problem = "computes something other than a weighted sum of MLPs with an activation and a clamp that tpembed knows"
    errors: list[Exception] = []
    # The real hidden size is for a `forward` that reshapes by it.
    attempts = [(sizes, size) for sizes in candidates for size in (_HIDDEN, sizes.hidden_size)]
    for sizes, hidden_size in attempts:
        try:
            trial = _Trial(module, sizes._replace(hidden_size=hidden_size, intermediate_size=_INTERMEDIATE))
        except Exception as error:
            errors.append(error)
            continue
        if (gate := next(filter(trial.matches, _possible_gates(module, sizes.gated)), None)) is None:
            raise NotImplementedError(f"{subject} {problem}")
        options = sizes._asdict() | gate._asdict()
        columns, bias = options.pop("columns"), module._parameters.get("down_proj_bias") is not None
        return options | {"interleaved": columns == "interleaved", "bias": bias}
    raise NotImplementedError(f"{subject} raises {errors[-1]!r} when it is called as experts are") from errors[-1]


def _possible_sizes(module: nn.Module, subject: str) -> list[_Sizes]:
    """The readings of the parameters' shapes. Without a gate, the shapes do not show whether they are transposed."""
    shapes = {key: tuple(each.shape) for key, each in module.named_parameters(remove_duplicate=False)}
    gated = "gate_up_proj" in shapes
    if len(down := shapes.get("down_proj", ())) != 3 or not (gated or "up_proj" in shapes):
        raise NotImplementedError(f"{subject} has no stacked down_proj with a gate_up_proj or an up_proj")
    names = parameter_shapes(1, 1, 1, gated, False)
    if extra := [key for key in module.state_dict(keep_vars=True) if key not in names or key not in shapes]:
        raise NotImplementedError(f"{subject} has {', '.join(extra)}, which SwiGLUExperts would drop")
    if len(list(module.parameters())) < len(shapes):
        raise NotImplementedError(f"{subject} uses one parameter twice, a tie that SwiGLUExperts would drop")
    found = []
    for sizes in (_Sizes(down[0], down[1], down[2], gated, False), _Sizes(down[0], down[2], down[1], gated, True)):
        expected = list(parameter_shapes(*sizes).items())
        if 0 not in down and shapes in (dict(expected), dict(expected[:2])):
            found.append(sizes)
    if not found:
        raise NotImplementedError(f"{subject} has parameters that do not fit together: {shapes}")
    return found


def _possible_gates(module: nn.Module, gated: bool) -> Iterator[Gate]:
    """The gates to try, the simplest first. Their constants are taken from the module's own attributes."""
    values = (value for each in module.modules() for value in vars(each).values() if type(value) in (int, float))
    numbers = sorted({float(value) for value in values if 0 < value < math.inf})
    limits = [(None, False), *product(numbers, (False, True))]
    activations = [*product(ACTIVATIONS, [1.0]), *product(["silu"], numbers)]
    forms = list(product(("halves", "interleaved"), (0.0, 1.0))) if gated else [("ungated", 0.0)]
    for (limit, after), (activation, alpha), (columns, offset) in product(limits, activations, forms):
        yield Gate(activation, columns, alpha, limit, after, offset)


class _Trial:
    """The module's own `forward`, run on a shallow copy with small fp64 weights."""

    @torch.no_grad()
    def __init__(self, module: nn.Module, sizes: _Sizes) -> None:
        generator, experts = torch.Generator().manual_seed(0), sizes.num_experts

        def draw(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").double()

        weights = {key: draw(*shape) / 2 for key, shape in parameter_shapes(*sizes).items()}
        stand_in = _stand_in(module, {key: weights[key] for key, _ in module.named_parameters()})
        takes_routing = len(inspect.signature(stand_in.forward).parameters) > 1
        tokens = _TOKENS if takes_routing else experts * -(-_TOKENS // experts)
        # From 0.1 to a million, which exposes any clamp.
        magnitudes = torch.logspace(-1, 6, tokens, dtype=torch.float64, device="cpu")[:, None]
        x = draw(tokens, sizes.hidden_size) * magnitudes * (_HIDDEN / sizes.hidden_size) ** 0.5
        steps = torch.arange(tokens, device="cpu")[:, None]
        if takes_routing:
            # Two of a few experts that are spread from the first to the last. The weights do not sum to one.
            chosen = torch.linspace(0, experts - 1, min(experts, 5), device="cpu").long()
            ids = chosen[torch.cat((steps, steps + 1), 1) % len(chosen)][:, : len(chosen)]
            self._scales = draw(*ids.shape)
            arguments = [x, ids, self._scales]
        else:
            ids, self._scales, arguments = steps // (tokens // experts), x.new_ones(tokens, 1), [x]
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            self._output = stand_in.forward(*(each.clone() for each in arguments))

        up, down, up_bias, down_bias = (each[ids] for each in weights.values())
        has_bias = module._parameters.get("down_proj_bias") is not None
        up, self._down = (up, down) if sizes.transposed else (up.mT, down.mT)
        self._pre = x[:, None, None] @ up + up_bias[:, :, None] * has_bias
        self._down_bias = down_bias[:, :, None] * has_bias

    def matches(self, gate: Gate) -> bool:
        outputs = (gate.apply(self._pre) @ self._down + self._down_bias)[:, :, 0]
        expected = (outputs * self._scales[:, :, None]).sum(1)
        if not isinstance(self._output, Tensor) or self._output.shape != expected.shape:
            return False
        # Some modules compute in fp32. The two forms of GELU differ by more than this.
        return bool(((self._output - expected).abs() <= 1e-5 * expected.abs().amax(1, keepdim=True) + 1e-9).all())


def _stand_in(module: nn.Module, parameters: dict[str, Any] | None = None) -> nn.Module:
    """A shallow copy in training mode, which exposes dropout."""
    stand_in = copy.copy(module)
    state = vars(stand_in)
    state.update(training=True, _parameters={**module._parameters, **(parameters or {})})
    state["_modules"] = {key: None if child is None else _stand_in(child) for key, child in module._modules.items()}
    implementation = getattr(state.get("config"), "_experts_implementation", "eager")
    if implementation is None or implementation in _ACCELERATED:
        state["config"] = copy.copy(state["config"])
        # The property's setter would also change the sub-configs, which the copy shares.
        vars(state["config"])["_experts_implementation_internal"] = "batched_mm" if implementation else "eager"
    return stand_in
