"""Run as a script under compute-sanitizer: launches every kernel, and fails if one was left out."""

import torch

from support.kernel_list import compiled_forms, epilogues, triton_kernels
from support.workloads import build, workload_names
from tpembed import RaggedBatch, RaggedEmbedding, functional
from tpembed.ops.mlp import _mlp
from tpembed_kernels.matmul.hopper import Matmul

launched_epilogues, launch_product = set(), Matmul.launch


def record_product(matmul, *args, **options):
    launched_epilogues.add(matmul.epilogue.partition("<")[0])
    launch_product(matmul, *args, **options)


Matmul.launch = record_product
# The sanitizer is slow, so the Hopper matmul runs at a size where it would not pay.
_mlp.SMALLEST_FOR_EPILOGUE = 1
for name in workload_names():
    print(name, flush=True)
    draw, step, _ = build(name)
    inputs = draw(131)
    step(*inputs)
    if name == "ragged_inference":
        # A repeated call has a launcher of its own.
        step(*inputs)

# Ids on both sides of a shard, and a batch whose buffers point outside it.
torch.set_default_device("cuda")
ids = torch.arange(77) % 7
functional.sharded_embedding(ids, torch.randn(3, 40, requires_grad=True), 2).sum().backward()
batch = RaggedBatch.from_lengths([30, 0, 40], [0, 0, 3], pad_to=77)
batch.batch_metadata[0], batch.tokens_to_seq[3] = 1000, 1000
with torch.no_grad():
    RaggedEmbedding(6, 40, max_positions=5, position_offset=-1, on_invalid="zeros")(ids, batch)
torch.cuda.synchronize()

on_hopper = torch.cuda.get_device_capability()[0] == 9
assert not [name for name in triton_kernels(on_hopper) if not compiled_forms()[name]], compiled_forms()
assert launched_epilogues == (epilogues() if on_hopper else set())
print("every kernel ran")
