"""DeepSpeed's own ragged embedding kernel, compiled from the installed package and called through ctypes.

Its builder would compile every ragged operation and their PyTorch bindings, which takes minutes.
"""

import ctypes
import functools
import importlib.util
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from tpembed import RaggedBatch

ENTRY_POINT = """
#include "embed_cuda.cu"

using Row = __nv_bfloat16;

extern "C" int run(Row* out, int64_t* ids, Row* weight, Row* positions, RaggedBatchDescriptor* counts,
                   InflightSeqDescriptor* sequences, int32_t* tokens_to_seq, cudaStream_t stream,
                   int tokens, int width, int vocab, int last_position) {
    const BatchWrapperCPP batch{counts, sequences, tokens_to_seq, {nullptr, 0, 0}};
    launch_ragged_embed_kernel<int64_t, Row>(
        out, ids, weight, positions, batch, tokens, width, vocab, last_position, 0, stream);
    return cudaGetLastError();
}
"""


@functools.cache
def build(capability: tuple[int, int]) -> Callable[..., int]:
    # Found and not imported, since only its sources are needed.
    package = importlib.util.find_spec("deepspeed")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("No module named 'deepspeed'")
    kernels = Path(package.origin).parent / "inference" / "v2" / "kernels"
    includes = [f"-I{kernels / part}" for part in ("includes", "ragged_ops/embed", "ragged_ops/ragged_helpers")]
    nvcc = shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    flags = ["-O3", "--use_fast_math", "-std=c++17", "-DBF16_AVAILABLE", "-arch=sm_{}{}".format(*capability)]
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(folder, "entry.cu"), Path(folder, "entry.so")
        source.write_text(ENTRY_POINT)
        command = [nvcc, *flags, *includes, "-shared", "-Xcompiler=-fPIC", str(source), "-o", str(library)]
        compilation = subprocess.run(command, capture_output=True, text=True)
        if compilation.returncode:
            raise RuntimeError(f"nvcc failed: {compilation.stderr}")
        run = ctypes.CDLL(str(library)).run
    run.argtypes = [ctypes.c_void_p] * 8 + [ctypes.c_int] * 4
    return run


def ragged_embed(ids: Tensor, batch: RaggedBatch, weight: Tensor, positions: Tensor) -> Tensor:
    """For int64 ids and contiguous bf16 tables."""
    if not ids.is_cuda:
        raise RuntimeError("DeepSpeed's kernel needs a GPU")
    run = build(torch.cuda.get_device_capability(ids.device))
    out = weight.new_empty(len(ids), weight.shape[1])
    tensors = (out, ids, weight, positions, batch.batch_metadata, batch.seq_metadata, batch.tokens_to_seq)
    stream = torch.cuda.current_stream().cuda_stream
    if error := run(*(tensor.data_ptr() for tensor in tensors), stream, *out.shape, len(weight), len(positions) - 1):
        raise RuntimeError(f"DeepSpeed's kernel failed with CUDA error {error}")
    return out
