"""What users do with a key-value cache between calls, against single-process transformers."""

import copy
import io
from functools import partial

import pytest
import torch
import torch.distributed as dist

import tpembed
from support import seeded_mesh
from support.tiny_models import batch, tiny_model, transformers
from tpembed.testing import run_ranks

pytestmark = pytest.mark.ranks
close = partial(torch.testing.assert_close, rtol=1e-4, atol=2e-5)


def saved_and_loaded(cache, model, ids):
    torch.save(cache, file := io.BytesIO())
    # Every rank loads the first one's file.
    dist.broadcast_object_list(contents := [file.getvalue()], 0)
    return torch.load(io.BytesIO(contents[0]), weights_only=False)


def one_head_erased(cache, model, ids):
    cache.layers[0].values[:, -1].zero_()
    return cache


def heads_reversed(cache, model, ids):
    cache.layers[1].keys = cache.layers[1].keys.flip(1)
    return cache


def rebuilt(cache, model, ids):
    return transformers.DynamicCache([(layer.keys, layer.values) for layer in cache.layers])


def rolled_back(cache, model, ids):
    earlier = [(layer.keys, layer.values) for layer in cache.layers]
    model(ids[:, :2], past_key_values=cache)
    for layer, (keys, values) in zip(cache.layers, earlier, strict=True):
        layer.keys, layer.values = keys, values
    return cache


def extended_by_hand(cache, model, ids):
    for index, layer in enumerate(cache.layers):
        extra = torch.linspace(-1, 1, layer.keys[:, :, :1].numel(), device=ids.device).view_as(layer.keys[:, :, :1])
        cache.update(extra, -extra, index)
    return cache


def copied_and_cropped(cache, model, ids):
    cache = copy.deepcopy(cache)
    cache.crop(-2)
    cache.reorder_cache(torch.arange(len(ids)).flip(0))
    assert cache.get_seq_length() == cache.layers[0].keys.shape[2] == ids.shape[1] - 2
    return cache


def stored_heads(cache):
    return {each.shape[1] for each in vars(cache.layers[0]).values() if torch.is_tensor(each) and each.ndim == 4}


@torch.no_grad()
def matches_dense(family, heads, key_value_heads):
    mesh, device = seeded_mesh()
    dense = tiny_model(family, num_attention_heads=heads, num_key_value_heads=key_value_heads).eval()
    models, ids = (tpembed.parallelize(copy.deepcopy(dense), mesh), dense.to(device)), batch(device)["input_ids"]
    static = partial(transformers.StaticCache, dense.config, max_cache_len=20)
    uses = (saved_and_loaded, one_head_erased, heads_reversed, rebuilt, rolled_back, extended_by_hand)
    cases = [(use, transformers.DynamicCache) for use in (*uses, copied_and_cropped)]
    for use, kind in (*cases, (one_head_erased, static), (saved_and_loaded, static)):
        results = []
        for model in models:
            cache = use(model(ids, past_key_values=kind()).past_key_values, model, ids)
            logits = model(ids[:, :3], past_key_values=cache).logits
            if use is copied_and_cropped and model is not dense:
                assert max(stored_heads(cache)) < key_value_heads
            results.append((logits, [(each.keys + 0, each.values + 0) for each in cache.layers]))
        close(*results, msg=lambda message, use=use: f"{use.__name__}: {message}")


@pytest.mark.parametrize(("ranks", "shape"), [(2, ("qwen3", 6, 3)), (4, ("llama", 4, 2))], ids=str)
def test_a_cache_shows_all_heads(ranks, shape):
    run_ranks(matches_dense, ranks, args=shape)


@torch.no_grad()
def reads_on_one_rank():
    mesh, device = seeded_mesh()
    model, ids = tpembed.parallelize(tiny_model().eval(), mesh), batch(device)["input_ids"]
    cache = model.generate(ids, max_new_tokens=2, return_dict_in_generate=True).past_key_values
    if dist.get_rank() == 0:
        assert cache.layers[0].keys.shape[1] == model.config.num_key_value_heads
        with pytest.raises(TimeoutError, match=r"a cache's keys and values.*call it on all of them"):
            cache.layers[0].keys.norm()
    dist.barrier()
    model(ids[:, :1], past_key_values=cache)


def test_one_rank_can_read_the_shape_but_not_the_values():
    run_ranks(reads_on_one_rank, 2)
