"""Builds and launches the Hopper matmul of `matmul.cuh`, with one of its epilogues."""

import functools
import itertools
import struct
from collections import defaultdict
from importlib.resources import files
from typing import NamedTuple

import torch

from tpembed_kernels.runtime.driver import Kernel, tensor_map
from tpembed_kernels.runtime.tiles import ceil_div

_ROWS, _DEPTH, _THREADS = 128, 64, 384
_SHARED_BYTES = 227 << 10
_OPERANDS = struct.Struct("128s128s128siiiPPi28x")
# The first streams to launch the matmul have a counter of tiles each, inside the compiled code.
_STREAMS = 256
_stream_numbers: dict[int, int] = defaultdict(itertools.count().__next__)


class Matmul(NamedTuple):
    # The epilogue's source file, relative to `tpembed_kernels`.
    file: str
    # The C++ type, from that file, that finishes each tile.
    epilogue: str
    cols: int
    # The weight is [depth, width] rather than [width, depth].
    weight_transposed: bool = False
    # Each half of a tile comes from a weight of its own, and both halves are the same output columns.
    paired_weights: bool = False

    def source(self) -> str:
        constants = {
            "COLS": self.cols,
            "SHARED_BYTES": _SHARED_BYTES,
            "STREAMS": _STREAMS,
            "WEIGHT_TRANSPOSED": int(self.weight_transposed),
            "PAIRED_WEIGHTS": int(self.paired_weights),
        }
        return "\n".join(
            [
                *(f"constexpr int {name} = {value};" for name, value in constants.items()),
                self._multiply(),
                *((files("tpembed_kernels") / name).read_text("utf-8") for name in ("matmul/matmul.cuh", self.file)),
                f"using Chosen = {self.epilogue};\nMATMUL_KERNEL(Chosen)",
            ]
        )

    def _multiply(self) -> str:
        """Generate the source of the wgmma call, which must list every accumulator register: C++ cannot loop there."""
        count = self.cols // 2
        registers = ", ".join(f"%{index}" for index in range(count))
        operands = ", ".join(f'"+f"(sums[{index}])' for index in range(count))
        return f"""
__device__ inline void multiply(float* sums, unsigned long long x, unsigned long long weight) {{
    asm volatile("wgmma.mma_async.sync.aligned.m64n{self.cols}k16.f32.bf16.bf16"
                 " {{{registers}}}, %{count}, %{count + 1}, 1, 1, 1, 0, {int(self.weight_transposed)};"
                 : {operands} : "l"(x), "l"(weight));
}}"""

    def launch(
        self,
        x: torch.Tensor,
        weights: tuple[torch.Tensor, ...],
        epilogue: bytes,
        wanted: torch.Tensor | None = None,
        width: int | None = None,
    ) -> None:
        """Run the matmul on bf16 matrices with a multiple of 8 columns. `epilogue` is that struct's packed fields.

        `width` is the result's, if that is more than the weights have. They read as zeros beyond their end.
        """
        device = x.device
        if device.index != torch._C._cuda_getDevice():
            with torch.cuda.device(device):
                return self.launch(x, weights, epilogue, wanted, width)
        x, first = aligned(x), aligned(weights[0])
        last = first if len(weights) == 1 else aligned(weights[1])
        (tokens, depth), width = x.shape, width or first.shape[self.weight_transposed]
        box_rows = (_DEPTH if self.weight_transposed else self.cols) // 2
        clusters = min(_tile_pairs(tokens, width * len(weights), self.cols), _clusters(device))
        kernel, stream = _kernel(self, device.index), torch._C._cuda_getCurrentRawStream(device.index)
        kernel.bind_thread()
        number, counter = _stream_numbers[stream], None
        # Only launches that run one after another may share a counter of tiles, and a graph may run on any stream.
        if number >= _STREAMS or torch._C._cuda_isCurrentStreamCapturing():
            counter = x.new_zeros(1, dtype=torch.int32)
        maps = tensor_map(x, _ROWS), tensor_map(first, box_rows), tensor_map(last, box_rows)
        operands = _OPERANDS.pack(*maps, tokens, width, depth, address(wanted), address(counter), number)
        kernel.launch(2 * clusters, stream, (operands, epilogue))


@functools.lru_cache(maxsize=256)
def quickest_cols(tokens: int, width: int, device: torch.device) -> int:
    """Choose the tile width: 192, which reads less, unless 128 saves over 5% by wasting less of the last wave."""
    wide, narrow = (ceil_div(_tile_pairs(tokens, width, cols), _clusters(device)) * cols for cols in (192, 128))
    return 128 if narrow < 0.95 * wide else 192


def aligned(matrix: torch.Tensor) -> torch.Tensor:
    """The matrix as the TMA needs it, contiguous and 16-byte aligned, copied if necessary."""
    if matrix.is_contiguous() and matrix.data_ptr() % 16 == 0:
        return matrix
    return matrix.clone(memory_format=torch.contiguous_format)


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _tile_pairs(tokens: int, width: int, cols: int) -> int:
    return ceil_div(tokens, 2 * _ROWS) * ceil_div(width, cols)


@functools.cache
def _clusters(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count // 2


@functools.cache
def _kernel(matmul: Matmul, device_index: int) -> Kernel:
    return Kernel(matmul.source(), "matmul", device_index, _THREADS, _SHARED_BYTES)
