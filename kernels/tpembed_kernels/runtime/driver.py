"""Compiling CUDA C++ with the NVRTC that ships with PyTorch, and launching it through the CUDA driver API."""

import ctypes
import functools
import hashlib
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import torch
from triton.runtime.cache import get_cache_manager

_OPTIONS = (b"-arch=sm_90a", b"-std=c++17")
# Values of the driver's enumerations.
_MAX_DYNAMIC_SHARED_BYTES, _BFLOAT16, _SWIZZLE_128_BYTES, _PROMOTE_256_BYTES = 8, 9, 3, 3


def compile_for_hopper(source: str, nvrtc: ctypes.CDLL) -> bytes:
    program, size = c_void_p(), c_size_t()
    nvrtc.nvrtcCreateProgram(byref(program), source.encode(), b"tpembed.cu", 0, None, None)
    failed = nvrtc.nvrtcCompileProgram(program, len(_OPTIONS), (c_char_p * len(_OPTIONS))(*_OPTIONS))
    part = "ProgramLog" if failed else "CUBIN"
    getattr(nvrtc, f"nvrtcGet{part}Size")(program, byref(size))
    result = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{part}")(program, result)
    nvrtc.nvrtcDestroyProgram(byref(program))
    if failed:
        raise RuntimeError(f"NVRTC could not compile a kernel:\n{result.value.decode()}")
    return result.raw


def _cached_binary(source: str) -> bytes:
    """Compile `source` to a cubin, or read it from Triton's cache folder, where it is kept beside the other kernels."""
    version = str(torch.version.cuda)
    cache = get_cache_manager(hashlib.sha256(f"{version} {_OPTIONS} {source}".encode()).hexdigest())
    if path := cache.get_file("tpembed.cubin"):
        return Path(path).read_bytes()
    binary = compile_for_hopper(source, ctypes.CDLL(f"libnvrtc.so.{version.partition('.')[0]}"))
    cache.put(binary, "tpembed.cubin")
    return binary


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call(name: str, *args: Any) -> None:
    if status := getattr(_library(), name)(*args):
        message = c_char_p()
        _library().cuGetErrorString(status, byref(message))
        raise RuntimeError(f"{name} failed: {(message.value or b'unknown error').decode()}")


class Kernel:
    """One function of a source text, loaded on one device. Build and launch it while that device is current."""

    def __init__(self, source: str, name: str, device_index: int, threads: int, shared_bytes: int) -> None:
        self._threads, self._shared_bytes = threads, shared_bytes
        self._context, self._function, module, device = c_void_p(), c_void_p(), c_void_p(), c_int()
        call("cuDeviceGet", byref(device), device_index)
        call("cuDevicePrimaryCtxRetain", byref(self._context), device)
        self.bind_thread()
        call("cuModuleLoadData", byref(module), _cached_binary(source))
        call("cuModuleGetFunction", byref(self._function), module, name.encode())
        call("cuFuncSetAttribute", self._function, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes)

    def bind_thread(self) -> None:
        """Give this thread a CUDA context. A new one, such as autograd's, has none until PyTorch launches from it."""
        current = c_void_p()
        call("cuCtxGetCurrent", byref(current))
        if not current:
            call("cuCtxSetCurrent", self._context)

    def launch(self, blocks: int, stream: int, arguments: Sequence[bytes]) -> None:
        """`arguments` has the bytes of each kernel parameter."""
        sizes, values = (blocks, 1, 1, self._threads, 1, 1, self._shared_bytes), (c_char_p * len(arguments))(*arguments)
        call("cuLaunchKernel", self._function, *sizes, c_void_p(stream), values, None)


def tensor_map(matrix: torch.Tensor, box_rows: int) -> bytes:
    """The TMA descriptor of a contiguous bf16 matrix, in swizzled boxes of 64 columns. Reads beyond it give zeros."""
    return _tensor_map(matrix.data_ptr(), *matrix.shape, box_rows)


@functools.lru_cache(maxsize=4096)
def _tensor_map(address: int, height: int, width: int, box_rows: int) -> bytes:
    space = ctypes.create_string_buffer(128 + 64)
    aligned = -(-ctypes.addressof(space) // 64) * 64
    extents = (
        (c_uint64 * 2)(width, height),
        (c_uint64 * 1)(2 * width),
        (c_uint32 * 2)(64, box_rows),
        (c_uint32 * 2)(1, 1),
    )
    layout = 0, _SWIZZLE_128_BYTES, _PROMOTE_256_BYTES, 0
    call("cuTensorMapEncodeTiled", c_void_p(aligned), _BFLOAT16, 2, c_void_p(address), *extents, *layout)
    return ctypes.string_at(aligned, 128)
