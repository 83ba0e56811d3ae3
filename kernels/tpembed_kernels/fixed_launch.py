"""The cheapest launch, for kernels that may take the host longer than the device."""

from collections.abc import Sequence
from typing import Any

import torch
from triton.compiler import CompiledKernel

from tpembed_kernels import runtime


class FixedLaunch:
    """A kernel with its constants and compiler options fixed, which leaves less to compare than `runtime.launch` does.

    Its parameters must be pointers, then integers, then constants. The integers must be annotated `tl.int64` and listed
    in `do_not_specialize`, so that the compiled code depends only on the device and on each pointer's dtype and 16-byte
    alignment. Nothing else is remembered: addresses and the stream are read at each launch.
    """

    def __init__(self, kernel: Any, **options: Any) -> None:
        self._kernel = kernel
        self._options = options
        self.constants = tuple(options[name] for name in kernel.arg_names if name in options)
        self._compiled: dict[tuple[object, ...], CompiledKernel] = {}

    def __call__(
        self, programs: int, device: torch.device, tensors: Sequence[torch.Tensor | None], integers: Sequence[int]
    ) -> None:
        index = device.index
        traits: list[object] = [index]
        addresses: list[int | None] = []
        for tensor in tensors:
            if tensor is None:
                addresses.append(None)
                traits.append(None)
            else:
                address = tensor.data_ptr()
                addresses.append(address)
                traits.append((tensor.dtype, None) if address & 15 else tensor.dtype)
        key = tuple(traits)
        compiled = self._compiled.get(key)
        if compiled is None or index != torch._C._cuda_getDevice() or programs == 0:
            compiled = runtime.launch(self._kernel, programs, device, *tensors, *integers, **self._options)
            if compiled is not None:
                self._compiled[key] = compiled
        else:
            runtime.relaunch(compiled, programs, index, (*addresses, *integers, *self.constants))

    def compiled_for(self, device: torch.device, dtypes: Sequence[torch.dtype | None]) -> CompiledKernel | None:
        """The code for aligned pointers of these dtypes, if a launch has needed it."""
        return self._compiled.get((device.index, *dtypes))
