"""What a parallelized model carries, what a step sends, and that replicated gradients end up equal by every route."""

import copy
import gc
import weakref
from collections import Counter
from importlib import import_module

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode

import tpembed
from support import assert_equal_across_ranks, seeded_mesh, whole
from support.tiny_models import batch, randomised, tiny_model
from support.training_oracle import assert_trains_alike
from tpembed._process_hook import ProcessHook
from tpembed.models.families import FAMILIES
from tpembed.testing import run_ranks

pytestmark = pytest.mark.ranks


def build(family, layers, mesh, lora=False, **changes):
    model = tiny_model(family, num_hidden_layers=layers, use_cache=False, **changes)
    if lora:
        peft = pytest.importorskip("peft")
        model = randomised(peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", lora_dropout=lora)))
    return tpembed.parallelize(model, mesh)


def hooks_and_patches(family, layers, options):
    mesh, device = seeded_mesh()
    model = build(family, layers, mesh, **options)
    model(**batch(device)).loss.backward()
    hooks = patches = 0
    for module in model.modules():
        hooks += sum(len(value) for name, value in vars(module).items() if name.endswith("_hooks"))
        patches += sum(callable(value) and hasattr(type(module), name) for name, value in vars(module).items())
    hooks += sum(len(each._backward_hooks or each._post_accumulate_grad_hooks or ()) for each in model.parameters())
    return hooks, patches


def counts_for_both_depths(family, options):
    return [hooks_and_patches(family, layers, options) for layers in (1, 4)]


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {}), ("qwen3", {"attention_dropout": 0.1, "lora": 0.1}), ("phi3", {}), ("olmo2", {}), ("gpt2", {})],
    ids=str,
)
def test_hooks_and_patched_methods_do_not_grow_with_depth(family, options):
    shallow, deep = run_ranks(counts_for_both_depths, 2, args=[family, options])[0]
    assert shallow == deep and deep[0] <= 7 and deep[1] <= 27


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if "c10d" in operator.namespace:
            self.counts[operator.__name__.strip("_").partition("_")[0]] += 1
        return operator(*args, **(kwargs or {}))


def collectives_in_a_step(family, options):
    mesh, device = seeded_mesh()
    model, inputs = build(family, 3, mesh, **options), batch(device)
    # The first four calls also compare the ranks' batches and weights.
    for _ in range(4):
        model(**inputs).loss.backward()
    with Collectives() as seen:
        model(**inputs).loss.backward()
    return dict(seen.counts)


# Attention and the MLP all-reduce once each way, the embedding forward and the head backward. The loss gathers once.
EVEN = {"allreduce": 3 * 4 + 2, "allgather": 1, "broadcast": 1}


@pytest.mark.parametrize(
    ("family", "options", "expected"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}, EVEN),
        ("qwen3", {}, EVEN),
        # Only the rows of the key and value projections move, there and back.
        ("qwen2", {"num_key_value_heads": 1}, {**EVEN, "alltoall": 3 * 2 * 2}),
        # Both of its joined matrices.
        ("phi3", {}, {**EVEN, "alltoall": 3 * 2 * 2}),
        ("olmo2", {}, {**EVEN, "allreduce": EVEN["allreduce"] + 3 * 2 * 2}),
        ("gpt2", {}, {**EVEN, "alltoall": 3 * 2}),
    ],
    ids=str,
)
def test_collectives_in_a_step(family, options, expected):
    assert run_ranks(collectives_in_a_step, 2, args=[family, options]) == [expected] * 2


def process_hooks():
    gc.collect()
    modules = (torch.nn.modules.module, import_module("torch.optim.optimizer"))
    return sum(
        len(hooks)
        for each in modules
        for name, hooks in vars(each).items()
        if name.startswith("_global_") and isinstance(hooks, dict)
    )


def hooks_end_with_their_models():
    from tpembed.integrations.accelerate import Accelerator

    assert process_hooks() == 0
    mesh, device = seeded_mesh(tp=2)
    model = tpembed.parallelize(tiny_model(num_hidden_layers=1), mesh)
    duplicate = copy.deepcopy(model)
    # A cycle through autograd's graph would never be collected.
    model.last_output = model(**batch(device)).loss * 2
    kept, norm = model.get_input_embeddings(), weakref.ref(model.model.norm)
    del model
    assert process_hooks() == 4 and norm() is None
    del duplicate, kept
    assert process_hooks() == 0

    model = nn.Linear(2, 2)
    stale = torch.optim.SGD(model.parameters())
    Accelerator(mesh=tpembed.init_mesh(tp=1)).prepare(model)
    assert process_hooks() == 1
    del model, stale
    assert process_hooks() == 0


@pytest.mark.slow
def test_the_process_keeps_no_hook_once_the_models_are_gone(monkeypatch):
    pytest.importorskip("accelerate")
    # New processes, since the shared ones may hold other tests' models in their compilers' caches.
    monkeypatch.setattr("tpembed.testing._pools", pools := {})
    run_ranks(hooks_end_with_their_models, 2)
    pools.popitem()[1].close()


def plain(model, inputs):
    model(**inputs).loss.backward()


def through_the_parts(model, inputs):
    model.lm_head(model.model.forward(inputs["input_ids"])[0], inputs["labels"]).backward()


def through_a_copy_of_the_decoder(model, inputs):
    decoder = copy.deepcopy(model.model)
    decoder(inputs["input_ids"])[0].sum().backward()
    return [each.grad for each in decoder.parameters()]


def with_reentrant_checkpoints(model, inputs):
    model.gradient_checkpointing_enable({"use_reentrant": True})
    plain(model, inputs)


def by_autograd_grad(model, inputs):
    return torch.autograd.grad(model(**inputs).loss, list(model.parameters()))


def stepping_in_the_backward_pass(model, inputs):
    seen = []
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda parameter: seen.append(parameter.grad.clone()))
    through_the_parts(model, inputs)
    return seen


def after_a_failed_pass(model, inputs):
    with model.model.norm.weight.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        plain(model, inputs)
    plain(model, inputs)


def with_only_the_last_norm_trained(model, inputs):
    model.requires_grad_(False).model.norm.requires_grad_(True)
    model.model(inputs["input_ids"])[0].sum().backward()


def compiled_whole(model, inputs):
    torch.compiler.reset()
    plain(torch.compile(model, fullgraph=True, backend="aot_eager"), inputs)


class Jitter(nn.Module):
    """Gives each rank a slightly different gradient, as a nondeterministic kernel does."""

    def __init__(self):
        super().__init__()
        self.factor = 1 + 0.01 * dist.get_rank()

    def forward(self, x):
        return x.detach() + (x - x.detach()) * self.factor


def gradients_end_up_equal(route):
    mesh, device = seeded_mesh()
    model = build("qwen3", 1, mesh, attention_bias=True, mlp_bias=True)
    jitter = Jitter()
    model.model.norm.register_forward_hook(lambda _, __, output: jitter(output))
    found = route(model, batch(device)) or [each.grad for each in model.parameters() if each.requires_grad]
    for gradient in found:
        assert_equal_across_ranks(whole(gradient))


@pytest.mark.parametrize(
    "route",
    [
        plain,
        through_the_parts,
        through_a_copy_of_the_decoder,
        with_reentrant_checkpoints,
        by_autograd_grad,
        stepping_in_the_backward_pass,
        after_a_failed_pass,
        with_only_the_last_norm_trained,
        compiled_whole,
    ],
)
def test_replicated_gradients_end_up_equal(route):
    run_ranks(gradients_end_up_equal, 2, args=[route])


def keeping_only_the_decoder():
    mesh, device = seeded_mesh()
    decoder = build("llama", 1, mesh).model
    gc.collect()
    Jitter()(decoder(batch(device)["input_ids"])[0]).sum().backward()
    assert_equal_across_ranks(decoder.norm.weight.grad)


def test_a_decoder_that_outlives_its_model():
    run_ranks(keeping_only_the_decoder, 2)


def in_several_buckets():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tpembed.distributed._ranks._BUCKET_BYTES", 300)
        gradients_end_up_equal(plain)


def test_gradients_that_fill_several_buckets():
    run_ranks(in_several_buckets, 2)


def a_new_family():
    mesh, device = seeded_mesh()
    dense = tiny_model("cwm", hidden_size=48, num_attention_heads=3, num_key_value_heads=3, sliding_window=3)
    assert "cwm" not in FAMILIES
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(FAMILIES, "cwm", FAMILIES["qwen2"])
        model = tpembed.parallelize(copy.deepcopy(dense), mesh)
    assert "stays replicated" not in tpembed.summary(model) and "Decoder layers: fused\n" in tpembed.summary(model)
    assert_trains_alike(model, dense.to(device), mesh, steps=1)


def test_a_new_family_is_one_entry():
    run_ranks(a_new_family, 2)


def test_a_hook_whose_holder_goes_during_a_step_is_removed_afterwards():
    before, holders = process_hooks(), []
    for hook in (lambda *_: holders.clear(), lambda *_: None):
        holders.append(ProcessHook.hold(register_optimizer_step_pre_hook, hook))
    assert process_hooks() == before + 2
    torch.optim.SGD(nn.Linear(1, 1).parameters()).step()
    assert process_hooks() == before
