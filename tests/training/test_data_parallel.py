"""Everyday habits under `data_parallel`, against one process that runs every replica's batch."""

import contextlib
import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import tpembed
from support import DenseMLP, assert_same_gradients, run_python, seeded_mesh, whole
from tpembed.distributed._layout import local
from tpembed.testing import run_ranks

pytestmark = pytest.mark.ranks
close = torch.testing.assert_close
# The world size, tp and dp_shard.
LAYOUTS = {"replicas": (2, 1, 1), "shards": (2, 1, 2), "hybrid": (4, 1, 2), "replicas of tp": (4, 2, 1)}


def layouts(*names):
    return pytest.mark.parametrize("layout", [LAYOUTS[name] for name in names or LAYOUTS], ids=names or LAYOUTS)


def run(function, layout, *args):
    run_ranks(function, layout[0], args=[layout[1:], *args], timeout=120)


def out_of_memory(*_):
    raise torch.OutOfMemoryError("pretend")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(5, 5)
        self.layers = nn.ModuleList(DenseMLP(5, 12, bias=True) for _ in range(3))
        self.heads = nn.ModuleDict({"a": nn.Linear(5, 3), "b": nn.Linear(5, 3), "wide": nn.Linear(5, 7)})

    def forward(self, x, head="a", layers=(0, 1, 2), fails=None, reentrant=False):
        x = self.stem(x)
        for index in layers:
            if index == 1 and fails == "forward":
                self.layers[1](x[:, :2])
            y = checkpoint(self.layers[index], x, use_reentrant=True) if reentrant else self.layers[index](x)
            if index == 0 and fails == "backward":
                y.register_hook(out_of_memory)
            x = x + y
        return self.heads[head](x).float().square().mean()


class Pair:
    """A data-parallel model, and the dense one that sees the batches of all the replicas."""

    def __init__(self, layout, prepare=tpembed.data_parallel, frozen=False, **options):
        self.mesh, self.device = seeded_mesh(layout[0], dp_shard=layout[1])
        self.replica, self.replicas = tpembed.data_rank(self.mesh)
        self.dense = Net().to(self.device)
        self.dense.layers.requires_grad_(not frozen)
        self.model = copy.deepcopy(self.dense)
        if layout[0] > 1:
            self.model.layers = nn.ModuleList(
                tpembed.SwiGLUMLP.from_module(layer, mesh=self.mesh) for layer in self.model.layers
            )
        prepare(self.model, self.mesh, **options)
        self.tolerance = {"rtol": 0.05, "atol": 5e-3} if options.get("param_dtype") else {}
        self.optimizers = [
            torch.optim.SGD(groups, lr=0.1, weight_decay=0.5, foreach=False)
            for groups in (tpembed.param_groups(self.model), self.dense.parameters())
        ]

    def backward(self, *calls, sync=True, scale=1.0):
        """`calls` are the forward pass's options, by replica."""
        batches, calls = scale * torch.randn(self.replicas, 4, 5, device=self.device), (calls or [{}]) * self.replicas
        with contextlib.nullcontext() if sync else tpembed.no_sync(self.model):
            self.model(batches[self.replica], **calls[self.replica]).backward()
        for batch, options in zip(batches, calls, strict=False):
            (self.dense(batch, **options) / self.replicas).backward()

    def zero_grad(self):
        self.model.zero_grad(), self.dense.zero_grad()

    def check(self):
        assert_same_gradients(self.model, self.dense, **self.tolerance)
        for parameter in self.model.parameters():
            assert parameter.grad is None or parameter.grad.placements == parameter.placements

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()
        weights = {name: whole(parameter) for name, parameter in self.model.named_parameters()}
        close(weights, dict(self.dense.named_parameters()), **self.tolerance)
        self.zero_grad()


def set_to_none(model, optimizer):
    for parameter in model.parameters():
        parameter.grad = None


DISCARDS = [
    lambda model, optimizer: optimizer.zero_grad(),
    lambda model, optimizer: model.zero_grad(),
    set_to_none,
    lambda model, optimizer: optimizer.zero_grad(set_to_none=False),
    lambda model, optimizer: model.zero_grad(set_to_none=False),
    lambda model, optimizer: torch.optim.SGD(optimizer.param_groups, foreach=True).zero_grad(set_to_none=False),
]


def abandons(layout, options):
    pair = Pair(layout, **options)
    for discard in DISCARDS:
        pair.backward(sync=False, scale=float("nan"))
        for model, optimizer in zip((pair.model, pair.dense), pair.optimizers, strict=True):
            discard(model, optimizer)
        pair.backward(sync=False)
        pair.backward()
        pair.check()
        pair.step()


@layouts()
def test_an_abandoned_accumulation_is_gone(layout):
    run(abandons, layout, {})


def test_an_abandoned_accumulation_is_gone_with_one_replica():
    run(abandons, (2, 2, 1), {"param_dtype": torch.bfloat16})


def rolls_back(layout, folder):
    pair = Pair(layout)
    tpembed.checkpoint.save(folder, pair.model, pair.optimizers[0])
    pair.backward(sync=False, scale=float("nan"))
    tpembed.checkpoint.load(folder, pair.model, pair.optimizers[0])
    pair.dense.zero_grad()
    pair.backward()
    pair.check()


def test_loading_a_checkpoint_abandons_an_accumulation(tmp_path):
    run(rolls_back, LAYOUTS["replicas"], tmp_path)


def shard_by_hand(model, mesh):
    fully_shard(model, mesh=mesh["dp_shard"])


def test_an_abandoned_accumulation_is_gone_under_a_plain_fully_shard():
    run(abandons, LAYOUTS["shards"], {"prepare": shard_by_hand})


def abandons_under_accelerate(layout):
    from tpembed.integrations.accelerate import Accelerator

    pair = Pair(layout, prepare=lambda *_: None)
    accelerator = Accelerator(mesh=pair.mesh, gradient_accumulation_steps=2)
    model, _ = accelerator.prepare(pair.model, pair.optimizers[0])
    bad, good = torch.full((4, 5), torch.nan, device=pair.device), torch.randn(2, 4, 5, device=pair.device)
    with accelerator.accumulate(model):
        accelerator.backward(model(bad))
    # The prepared optimizer's own `zero_grad` does nothing in the middle of an accumulation.
    model.zero_grad()
    with accelerator.accumulate(model):
        accelerator.backward(model(good[pair.replica]))
        assert accelerator.sync_gradients
    (pair.dense(good) / 2).backward()
    pair.check()


def test_an_abandoned_accumulation_is_gone_under_accelerate():
    pytest.importorskip("accelerate")
    run(abandons_under_accelerate, LAYOUTS["replicas"])


def ends_inside_no_sync(layout):
    pair = Pair(layout)
    edits = [
        (lambda parameters: None,) * 2,
        (partial(tpembed.clip_grad_norm_, max_norm=0.01), partial(nn.utils.clip_grad_norm_, max_norm=0.01)),
        (partial(nn.utils.clip_grad_norm_, max_norm=0.01),) * 2,
        (partial(nn.utils.clip_grad_value_, clip_value=0.01),) * 2,
    ]
    for ours, stock in edits:
        pair.backward({"head": "a"}, {"head": "b"}, sync=False)
        pair.backward(sync=False)
        close(whole(pair.model.heads.b.weight.grad), pair.dense.heads.b.weight.grad)
        close(pair.model.stem.bias.grad.norm().item(), pair.dense.stem.bias.grad.norm().item())
        norm, expected = ours(pair.model.parameters()), stock(pair.dense.parameters())
        if expected is not None:
            assert expected > 0.01
            close(whole(norm), expected)
        pair.step()


@layouts()
def test_clipping_and_stepping_after_only_no_sync_passes(layout):
    run(ends_inside_no_sync, layout)


def accumulates_alone(layout):
    pair = Pair(layout)
    extra = torch.randn(4, 5, device=pair.device)
    pair.backward()
    # It would hang if either of these communicated.
    if pair.replica == 1:
        with tpembed.no_sync(pair.model):
            pair.model(extra, head="b").backward()
        torch.autograd.grad(pair.model(extra.requires_grad_()), extra)
    (pair.dense(extra, head="b") / 2).backward()
    pair.backward()
    pair.check()


def test_replicas_may_accumulate_different_numbers_of_micro_batches():
    run(accumulates_alone, LAYOUTS["replicas"])


def penalises_weights(layout):
    pair = Pair(layout)
    x = torch.randn(4, 5, device=pair.device)
    for sync in (False, True):
        for model in (pair.model, pair.dense):
            # Computed first, so that its gradients come last.
            penalty = sum(local(parameter).square().sum() for parameter in model.parameters())
            with contextlib.nullcontext() if sync else tpembed.no_sync(model):
                (penalty + model(x)).backward()
    pair.check()


def test_a_penalty_on_the_weights_adds_to_their_gradients():
    run(penalises_weights, LAYOUTS["replicas"])


def calls_only_the_layers(layout):
    pair = Pair(layout)
    batches = torch.randn(pair.replicas, 4, 5, device=pair.device)
    for model, x in ((pair.model, batches[pair.replica]), (pair.dense, batches)):
        model.layers[1](model.layers[0](x)).square().mean().backward()
    pair.check()


def test_layers_may_be_called_without_the_model():
    run(calls_only_the_layers, LAYOUTS["replicas"])


def retries(layout):
    pair = Pair(layout)
    for fails, sync in (("backward", True), ("backward", False), ("forward", True)):
        pair.backward(sync=False, scale=float("nan"))
        with pytest.raises((RuntimeError, ValueError), match=r"pretend|shapes cannot|last dimension|features"):
            pair.backward({"fails": fails}, sync=sync, scale=float("nan"))
        pair.zero_grad()
        pair.backward()
        pair.check()
        pair.step()


@layouts()
def test_a_pass_that_raised_can_be_tried_again(layout):
    run(retries, layout)


def uses_different_parameters(layout):
    pair = Pair(layout)
    cases = [({"head": "a"}, {"head": "b"}), ({"head": "wide"}, {"head": "a"}), ({"layers": (0, 2)},)]
    cases += [({"layers": (0, 1, 1, 2), "reentrant": True},)]
    if layout[1] == 1:
        cases += [({"layers": (0, 2)}, {}), ({"layers": (2, 1, 0, 1)}, {"layers": ()})]
        cases += [({"layers": (0, 1, 2, 2), "reentrant": True}, {"layers": (0,)})]
    elif pair.replicas == 4:
        cases += [({"layers": (0, 2)}, {"layers": (0, 2), "head": "b"}, {}, {})]
    for calls in cases:
        pair.backward(*calls)
        pair.check()
        pair.step()
        # What only an earlier micro-batch used is averaged too.
        pair.backward(*calls, sync=False)
        pair.backward({"layers": (0,)})
        pair.check()
        pair.step()


@layouts()
def test_replicas_may_use_different_parameters(layout):
    run(uses_different_parameters, layout)


def falls_out_of_step(layout):
    def refused():
        return pytest.raises(RuntimeError, match=r"replicas are out of step.*dp_shard=1")

    pair = Pair(layout)
    if layout[1] > 1:
        for layers in ((0, 2), (0, 1)):
            with refused():
                pair.backward({"layers": layers}, {})
        return
    with refused():
        try:
            pair.backward({"fails": "backward"}, {})
        except torch.OutOfMemoryError:
            pair.backward()
    pair.model.heads["ab"[pair.replica]].requires_grad_(False)
    with refused():
        pair.backward()


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU the error ends the CUDA context")
@layouts("replicas", "shards")
def test_replicas_that_fall_out_of_step_all_raise(layout):
    run(falls_out_of_step, layout)


def skips_a_sharded_layer():
    Pair((1, 2)).backward({"layers": (0, 2)}, {})
    torch.cuda.synchronize()


@pytest.mark.gpu
def test_falling_out_of_step_is_a_device_side_assertion():
    program = (
        "import sys; sys.path.append('tests/training'); import test_data_parallel as tests\n"
        "tests.run_ranks(tests.skips_a_sharded_layer, 2, timeout=120)"
    )
    result = run_python("-c", program)
    assert result.returncode != 0 and "replicas are out of step" in result.stderr, result.stderr


def unfreezes(layout):
    pair = Pair(layout, frozen=True, param_dtype=torch.bfloat16)
    for trains in (False, True, False):
        for model in (pair.model, pair.dense):
            model.layers.requires_grad_(trains)
        pair.optimizers = [torch.optim.SGD(each.parameters(), 0.1, foreach=False) for each in (pair.model, pair.dense)]
        for syncs in ([True], [False, True]):
            for sync in syncs:
                pair.backward(sync=sync)
            pair.check()
            pair.step()


@layouts("replicas", "shards")
def test_parameters_may_be_unfrozen_and_frozen_later(layout):
    run(unfreezes, layout)


def steps_in_backward(layout):
    pair = Pair(layout)

    def descend(parameter):
        parameter.detach().sub_(parameter.grad, alpha=0.1)
        parameter.grad = None

    for parameter in pair.model.parameters():
        parameter.register_post_accumulate_grad_hook(descend)
    pair.optimizers = [torch.optim.SGD(pair.dense.parameters(), 0.1)]
    pair.backward(sync=False)
    pair.backward({"head": "a"}, {"head": "b"})
    pair.step()


@layouts("replicas", "shards")
def test_an_optimizer_may_step_inside_the_backward_pass(layout):
    run(steps_in_backward, layout)


def generates_first(layout):
    import peft

    from support.tiny_models import batch, tiny_model
    from tpembed.integrations.peft import get_peft_model

    mesh, device = seeded_mesh(layout[0], dp_shard=layout[1])
    dense = tiny_model().to(device)
    model = get_peft_model(tpembed.parallelize(copy.deepcopy(dense), mesh), peft.LoraConfig())
    tpembed.data_parallel(model, mesh)
    inputs = batch(device)
    dist.broadcast(inputs["input_ids"], 0)
    with torch.inference_mode():
        tokens = [each.generate(input_ids=inputs["input_ids"], max_new_tokens=2) for each in (model, dense)]
    assert torch.equal(*tokens)
    loss = model(**inputs).loss
    loss.backward()
    close(loss, dense(**inputs).loss)


@layouts("replicas", "shards")
def test_the_first_call_may_be_generate_in_inference_mode(layout):
    pytest.importorskip("peft")
    run(generates_first, layout)
