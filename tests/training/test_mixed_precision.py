"""`data_parallel(param_dtype=...)` with one replica, against a dense model that is cast as a whole."""

import copy
import gc
import io
import weakref
from functools import partial

import pytest
import torch
import torch._dynamo.testing
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.utils.checkpoint import checkpoint

import tpembed
from support import DenseMLP, relative_error, seeded_mesh, whole
from support.tiny_models import VOCAB, batch, tiny_model
from tpembed.testing import run_ranks

pytestmark = pytest.mark.ranks
close = torch.testing.assert_close


def mixed(model, mesh):
    return tpembed.data_parallel(model, mesh, param_dtype=torch.bfloat16)


class Trio:
    """Our model, the dense one in bf16, and the dense one in fp64."""

    def __init__(self, dense, shard=tpembed.parallelize):
        self.mesh, self.device = seeded_mesh()
        dense = dense().to(self.device)
        self.model = mixed(shard(copy.deepcopy(dense), self.mesh), self.mesh)
        self.all = self.model, copy.deepcopy(dense).bfloat16(), dense.double()
        self.parameters = list(self.model.parameters())

    def check(self, loss=None):
        for model in self.all if loss else ():
            loss(model).backward()
        assert list(map(id, self.model.parameters())) == list(map(id, self.parameters))
        ours, theirs, truth = (dict(each.named_parameters()) for each in self.all)
        for name, exact in truth.items():
            if exact.grad is None:
                assert ours[name].grad is None, name
                continue
            assert ours[name].dtype == ours[name].grad.dtype == torch.float32
            allowed = 2 * relative_error(theirs[name].grad, exact.grad) + 0.01
            assert relative_error(ours[name].grad, exact.grad) <= allowed, name
        for model in self.all:
            model.zero_grad()


def by_parts(model, ids, reentrant):
    hidden = model.model(ids).last_hidden_state
    return sum(checkpoint(model.lm_head, each, use_reentrant=reentrant).square().mean() for each in hidden.chunk(2, 1))


def from_a_hidden_state(model, ids):
    kept = []
    with model.model.layers[1].register_forward_hook(lambda *call: kept.append(call[-1])):
        model(ids)
    return kept[0].square().mean()


def twice_through_one_graph(model, ids):
    loss = model(ids, labels=ids).loss
    loss.backward(retain_graph=True)
    return loss


def trains(family, tied):
    trio = Trio(partial(tiny_model, family, tie_word_embeddings=tied, use_cache=False))
    assert not any(isinstance(each, FSDPModule) for each in trio.model.modules())
    ids, dtypes = torch.randint(VOCAB, (2, 2, 8), device=trio.device), set()
    trio.model.model.layers[1].register_forward_hook(lambda _, args, out: dtypes.update((args[0].dtype, out.dtype)))
    for reentrant in (None, False, True):
        for model in trio.all if reentrant is not None else ():
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        with tpembed.no_sync(trio.model):
            for model in trio.all:
                model(ids[0], labels=ids[0]).loss.backward()
        trio.check(lambda model: sum(model(each, labels=each).loss for each in ids))
        for loss in (partial(by_parts, reentrant=bool(reentrant)), from_a_hidden_state, twice_through_one_graph):
            trio.check(partial(loss, ids=ids[0]))
    assert dtypes == {torch.bfloat16}


@pytest.mark.parametrize(("ranks", "family", "tied"), [(1, "gemma3_text", False), (2, "qwen3", True)])
def test_accumulation_checkpointing_and_parts_called_alone(ranks, family, tied):
    run_ranks(trains, ranks, args=[family, tied])


class Net(nn.Module):
    """It adds an fp32 buffer before its layers, multiplies by its embedding, and leaves a parameter unused."""

    def __init__(self):
        super().__init__()
        self.embedding, self.bag = nn.Embedding(9, 6), nn.Embedding(9, 6)
        self.layers = nn.ModuleList(nn.Sequential(nn.LayerNorm(6), DenseMLP(6, 10, bias=True)) for _ in range(2))
        self.unused, self.scale = nn.Linear(2, 2), nn.Parameter(torch.tensor(0.5))
        self.register_buffer("positions", torch.randn(6))

    def forward(self, ids, fails=None):
        x = self.embedding(ids) + self.bag(ids) + self.positions
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False)
        if fails == "forward":
            raise KeyboardInterrupt
        if fails == "backward":
            x.register_hook(lambda _: 1 / 0)
        return (self.scale * x @ self.embedding.weight.T).float().square().mean()


def shard_net(net, mesh):
    net.embedding = tpembed.VocabParallelEmbedding.from_module(net.embedding)
    for layer in net.layers:
        layer[1] = tpembed.SwiGLUMLP.from_module(layer[1], mesh=mesh)
    return net


def own_model():
    trio = Trio(Net, shard_net)
    model, ids = trio.model, torch.arange(8, device=trio.device)
    for fails, error in (("forward", KeyboardInterrupt), ("backward", ZeroDivisionError)):
        with pytest.raises(error):
            model(ids, fails).backward()
        assert {each.dtype for each in model.parameters()} == {torch.float32}
        with pytest.raises(TypeError, match="cast one, or use autocast"):
            tpembed.SwiGLUMLP(2, 2)(torch.ones(2, dtype=torch.bfloat16))
        model.zero_grad()
        trio.check(lambda each: each(ids))

    called = []
    for name, parameter in model.named_parameters():
        parameter.register_post_accumulate_grad_hook(lambda _, name=name: called.append(name))
    model.unused.weight.register_hook(lambda grad: 2 * grad)
    trio.check(lambda each: each(ids))
    assert sorted(called) == sorted(name for name, _ in model.named_parameters() if "unused" not in name)

    for each in trio.all:
        each.layers[0].requires_grad_(False)
        each.scale.grad, each.bag.weight.grad = torch.autograd.grad(each(ids), [each.scale, each.bag.weight])
        each(ids).backward(inputs=list(each.layers[1].parameters()))
    trio.check()


@pytest.mark.parametrize("ranks", [1, 2])
def test_failures_hooks_and_named_inputs_in_ones_own_model(ranks):
    run_ranks(own_model, ranks)


def keeps_nothing():
    mesh, device = seeded_mesh()
    model, ids, copies = mixed(Net().to(device), mesh), torch.arange(8, device=device), []
    model.bag.sparse = True
    model.bag.register_forward_pre_hook(lambda bag, _: copies.append(weakref.ref(bag.weight)))
    loss = model(ids)
    loss.backward()
    gc.collect()
    assert copies[0]() is None
    assert model.bag.weight.grad.is_sparse and model.bag.weight.grad.dtype == torch.float32

    twin = copy.deepcopy(model)
    close(twin(ids), loss)
    nn.init.zeros_(twin.scale)
    assert twin(ids) == 0 < model(ids)
    with pytest.raises(TypeError, match="cannot be pickled after data_parallel"):
        torch.save(mixed(nn.Linear(2, 2), mesh), io.BytesIO())
    for again in (model, nn.Sequential(model)):
        with pytest.raises(ValueError, match="already data-parallel"):
            mixed(again, mesh)


def test_copies_are_freed_and_the_model_can_be_copied():
    run_ranks(keeps_nothing, 1)


def returns_a_parameter():
    class Prompt(nn.Embedding):
        def forward(self):
            return self.weight.expand(2, -1, -1)

    mesh, device = seeded_mesh()
    model = mixed(Prompt(3, 4, device=device), mesh)
    copied = weakref.ref(model()._base)
    gc.collect()
    assert copied() is None
    model().sum().backward()
    assert model.weight.grad.eq(2).all()


def test_an_output_that_views_a_parameter_does_not_leak_the_copies():
    run_ranks(returns_a_parameter, 1)


def edits_in_a_call():
    mesh, device = seeded_mesh()
    model, ids = mixed(shard_net(Net().to(device), mesh), mesh), torch.arange(8, device=device)
    norm, table, expected = model.layers[1][0], model.embedding, model(ids)
    for name, edit in (
        ("scale", lambda: model.scale.clamp_(max=0.1)),
        ("layers.1.0.bias", lambda: setattr(norm.bias, "data", 0.9 * norm.bias.data + 0.1)),
        ("embedding.weight", lambda: table.weight.mul_(2)),
    ):

        @torch.no_grad()
        def before(*_, edit=edit):
            edit()

        hook = norm.register_forward_pre_hook(before)
        with hook, pytest.raises(RuntimeError, match=f"^{name} was edited .* torch.autocast"):
            model(ids)
        assert model(ids) == expected
    model.bag.max_norm = 0.1
    with pytest.raises(RuntimeError, match=r"^bag\.weight was edited"):
        model(ids)


def test_an_edit_during_a_call_is_not_lost_unnoticed():
    run_ranks(edits_in_a_call, 2)


def stock_layers():
    mesh, device = seeded_mesh()
    dense = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.GRU(4, 4)).to(device)
    model, x = mixed(copy.deepcopy(dense), mesh), torch.randn(16, 4, device=device)
    for each in (model, dense):
        each(x)[0].sum().backward()
    assert relative_error(model[1].running_var, dense[1].running_var) < 0.01
    assert relative_error(model[1].bias.grad, dense[1].bias.grad) < 0.05


def test_batch_norm_and_recurrent_layers():
    run_ranks(stock_layers, 1)


def sums_once():
    mesh, device = seeded_mesh()
    norm, x = nn.LayerNorm(4, device=device), torch.ones(3, 4, device=device)
    mixed(nn.Sequential(tpembed.sum_gradients_over_tp(norm, mesh)), mesh)(x).sum().backward()
    assert norm.bias.grad.tolist() == [2 * 3] * 4


def test_marked_gradients_are_summed_once():
    run_ranks(sums_once, 2)


def generates_and_saves(folder):
    trio = Trio(tiny_model)
    model, dense, exact = trio.all
    ids = batch(trio.device)["input_ids"][:1, :4]
    with torch.inference_mode():
        options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
        close(*(each.generate(ids, **options).logits[0] for each in (model, dense)), atol=0.05, rtol=0.05)
    trio.check(lambda each: each(ids, labels=ids).loss)
    # Between the two passes too, the model has its own weights.
    loss = model(ids, labels=ids).loss
    tpembed.checkpoint.save(folder, model)
    with tpembed.whole_weights(model):
        model.model.norm.weight.data.zero_()
    assert not model(ids).logits.any()
    tpembed.checkpoint.load(folder, model)
    assert torch.equal(model(ids, labels=ids).loss, loss)
    close({name: whole(each).double() for name, each in model.named_parameters()}, dict(exact.named_parameters()))

    with tpembed.check_ranks(model, trio.mesh), pytest.raises(ValueError, match=r"model\.norm\.weight"):
        # Too little for bf16 to show.
        model.model.norm.weight.data.mul_(1 + 1e-6 * trio.mesh.get_rank())
        model(ids)


def test_generating_saving_and_editing(tmp_path):
    run_ranks(generates_and_saves, 2, args=[tmp_path])


def adapts():
    import peft

    from support.tiny_models import randomised
    from tpembed.integrations.accelerate import Accelerator

    def dense():
        return randomised(peft.get_peft_model(tiny_model(), peft.LoraConfig(target_modules="all-linear")))

    trio = Trio(dense)
    inputs = batch(trio.device)
    assert Accelerator(mesh=trio.mesh).prepare(trio.model) is trio.model
    trio.check(lambda each: each(**inputs).loss)
    assert trio.model.generate(input_ids=inputs["input_ids"], max_new_tokens=2, min_new_tokens=2).shape[1] == 14


def test_lora_under_accelerate():
    pytest.importorskip("peft"), pytest.importorskip("accelerate")
    run_ranks(adapts, 2)


def under_trainer(folder):
    import transformers

    from tpembed.integrations.transformers import Trainer

    trio = Trio(tiny_model)
    inputs, before = batch(trio.device), tpembed.full_state_dict(trio.model)
    rows = [{name: values[row].cpu() for name, values in inputs.items()} for row in range(4)]
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "gradient_checkpointing": True}
    options |= {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "use_cpu": trio.device == "cpu"}
    Trainer(trio.model, transformers.TrainingArguments(folder, max_steps=1, **options), train_dataset=rows).train()
    for dense in trio.all[1:]:
        dense(**inputs).loss.backward()
    for name, weight in trio.model.named_parameters():
        weight.grad = before[name].to(trio.device) - whole(weight).detach()
    trio.check()


def test_a_step_of_trainer(tmp_path):
    pytest.importorskip("accelerate")
    run_ranks(under_trainer, 2, args=[tmp_path])


def compiles():
    graphs = []

    def backend(graph, _):
        return graphs.append(graph) or graph

    def compile_layers(model):
        for layer in model.model.layers:
            layer.compile(backend=backend, fullgraph=True)
        return model

    for early in (False, True):
        torch.compiler.reset(), graphs.clear()
        prepare = compile_layers if early else lambda model: model
        trio = Trio(partial(tiny_model, use_cache=False), lambda *args, then=prepare: then(tpembed.parallelize(*args)))
        inputs = batch(trio.device)
        if not early:
            compile_layers(trio.model)
        for _ in range(2):
            trio.check(lambda each, inputs=inputs: each(**inputs).loss)
        assert len(graphs) == 1

    trio = Trio(partial(tiny_model, use_cache=False, num_hidden_layers=1))
    counter, counts = torch._dynamo.testing.CompileCounterWithBackend("aot_eager"), []
    trio.model.compile(backend=counter)
    for _ in range(3):
        trio.check(lambda each: each(**inputs).loss)
        counts.append(counter.frame_count)
    assert 0 < counts[0] == counts[-1]
    with torch.no_grad():
        assert trio.model(inputs["input_ids"]).logits.dtype == torch.bfloat16


@pytest.mark.slow
def test_layers_and_whole_models_compile():
    run_ranks(compiles, 1)
