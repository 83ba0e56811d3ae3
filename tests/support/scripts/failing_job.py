"""A training job for torchrun, whose last rank fails in the middle of a step. The arguments say how, and where."""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

import tpembed

failure, awaited_in = sys.argv[1:]
device = "cuda" if torch.cuda.is_available() else "cpu"


def fail(*_):
    if dist.get_rank() == dist.get_world_size() - 1:
        print(f"the last rank {failure}", flush=True)
        if failure == "is killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if failure == "raises":
            raise KeyError("the planted fault")
        time.sleep(300)


if awaited_in == "the default group":
    # As Accelerate opens it, with PyTorch's own timeout.
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
layout = {"dp_shard": 2} if awaited_in == "FSDP" else {"tp": 2}
# Only a stuck rank needs the timeout. It must also cover ranks that are still importing or compiling.
timeout = 3600 if failure != "is stuck" else 20 if device == "cuda" else 10
mesh = tpembed.init_mesh(**layout, timeout=timeout, share_gpu=True)
model = nn.Sequential(tpembed.VocabParallelEmbedding(7, 4, mesh=mesh), tpembed.SwiGLUMLP(4, 6, mesh=mesh))
model = tpembed.data_parallel(model, mesh)
optimizer, scaler = torch.optim.SGD(tpembed.param_groups(model)), tpembed.GradScaler(device)
for step in range(2):
    if step == 1 and awaited_in != "the default group":
        model[0].register_forward_hook(fail)
    scaler.scale(model(torch.arange(7, device=device)).mean()).backward()
    if step == 1 and awaited_in == "the default group":
        fail()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    print(f"step {step} is done", flush=True)
