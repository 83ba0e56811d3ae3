"""Valid programs that setting a model up must neither refuse, hang nor change."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import tpembed
from support import seeded_mesh
from support.tiny_models import batch, tiny_model
from tpembed.testing import run_ranks


def remove_an_earlier_hook():
    mesh = seeded_mesh()[0]
    norm = nn.LayerNorm(4, device=mesh.device_type)
    handle = norm.bias.register_hook(torch.zeros_like)
    tpembed.sum_gradients_over_tp(norm, mesh)
    handle.remove()
    norm(torch.ones_like(norm.bias)).sum().backward()
    assert norm.bias.grad.tolist() == [2.0] * 4


@pytest.mark.ranks
def test_an_earlier_gradient_hook_can_be_removed():
    run_ranks(remove_an_earlier_hook, 2)


def assign_on_one_replica():
    model = tpembed.parallelize(tiny_model(tie_word_embeddings=True), tpembed.init_mesh(tp=1))
    if dist.get_rank() == 0:
        model.load_state_dict(model.state_dict(), assign=True)
        assert model.lm_head.weight is model.get_input_embeddings().weight


@pytest.mark.ranks
def test_one_replica_can_assign_tied_weights_alone():
    run_ranks(assign_on_one_replica, 2, timeout=60)


def assign_weights_that_differ_in_one_shard():
    model = tpembed.parallelize(tiny_model(tie_word_embeddings=True), seeded_mesh()[0])
    state = copy.deepcopy(model.state_dict())
    state["lm_head.weight"] = state["lm_head.weight"].clone()
    state["lm_head.weight"].to_local().add_(dist.get_rank())
    model.load_state_dict(state, assign=True)
    assert model.lm_head.weight is not model.get_input_embeddings().weight


@pytest.mark.ranks
def test_peers_untie_together():
    run_ranks(assign_weights_that_differ_in_one_shard, 2)


def save_on_one_rank_first(folder):
    mesh = seeded_mesh()[0]
    model = tiny_model()
    if dist.get_rank() == 0:
        model.save_pretrained(folder)
    tpembed.parallelize(model, mesh)


@pytest.mark.ranks
def test_one_rank_may_have_saved_the_dense_model(tmp_path):
    run_ranks(save_on_one_rank_first, 2, args=[tmp_path])


def replicate_odd_buffers():
    mesh, rank = tpembed.init_mesh(tp=1), dist.get_rank()
    with torch.device(mesh.device_type):
        model = nn.Linear(4, 4)
        model.register_buffer("expanded", torch.full((4,), rank).expand(3, 4))
        model.register_buffer("sparse", torch.eye(4).to_sparse())
        model.register_buffer("cache", torch.zeros(3 + rank), persistent=False)
    tpembed.data_parallel(model, mesh)
    assert not model.expanded.any()


@pytest.mark.ranks
def test_data_parallel_takes_expanded_and_sparse_buffers_and_caches():
    run_ranks(replicate_odd_buffers, 2)


def test_a_shallow_copy_runs():
    model = tpembed.parallelize(tiny_model()).eval()
    inputs = batch(model.device)
    assert copy.copy(model)(**inputs).loss == model(**inputs).loss
