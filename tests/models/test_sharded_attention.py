"""Attention at TP sizes that do not divide its heads, against unmodified single-process transformers."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    apply_activation_checkpointing,
    checkpoint_wrapper,
)
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import tpembed
from support import assert_equal_across_ranks, assert_same_gradients, seeded_mesh
from support.tiny_models import VOCAB, batch, tiny_model, transformers
from support.training_oracle import assert_trains_alike, gradients
from tpembed.testing import run_ranks

pytestmark = pytest.mark.ranks
close = torch.testing.assert_close


def uneven(family, heads, key_value_heads, **changes):
    layers = {"num_hidden_layers": 1} | ({"layer_types": ["sliding_attention"]} if family == "gemma3_text" else {})
    sizes = {"num_attention_heads": heads, "num_key_value_heads": key_value_heads, "hidden_size": 8 * heads}
    return tiny_model(family, **{"attention_bias": True, **layers, **sizes, **changes})


def pair(mesh, *args, **changes):
    dense = uneven(*args, **changes)
    return tpembed.parallelize(copy.deepcopy(dense), mesh), dense.to(mesh.device_type)


def assert_same_step(model, dense):
    inputs = batch(dense.device)
    losses = model(**inputs).loss, dense(**inputs).loss
    close(*losses)
    torch.autograd.backward(losses)
    ours = {name.replace("._checkpoint_wrapped_module", ""): value for name, value in gradients(model).items()}
    close(ours, gradients(dense), rtol=1e-4, atol=1e-5)


def matches_dense(cases):
    mesh, _ = seeded_mesh()
    for case in cases:
        model, dense = pair(mesh, *case)
        for name, weight in model.model.layers[0].self_attn.named_parameters():
            if name.endswith("proj.weight"):
                assert weight.to_local().numel() < 1.2 * weight.numel() / mesh.size(), (case, name)
        for each in (model, dense):
            each.set_attn_implementation("eager" if case[1] % 2 or case[0] == "gemma2" else "sdpa")
        assert_same_step(model, dense)


@pytest.mark.parametrize(
    ("ranks", "cases"),
    [
        # As SmolLM2; one key-value head for all; a joined matrix with and without groups; norms over all heads.
        (2, [("llama", 9, 3), ("gemma3_text", 3, 1), ("phi3", 6, 3), ("phi3", 4, 4), ("olmo2", 3, 3), ("olmo2", 2, 1)]),
        (3, [("qwen3", 8, 2), ("granite", 4, 4), ("phi3", 4, 2), ("olmo2", 4, 2), ("gemma2", 4, 2)]),
        # As Qwen2.5-7B on twice the ranks; then more ranks than heads.
        (4, [("qwen2", 14, 2), ("qwen3", 2, 1), ("phi3", 3, 3), ("olmo2", 2, 2), ("mistral", 6, 6)]),
    ],
    ids=["2", "3", "4"],
)
def test_loss_and_gradients(ranks, cases):
    run_ranks(matches_dense, ranks, args=[cases])


def trains_with_replicas():
    mesh, _ = seeded_mesh(tp=2, dp_shard=2)
    model, dense = pair(mesh, "olmo2", 3, 1)
    assert_trains_alike(tpembed.data_parallel(model, mesh), dense, mesh, steps=2)


def test_trains_under_fsdp():
    run_ranks(trains_with_replicas, 4)


def resumes(folder, family, saves):
    """The weights after two steps, the first of which comes from the checkpoint unless this run `saves` it."""
    mesh, device = seeded_mesh()
    model, dense = pair(mesh, family, 6, 3)
    optimizer = torch.optim.AdamW(tpembed.param_groups(model), lr=0.01, eps=1e-3)
    for step, inputs in enumerate([batch(device), batch(device)]):
        if step == 1 and saves:
            tpembed.checkpoint.save(folder / "run", model, optimizer)
        elif step == 1:
            tpembed.checkpoint.load(folder / "run", model, optimizer)
        if saves or step == 1:
            model(**inputs).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    tpembed.checkpoint.export_hf(folder / "export", model)
    state = tpembed.full_state_dict(model)
    close(type(dense).from_pretrained(folder / "export").state_dict(), state, rtol=0, atol=0)
    close(tpembed.full_state_dict(tpembed.from_pretrained(folder / "export", mesh)), state, rtol=0, atol=0)
    return state


@pytest.mark.parametrize("family", ["phi3", "olmo2"])
def test_resumes_at_another_size_and_exports(family, tmp_path):
    expected = run_ranks(resumes, 2, args=[tmp_path, family, True])[0]
    close(run_ranks(resumes, 4, args=[tmp_path, family, False])[0], expected, rtol=1e-4, atol=1e-5)


def generates(family):
    mesh, device = seeded_mesh()
    windows = {"sliding_window": 4, "layer_types": ["full_attention", "sliding_attention", "full_attention"]}
    changes = {"num_hidden_layers": 3, **(windows if family == "gemma3_text" else {})}
    model, dense = (each.eval() for each in pair(mesh, family, 6, 3, **changes))
    for layer in dense.model.layers if device == "cuda" else ():
        # The oracle must not race with its own offloading.
        layer.register_forward_pre_hook(lambda *_: torch.cuda.synchronize())
    prompt = {"input_ids": torch.randint(4, VOCAB, (2, 5), device=device), "max_new_tokens": 5, "min_new_tokens": 5}
    prompt |= {"return_dict_in_generate": True, "output_logits": True, "disable_compile": True}
    caches = ["dynamic", "static"] + ["offloaded", "offloaded_static"] * (device == "cuda")
    for options in (
        *(lambda name=name: {"cache_implementation": name} for name in caches),
        lambda: {"cache_implementation": "static", "prefill_chunk_size": 2},
        lambda: {"past_key_values": transformers.StaticCache(dense.config, 16)},
        lambda: {"past_key_values": transformers.DynamicCache(config=dense.config), "num_beams": 2},
        lambda: {"use_cache": False},
    ):
        ours, theirs = (each.generate(**prompt, **options()) for each in (model, dense))
        assert torch.equal(ours.sequences, theirs.sequences), options()
        close(ours.logits, theirs.logits, rtol=1e-4, atol=1e-4)
    batching = {"num_blocks": 8, "max_batch_tokens": 32, "use_cuda_graph": False}
    paged = {"max_new_tokens": 4, "eos_token_id": -1, "cache_implementation": "paged"}
    ours, theirs = (
        each.generate(
            prompt["input_ids"], **paged, continuous_batching_config=transformers.ContinuousBatchingConfig(**batching)
        )
        for each in (model, dense)
    )
    assert torch.equal(ours, theirs) and ours.shape[-1] == 9


@pytest.mark.parametrize(
    ("ranks", "family"), [(2, "llama"), (2, "phi3"), pytest.param(4, "gemma3_text", marks=pytest.mark.slow)]
)
def test_generates_with_every_cache(ranks, family):
    run_ranks(generates, ranks, args=[family])


def reimplemented(attention):
    stock_forward = transformers.models.qwen3.modeling_qwen3.Qwen3Attention.forward
    attention.forward = lambda *args, **kwargs: stock_forward(attention, *args, **kwargs)


def wrapped_with_a_skip(attention):
    inner = attention.forward

    def forward(hidden_states, **kwargs):
        output, weights = inner(hidden_states * attention.gain, **kwargs)
        return output + 0.5 * hidden_states, weights

    attention.forward = forward


def forward_recomputed(attention):
    inner = attention.forward
    attention.forward = lambda hidden_states, **kwargs: checkpoint(
        partial(inner, **kwargs), hidden_states, use_reentrant=True
    )


def scaled_by_hooks(attention):
    attention.k_proj.register_forward_pre_hook(lambda _, args: args[0] * attention.gain)
    attention.o_proj.register_forward_hook(lambda _, __, output: output.sin())


def norm_parametrized(attention):
    parametrize.register_parametrization(attention.q_norm, "weight", nn.Tanh())


def parts_recomputed(attention):
    def reentrant(module):
        return checkpoint_wrapper(module, CheckpointImpl.REENTRANT)

    if isinstance(attention.q_proj, tpembed.ColumnParallelLinear):
        apply_activation_checkpointing(attention, reentrant, lambda module: module in list(attention.children()))


def changed_after_sharding(change):
    mesh, _ = seeded_mesh()
    model, dense = pair(mesh, "qwen3", 3, 1, use_cache=False)
    for each in (model, dense):
        attention = each.model.layers[0].self_attn
        attention.gain = nn.Parameter(torch.linspace(1, 2, 24, device=dense.device))
        change(attention)
    assert_same_step(model, dense)


@pytest.mark.parametrize(
    "change",
    [reimplemented, wrapped_with_a_skip, forward_recomputed, scaled_by_hooks, norm_parametrized, parts_recomputed],
)
def test_attention_that_is_changed_after_sharding(change):
    run_ranks(changed_after_sharding, 2, args=[change])


def parts_called_alone():
    mesh, device = seeded_mesh()
    x = torch.randn(5, 24, device=device)
    modules = [each.model.layers[0].self_attn for each in pair(mesh, "qwen3", 3, 1)]
    grads = []
    for attention in modules:
        heads = attention.q_norm(
            checkpoint(attention.q_proj, leaf := x.clone().requires_grad_(), use_reentrant=True).view(5, -1, 8)
        )
        attention.o_proj(heads.flatten(1)).sin().sum().backward()
        grads.append(leaf.grad)
    close(*grads)
    assert_same_gradients(*modules)


def test_parts_that_are_called_alone_sum_their_own_gradients():
    run_ranks(parts_called_alone, 2)


def dropout_with_uneven_heads():
    mesh, device = seeded_mesh()
    model, _ = pair(mesh, "phi3", 3, 1, attention_dropout=0.5, resid_pdrop=0.5)
    inputs = batch(device)
    torch.manual_seed(dist.get_rank())
    assert_equal_across_ranks(model(**inputs, output_hidden_states=True).hidden_states[-1])


def test_ranks_that_draw_for_more_heads_stay_in_step():
    run_ranks(dropout_with_uneven_heads, 2)


def compiled(family):
    mesh, _ = seeded_mesh()
    model, dense = pair(mesh, family, 3, 1, use_cache=False)
    torch.compiler.reset()
    model.model.layers[0].compile(fullgraph=True, backend="inductor" if mesh.device_type == "cuda" else "aot_eager")
    assert_same_step(model, dense)


@pytest.mark.parametrize(
    "family",
    ["qwen3", *(pytest.param(family, marks=pytest.mark.slow) for family in ("olmo2", "phi3"))],
)
def test_a_layer_compiles_whole(family):
    run_ranks(compiled, 2, args=[family])


def left_replicated():
    mesh, device = seeded_mesh()
    dense = uneven("olmo2", 2, 1)
    dense.model.layers[0].self_attn.q_norm = nn.LayerNorm(16, bias=False)
    model = tpembed.parallelize(copy.deepcopy(dense), mesh)
    assert "because q_norm is a LayerNorm, which does not compute an RMSNorm" in tpembed.summary(model)
    assert_same_step(model, dense.to(device))


def test_what_cannot_be_sharded_says_why():
    run_ranks(left_replicated, 2)


def a_norm_as_an_fsdp_group():
    mesh, _ = seeded_mesh()
    model, dense = pair(mesh, "qwen3", 2, 1)
    for module in (model.model.layers[0].self_attn.q_norm, model):
        fully_shard(module, mesh=mesh["dp_shard"])
    assert_same_step(model, dense)


def test_a_norm_that_fsdp_gathers_by_itself():
    run_ranks(a_norm_as_an_fsdp_group, 2)
