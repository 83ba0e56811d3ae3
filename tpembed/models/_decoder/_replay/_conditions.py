"""All that a recording of a decoder's layers takes for granted, so that a call can tell whether it still holds."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import ActivationWrapper
from torch.distributed.tensor import DTensor
from torch.nn.modules import module as torch_module
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from tpembed.models._decoder._layer import is_compiled
from tpembed.nn._projections import AdaptedLinear
from tpembed.ops._dispatch import PLAIN_TYPES
from tpembed.ops._recording import values_of

Tensor = torch.Tensor


class Conditions:
    """The modules' attributes and parameters, and PyTorch's settings, as they are now. It keeps no parameter.

    Every attribute counts, and each item of one that is a container, so a new option of a layer needs no entry here.
    """

    def __init__(self, roots: Sequence[nn.Module], device: torch.device) -> None:
        self._roots, self._device = list(roots), device
        self._modules = list(dict.fromkeys(each for root in roots for each in root.modules()))
        self._tables: list[dict[str, Any]] = [each._parameters for each in self._modules if each._parameters]
        self._views: list[Any] = []
        for own in map(vars, self._modules):
            # Mixed precision gives each call other parameters, so those are described, and not compared.
            containers = [each for each in own.values() if each is not own["_parameters"]]
            self._views += [own.values(), own["_parameters"].keys()]
            self._views += [each.values() for each in containers if isinstance(each, dict)]
            self._views += [each for each in containers if isinstance(each, list | set)]
        self._attributes, self._description = self._read_attributes(), self._describe()

    def hold(self, roots: Sequence[nn.Module]) -> bool:
        if not (_are_identical(roots, self._roots) and _are_identical(self._read_attributes(), self._attributes)):
            return False
        return self._describe() == self._description

    def parameters(self) -> tuple[list[Tensor], list[Tensor]]:
        """Those that were computed for this call, as by a cast, and those that stay in place."""
        copied: list[Tensor] = []
        kept: list[Tensor] = []
        for each in {id(each): each for each in self._all_parameters() if each is not None}.values():
            (kept if _stays(each) else copied).append(each)
        return copied, kept

    def version(self) -> list[int]:
        """It changes when an optimizer steps."""
        return [each._version for each in self.parameters()[1]]

    @contextmanager
    def standing_in(self, values: dict[int, Tensor]) -> Iterator[None]:
        """Give the modules these values in place of the parameters with these ids."""
        before = [dict(table) for table in self._tables]
        try:
            for table in self._tables:
                table.update({name: values[id(each)] for name, each in table.items() if each is not None})
            yield
        finally:
            for table, parameters in zip(self._tables, before, strict=True):
                table.update(parameters)

    def can_be_recorded(self) -> bool:
        def is_usual(parameter: Any) -> bool:
            values = values_of(parameter)
            return type(values) in PLAIN_TYPES and values.device == self._device

        if _is_observed() or any(needs_the_host(each) or _runs_other_code(each) for each in self._modules):
            return False
        return all(map(is_usual, chain(*self.parameters())))

    def _all_parameters(self) -> Iterator[Any]:
        return chain.from_iterable(map(dict.values, self._tables))

    def _read_attributes(self) -> list[object]:
        return [*chain.from_iterable(self._views), *map(type, self._modules)]

    def _describe(self) -> list[object]:
        first: dict[int, int] = {}
        with torch._C.DisableTorchFunctionSubclass():
            described = [
                None if each is None else (first.setdefault(id(each), place), *_describe(each))
                for place, each in enumerate(self._all_parameters())
            ]
        return [described, list(map(len, self._views)), _is_observed(), _backend_settings(self._device)]


def _are_identical(first: Sequence[object], second: Sequence[object]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _stays(parameter: Tensor) -> bool:
    return isinstance(parameter, nn.Parameter)


def _describe(parameter: Tensor) -> tuple[object, ...]:
    values, layout = values_of(parameter), parameter.placements if isinstance(parameter, DTensor) else None
    place = _stays(parameter) and type(values) in PLAIN_TYPES and values.data_ptr()
    return place, parameter.requires_grad, type(values), values.dtype, values.shape, values.stride(), layout


def needs_the_host(module: Any) -> bool:
    """Dropout seeds generators, FSDP gathers weights, and checkpointing repeats calls. TP ranks agree on all that."""
    rates = getattr(module, "attention_dropout", 0), module.p if isinstance(module, nn.Dropout) else 0
    if module.training and (any(rates) or getattr(module, "gradient_checkpointing", False)):
        return True
    return "_is_fsdp_managed_module" in vars(module) or isinstance(module, ActivationWrapper)


def _runs_other_code(module: Any) -> bool:
    if is_compiled(module) or module._buffers:
        return True
    return isinstance(module, AdaptedLinear) and module._fusable_adapters() is None


def _is_observed() -> bool:
    """Whether something of PyTorch's wants to see each operation, or this call is itself part of a backward pass."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or any(type(mode) is not DeviceContext for mode in _get_current_function_mode_stack())
        or torch._C._autograd._top_saved_tensors_default_hooks(False)
        or torch._C._current_autograd_node()
        or torch._C._are_functorch_transforms_active()
        or torch.is_anomaly_enabled()
        or forward_ad._current_level >= 0
        or torch_module._global_forward_pre_hooks
        or torch_module._global_forward_hooks
    )


def _backend_settings(device: torch.device) -> tuple[object, ...]:
    """What chooses PyTorch's kernels, and the stream, which is all that orders one replay after another."""
    cuda, matmul = torch.backends.cuda, torch.backends.cuda.matmul
    return (
        *(cuda.flash_sdp_enabled(), cuda.cudnn_sdp_enabled(), cuda.mem_efficient_sdp_enabled()),
        *(cuda.math_sdp_enabled(), cuda.fp16_bf16_reduction_math_sdp_allowed(), torch._C._get_sdp_priority_order()),
        *(matmul.fp32_precision, matmul.allow_fp16_accumulation, cuda.preferred_blas_library()),
        *(matmul.allow_bf16_reduced_precision_reduction, matmul.allow_fp16_reduced_precision_reduction),
        *(torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.deterministic),
        device.type == "cuda" and torch.cuda.current_stream(device).cuda_stream,
    )
