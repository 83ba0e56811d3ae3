"""Run as a script: records launches on a pretend GPU, and checks that repeats reach the driver as Triton's do."""

import itertools
import types
from unittest.mock import patch

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from tpembed_kernels.runtime.launcher import Launcher, launch

GPU = torch.device("cuda", 0)
state = types.SimpleNamespace(device=0, stream=0, launches=[], bindings=0, gpu=GPUTarget("cuda", 90, 32))


class PretendDriver:
    def get_current_target(self):
        return state.gpu

    def get_current_device(self):
        return state.device

    def get_current_stream(self, device):
        return state.stream


class OnGPU(torch.Tensor):
    is_cuda = True


def load_recorder(compiled):
    def record(x, y, z, stream, function, metadata, _launch_metadata, enter_hook, _exit_hook, *values):
        values = [value.data_ptr() if isinstance(value, torch.Tensor) else value for value in values]
        state.launches.append((x, y, z, stream, function, metadata, values))
        state.hook, state.launched_on = enter_hook, state.device

    compiled._run, compiled.function = record, compiled.hash


@triton.jit
def fill(out_ptr, unused_ptr, value, VALUES: tl.constexpr = 4):
    tl.store(out_ptr + tl.arange(0, VALUES), value)


def count_binding(*args, **options):
    state.bindings += 1


triton.runtime.driver.set_active(PretendDriver())
CompiledKernel._init_handles = load_recorder
torch.cuda.current_device = torch._C._cuda_getDevice = lambda: state.device
torch.cuda.device = lambda device: patch.object(state, "device", device.index)
torch._C._cuda_getCurrentRawStream = lambda index: state.stream
fill.add_pre_run_hook(count_binding)

floats, halves = (torch.zeros(16, dtype=dtype).as_subclass(OnGPU) for dtype in (torch.float32, torch.float16))
calls = [((floats, None, value), {}) for value in (3, 5, 1, 0, 32, -7, 2**31, 2**40 + 1, 2**63, 1.0, 2.5, True)]
calls += [((out, None, 3), {}) for out in (floats[1:], floats[4:], halves)]
calls += [((floats, floats, 3), {}), ((floats, None, 3, 8), {}), ((floats, None, 3, 2), {})]
calls += [((floats, None, 3), options) for options in ({"VALUES": 8}, {"num_warps": 1})]
skipped = 0
for state.stream, (args, options) in itertools.product((11, 12), calls):
    before = state.bindings
    launch(fill, state.stream, GPU, *args, **options)
    skipped += state.bindings == before
    fill[(state.stream,)](*args, **options)
    assert state.launches[-2] == state.launches[-1], (args, options)

fixed = Launcher(fill, VALUES=4)
for state.device, index in itertools.product((0, 1, 0), (0, 1, 1, 0)):
    launch(fill, 1, torch.device("cuda", index), floats, None, 3)
    assert state.launched_on == index, "the kernel ran on the current GPU, not on its tensors'"
    fixed(1, torch.device("cuda", index), (floats, None), (3,))
    assert state.launched_on == index, "the kernel ran on the current GPU, not on its tensors'"

with patch.object(triton.knobs.language, "default_fp_fusion", False):
    compiled = Launcher(fill, VALUES=2).launch_through_triton(1, GPU, (floats, None, 3))
    assert compiled.metadata.enable_fp_fusion, "the arithmetic depends on Triton's default"

with patch.object(triton, "__version__", "4.0.0"):
    newer, before = Launcher(fill, VALUES=4), state.bindings
    for _ in range(2):
        newer(1, GPU, (floats, None), (), (3,))
    assert state.bindings == before + 2, "a launch was cached under a key that may be incomplete"

# Triton asks for a device's target when it first compiles for it. The large storage is never touched.
with patch.multiple(state, device=2, gpu=GPUTarget("hip", "gfx942", 64)):
    for out in (floats, torch.empty(2**29 + 16).as_subclass(OnGPU)):
        launch(fill, 1, torch.device("cuda", 2), out, None, 3)
        fill[(1,)](out, None, 3, enable_fp_fusion=True)
        assert state.launches[-2] == state.launches[-1], "code with 32-bit offsets ran on a larger storage"
    assert state.launches[-1][4] != state.launches[-3][4]

triton.knobs.runtime.launch_enter_hook.add(print)
launch(fill, 1, GPU, floats, None, 3)
assert print in state.hook.calls, "a profiler would miss the launch"
print(skipped)
