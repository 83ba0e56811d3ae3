"""Which GPU each rank takes, under launchers that show it all of a host's GPUs or only one."""

import os
import sys

import pytest
import torch
import torch.distributed as dist

import tpembed
from support import run_as_user, torchrun
from tpembed.distributed._gpus import assign_gpus


def assigned(ranks, may_share):
    """Each rank is its host, a letter for each GPU that it sees, and its `LOCAL_RANK`."""
    seats = [{"host": host, "gpus": list(gpus), "local_rank": at, "may_share": may_share} for host, gpus, at in ranks]
    return assign_gpus(dict(enumerate(seats)))


OWN_GPUS = {
    "torchrun": ([("x", "ab", 0), ("x", "ab", 1), ("y", "cd", 0), ("y", "cd", 1)], [0, 1, 0, 1]),
    "--virtual-local-rank": ([("x", "a", 0), ("x", "b", 0)], [0, 0]),
    "--gpus-per-task=1": ([("x", "a", 0), ("x", "b", 1), ("y", "c", 0), ("y", "d", 1)], [0, 0, 0, 0]),
    "CUDA_VISIBLE_DEVICES alone": ([("x", "a", None), ("x", "b", None)], [0, 0]),
    "no LOCAL_RANK, hosts in turn": (
        [(host, gpus, None) for host, gpus in [("x", "ab"), ("y", "cd")] * 2],
        [0, 0, 1, 1],
    ),
    "virtual machines with one UUID": ([("x", "a", 0), ("y", "a", 0)], [0, 0]),
}
SHARED_GPUS = {
    "more ranks than GPUs": (
        [("x", "ab", 0), ("x", "ab", 1), ("x", "ab", 2)],
        [0, 1, 0],
        r"3 ranks but 2 GPU.*\[0, 2\]",
    ),
    "one GPU shown to both": ([("x", "a", 0), ("x", "a", 0)], [0, 0], r"2 ranks but 1 GPU.*\[0, 1\]"),
    "one GPU under two indices": ([("x", "ab", 0), ("x", "ba", 1)], [0, 1], r"\[0, 1\] would share the GPU a"),
    "on the second host": ([("x", "a", None), ("y", "b", None), ("y", "b", None)], [0, 0, 0], r"y has 2 ranks"),
}


@pytest.mark.parametrize("may_share", [False, True])
@pytest.mark.parametrize(("ranks", "indices"), OWN_GPUS.values(), ids=OWN_GPUS)
def test_ranks_with_gpus_of_their_own_share_nothing(ranks, indices, may_share):
    seating = assigned(ranks, may_share)
    assert seating["indices"] == indices and not seating["shared"]


@pytest.mark.parametrize(("ranks", "indices", "message"), SHARED_GPUS.values(), ids=SHARED_GPUS)
def test_sharing_a_gpu_must_be_asked_for(ranks, indices, message):
    with pytest.raises(ValueError, match=f"{message}.*share_gpu=True"):
        assigned(ranks, False)
    seating = assigned(ranks, True)
    assert seating["indices"] == indices and seating["shared"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_rank_without_a_gpu_is_refused():
    with pytest.raises(ValueError, match=r"rank 0 on .* sees 0 GPUs"):
        tpembed.init_mesh(device_type="cuda", share_gpu=True)
    assert not dist.is_initialized()


PROGRAM = """
import os, torch, tpembed
try:
    tpembed.init_mesh()
except ValueError as error:
    print(error, flush=True)
total = torch.ones(1, device=tpembed.init_mesh(share_gpu=True).device_type)
torch.distributed.all_reduce(total)
print(f"sum {total.item()}, NCCL_IB_DISABLE={os.environ.get('NCCL_IB_DISABLE')}", flush=True)
"""


@pytest.mark.gpu
@pytest.mark.ranks(pooled=False)
def test_each_rank_is_shown_one_gpu(monkeypatch):
    monkeypatch.delenv("NCCL_IB_DISABLE", raising=False)
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    # What one of two ranks is told when each has a GPU of its own.
    alone = run_as_user([sys.executable, "-c", PROGRAM], CUDA_VISIBLE_DEVICES=gpu, LOCAL_RANK="1", LOCAL_WORLD_SIZE="2")
    assert alone.stdout == "sum 1.0, NCCL_IB_DISABLE=None\n", alone.stderr

    command = [*torchrun(2), "--virtual-local-rank", "--no-python", sys.executable, "-c", PROGRAM]
    both = run_as_user(command, CUDA_VISIBLE_DEVICES=f"{gpu},{gpu}")
    assert both.stdout.count("2 ranks but 1 GPU(s)") == 2, both.stdout + both.stderr
    assert both.stdout.count("sum 2.0, NCCL_IB_DISABLE=1") == 2, both.stderr
