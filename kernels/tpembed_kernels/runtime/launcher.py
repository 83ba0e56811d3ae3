"""Launching Triton kernels, through the one cache of compiled code.

Triton takes longer to bind a kernel's arguments than a small kernel runs, so a launch like an earlier one skips that.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
from triton.compiler import CompiledKernel

# The versions whose key and launcher `tests/kernels/test_launch.py` has compared with ours. Others are not cached.
_KNOWN_VERSIONS = ("3.6.", "3.7.", "3.8.")
_KNOBS = triton.knobs.runtime
_UNKNOWN = "an argument that only Triton can classify"
_launchers: dict[tuple[object, ...], "Launcher"] = {}


class Launcher:
    """A kernel with fixed constants and compiler options, and the code that Triton has compiled for it.

    The cache's key is the device and whatever Triton may compile into the code about each argument. Addresses and the
    stream are read at each launch. Where that key is not known, every launch goes through Triton.
    """

    def __init__(self, kernel: Any, **options: Any) -> None:
        # From Triton 3.10 on, a multiplication and an addition are rounded as one only on request.
        self.kernel, self.options = kernel, {"enable_fp_fusion": True, **options}
        self.constants: tuple[object, ...] = ()
        self._compiled: dict[tuple[object, ...], CompiledKernel] = {}

    def __call__(
        self,
        programs: int,
        device: torch.device,
        pointers: Sequence[torch.Tensor | None],
        integers: Sequence[int] = (),
        others: Sequence[Any] = (),
    ) -> None:
        """Run the kernel on a one-dimensional grid, on `device` even if that is not the current one.

        Its arguments are the three sequences in this order. `integers` cost the least, since they are not examined:
        their parameters must be annotated `tl.int64` and listed in `do_not_specialize`.
        """
        if programs == 0:
            return
        index = device.index
        traits: list[object] = [index]
        values: list[Any] = []
        for tensor in pointers:
            if tensor is None:
                values.append(None)
                traits.append(None)
            else:
                address = tensor.data_ptr()
                values.append(address)
                traits.append((tensor.dtype, "unaligned") if address & 15 else tensor.dtype)
        values += integers
        if others:
            _classify(others, traits, values)
        compiled = self._compiled.get(key := tuple(traits))
        if compiled is not None and index == torch._C._cuda_getDevice():
            relaunch(compiled, programs, index, (*values, *self.constants))
            return
        args = (*pointers, *integers, *others)
        compiled = self.launch_through_triton(programs, device, args)
        if compiled is not None and _UNKNOWN not in traits:
            self._remember(key, compiled, len(args))

    def compiled_for(self, device: torch.device, dtypes: Sequence[torch.dtype | None]) -> CompiledKernel | None:
        """The code for aligned pointers of these dtypes, if a launch has needed it."""
        return self._compiled.get((device.index, *dtypes))

    def launch_through_triton(self, programs: int, device: torch.device, args: Sequence[Any]) -> CompiledKernel | None:
        """Returns the code that ran, or `None` in Triton's interpreter."""
        if device.type == "cuda" and device.index != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self.launch_through_triton(programs, device, args)
        compiled = self.kernel[(programs,)](*args, **self.options)
        return compiled if isinstance(compiled, CompiledKernel) else None

    def _remember(self, key: tuple[object, ...], compiled: CompiledKernel, arguments: int) -> None:
        # Other backends compile in more than our key holds: ROCm's, whether a tensor's storage is under 2 GiB.
        if compiled.metadata.target.backend != "cuda" or not triton.__version__.startswith(_KNOWN_VERSIONS):
            return
        given, rest = self.kernel.params[:arguments], self.kernel.params[arguments:]
        # The key would miss a constant that was passed by position.
        if all(each.is_constexpr for each in rest) and not any(each.is_constexpr for each in given):
            self.constants = tuple(self.options.get(each.name, each.default) for each in rest)
            self._compiled[key] = compiled


def launch(kernel: Any, programs: int, device: torch.device, *args: Any, **options: Any) -> None:
    """Run `kernel` with any arguments. Where the host's time matters, keep a `Launcher` and call that."""
    # Hashing the kernel itself would read its source.
    key = (kernel.fn, *options.items())
    if key not in _launchers:
        _launchers[key] = Launcher(kernel, **options)
    _launchers[key](programs, device, (), (), args)


def _classify(args: Sequence[Any], traits: list[object], values: list[Any]) -> None:
    """Append what Triton may compile into a kernel about each argument, and its value or address."""
    for value in args:
        kind = type(value)
        if kind is int:
            # One becomes a constant, a multiple of 16 is marked as such, and the size chooses the type.
            fits_int32 = -0x80000000 <= value < 0x80000000
            traits.append((1 if value == 1 else 0 if value & 15 else 16) if fits_int32 else (value >> 63, value & 15))
        elif value is None or kind is float or kind is bool:
            traits.append(kind)
        elif isinstance(value, torch.Tensor) and value.is_cuda:
            dtype, value = value.dtype, value.data_ptr()
            traits.append((dtype, "unaligned") if value & 15 else dtype)
        else:
            traits.append(_UNKNOWN)
        values.append(value)


def relaunch(compiled: CompiledKernel, programs: int, device_index: int, values: Sequence[Any]) -> None:
    """Run compiled code on the current device's current stream, given a value for every parameter."""
    # Each is a chain of a profiler's hooks, unless a tool has replaced it with one function or with None.
    enter, leave = _KNOBS.launch_enter_hook, _KNOBS.launch_exit_hook
    if getattr(enter, "calls", enter) or getattr(leave, "calls", leave):
        compiled[programs, 1, 1](*values)
    else:
        stream = torch._C._cuda_getCurrentRawStream(device_index)
        compiled.run(programs, 1, 1, stream, compiled.function, compiled.packed_metadata, None, None, None, *values)
