"""What `initialize` refuses, and what it relies on inside DeepSpeed."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import tpembed
from support import seeded_mesh
from support.deepspeed_runs import (
    StockRun,
    assert_steps_match,
    deepspeed,
    engine_for,
    initialize,
    qwen3,
    zero_config,
)
from tpembed.distributed._layout import wrap_like
from tpembed.testing import run_ranks

BF16 = {"enabled": True}
UNSUPPORTED = {
    "ZeRO-3": zero_config(3),
    "ZeRO-0": zero_config(0),
    "tensor_parallel": zero_config(tensor_parallel={"autotp_size": 2}),
    "sequence_parallel_size": zero_config(sequence_parallel_size=2),
    "torch_autocast": zero_config(torch_autocast={"enabled": True}),
    "zero_optimization.offload_param": zero_config(2, {"offload_param": {"device": "cpu"}}),
    "offload_optimizer.device='nvme'": zero_config(2, {"offload_optimizer": {"device": "nvme"}}),
    "bf16.bf16_master_weights_and_grads": zero_config(bf16={**BF16, "bf16_master_weights_and_grads": True}),
    "grad_accum_dtype": zero_config(1, bf16=BF16, data_types={"grad_accum_dtype": "fp32"}),
    "optimizer Lamb": zero_config(optimizer={"type": "Lamb"}),
}


def refusals():
    mesh, device = seeded_mesh(tp=2)
    dense = qwen3()
    model = tpembed.parallelize(copy.deepcopy(dense), mesh)
    parameters = list(model.parameters())

    def refused(kind, message, **changes):
        with pytest.raises(kind, match=message):
            initialize(**{"model": model, "mesh": mesh, "config": zero_config(), **changes})

    for name, config in UNSUPPORTED.items():
        refused(NotImplementedError, name, config=config)
    refused(ValueError, "train_batch_size", config=zero_config(train_batch_size=4))
    refused(ValueError, "needs an optimizer", config=zero_config(optimizer={}))
    refused(FileNotFoundError, "absent.json", config="absent.json")
    refused(TypeError, "must be a DeviceMesh", mesh=dist.group.WORLD)
    refused(ValueError, "must hold all ranks", mesh=mesh["tp"])
    refused(ValueError, "other ranks than the mesh's tp", mesh=tpembed.init_mesh(tp=1))
    refused(ValueError, "call parallelize first", model=dense)
    refused(ValueError, "neither bf16 nor fp16", model=tpembed.parallelize(qwen3().bfloat16(), mesh))
    refused(NotImplementedError, "KeyedEmbedding", model=tpembed.KeyedEmbedding(4, 4, mesh=mesh))
    refused(ValueError, "meta device", model=tpembed.SwiGLUMLP(4, 4, mesh=mesh, device="meta"))
    fsdp = tpembed.data_parallel(tpembed.SwiGLUMLP(4, 4, mesh=mesh), mesh, param_dtype=torch.bfloat16)
    refused(ValueError, "already data-parallel", model=fsdp)

    refused(NotImplementedError, "Adafactor", optimizer=torch.optim.Adafactor)
    refused(ValueError, "after parallelize", optimizer=torch.optim.AdamW(dense.parameters()))
    refused(ValueError, "requires a gradient", model_parameters=[])
    used = torch.optim.AdamW(parameters)
    used.state[parameters[0]]["step"] = torch.tensor(1.0)
    refused(ValueError, "load the checkpoint after initialize", optimizer=used)
    scheduled = torch.optim.AdamW([{"params": []}, {"params": parameters}])
    refused(ValueError, "empty", optimizer=scheduled, lr_scheduler=torch.optim.lr_scheduler.ConstantLR(scheduled))

    assert all(ours is theirs for ours, theirs in zip(model.parameters(), parameters, strict=True))
    # Settings that are switched off, or that are for another stage, do no harm.
    zero = {"offload_param": {"device": "none"}, "stage3_max_live_parameters": 10}
    engine, *_ = initialize(model=model, mesh=mesh, config=zero_config(2, zero, torch_autocast={"enabled": False}))
    refused(ValueError, "already has a DeepSpeed engine")
    assert_steps_match(engine, StockRun(dense, device), mesh, [0])
    # Unaided, DeepSpeed must fail on DTensors, and not give every rank the first one's shards.
    with pytest.raises(RuntimeError, match=r"swap|broadcast|DTensor"):
        deepspeed.initialize(
            args=SimpleNamespace(device_rank=engine.device.index or 0),
            model=tpembed.parallelize(dense, mesh),
            config=zero_config(),
        )


@pytest.mark.ranks
def test_refusals_name_the_cause_and_leave_the_model_usable():
    run_ranks(refusals, 2)


def load_the_first_ranks_shard(path):
    mesh, device = seeded_mesh(tp=2)
    dense, key = qwen3(), "model.layers.0.self_attn.q_proj.weight"
    engine = engine_for(dense, mesh, zero_config())
    shard = tpembed.parallelize(copy.deepcopy(dense), mesh).state_dict()[key]
    if dist.get_rank() == 0:
        # As a bare DTensor, which is what release 0.1 wrote.
        torch.save({key: wrap_like(shard.to_local(), shard)}, path)
    dist.barrier()
    if dist.get_rank() == 1:
        with pytest.raises(ValueError, match=f"{key} is sharded in another way"):
            engine.module.load_state_dict(torch.load(path), strict=False)
    assert_steps_match(engine, StockRun(dense, device), mesh, [0])


@pytest.mark.ranks
def test_another_ranks_shard_does_not_load(tmp_path):
    run_ranks(load_the_first_ranks_shard, 2, args=[tmp_path / "shard.pt"])


def internals():
    mesh, _ = seeded_mesh(tp=2)
    engine = engine_for(qwen3(), mesh, zero_config())
    zero = engine.optimizer
    assert zero.dp_process_group is mesh.get_group("dp_replicate") and zero.model_parallel_group is mesh.get_group("tp")
    for parameters, flat, group in zip(zero.bit16_groups, zero.bit16_groups_flat, zero.param_groups, strict=True):
        assert {each.untyped_storage().data_ptr() for each in parameters} == {flat.untyped_storage().data_ptr()}
        (partition,) = group["params"]
        assert torch.equal(partition, flat.chunk(2)[tpembed.data_rank(mesh)[0]])
    # Nothing was compiled, and DeepSpeed's list of what it could compile is its own again.
    assert deepspeed.comm.comm.cdb.shm_comm_op is None
    assert vars(deepspeed.ops).get("__compatible_ops__") != {}


@pytest.mark.ranks
def test_zero_is_laid_out_as_checkpoints_assume():
    run_ranks(internals, 4)
