"""A copy of a model that runs its own code on a few tokens, on the CPU, with none of its weights.

Linear layers return fixed random values, so it costs about the same for any size of model, and works on the meta
device. Its results mean nothing. It shows how the code is called, and what depends on what.
"""

import copy
import re
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import nn

from tpembed._optional import is_instance
from tpembed.distributed._redistribution import Spans, take_spans

Tensor = torch.Tensor

TOKENS = 5
# A tensor with more elements repeats one row, and so takes no memory.
_MOST_ELEMENTS = 1 << 18


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def features(module: Any) -> tuple[int, int] | None:
    """The numbers of inputs and outputs, if the module is a linear layer."""
    if type(module).forward is nn.Linear.forward and isinstance(module, nn.Linear):
        return module.in_features, module.out_features
    return (module.nx, module.nf) if is_instance(module, "transformers.pytorch_utils", "Conv1D") else None


def has_stacked_weights(module: nn.Module) -> bool:
    """Whether it holds one matrix for each expert."""
    own = module.parameters(recurse=False)
    return not isinstance(module, nn.modules.conv._ConvNd) and any(
        each.ndim == 3 and min(each.shape) > 1 for each in own
    )


def structural_copy(module: nn.Module, change: Callable[[nn.Module], nn.Module] = lambda each: each) -> Any:
    """New modules with the same tensors. `change` may first put another module in the place of each."""
    module = change(module)
    twin: Any = object.__new__(type(module))
    state = {
        name: copy.copy(value) if isinstance(value, dict | list | set) else value
        for name, value in vars(module).items()
    }
    vars(twin).update(state)
    twin._modules = {
        name: child if child is None else structural_copy(child, change) for name, child in module._modules.items()
    }
    return twin


class StandIn(nn.Module):
    """In place of a linear layer. It records each input and output."""

    def __init__(self, linear: nn.Module, name: str) -> None:
        super().__init__()
        self.in_features, self.out_features = features(linear) or (0, 0)
        self._seed = zlib.crc32(name.encode())
        # Code reads their dtype.
        self.weight, self.bias = torch.zeros(()).expand(linear.weight.shape), None  # type: ignore[arg-type]
        #: The outputs to return, as on one rank. By default, all.
        self.spans: Spans | None = None
        self.log: list[tuple[Tensor, Tensor]] = []

    def forward(self, x: Tensor) -> Tensor:
        out = torch.randn(*x.shape[:-1], self.out_features, generator=torch.Generator().manual_seed(self._seed))
        # So that ReLU passes some gradient to every feature.
        out.view(-1, self.out_features)[-1:].abs_()
        out = (out if self.spans is None else take_spans(out, -1, self.spans).clone()).requires_grad_(
            torch.is_grad_enabled()
        )
        self.log.append((x, out))
        # The code may write to it.
        return out.clone()


def skeleton(model: nn.Module) -> Any:
    """Call it with the CPU as the default device, and a forked generator."""
    twin, configs = structural_copy(model), dict[int, Any]()
    for path, module in list(twin.named_modules()):
        state = vars(module)
        for name in [name for name, value in state.items() if name.endswith("_hooks") and isinstance(value, dict)]:
            state[name].clear()
        state.pop("forward", None)
        state.update(training=False, _compiled_call_impl=None)
        if hasattr(config := state.get("config"), "_attn_implementation"):
            state["config"] = configs.setdefault(id(config), _for_the_cpu(config))
        if has_stacked_weights(module):
            state["forward"] = lambda x, *args, **kwargs: torch.zeros_like(x)
        if path and features(module):
            twin.set_submodule(path, StandIn(module, path))
            continue
        module._parameters = {name: _fresh(each, True) for name, each in module._parameters.items()}
        module._buffers = {name: _fresh(each, False) for name, each in module._buffers.items()}
    return twin


def _for_the_cpu(config: Any) -> Any:
    config = copy.copy(config)
    if config._attn_implementation not in ("sdpa", "eager"):
        config._attn_implementation_internal = "eager"
    vars(config).update(_output_attentions=False, output_hidden_states=False, output_router_logits=False)
    return config


def _fresh(tensor: Tensor | None, is_parameter: bool) -> Any:
    if tensor is None:
        return None
    if not tensor.is_floating_point():
        # A mask lets everything through, and an index is in range.
        return torch.full((), tensor.dtype == torch.bool, dtype=tensor.dtype).expand(tensor.shape)
    values = torch.rand(tensor.shape[-1:] if tensor.numel() > _MOST_ELEMENTS else tensor.shape).add_(0.5)
    return nn.Parameter(values.expand(tensor.shape)) if is_parameter else values.expand(tensor.shape)


def kind_of(path: str, module: nn.Module) -> object:
    """Equal for modules that differ only in their weights and in the layer that they belong to."""

    def settings(each: nn.Module) -> Iterable[object]:
        for name, value in vars(each).items():
            if isinstance(value, float):
                yield name, value == 0
            elif isinstance(value, int | str | None) and not re.search(r"layer_?(idx|id|index|number)$", name):
                yield name, value

    parts = [
        (
            type(each),
            *settings(each),
            *(weight.shape for weight in each.parameters(recurse=False)),
            "forward" in vars(each),
        )
        for each in module.modules()
    ]
    return re.sub(r"\.\d+", "", path), *parts


@torch.no_grad()
def record_calls(twin: Any, paths: Iterable[str], run: Callable[[Any], object]) -> dict[str, list[Call]]:
    """The arguments that these modules get during `run(twin)`, for as far as that goes without an error.

    One copy of a cache serves all the calls of a module, so that they can be repeated in order.
    """
    calls: dict[str, list[Call]] = {}
    caches: dict[str, dict[int, Any]] = {}

    def record(path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        memo = dict(caches.setdefault(path, {}))
        calls.setdefault(path, []).append(copy.deepcopy(Call(args, kwargs), memo))
        caches[path].update({id(each): memo[id(each)] for each in (*args, *kwargs.values()) if is_cache(each)})

    hooks = [
        twin.get_submodule(path).register_forward_pre_hook(
            lambda _, *call, path=path: record(path, *call), with_kwargs=True
        )  # type: ignore[misc]
        for path in paths
    ]
    _skip_repeated_layers(twin, list(paths))
    with suppress(Exception):
        run(twin)
    for hook in hooks:
        hook.remove()
    return calls


def is_cache(value: object) -> bool:
    return is_instance(value, "transformers.cache_utils", "Cache")


def _skip_repeated_layers(twin: nn.Module, paths: list[str]) -> None:
    """A layer that holds none of these modules returns what the layer before it returned."""
    for name, layers in twin.named_children():
        within = [path.removeprefix(f"{name}.") for path in paths if path.startswith(f"{name}.")]
        if not isinstance(layers, nn.ModuleList):
            _skip_repeated_layers(layers, within)
            continue
        results: list[Any] = []
        for index, layer in layers.named_children():
            if index == "0" or any(path.partition(".")[0] == index for path in within):
                layer.register_forward_hook(lambda _, args, out, results=results: results.append(out))  # type: ignore[misc]
            else:
                vars(layer)["forward"] = lambda *args, results=results, **kwargs: results[-1]
