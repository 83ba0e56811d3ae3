import time

import pytest
import torch
import torch.distributed as dist

import tpembed
from support import run_python
from tpembed.testing import run_ranks


def describe(options):
    mesh = tpembed.init_mesh(**options)
    assert tpembed.init_mesh(**options) is mesh
    assert mesh.mesh_dim_names == ("dp_replicate", "dp_shard", "tp")
    assert dist.get_backend(mesh.get_group("tp")) == ("nccl" if torch.cuda.is_available() else "gloo")
    return tuple(mesh.shape), dist.get_process_group_ranks(mesh.get_group("tp")), tpembed.data_rank(mesh)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("options", "shape"),
    [({}, (1, 1, 4)), ({"tp": 2}, (2, 1, 2)), ({"dp_shard": 2}, (1, 2, 2)), ({"tp": 1, "dp_shard": 2}, (2, 2, 1))],
)
def test_shapes_and_data_ranks(options, shape):
    tp = shape[-1]
    expected = [
        (shape, list(range(rank // tp * tp, (rank // tp + 1) * tp)), (rank // tp, 4 // tp)) for rank in range(4)
    ]
    assert run_ranks(describe, 4, args=[options]) == expected


def sizes_that_do_not_fit():
    with pytest.raises(ValueError, match="world size is 3, which is not a multiple of tp=2 x dp_shard=1"):
        tpembed.init_mesh(2)
    with pytest.raises(ValueError, match="world size is 3, which is not a multiple of tp=1 x dp_shard=2"):
        tpembed.init_mesh(dp_shard=2)


@pytest.mark.ranks
def test_a_world_that_does_not_fit_is_an_error_on_every_rank():
    run_ranks(sizes_that_do_not_fit, 3)


def meshes_that_differ():
    tpembed.init_mesh(), tpembed.init_mesh(1)
    for ours, message in [
        ({"tp": 1}, "init_mesh: tp is 4 on ranks 0, 1 and 3, but 1 on rank 2"),
        ({"dp_shard": 2}, "dp_shard is 1 on ranks 0, 1 and 3, but 2 on rank 2"),
        ({"timeout": 500}, "timeout is 600.0 on ranks 0, 1 and 3, but 500.0 on rank 2"),
        ({"tp": 3}, "not a multiple of tp=3"),
        ({"device_type": "cpu" if torch.cuda.is_available() else "cuda"}, "device_type"),
    ]:
        with pytest.raises(ValueError, match=message):
            tpembed.init_mesh(**(ours if dist.get_rank() == 2 else {}))
    assert tpembed.init_mesh(4 if dist.get_rank() == 2 else None) is tpembed.init_mesh()


@pytest.mark.ranks
def test_ranks_that_ask_for_different_meshes_all_raise():
    run_ranks(meshes_that_differ, 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp": 2}, "world size is 1"),
        ({"tp": 0}, "tp must be a positive integer"),
        ({"timeout": 0}, "timeout must be positive"),
        ({"device_type": "tpu"}, "'tpu'"),
    ],
)
def test_bad_arguments_open_nothing(options, message):
    with pytest.raises(ValueError, match=message):
        tpembed.init_mesh(**options)
    assert not dist.is_initialized()


def wait_for_an_absent_peer():
    mesh = tpembed.init_mesh(device_type="cpu", timeout=2)
    if dist.get_rank() == 1:
        time.sleep(3)
        return
    with pytest.raises(RuntimeError, match="Timed out"):
        dist.all_reduce(torch.ones(1), group=mesh.get_group("tp"))


@pytest.mark.ranks
def test_collectives_time_out():
    run_ranks(dist.barrier, 2, device_type="cpu")
    run_ranks(wait_for_an_absent_peer, 2, device_type="cpu", timeout=60)


def test_works_without_torchrun_and_closes_what_it_opened():
    program = (
        "import atexit, sys, torch, tpembed\n"
        "atexit.register(lambda: print(torch.distributed.is_initialized()))\n"
        "print({'transformers', 'accelerate', 'deepspeed'} & set(sys.modules))\n"
        "mesh = tpembed.init_mesh()\n"
        "print(tpembed.VocabParallelEmbedding(5, 3, mesh=mesh)(torch.arange(2, device=mesh.device_type)).shape)\n"
    )
    run = run_python("-c", program)
    assert run.stdout.splitlines() == ["set()", "torch.Size([2, 3])", "False"], run.stderr
