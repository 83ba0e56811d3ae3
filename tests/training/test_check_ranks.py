"""The debug switch reports what differs between ranks, and stays quiet about what may."""

import copy
import itertools
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn

import tpembed
from support import own_part, seeded_mesh
from support.tiny_models import VOCAB, batch, tiny_model
from tpembed.distributed._layout import local
from tpembed.distributed.agreement._checksum import checksum
from tpembed.testing import run_ranks


def reported(message):
    return pytest.raises(ValueError, match=message)


def is_last():
    return dist.get_rank() == dist.get_world_size() - 1


def debugging():
    return patch.dict("os.environ", TPEMBED_DEBUG="1")


def train(model, *args, steps=2, **kwargs):
    optimizer = torch.optim.SGD(tpembed.param_groups(model), lr=0.1)
    for _ in range(steps):
        output = model(*args, **kwargs)
        getattr(output, "loss", output).backward()
        optimizer.step()
        optimizer.zero_grad()


@torch.no_grad()
def nudge(weight):
    """The least change that there is."""
    values = local(weight).view(-1)
    values[-1] = torch.nextafter(values[-1], values[-1] + 1)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.int64, torch.bfloat16, torch.float64], ids=str)
def test_a_checksum_sees_values_and_places_but_not_strides(dtype, monkeypatch):
    monkeypatch.setattr("tpembed.distributed.agreement._checksum._BLOCK_ELEMENTS", 4)
    values = (False, True) if dtype == torch.bool else (-1, 0, 1)
    tensors = [torch.tensor(each, dtype=dtype).view(2, 3) for each in itertools.product(values, repeat=6)]
    assert len({int(checksum(tensor)) for tensor in tensors}) == len(tensors)
    tensor = tensors[11]
    assert checksum(tensor.T.contiguous().T) == checksum(tensor) and checksum(tensor[:1, 2]) == checksum(tensor[0, 2])


def batches_of_a_whole_model():
    mesh, device = seeded_mesh(tp=2)
    dense, samples = tiny_model(), torch.randint(VOCAB, (8, 12), device=device)
    model = tpembed.parallelize(copy.deepcopy(dense), mesh)
    hooks = [len(module._forward_pre_hooks) for module in model.modules()]
    replica, replicas = tpembed.data_rank(mesh)
    ids, mask = samples[replica::replicas], torch.ones(4, 12, device=device)
    inputs = {"input_ids": ids, "labels": ids, "attention_mask": mask}
    tpembed.check_ranks(model, mesh)
    with tpembed.check_ranks(model, mesh):
        torch.testing.assert_close(model(**inputs).loss, dense.to(device)(**inputs).loss)
        # By position on one rank, and by name on the others.
        model(ids, mask) if is_last() else model(attention_mask=mask, input_ids=ids)
        with reported("the inputs of the model: input_ids is .* on rank [02], but .* on rank [13]"):
            model(input_ids=samples[dist.get_rank() :: 4])
        for name, odd, message in [
            ("labels", ids.flip(1), "labels is .* on rank 2, but .* on rank 3"),
            ("labels", None, "labels is .* but None on rank 3"),
            ("input_ids", ids[:, :5], r"input_ids is torch.int64 \[4, 12\] .* \[4, 5\]"),
            ("attention_mask", mask.tril(9), "attention_mask"),
            ("num_items_in_batch", 5, "num_items_in_batch is absent on rank 2, but 5 on rank 3"),
        ]:
            with reported(message):
                model(**{**inputs, **({name: odd} if is_last() else {})})
        if replica == 1:
            model.eval().generate(ids, max_new_tokens=2, do_sample=True)
            with reported("training is False on rank 2, but True on rank 3"):
                model.train(is_last())(**inputs)
    assert [len(module._forward_pre_hooks) for module in model.modules()] == hooks
    # The switch is off again, so only the check that is always on speaks.
    with torch.no_grad(), reported("got different batches"):
        tpembed.parallelize(tiny_model(), mesh)(input_ids=samples[dist.get_rank() :: 4])


@pytest.mark.ranks
def test_peers_that_get_different_batches():
    run_ranks(batches_of_a_whole_model, 4)


def calls_of_the_head():
    mesh, device = seeded_mesh()
    with debugging():
        model = tpembed.parallelize(tiny_model(), mesh)
    head = tpembed.VocabParallelLMHead
    with patch.object(head, "forward", autospec=True, side_effect=head.forward) as forward:
        model(**batch(device))
    return len(forward.call_args.args)


@pytest.mark.ranks
def test_the_loss_stays_fused():
    assert run_ranks(calls_of_the_head, 2) == [3, 3]


class Stack(nn.Module):
    def __init__(self, dropout=0.0, **options):
        super().__init__()
        self.embedding = tpembed.VocabParallelEmbedding(7, 4, **options)
        self.norm, self.dropout = nn.LayerNorm(4, device=options["mesh"].device_type), nn.Dropout(dropout)
        self.mlp = tpembed.SwiGLUMLP(4, 5, bias=True, **options)
        self.head = tpembed.VocabParallelLMHead(4, 7, **options)

    def forward(self, ids, labels, extra=0):
        return self.head(self.mlp(self.dropout(self.norm(self.embedding(ids) + extra))), labels)


def random_state_drifts():
    mesh, device = seeded_mesh()
    ids = torch.randint(7, (2, 8), device=device)
    with debugging():
        own = tpembed.data_parallel(Stack(0.5, mesh=mesh), mesh)
        whole = tpembed.parallelize(tiny_model("gpt2", resid_pdrop=0.5, attn_pdrop=0.5), mesh)
    whole.gradient_checkpointing_enable()
    train(own, ids, ids)
    if dist.get_rank() == 0:
        torch.rand(1, device=device)
    with reported("the inputs of mlp: x is .* on rank 0, but .* on rank 1"):
        own(ids, ids)
    train(whole, input_ids=ids, labels=ids)


@pytest.mark.ranks
def test_random_state_that_drifts_is_reported_or_does_no_harm():
    run_ranks(random_state_drifts, 2)


def sequence_parallel():
    mesh, device = seeded_mesh()
    ids, extra = torch.randint(7, (2, 8), device=device), own_part(torch.randn(2, 8, 4, device=device))
    model, forgetful = (Stack(mesh=mesh, sequence_parallel=True) for _ in range(2))
    tpembed.check_ranks(tpembed.sum_gradients_over_tp(model, mesh), mesh)
    tpembed.check_ranks(forgetful, mesh)
    train(copy.deepcopy(model), ids, ids, extra)
    with reported("different gradients.*sum_gradients_over_tp"):
        train(forgetful, ids, ids, extra)
    forgetful.norm.weight.data -= forgetful.norm.weight.grad
    with reported("replicated weights: norm.weight is .* on rank 0, but .* on rank 1"):
        train(forgetful, ids, ids, extra)
    with reported("the inputs of embedding: input is"):
        model(ids.roll(dist.get_rank()), ids)
    with reported("the inputs of head: labels is"):
        model(ids, ids.roll(dist.get_rank()))
    with reported(r"the inputs of mlp: x is torch.float32 \[1, 4, 4\] on rank 0, but torch.float32 \[2, 4, 4\]"):
        model.mlp(extra[: dist.get_rank() + 1])


@pytest.mark.ranks
def test_sequence_parallel_layers():
    run_ranks(sequence_parallel, 2)


def lookups():
    mesh, device = seeded_mesh()
    layers = nn.ModuleDict(
        {
            "ragged": tpembed.RaggedEmbedding(7, 4, max_positions=9, mesh=mesh),
            "keyed": tpembed.KeyedEmbedding(9, 4, missing="insert", mesh=mesh),
            "quantized": tpembed.QuantizedEmbedding.from_float(torch.randn(7, 4), mesh=mesh),
        }
    )
    tpembed.check_ranks(layers, mesh)
    ids, rank = torch.arange(5, device=device), dist.get_rank()
    with torch.no_grad():
        out = torch.full((5, 4), float(rank), device=device)
        layers.ragged(ids, tpembed.RaggedBatch.from_lengths([2, 3], device=device), out)
    with reported("the inputs of ragged: batch.seq_metadata is"):
        layers.ragged(ids, tpembed.RaggedBatch.from_lengths([2, 3], [0, rank], device=device))
    for name in ("keyed", "quantized"):
        layers[name](ids)
        with reported(f"the inputs of {name}: input is"):
            layers[name](ids + rank)
    assert layers.keyed.num_keys == 5
    tpembed.check_ranks(layers.keyed, mesh)
    layers.keyed.row_keys[0] += 100 * rank
    with reported("replicated weights: row_keys is"):
        layers.keyed(ids)


@pytest.mark.ranks
def test_lookups():
    run_ranks(lookups, 2)


def drift_under_fsdp(tp, dp_shard, name, holders):
    mesh, device = seeded_mesh(tp, dp_shard=dp_shard)
    with debugging():
        model = tpembed.parallelize(tiny_model("qwen3", num_hidden_layers=1), mesh)
        tpembed.data_parallel(model, mesh, param_dtype=torch.bfloat16)
    torch.manual_seed(tpembed.data_rank(mesh)[0])
    inputs = batch(device)
    train(model, **inputs)
    if is_last():
        nudge(model.get_parameter(name))
    with reported(f"replicated weights: {name} is .* on rank {holders[0]}, but .* on rank {holders[1]}"):
        model(**inputs)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("tp", "dp_shard", "name", "holders"),
    [
        (2, 2, "model.norm.weight", (2, 3)),
        pytest.param(2, 1, "model.layers.0.mlp.up_proj.weight", (1, 3), marks=pytest.mark.slow),
        (1, 2, "model.embed_tokens.weight", (1, 3)),
    ],
)
def test_one_bit_of_drift_under_fsdp_is_reported_on_every_rank(tp, dp_shard, name, holders):
    run_ranks(drift_under_fsdp, 4, args=[tp, dp_shard, name, holders])


def drift_under_deepspeed():
    from support.deepspeed_runs import engine_for, engine_step, qwen3, zero_config

    mesh, device = seeded_mesh(2)
    with debugging():
        engine = engine_for(qwen3(num_hidden_layers=1), mesh, zero_config())
    for _ in range(2):
        engine_step(engine, mesh, batch(device))
    if is_last():
        nudge(engine.module.lm_head.weight)
    with reported("replicated weights: model.embed_tokens.weight is .* on rank 1, but .* on rank 3"):
        engine(**batch(device))


@pytest.mark.ranks
def test_drift_under_deepspeed():
    pytest.importorskip("deepspeed")
    run_ranks(drift_under_deepspeed, 4)
