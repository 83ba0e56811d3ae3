"""Models that get their weights after they have been sharded."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import tpembed
from support import assert_equal_across_ranks, seeded_mesh, whole
from support.tiny_models import batch, tiny_config, transformers
from support.training_oracle import assert_trains_alike
from tpembed.testing import run_ranks

build = transformers.AutoModelForCausalLM.from_config


def distinct_rows(weight):
    return len(weight.unique(dim=0))


def from_meta(family, dp_shard, seeds_differ):
    mesh, device = seeded_mesh(tp=2, dp_shard=dp_shard)
    with torch.device("meta"):
        model = build(tiny_config(family, num_hidden_layers=1))
    tpembed.data_parallel(tpembed.parallelize(model, mesh), mesh).to_empty(device=device)
    torch.manual_seed(dist.get_rank() * seeds_differ)
    model.init_weights()
    assert model.lm_head.weight is model.get_input_embeddings().weight
    torch.manual_seed(0)
    dense, state = build(model.config), tpembed.full_state_dict(model)
    for key, stock in dense.state_dict().items():
        assert_equal_across_ranks(state[key].to(device))
        assert distinct_rows(state[key]) == distinct_rows(stock), key
        assert torch.equal(state[key] == 0, stock == 0), key
        assert state[key].std().item() == pytest.approx(stock.std().item(), rel=0.2), key
    dense.load_state_dict(state)
    assert_trains_alike(model, dense.to(device), mesh, steps=1)


@pytest.mark.ranks
@pytest.mark.parametrize(("family", "dp_shard", "seeds_differ"), [("qwen3", 1, True), ("gpt2", 2, False)])
def test_init_weights_after_data_parallel(family, dp_shard, seeds_differ):
    run_ranks(from_meta, 4, args=[family, dp_shard, seeds_differ])


class Own(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Embedding(8, 16), nn.Linear(16, 16), nn.Linear(16, 8))

    def init_weights(self):
        for parameter in self.parameters():
            nn.init.normal_(parameter)
        with torch.no_grad():
            self[0].weight[1].zero_()
            self[0].weight[-2].fill_(7)
            self[2].weight.data[5].zero_()


def own_initializers():
    mesh, _ = seeded_mesh()
    with torch.device("meta"):
        model = tpembed.parallelize(Own(), mesh, embedding="0", head="2")
    model.to_empty(device=mesh.device_type)
    torch.manual_seed(dist.get_rank())
    model.init_weights()
    table, middle, head = (whole(layer.weight) for layer in model)
    assert_equal_across_ranks(middle)
    assert distinct_rows(table) == distinct_rows(head) == 8
    assert not table[1].any() and (table[6] == 7).all() and not head[5].any()
    torch.manual_seed(0)
    model.apply(lambda module: module is model or nn.init.uniform_(module.weight, 2, 3))
    table = whole(model[0].weight)
    assert distinct_rows(table) == 8 and ((table >= 2) & (table <= 3)).all()


@pytest.mark.ranks
def test_a_models_own_initializer_sees_whole_tensors():
    run_ranks(own_initializers, 2)


def reset_one_at_a_time(seeds_differ):
    mesh, device = seeded_mesh()
    config = tiny_config(attention_bias=True, num_hidden_layers=1)
    model, inputs = tpembed.parallelize(build(config), mesh, attention=not seeds_differ), batch(device)
    attention = model.model.layers[0].self_attn
    torch.manual_seed(dist.get_rank() * seeds_differ)
    for projection in attention.children():
        projection.reset_parameters()
        assert distinct_rows(weight := whole(projection.weight)) == len(weight)
        assert distinct_rows(weight.T) == weight.shape[1]
    if seeds_differ:
        with pytest.raises(ValueError, match=r"q_proj\.weight is replicated, but differs between ranks \[0, 1\]"):
            model(**inputs)
    else:
        assert_equal_across_ranks(model(**inputs).loss)


@pytest.mark.ranks
@pytest.mark.parametrize("seeds_differ", [False, True])
def test_reset_parameters_gives_distinct_shards_and_unequal_copies_are_refused(seeds_differ):
    run_ranks(reset_one_at_a_time, 2, args=[seeds_differ])


def applied_to_the_layers():
    mesh, _ = seeded_mesh()
    layers = tpembed.parallelize(build(tiny_config()), mesh).model.layers
    for part in (layers, layers[0]):
        part.apply(lambda module: module is layers[0] and nn.init.normal_(module.mlp.up_proj.weight))
        assert distinct_rows(weight := whole(layers[0].mlp.up_proj.weight)) == len(weight)


@pytest.mark.ranks
def test_apply_on_a_part_of_the_model_sees_whole_tensors():
    run_ranks(applied_to_the_layers, 2)
