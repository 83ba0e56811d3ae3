"""Hooks, wrappers and trainable inputs inside sharded attention and MLPs, against single-process transformers."""

import copy
from contextlib import ExitStack
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tpembed
from support import seeded_mesh
from support.tiny_models import batch, tiny_model, transformers
from support.training_oracle import gradients
from tpembed.distributed._collectives import GatherColumns
from tpembed.testing import run_ranks

pytestmark = pytest.mark.ranks
close = partial(torch.testing.assert_close, rtol=1e-4, atol=2e-5)


def pair(mesh, family="qwen3", heads=4, key_value_heads=2):
    dense = tiny_model(family, num_hidden_layers=1, num_attention_heads=heads, num_key_value_heads=key_value_heads)
    return tpembed.parallelize(copy.deepcopy(dense), mesh), dense.to(mesh.device_type)


def gathers(run):
    with mock.patch.object(GatherColumns, "apply", wraps=GatherColumns.apply) as gather:
        run()
    return gather.call_count


class Case:
    """One model's run. A scenario changes the model or the inputs, and may add to `seen`, which joins the loss."""

    def __init__(self, model, inputs, stack):
        self.model, self.inputs, self.undo, self.seen = model, dict(inputs), stack.enter_context, []
        self.attention, self.mlp = model.model.layers[0].self_attn, model.model.layers[0].mlp

    def learned(self, *shape):
        self.model.learned = nn.Parameter(torch.randn(shape).to(self.model.device))
        return self.model.learned

    def record(self, module, args, output):
        self.seen += [each for each in (*args, output) if torch.is_tensor(each)]


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.extra = nn.Sequential(nn.Linear(base.in_features, 2), nn.Linear(2, base.out_features))
        self.extra.to(base.weight.device)

    def forward(self, x):
        return self.base(x) + self.extra(x)


def learned_mask(case):
    case.inputs["attention_mask"] = case.learned(4, 1, 12, 12)


def mask_for_each_head(case):
    case.inputs["attention_mask"] = case.learned(4, case.model.config.num_attention_heads, 12, 12).detach()


def learned_rope(case):
    scale = case.learned(8)
    case.model.model.rotary_emb.register_forward_hook(lambda _, __, output: tuple(each * scale for each in output))


def prefix(case):
    case.inputs["past_key_values"] = cache = transformers.DynamicCache()
    cache.update(*case.learned(2, 4, case.model.config.num_key_value_heads, 3, 8), 0)


def hooks_on_every_part(case):
    for module in (*case.attention.children(), case.mlp.up_proj, case.mlp.down_proj):
        module.register_forward_hook(case.record)


def hook_on_all_modules(case):
    parts = (case.attention.o_proj, case.mlp.down_proj)
    case.undo(
        register_module_forward_hook(lambda module, *rest: case.record(module, *rest) if module in parts else None)
    )


def gated_heads(case):
    gate = case.learned(case.attention.o_proj.in_features)
    case.attention.o_proj.register_forward_pre_hook(lambda _, args: args[0] * gate)


def backward_hook(case):
    case.attention.o_proj.register_full_backward_hook(lambda _, grads, __: (grads[0].flip(-1),))


def maps_by_hook(case):
    case.model.set_attn_implementation("eager")
    case.attention.register_forward_hook(lambda _, __, output: case.seen.append(output[1]))


def maps_by_argument(case):
    case.model.set_attn_implementation("eager")
    case.inputs["output_attentions"] = True
    case.model.register_forward_hook(lambda _, __, output: case.seen.extend(output.attentions))


def own_attention_function(case):
    gate, stock = case.learned(), transformers.AttentionInterface()["sdpa"]
    transformers.AttentionInterface.register("gated", lambda module, q, *a, **k: stock(module, q * gate, *a, **k))
    case.model.config._attn_implementation = "gated"


def wrapped(case):
    case.attention.o_proj, case.mlp.down_proj = LowRank(case.attention.o_proj), LowRank(case.mlp.down_proj)


def replaced(case):
    case.attention.q_norm = nn.RMSNorm(8, device=case.model.device)
    case.attention.v_proj, case.mlp.up_proj = LowRank(case.attention.v_proj), LowRank(case.mlp.up_proj)


def other_activation(case):
    setattr(case.mlp, "activation_fn" if case.model.config.model_type == "phi3" else "act_fn", nn.ReLU())


def hook_on_the_activation(case):
    case.mlp.act_fn.register_forward_hook(case.record)


def own_mlp_forward(case):
    mlp, gate = case.mlp, case.learned(50)
    mlp.forward = lambda x: mlp.down_proj(mlp.act_fn(mlp.gate_proj(x)) * mlp.up_proj(x) * gate)


def pruned(case):
    for module in (case.mlp.up_proj, case.attention.o_proj):
        prune.l1_unstructured(module, "weight", 0.5)


def hook_gone_before_recomputation(case):
    case.model.gradient_checkpointing_enable({"use_reentrant": False})
    handles = [each.register_forward_hook(lambda *_: None) for each in (case.attention.o_proj, case.mlp.down_proj)]
    case.model.register_forward_hook(lambda *_: [each.remove() for each in handles] and None)


def cache_filled(hooked_first):
    def scenario(case):
        def hook():
            return case.attention.o_proj.register_forward_hook(lambda *_: None)

        with hook() if hooked_first else ExitStack():
            case.inputs["past_key_values"] = case.model(case.inputs["input_ids"], use_cache=True).past_key_values
        if not hooked_first:
            hook()

    return scenario


def parts_called_from_outside(case):
    """In a hook, which gradient checkpointing runs again in the backward pass."""

    def probe(layer, args):
        attention, x = layer.self_attn, args[0]
        for name, projection in attention.named_children():
            if name.endswith("proj") and name != "o_proj":
                case.seen.append(projection(x))
        width = attention.config.num_key_value_heads * attention.num_key_value_groups * attention.head_dim
        heads = case.seen[-1].sin().repeat(1, 1, 8)[..., :width]
        if hasattr(attention, "q_norm"):
            heads = attention.q_norm(heads.unflatten(-1, (-1, len(attention.q_norm.weight)))).flatten(2)
        features = layer.mlp.up_proj(x) if hasattr(attention, "q_proj") else x.repeat(1, 1, 2)[..., :50]
        return x + attention.o_proj(heads) + layer.mlp.down_proj(features.softmax(-1))

    case.model.gradient_checkpointing_enable({"use_reentrant": False})
    case.model.model.layers[0].register_forward_pre_hook(probe)


def rebuilt_around_the_projections(case):
    stock = type(case.model.model.layers[0]).__init__.__globals__["Qwen3Attention"](case.attention.config, 0)
    for name, child in case.attention.named_children():
        setattr(stock, name, child)
    case.model.model.layers[0].self_attn = stock


def cache_read_and_continued(case):
    case.inputs["past_key_values"] = cache = case.model(case.inputs["input_ids"], use_cache=True).past_key_values
    case.seen += [cache.layers[0].keys, cache.layers[0].values.mean(1)]


FOR_ANY_HEADS = [learned_mask, prefix, gated_heads, maps_by_argument, cache_filled(True), cache_filled(False)]
FOR_ANY_HEADS += [parts_called_from_outside, cache_read_and_continued]
FOR_ANY_FAMILY = [*FOR_ANY_HEADS, mask_for_each_head, wrapped, other_activation]
ALL = [
    *FOR_ANY_FAMILY,
    *(learned_rope, hooks_on_every_part, hook_on_all_modules, backward_hook, maps_by_hook, own_attention_function),
    *(replaced, hook_on_the_activation, own_mlp_forward, pruned, hook_gone_before_recomputation),
    rebuilt_around_the_projections,
]


def assert_same(models, scenario):
    inputs, results = batch(models[1].device), []
    for model in models:
        torch.manual_seed(1)
        with ExitStack() as stack:
            scenario(case := Case(model, inputs, stack))
            loss = model(**case.inputs).loss + sum(each.square().mean() for each in case.seen)
        loss.backward()
        results.append((loss, case.seen, gradients(model)))
    close(*results, msg=lambda message: f"{scenario.__name__}: {message}")


def matches_dense(shape):
    mesh, _ = seeded_mesh()
    for scenario in FOR_ANY_FAMILY if shape else ALL:
        assert_same(pair(mesh, *shape), scenario)


@pytest.mark.parametrize(
    ("ranks", "shape"),
    [(2, ()), (2, ("phi3", 6, 3)), (2, ("olmo2", 3, 1)), pytest.param(4, ("llama", 2, 2), marks=pytest.mark.slow)],
    ids=str,
)
def test_what_could_tell_gets_the_dense_result(ranks, shape):
    run_ranks(matches_dense, ranks, args=[shape])


def compiled_on_both_ways(backend):
    mesh, _ = seeded_mesh()
    models = model, _ = pair(mesh)
    for each in models:
        each.config.use_cache = False
    model.model.layers[0].compile(fullgraph=True, backend=backend)
    torch.compiler.reset()
    for scenario in (mask_for_each_head, lambda case: None):
        assert_same(models, scenario)
    torch.compiler.reset()
    assert_same(models, gated_heads)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "eager"])
def test_a_layer_compiles_whole_on_both_ways(backend):
    run_ranks(compiled_on_both_ways, 2, args=[backend])


def returns_to_the_sharded_way():
    mesh, device = seeded_mesh()
    models = model, _ = pair(mesh, "phi3", 6, 3)
    layer, inputs = model.model.layers[0], batch(device)

    def step(**options):
        model(**inputs, **options)

    with layer.self_attn.o_proj.register_forward_hook(lambda *_: None):
        assert gathers(step) == 1
        assert "self_attn takes the slower, gathered way, because o_proj has a hook" in tpembed.summary(model)
    assert_same(models, lambda case: None)
    step(output_hidden_states=True)
    tpembed.check_ranks(model, mesh)
    for module in (layer.self_attn, layer.mlp, model):
        fully_shard(module, mesh=mesh["dp_shard"])
    layer.self_attn.register_forward_hook(lambda *_: None)
    assert gathers(step) == 0 and "gathered" not in tpembed.summary(model)
    model, _ = pair(mesh)
    model.set_attn_implementation("eager")
    step(output_attentions=True)
    tpembed.check_ranks(model, mesh)
    fully_shard(model.model.layers[0].self_attn, mesh=mesh["dp_shard"])
    assert gathers(step) == 0
    model, _ = pair(mesh)
    with FlopCounterMode(display=False):
        assert gathers(step) == 0


def test_only_what_could_tell_costs_the_sharded_way():
    run_ranks(returns_to_the_sharded_way, 2)


def generates_with_a_hook():
    mesh, device = seeded_mesh()
    models = [each.eval() for each in pair(mesh, "qwen2", 6, 3)]
    prompt = {"input_ids": batch(device)["input_ids"], "max_new_tokens": 3, "disable_compile": True}
    prompt |= {"return_dict_in_generate": True, "output_logits": True}
    for model in models:
        model.model.layers[0].self_attn.v_proj.register_forward_hook(lambda _, __, output: output.flip(-1))
    for options in ({}, {"cache_implementation": "static", "prefill_chunk_size": 5}):
        close(*(each.generate(**prompt, **options).logits for each in models))


def test_generates_with_a_hook():
    run_ranks(generates_with_a_hook, 2)


def lora_with_hooks():
    import peft

    from tpembed.integrations.peft import get_peft_model

    mesh, device = seeded_mesh()
    options = {"target_modules": "all-linear", "modules_to_save": ["q_norm"], "init_lora_weights": False}
    model, dense = pair(mesh, "qwen3", 3, 1)
    adapted = get_peft_model(model, peft.LoraConfig(**options))
    peft.get_peft_model(dense, peft.LoraConfig(**options))
    dense.load_state_dict({name: each for name, each in model.named_parameters() if each.requires_grad}, strict=False)
    assert gathers(lambda: adapted(**batch(device))) == 0
    assert_same((model, dense), parts_called_from_outside)
    for each in (model, dense):
        each.gradient_checkpointing_disable()
    assert_same((model, dense), hooks_on_every_part)


def test_lora_with_hooks():
    pytest.importorskip("peft")
    run_ranks(lora_with_hooks, 2)


def marked_for_a_sum():
    mesh, device = seeded_mesh()
    model, _ = pair(mesh)
    model.model.layers[0].self_attn.q_norm = tpembed.sum_gradients_over_tp(nn.RMSNorm(8, device=device), mesh)
    with pytest.raises(ValueError, match="q_norm gets its whole gradient"):
        model(**batch(device))


def test_a_gradient_is_not_summed_twice():
    run_ranks(marked_for_a_sum, 2)


def sequence_parallel_mlp():
    mesh, device = seeded_mesh()
    dense, x, seen = tiny_model().model.layers[0].mlp.to(device), torch.randn(4, 32, device=device), []
    mlp = tpembed.SwiGLUMLP.from_module(dense, sequence_parallel=True, mesh=mesh)
    for each, tokens in ((mlp, x.chunk(2)[dist.get_rank()]), (dense, x)):
        each.up_proj.register_forward_hook(lambda _, __, output: seen.append(output))
        (each(tokens).sin().sum() + seen[-1].square().sum()).backward()
    close((seen[0], gradients(mlp)), (seen[1], gradients(dense)))


def test_a_hook_in_a_sequence_parallel_mlp():
    run_ranks(sequence_parallel_mlp, 2)


def logs_on_one_rank():
    mesh, device = seeded_mesh()
    models = model, _ = pair(mesh)
    inputs, seen, handles = batch(device), ([], []), []
    for each, outputs in zip(models, seen, strict=True) if dist.get_rank() == 0 else ():
        for part in (each.model.layers[0].self_attn.q_proj, each.model.layers[0].mlp.up_proj):
            handles.append(part.register_forward_hook(lambda _, __, y, outputs=outputs: outputs.append(y)))
    for _ in range(5):
        assert_same(models, lambda case: None)
    close(*seen)
    for handle in handles:
        handle.remove()
    assert gathers(lambda: model(**inputs)) == 0


def test_a_hook_on_one_rank_makes_all_gather():
    run_ranks(logs_on_one_rank, 2)


def hooked_on_one_rank_between_checks():
    mesh, device = seeded_mesh()
    mlp, x = tpembed.SwiGLUMLP(4, 6, mesh=mesh), torch.ones(2, 4, device=device)
    expected = [mlp(x) for _ in range(4)][-1]
    if dist.get_rank() == 0:
        hook = mlp.up_proj.register_forward_hook(lambda *_: None)
        with hook, pytest.raises(TimeoutError, match=r"hook or a module in a SwiGLUMLP.*do that on every rank"):
            mlp(x)
    close(mlp(x), expected)


def test_a_hook_on_one_rank_between_checks_raises_before_any_collective():
    run_ranks(hooked_on_one_rank_between_checks, 2)


def calls_a_projection_on_one_rank():
    mesh, device = seeded_mesh()
    mlp, x = tpembed.SwiGLUMLP(4, 6, mesh=mesh), torch.ones(2, 4, device=device)
    expected = mlp(x)
    if dist.get_rank() == 0:
        with pytest.raises(TimeoutError, match=r"calling a projection by itself.*call it on all of them"):
            mlp.up_proj(x)
    close(mlp(x), expected)


def test_a_projection_called_on_one_rank_raises():
    run_ranks(calls_a_projection_on_one_rank, 2)


class CheckpointedHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.num_heads, self.head_dim, self.reentrant = 4, 4, False
        self.qkv, self.out = nn.Linear(8, 48), nn.Linear(16, 8)

    def heads(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.num_heads, self.head_dim)).permute(2, 0, 3, 1, 4)
        return nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)

    def forward(self, x):
        return self.out(checkpoint(self.heads, x, use_reentrant=self.reentrant) if self.training else self.heads(x))


def checkpoints_within_a_block():
    mesh, device = seeded_mesh()
    for reentrant in (False, True):
        dense = nn.Sequential(nn.Embedding(10, 8), CheckpointedHeads()).to(device)
        ids, x = torch.arange(10, device=device).view(2, 5), torch.randn(2, 5, 8, device=device)
        model = tpembed.parallelize(copy.deepcopy(dense), mesh, attention=["1"])
        for each in (model, dense):
            each[1].reentrant = reentrant
            assert gathers(lambda each=each, ids=ids: each(ids).sin().sum().backward()) == 0
        close((gradients(model), model[1].heads(x)), (gradients(dense), dense[1].heads(x)))


def test_a_blocks_own_checkpoint_stays_on_the_sharded_way():
    run_ranks(checkpoints_within_a_block, 2)
