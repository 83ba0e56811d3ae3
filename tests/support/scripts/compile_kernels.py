"""Run as a script with a compute capability: compiles every launch that the operations make, without a GPU."""

import ctypes
import json
import sys
from importlib import import_module
from importlib.metadata import files

import torch
import triton
from triton.backends.compiler import GPUTarget

from support.dense_experts import FORMS
from support.workloads import adapted
from tpembed import (
    KeyedEmbedding,
    QuantizedEmbedding,
    RaggedBatch,
    SwiGLUExperts,
    SwiGLUMLP,
    VocabParallelEmbedding,
    functional,
)
from tpembed.ops import _dispatch
from tpembed.ops.matmul import _gemm
from tpembed_kernels.lookup import key_index, row_updates, runs
from tpembed_kernels.lookup.segments import dot_rows, sum_segments
from tpembed_kernels.runtime.launcher import Launcher

CAPABILITY = int(sys.argv[1])
shared_memory = {}


class AbsentGPU:
    def get_current_target(self):
        return GPUTarget("cuda", CAPABILITY, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_only(launcher, programs, device, args):
    kernel = launcher.kernel
    compiled = kernel.warmup(*args, grid=(programs,), **launcher.options)
    assert compiled.asm["cubin"]
    name = f"{kernel.fn.__module__}.{kernel.fn.__name__}"
    shared_memory[name] = max(shared_memory.get(name, 0), compiled.metadata.shared)


def compile_matmul(matmul, *args, **options):
    from tpembed_kernels.runtime.driver import compile_for_hopper

    # NVRTC finds its builtins only if they are loaded, as a CUDA build of PyTorch sees to.
    paths = sorted(
        file.locate() for file in files("nvidia-cuda-nvrtc") if ".so." in file.name and ".alt" not in file.name
    )
    _builtins, nvrtc = map(ctypes.CDLL, paths)
    assert compile_for_hopper(matmul.source(), nvrtc)
    shared_memory[matmul.epilogue.partition("<")[0]] = 0


def run_operations(dtype):
    def leaf(*shape):
        return torch.zeros(shape, dtype=dtype, requires_grad=True)

    ids = torch.zeros(16, dtype=torch.long)
    VocabParallelEmbedding(32, 2048, scale=2.0, dtype=dtype)(ids).sum().backward()
    functional.ragged_embedding(ids, RaggedBatch.from_lengths([16]), leaf(32, 768), leaf(8, 768))
    for layout, width in (("paddle8", 1024), ("torch8", 1023), ("torch4", 1024)):
        QuantizedEmbedding(32, width, layout=layout, dtype=dtype)(ids)
    KeyedEmbedding.from_rows(torch.arange(32), leaf(32, 128), padding_idx=0)(ids)
    run_keyed_training(dtype)
    for activation in ("silu", "gelu", "gelu_tanh"):
        functional.swiglu(leaf(16, 2048), activation=activation).sum().backward()
    for width in (100, 2048, 16384):
        functional.rms_norm(leaf(16, width), leaf(width), offset=1.0).sum().backward()
    functional.add_rms_norm(leaf(16, 3584), leaf(16, 3584).float(), leaf(3584))[0].sum().backward()
    for dim, turned, weights in ((64, 64, ()), (128, 96, leaf(2, 128)), (80, 0, leaf(2, 80))):
        cos_sin = leaf(2, 16, turned).detach() if turned else None
        heads = functional.rotary_qkv(leaf(1, 16, 32 * dim), 16, 8, cos_sin, norm_weights=weights)
        torch.cat(heads, 2).sum().backward()
    adapted(16, 24, dtype)(leaf(16, 16)).sum().backward()
    for tokens in (16, 8192):
        SwiGLUMLP(16, 1024, dtype=dtype)(leaf(tokens, 16)).sum().backward()
    for options in ({}, {"softcap": 30.0}, {"label_smoothing": 0.1}):
        functional.linear_cross_entropy(leaf(16, 1024), leaf(4096, 1024), ids, **options).backward()
    for softcap, beta in ((None, 0.0), (30.0, 1.0), (None, 0.5)):
        x, weight = leaf(16, 1024), leaf(4096, 1024)
        teacher = functional.Teacher(leaf(16, 64), leaf(4096, 64), softcap=softcap)
        functional.linear_divergence(x, weight, teacher, beta=beta, softcap=softcap).backward()
    functional.linear_token_statistics(x, weight, ids, ["entropy"]).entropy.sum().backward()
    smoothed = {"class_weights": torch.ones(4096), "label_smoothing": 0.1, "softcap": 30.0}
    functional.linear_cross_entropy(x, weight, ids, **smoothed).backward()
    if CAPABILITY >= 89:
        SwiGLUMLP(64, 128, bias=dtype == torch.float32, fp8=True, dtype=dtype)(leaf(16, 64)).sum().backward()
        for fp8 in (torch.float8_e4m3fn, torch.float8_e5m2):
            functional.swiglu(leaf(16, 2048).detach(), out_dtype=fp8, scale=torch.ones(1), amax=torch.ones(1))


def run_keyed_training(dtype):
    """Through the launchers, since the layers would size their work by results that no kernel writes here."""
    table, rows, segments = torch.zeros(32, 128, dtype=dtype), torch.arange(100), torch.zeros(100, dtype=torch.int32)
    sums = torch.zeros(100, 128, dtype=torch.promote_types(dtype, torch.float32))
    key_index.find_rows(rows, rows, segments, rows.bool(), None, False, True)
    runs.number_runs(segments, 0, 32)
    sum_segments(sums, table, segments, 0, segments, sums[:, 0])
    dot_rows(table, segments, 0, segments, sums)
    for rule, state in (("sgd", []), ("adam", [sums, sums]), ("adagrad", [sums])):
        row_updates.update_rows(rule, table, 0, rows, sums, state, 1, (0.1, 0.0, 0.1, 0.1))


def run_experts(form, dtype, tokens, size=512):
    x, weights = (torch.zeros(tokens, width, dtype=dtype, requires_grad=True) for width in (size, 2))
    SwiGLUExperts(3, size, size, dtype=dtype, **FORMS[form])(x, weights.long(), weights).sum().backward()


triton.runtime.driver.set_active(AbsentGPU())
Launcher.launch_through_triton = compile_only
hopper = import_module("tpembed_kernels.matmul.hopper")
hopper.Matmul.launch, hopper._clusters = compile_matmul, lambda device: 66
import_module("tpembed_kernels.experts.grouped")._is_hopper = lambda device: CAPABILITY == 90
_dispatch.uses_kernels = lambda tensor: True
_gemm.has_epilogue_kernels = lambda x: CAPABILITY == 90 and x.dtype == torch.bfloat16
if sys.argv[2] == "experts":
    for form in ("mixtral", "gpt_oss", "llama4"):
        run_experts(form, torch.bfloat16, 64)
    run_experts("step3p7", torch.float16, 1)
    run_experts("nemotron_h", torch.float32, 64)
    run_experts("ungated", torch.float64, 64, size=99)
else:
    for name in sys.argv[2:]:
        run_operations(getattr(torch, name))
    # Large tiles take long to compile, so they have a test of their own.
    run_experts("interleaved", getattr(torch, sys.argv[2]), 1, size=64)
print(json.dumps(shared_memory))
