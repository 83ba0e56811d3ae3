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
            if parameter.grad is not None:
                assert getattr(parameter.grad, "placements", None) == getattr(parameter, "placements", None)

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


class ReadsWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.linear = nn.Embedding(9, 4), nn.Linear(4, 4)

    def forward(self, ids):
        weight = self.table.weight
        norm = (weight.detach() if torch.compiler.is_compiling() else weight).norm().item()
        hidden = self.linear(self.table(ids)) / norm + weight[-1] + weight[[1, 7]].mean(0) / 4
        return nn.functional.linear(hidden, weight).float().square().mean() + weight.float().square().mean()


def reads_weights_in_forward(layout, prepare, compiled):
    mesh, device = seeded_mesh(layout[0], dp_shard=layout[1])
    dense, (replica, replicas) = ReadsWeights().to(device), tpembed.data_rank(mesh)
    model = copy.deepcopy(dense)
    model.table = tpembed.VocabParallelEmbedding.from_module(model.table, mesh=mesh)
    prepare(model, mesh)
    if compiled:
        model.compile(backend="aot_eager")
    for batches in torch.randint(9, (2, replicas, 6), device=device):
        model(batches[replica]).backward()
        dense(batches).backward()
        assert_same_gradients(model, dense, **({"rtol": 0.05, "atol": 0.02} if replicas == 1 else {}))
    model.table.register_forward_pre_hook(lambda table, _: setattr(table.weight, "data", table.weight.data * 2))
    # Code that is compiled already skips a new hook.
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match=r"would not see a new \.data|edited during a call"):
        model(batches[replica])


@pytest.mark.parametrize(
    ("layout", "prepare"),
    [
        ((4, 2, 1), tpembed.data_parallel),
        ((4, 2, 2), tpembed.data_parallel),
        ((4, 2, 2), shard_by_hand),
        ((2, 2, 1), partial(tpembed.data_parallel, param_dtype=torch.bfloat16)),
    ],
    ids=["replicas", "shards", "fully_shard", "one replica in bf16"],
)
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_weights_copy_acts_like_the_whole_within_forward(layout, prepare, compiled):
    run(reads_weights_in_forward, layout, prepare, compiled)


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


def linear(pair):
    return nn.Linear(5, 3, device=pair.device)


def plain(parameter):
    return nn.Parameter(whole(parameter).detach() + 1)


# What the error says, and the path that gets a new value.
REFUSED_CHANGES = [
    ("stem.bias was replaced", "stem.bias", lambda pair: plain(pair.model.stem.bias)),
    ("stem.bias was replaced or removed", "stem.bias", lambda pair: None),
    ("layers.1.up_proj.bias was replaced", "layers.1.up_proj.bias", lambda pair: nn.Parameter(torch.ones(12))),
    ("heads.b.weight was tied", "heads.b.weight", lambda pair: pair.model.heads.a.weight),
    ("heads.a.weight was added", "heads.a", linear),
    ("layers.2.extra.weight was added", "layers.2.extra", linear),
    ("layers.0.weight was added", "layers.0", linear),
]


def changes_parameters(layout):
    pair = Pair(layout)
    # Before the first pass, and after it.
    for _ in range(2):
        for message, path, make in REFUSED_CHANGES:
            parent, _, name = path.rpartition(".")
            owner, new = pair.model.get_submodule(parent), make(pair)
            old = getattr(owner, name, None)
            setattr(owner, name, new)
            for _ in range(2):
                with pytest.raises(RuntimeError, match=f"{message}.*before data_parallel"):
                    pair.backward()
            assert getattr(owner, name) is new
            setattr(owner, name, old)
        pair.backward()
        pair.check()

    def tie_and_prepare(model, mesh):
        model.heads.b.weight = model.heads.a.weight
        tpembed.data_parallel(model, mesh)

    pair = Pair(layout, prepare=tie_and_prepare)
    pair.model.heads.b.weight = nn.Parameter(pair.model.heads.a.weight.detach().clone())
    with pytest.raises(RuntimeError, match=r"heads\.b\.weight was tied or untied"):
        pair.backward()

    pair = Pair(layout)
    pair.model.teacher = linear(pair).requires_grad_(False)
    pair.backward()
    pair.model.requires_grad_()
    with pytest.raises(RuntimeError, match=r"teacher\.weight was added"):
        pair.backward()


@layouts("replicas", "shards")
def test_a_parameter_that_fsdp_cannot_take_up_is_refused_and_kept(layout):
    run(changes_parameters, layout)


def assigns_while_gathered(layout):
    def assign(owner, name, tie=None):
        # It shares the memory of a gathered copy, which FSDP is about to free.
        old = getattr(owner, name)
        expected.append(whole(old if tie is None else tie).detach().clone())
        setattr(owner, name, nn.Parameter(old.detach()) if tie is None else tie)

    def after_unshard(model):
        model.unshard(), assign(model.stem, "bias"), model.reshard()

    def during_a_gather(model):
        handle = model.unshard(async_op=True)
        model.stem.bias = plain(model.stem.bias)
        expected.append(model.stem.bias.detach().clone())
        handle.wait(), model.reshard()

    def tied(model):
        model.unshard(), assign(model.heads.b, "weight", model.heads.a.weight), model.reshard()

    def inside_forward(model):
        layer = model.layers[1]
        layer.up_proj.register_forward_hook(lambda *_: assign(layer.gate_proj, "weight"))
        with torch.no_grad():
            model(torch.ones(4, 5, device=pair.device))

    for change, path in [
        (after_unshard, "stem.bias"),
        (during_a_gather, "stem.bias"),
        (tied, "heads.b.weight"),
        (inside_forward, "layers.1.gate_proj.weight"),
    ]:
        pair, expected = Pair(layout), []
        pair.backward()
        change(pair.model)
        with pytest.raises(RuntimeError, match=f"{path} was .*before data_parallel"):
            pair.backward()
        close([whole(pair.model.get_parameter(path))], expected)


@layouts("replicas", "shards", "replicas of tp")
def test_a_parameter_that_is_assigned_while_gathered_is_refused_and_kept(layout):
    run(assigns_while_gathered, layout)


def edits_while_gathered(layout):
    def halve(module, _):
        with torch.no_grad():
            module.weight.mul_(0.5)

    pair = Pair(layout)
    for path in ("stem", "layers.1.up_proj"):
        refusal = pytest.raises(RuntimeError, match=rf"{path}\.weight was edited in place.*reshard")
        with pair.model.get_submodule(path).register_forward_pre_hook(halve), refusal:
            pair.backward()
        pair.zero_grad()
        pair.backward()
        pair.check()
        pair.step()


@layouts("shards", "replicas of tp")
def test_an_edit_of_a_gathered_copy_is_refused(layout):
    run(edits_while_gathered, layout)


def assign_state(model):
    state = {name: whole(value) * 0.5 for name, value in model.state_dict().items()}
    model.load_state_dict(state, assign=True)


def assign_parameter(model):
    model.stem.weight = nn.Parameter(model.stem.weight.detach() * 2)


def edit_whole(model):
    with tpembed.whole_weights(model):
        model.stem.bias = plain(model.stem.bias)


def cast_parts(model):
    model.stem.double().float(), model.layers[1].up_proj.double().float()


def follows_changes(layout):
    pair = Pair(layout)
    for change in (assign_parameter, assign_state, assign_parameter, edit_whole, cast_parts, nn.Module.double):
        for model in (pair.model, pair.dense):
            change(model)
        pair.optimizers = [torch.optim.SGD(each.parameters(), 0.1, foreach=False) for each in (pair.model, pair.dense)]
        for _ in range(2):
            x = torch.randn(pair.replicas, 4, 5, device=pair.device, dtype=pair.dense.stem.bias.dtype)
            pair.model(x[pair.replica]).backward(), pair.dense(x).backward()
            # Gradients are averaged in fp32.
            pair.tolerance = {"rtol": 1.3e-6, "atol": 1e-5}
            pair.check()
            pair.step()
    loss = pair.model(x)
    pair.model.float()
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


@layouts("replicas", "shards", "replicas of tp")
def test_casts_and_assigned_shards_are_followed(layout):
    run(follows_changes, layout)


def hooked_early(layout):
    handles, optimizers = [], {}

    def descend(parameter):
        optimizers[parameter].step(), optimizers[parameter].zero_grad()

    def hook_and_prepare(model, mesh):
        refusal = pytest.raises(NotImplementedError, match=r"stem\.bias has a hook.*register_post_accumulate")
        with model.stem.bias.register_hook(torch.zeros_like), refusal:
            tpembed.data_parallel(model, mesh)
        for parameter in model.parameters():
            optimizers[parameter] = torch.optim.SGD([parameter], 0.1)
            handles.append(parameter.register_post_accumulate_grad_hook(descend))
        tpembed.data_parallel(model, mesh)

    pair = Pair(layout, prepare=hook_and_prepare)
    pair.optimizers = [torch.optim.SGD(pair.dense.parameters(), 0.1)]
    pair.backward()
    pair.step()
    for handle in handles:
        handle.remove()
    pair.backward()
    pair.check()


@layouts("shards", "replicas of tp")
def test_gradient_hooks_from_before_are_kept_or_refused(layout):
    run(hooked_early, layout)


def through_embeddings(model, ids):
    embeddings = model.get_input_embeddings()(ids)
    embeddings[:, 0] *= 2
    return model(inputs_embeds=embeddings, labels=ids).loss


def through_the_head(model, ids):
    logits = model.lm_head(model.model(ids).last_hidden_state)
    logits /= 2
    return logits.square().mean()


def through_chunks(model, ids, reentrant):
    chunks = model.model(ids).last_hidden_state.chunk(2, 1)
    losses = [checkpoint(lambda x: model.lm_head(x).square().mean(), each, use_reentrant=reentrant) for each in chunks]
    return sum(losses) + checkpoint(model.lm_head, chunks[0], use_reentrant=reentrant).mean()


def calls_parts(layout, tied):
    from support.tiny_models import tiny_model

    mesh, device = seeded_mesh(layout[0], dp_shard=layout[1])
    replica, replicas = tpembed.data_rank(mesh)
    dense = tiny_model(tie_word_embeddings=tied).to(device)
    model = tpembed.data_parallel(tpembed.parallelize(copy.deepcopy(dense), mesh), mesh)
    chunked = [partial(through_chunks, reentrant=reentrant) for reentrant in (False, True)]
    for loss in (through_the_head, through_embeddings, *chunked):
        with pytest.raises((RuntimeError, ValueError)):
            model.lm_head(torch.ones(1, 1, device=device))
        for scope in (tpembed.no_sync(model), contextlib.nullcontext()):
            ids = torch.randint(3, dense.config.vocab_size, (replicas, 6), device=device)
            with scope:
                loss(model, ids[replica, None]).backward()
            loss(dense, ids).backward()
        assert_same_gradients(model, dense)
        model.zero_grad(), dense.zero_grad()
    # A layer gathers only when it is called as a whole.
    with pytest.raises(RuntimeError, match="where FSDP has gathered its weight"):
        model.model.layers[0].mlp(torch.ones(1, dense.config.hidden_size, device=device))
    with pytest.raises(NotImplementedError, match=r"copy it before that call.*MovingAverage"):
        copy.deepcopy(model)


@pytest.mark.parametrize(("name", "tied"), [("replicas", True), ("shards", False), ("replicas of tp", True)])
def test_the_embedding_decoder_and_head_may_be_called_without_the_model(name, tied):
    run(calls_parts, LAYOUTS[name], tied)


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner


def generates_within_a_wrapper(layout):
    from support.tiny_models import tiny_model

    mesh, device = seeded_mesh(layout[0], dp_shard=layout[1])
    dense = tiny_model().to(device)
    model = tpembed.data_parallel(Wrapper(tpembed.parallelize(copy.deepcopy(dense), mesh)), mesh)
    ids, length = torch.tensor([[3, 4]], device=device), 1 + 2 * tpembed.data_rank(mesh)[0]
    parameters = list(map(id, model.parameters()))
    with pytest.raises(ValueError, match="unheard_of"):
        model.inner.generate(ids, unheard_of=1)
    assert list(map(id, model.parameters())) == parameters
    assert torch.equal(*(each.generate(ids, max_new_tokens=length) for each in (model.inner, dense)))


def test_a_model_within_a_wrapper_generates():
    run(generates_within_a_wrapper, LAYOUTS["shards"])


def nests(layout):
    pair = Pair(layout)
    with pytest.raises(ValueError, match="0 is already data-parallel"):
        tpembed.data_parallel(nn.Sequential(pair.model), pair.mesh)
    with pytest.raises(ValueError, match="weight is one; give it the shape"):
        scale = nn.Identity()
        scale.weight = nn.Parameter(torch.tensor(1.0))
        tpembed.data_parallel(scale, pair.mesh)
    # A layer first, and then the model.
    pair.model.unshard()
    pair.model.layers[0](torch.ones(1, 5, device=pair.device))
    with tpembed.no_sync(pair.model):
        pair.backward(sync=False)
        pair.backward()
    assert pair.model.stem.bias.grad.placements[0].is_partial()
    # A penalty in the last pass only, which also reaches the heads that no replica uses.
    x = torch.randn(4, 5, device=pair.device)
    for model in (pair.model, pair.dense):
        (model(x) + sum(local(parameter).square().sum() for parameter in model.parameters())).backward()
    pair.check()


def test_nested_calls_and_a_late_penalty():
    run(nests, LAYOUTS["replicas"])


def names_inputs(layout):
    pair = Pair(layout)
    for choose in (nn.Module.parameters, lambda model: model.layers[1].parameters(), lambda model: [model.stem.bias]):
        for scope in (tpembed.no_sync(pair.model), contextlib.nullcontext()):
            x = torch.randn(pair.replicas, 4, 5, device=pair.device)
            with scope:
                pair.model(x[pair.replica]).backward(inputs=list(choose(pair.model)))
            pair.dense(x).backward(inputs=list(choose(pair.dense)))
        pair.check()
        pair.step()
    for model, batch in ((pair.model, x[pair.replica]), (pair.dense, x)):
        model(batch).backward(inputs=model.stem.weight)
    weight = pair.model.stem.weight
    loss = pair.model(x)
    with pytest.raises(NotImplementedError, match=r"loss\.backward\(inputs="):
        torch.autograd.grad(loss, [weight], allow_unused=True)
    close(whole(torch.autograd.grad(weight.square().sum(), weight)[0]), 2 * pair.dense.stem.weight)
    loss.backward(), pair.dense(x).backward()
    pair.check()


@layouts("replicas", "shards", "replicas of tp")
def test_backward_may_name_its_inputs(layout):
    run(names_inputs, layout)
