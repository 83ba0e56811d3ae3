"""A job for torchrun whose first attempt ends as it does when an NCCL collective fails, and whose second succeeds."""

import os
import sys
import time

import torch
import torch.distributed as dist

import tpembed

FAILURE = "exception_dump"
attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
print(f"attempt {attempt} begins\n", end="", file=sys.stderr, flush=True)
store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
found = store.check([FAILURE])
mesh = tpembed.init_mesh(timeout=20, share_gpu=True)
if attempt == "0":
    if dist.get_rank() == 1:
        time.sleep(300)
    # On a GPU, the watchdog sets the key when the all-reduce times out.
    if mesh.device_type == "cpu":
        store.set(FAILURE, "0")
        sys.exit(1)
dist.all_reduce(total := torch.ones(1, device=mesh.device_type))
print(f"total {total.item()}, found {found}, left {store.check([FAILURE])}\n", end="", flush=True)
