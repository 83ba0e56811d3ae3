"""What ordinary scripts do around a sharded model gives dense's result, or an error that names the remedy."""

import contextlib
import copy
import io
import unittest
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import tpembed
from support import assert_equal_across_ranks, seeded_mesh, whole
from support.all_types import tiny_model_of
from support.tiny_models import VOCAB, batch, tiny_model, transformers
from support.training_oracle import gradients
from tpembed.testing import run_ranks

pytestmark = pytest.mark.ranks
close = torch.testing.assert_close
ADAM = {"lr": 1e-2, "eps": 1e-3}


def pair(tp=2, dp_shard=1, family="llama", **changes):
    mesh, device = seeded_mesh(tp, dp_shard=dp_shard)
    dense = tiny_model(family, **{"num_hidden_layers": 1, **changes}).to(device)
    return copy.deepcopy(dense), dense, mesh, device


def shard(model, mesh):
    return tpembed.data_parallel(tpembed.parallelize(model, mesh), mesh)


def step(model, optimizer, inputs, parameters=None):
    """One step with PyTorch's own clipping. Every replica takes the whole batch."""
    model(**inputs).loss.backward()
    norm = nn.utils.clip_grad_norm_(parameters or model.parameters(), 0.1).item()
    optimizer.step()
    optimizer.zero_grad()
    return norm


def assert_same_weights(model, dense):
    close(tpembed.full_state_dict(model), tpembed.full_state_dict(dense), rtol=1e-4, atol=2e-5)


OPTIMIZERS = {
    "AdamW": lambda p: torch.optim.AdamW(p, **ADAM),
    "foreach": lambda p: torch.optim.AdamW(p, **ADAM, foreach=True, amsgrad=True),
    "fused": lambda p: torch.optim.AdamW(p, **ADAM, fused=True),
    "SGD": lambda p: torch.optim.SGD(p, lr=0.5, momentum=0.9, foreach=True),
    "Adagrad": lambda p: torch.optim.Adagrad(p, **ADAM),
    "Adafactor": lambda p: torch.optim.Adafactor(p, foreach=False),
    "foreach Adafactor": lambda p: torch.optim.Adafactor(p, foreach=True),
    "transformers' Adafactor": lambda p: transformers.Adafactor(p, lr=1e-2, relative_step=False, beta1=0.9),
}


def stock_optimizers(dp_shard, names):
    for name in names:
        model, dense, mesh, device = pair(dp_shard=dp_shard)
        # Built too early, as is the list that gets clipped. It has state by the time that the model is sharded.
        early = list(model.parameters())
        optimizer, oracle = OPTIMIZERS[name](early), OPTIMIZERS[name](dense.parameters())
        for number, inputs in enumerate([batch(device) for _ in range(3)]):
            if number == (name == "AdamW"):
                shard(model, mesh)
                # A backward pass that is thrown away before the optimizer has seen the new parameters.
                model(**inputs).loss.backward()
                optimizer.zero_grad()
            close(step(model, optimizer, inputs, early), step(dense, oracle, inputs), rtol=1e-4, atol=0, msg=name)
        assert_same_weights(model, dense)


@pytest.mark.parametrize(("dp_shard", "names"), [(1, list(OPTIMIZERS)), (2, ["AdamW", "fused", "Adafactor"])])
def test_stock_optimizers_and_clipping_even_if_built_before_sharding(dp_shard, names):
    run_ranks(stock_optimizers, 2 * dp_shard, args=(dp_shard, names))


def stock_tools():
    model, dense, mesh, device = pair()
    shard(model, mesh)
    runs = [
        (each, OPTIMIZERS["foreach"](each.parameters()), torch.amp.GradScaler(device, init_scale=8.0))
        for each in (model, dense)
    ]
    averages = [AveragedModel(each, multi_avg_fn=get_ema_multi_avg_fn(0.6)) for each in (model, dense)]
    for number, inputs in enumerate([batch(device) for _ in range(3)]):
        for (each, optimizer, scaler), average in zip(runs, averages, strict=True):
            scaler.scale(each(**inputs).loss).backward()
            if number == 1:
                # Only the last rank's shard overflows.
                each.lm_head.weight.grad[-1] = torch.inf
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            average.update_parameters(each)
        # Resuming by torch.save on every rank.
        torch.save([model.state_dict(), runs[0][1].state_dict()], file := io.BytesIO())
        for each, state in zip(runs[0], torch.load(io.BytesIO(file.getvalue())), strict=False):
            each.load_state_dict(state)
    assert runs[0][2].get_scale() == runs[1][2].get_scale() == 4
    assert_same_weights(model, dense)
    assert_same_weights(*averages)
    close(averages[0](**inputs).loss, averages[1](**inputs).loss)
    runs[0][1].step()
    assert runs[0][1].state[model.lm_head.weight]["exp_avg"].placements == model.lm_head.weight.placements
    with pytest.raises(NotImplementedError, match=r"tpembed.data_parallel"):
        nn.parallel.DistributedDataParallel(nn.Sequential(model))


def test_stock_scaler_averaging_saving_and_ddp():
    run_ranks(stock_tools, 2)


def different_batches():
    model, _, mesh, device = pair()
    shard(model, mesh)
    data = torch.randint(VOCAB, (8, 12), device=device)
    sampler = torch.utils.data.DistributedSampler(data)
    own = next(iter(torch.utils.data.DataLoader(data, 2, sampler=sampler)))
    hidden = nn.functional.one_hot(own % 8, 8).float()
    # An earlier model's compiled calls must not use up a later one's checks.
    earlier = torch.compile(tpembed.VocabParallelEmbedding(VOCAB, 8, mesh=mesh), backend="eager")
    for _ in range(5):
        earlier(data[:2])
    embedding = tpembed.VocabParallelEmbedding(VOCAB, 8, mesh=mesh)
    noisy = torch.full((2, 12, 32), 1 + 0.03 * dist.get_rank(), device=device)
    calls = [
        lambda: model(input_ids=own, labels=own),
        lambda: model(input_ids=data[:2], labels=own),
        lambda: model(input_ids=data[:2, : 5 + dist.get_rank()]),
        lambda: model(inputs_embeds=noisy, labels=data[:2]),
        lambda: model.model(input_ids=own),
        lambda: model.lm_head(hidden.repeat(1, 1, 4)),
        lambda: embedding(own),
        lambda: tpembed.QuantizedEmbedding(VOCAB, 8, mesh=mesh)(own),
        lambda: tpembed.KeyedEmbedding(VOCAB, 8, missing="insert", mesh=mesh)(own),
        lambda: tpembed.RaggedEmbedding(VOCAB, 8, mesh=mesh)(
            own[0], tpembed.RaggedBatch.from_lengths([12], device=device)
        ),
        lambda: tpembed.SwiGLUMLP(8, 10, mesh=mesh)(hidden),
        lambda: tpembed.VocabParallelLMHead(8, VOCAB, mesh=mesh)(hidden * 0, own),
        lambda: torch.compile(embedding, backend="aot_eager", fullgraph=True)(own),
    ]
    for call in calls:
        with pytest.raises(ValueError, match=r"different batches.*data_rank"):
            call()
    # Rounding noise is no fault, and an evaluation loader is checked however long training has run.
    tpembed.SwiGLUMLP(8, 10, mesh=mesh)(torch.ones(3, 8, device=device) + 1e-3 * dist.get_rank())
    for _ in range(9):
        model(input_ids=data[:1])
    with torch.no_grad():
        for _ in range(7):
            with pytest.raises(ValueError, match="different batches"):
                model(input_ids=own)
            cache = model(input_ids=data[:2], use_cache=True).past_key_values
        # As in a sampling loop of the user's own, with a seed for each rank.
        with pytest.raises(ValueError, match="different batches"):
            model(input_ids=torch.full((2, 1), dist.get_rank(), device=device), past_key_values=cache)


def test_peers_with_different_batches():
    run_ranks(different_batches, 2)


def add_noise(module, args, output):
    return output + 0.3 * torch.randn_like(output)


def noise_from_hooks():
    for place in ("model.embed_tokens", "model.layers.0.input_layernorm", "model.layers.0.mlp"):
        model, dense, mesh, device = pair()
        tpembed.parallelize(model, mesh)
        inputs, losses = batch(device), []
        for each, seed in ((dense, 5), (model, 5 + dist.get_rank())):
            each.get_submodule(place).register_forward_hook(add_noise)
            torch.manual_seed(seed)
            losses.append([])
            # Past the first calls, at which the ranks compare, and with one rank drawing more in between.
            for _ in range(7):
                losses[-1].append(loss := each(**inputs).loss)
                loss.backward()
                with torch.no_grad():
                    losses[-1].append(each(**inputs).loss)
                if each is model and dist.get_rank():
                    torch.rand(3, device=device)
        close(*losses, rtol=1e-4, atol=0)
        close(gradients(model), gradients(dense), rtol=1e-3, atol=1e-4)
    # Each rank keeps its own seed.
    torch.manual_seed(seed)
    model(**inputs)
    assert torch.initial_seed() == seed

    model, _, mesh, device = pair()
    own = torch.randn(model.config.hidden_size, generator=torch.Generator().manual_seed(dist.get_rank())).to(device)
    tpembed.parallelize(model, mesh).model.layers[0].register_forward_hook(lambda module, args, output: output + own)
    with pytest.raises(ValueError, match="noise that you add"):
        model(**batch(device))


def test_noise_from_a_hook_with_a_seed_for_each_rank():
    run_ranks(noise_from_hooks, 2)


def one_different_batch(folder):
    for notices in (
        lambda model: [model(**batch(model.device)) for _ in range(3)],
        lambda model: tpembed.checkpoint.save(folder, model),
        lambda model: model.save_pretrained(folder),
        tpembed.full_state_dict,
    ):
        model, _, mesh, device = pair()
        shard(model, mesh)
        inputs = batch(device)
        for _ in range(4):
            model(**inputs)
        model(**{name: each.roll(dist.get_rank(), 0) for name, each in inputs.items()})
        with pytest.raises(ValueError, match="different batches at an earlier training step"):
            notices(model)
    tpembed.checkpoint.save(folder / "again", model)


def test_a_different_batch_between_comparisons_is_found_by_the_next_or_by_a_save(tmp_path):
    run_ranks(one_different_batch, 2, args=[tmp_path])


def one_replicas_peers_differ():
    mesh, device = seeded_mesh(2, dp_shard=2)
    model = tpembed.data_parallel(tpembed.parallelize(tiny_model(), mesh), mesh)
    inputs = batch(device)
    for step in range(5):
        shift = int(step == 4 and dist.get_rank() == 3)
        model(**{name: each.roll(shift, 0) for name, each in inputs.items()}).loss.backward()
    with pytest.raises(ValueError, match=r"ranks \[2, 3\].*at an earlier training step"):
        tpembed.full_state_dict(model)


def test_gathering_raises_on_all_replicas_if_ones_peers_differed():
    run_ranks(one_replicas_peers_differ, 4)


def loading_on_one_rank():
    for write in (
        lambda model, dense: model.load_state_dict(dense.state_dict()),
        lambda model, dense: model.lm_head.weight.data.copy_(dense.lm_head.weight.data),
        lambda model, dense: setattr(model.lm_head.weight, "data", dense.lm_head.weight.data),
    ):
        for notices in (lambda: dist.broadcast(model.lm_head.weight.data, 0), lambda: model(**inputs)):  # noqa: B023
            model, dense, mesh, device = pair()
            model, inputs = tpembed.parallelize(model, mesh), batch(device)
            if dist.get_rank() == 0:
                write(model, dense)
            with pytest.raises(ValueError, match=r"different numbers of times.*on every rank"):
                notices()
            # Taking turns saves memory, and is no fault.
            for rank in range(2):
                if dist.get_rank() == rank:
                    write(model, dense)
                dist.barrier()
            notices()


def test_weights_that_only_one_rank_loads():
    run_ranks(loading_on_one_rank, 2)


def different_losses():
    model, _, mesh, device = pair()
    shard(model, mesh).model.norm.requires_grad_(False)
    inputs, order = batch(device), torch.arange(4, device=device).roll(dist.get_rank())
    for loss in (
        lambda: model.model(inputs["input_ids"]).last_hidden_state[order[0]].sin(),
        lambda: model(inputs["input_ids"]).logits[:, -1].log_softmax(-1)[order, inputs["input_ids"][:, 0]],
        lambda: model(**inputs).loss * (1 + dist.get_rank() / 4),
    ):
        with pytest.raises(ValueError, match=r"different losses.*data_rank"):
            loss().sum().backward()
    model.train(dist.get_rank() == 0)
    with pytest.raises(TimeoutError, match=r"after the same train\(\) or eval\(\)"):
        model(**inputs)
    dist.barrier()


def test_peers_with_different_losses_or_modes():
    run_ranks(different_losses, 2)


def scheduler_on_one_rank():
    model, _, mesh, device = pair()
    optimizer = torch.optim.SGD(shard(model, mesh).model.layers[0].mlp.parameters(), lr=0.5)
    scheduler, inputs = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), batch(device)
    step(model, optimizer, inputs)
    if dist.get_rank() == 0:
        scheduler.step()
    with pytest.raises(ValueError, match=r"lr of group 0 is 0.25 on rank 0, but 0.5 on rank 1; step a scheduler"):
        step(model, optimizer, inputs)


def test_peers_with_different_learning_rates():
    run_ranks(scheduler_on_one_rank, 2)


def averaging_by_hand():
    for over_replicas in (False, True):
        model, dense, mesh, device = pair()
        tpembed.parallelize(model, mesh)
        batches, group = [batch(device) for _ in range(2)], mesh.get_group("dp_replicate") if over_replicas else None
        model(**batches[tpembed.data_rank(mesh)[0]]).loss.backward()
        (sum(dense(**each).loss for each in batches) / 2).backward()
        for ours, theirs in zip(model.parameters(), dense.parameters(), strict=True):
            if over_replicas:
                dist.all_reduce(ours.grad, group=group, async_op=True).wait()
            else:
                dist.all_reduce(ours.grad.data)
            ours.grad /= dist.get_world_size(group)
            close(whole(ours.grad), theirs.grad, rtol=1e-4, atol=1e-5)
        weight = model.lm_head.weight.data
        dist.broadcast(weight.add_(tpembed.data_rank(mesh)[0]), 3)
        close(whole(weight), dense.lm_head.weight + 1)

    group, replica, plain = mesh.get_group("dp_replicate"), tpembed.data_rank(mesh)[0], whole(weight).clone()
    first = dist.get_global_rank(group, 0)
    for collective, expected in (
        (lambda: group.allreduce([weight]).wait(), 2 * plain + 1),
        (
            lambda: dist.scatter(weight, None if replica else [plain, -plain], first, group),
            -plain if replica else plain,
        ),
        (lambda: dist.reduce_scatter_tensor(weight, torch.cat([plain, plain + 1]), group=group), 2 * (plain + replica)),
    ):
        weight.copy_(plain + replica)
        collective()
        close(whole(weight), expected)
    for transfer in (dist.isend, dist.recv):
        with pytest.raises(NotImplementedError, match=r"cannot be sent or received.*full_tensor"):
            transfer(weight, dist.get_rank() ^ 2)


def test_collectives_on_sharded_gradients_and_weights():
    run_ranks(averaging_by_hand, 4)


def accumulating_as_under_ddp(tp):
    from tpembed.models._outputs import _explain_once

    model, dense, mesh, device = pair(tp)
    shard(model, mesh)
    inputs = batch(device)
    _explain_once.cache_clear()
    with unittest.TestCase().assertNoLogs("tpembed"), model.no_sync():
        model(**inputs).loss.backward()
    model(**inputs).loss.backward()
    (2 * dense(**inputs).loss).backward()
    close(gradients(model), gradients(dense), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("tp", [1, 2])
def test_the_models_own_no_sync(tp):
    run_ranks(accumulating_as_under_ddp, 2, args=[tp])


def unsynchronized_replicas():
    for by_hand, own_mesh in ((False, False), (True, False), (False, True)):
        model, _, mesh, device = pair()
        tpembed.parallelize(model, mesh["tp"] if own_mesh else mesh)
        optimizer, batches = OPTIMIZERS["AdamW"](model.parameters()), [batch(device) for _ in range(2)]
        for number in range(3):
            model(**batches[tpembed.data_rank(mesh)[0]]).loss.backward()
            for parameter in model.parameters() if by_hand else ():
                grad = parameter.grad.to_local() if hasattr(parameter, "to_local") else parameter.grad
                dist.all_reduce(grad.detach().div_(2), group=mesh.get_group("dp_replicate"))
            if number and not (by_hand or own_mesh):
                with pytest.raises(ValueError, match=r"differs between the mesh's replicas.*data_parallel"):
                    optimizer.step()
            else:
                optimizer.step()
            optimizer.zero_grad()


def drifting_apart():
    model, _, mesh, device = pair()
    shard(model, mesh)
    optimizer, inputs = torch.optim.SGD(model.parameters(), lr=0.1 + tpembed.data_rank(mesh)[0]), batch(device)
    step(model, optimizer, inputs)
    with pytest.raises(ValueError, match="same learning rate"):
        step(model, optimizer, inputs)

    model = tpembed.parallelize(tiny_model().to(device), mesh).eval()
    model(**inputs)
    torch.manual_seed(dist.get_rank())
    model.model.norm.weight.data += torch.randn(32, device=device)
    with pytest.raises(ValueError, match=r"norm.weight is replicated, but differs.*noise"):
        model(**inputs)
    with pytest.raises(TypeError, match="cannot be pickled, since it holds one rank's shards"):
        torch.save(model, io.BytesIO())


def test_copies_that_drift_apart():
    run_ranks(drifting_apart, 4)


def calling_alone():
    model, _, mesh, device = pair()
    inputs = batch(device)
    shard(model, mesh)
    if dist.get_rank() == 0:
        for alone in (lambda: model(**inputs), lambda: model.generate(inputs["input_ids"], max_new_tokens=2)):
            with pytest.raises(TimeoutError, match=r"\[1\] did not take part; call it on all"):
                alone()
    dist.barrier()

    # In the first steps the other rank is waiting too, at the start of its next call.
    for alone in (
        lambda model: model.generate(inputs["input_ids"], max_new_tokens=2),
        lambda model: model.lm_head.weight.grad.norm().item(),
    ):
        model, *_ = pair()
        shard(model, mesh)
        model(**inputs).loss.backward()
        with pytest.raises(TimeoutError, match=rf"\[{1 - dist.get_rank()}\] did not take part"):
            model(**inputs) if dist.get_rank() else alone(model)
        dist.barrier()


def test_evaluating_or_generating_on_one_rank_raises_soon():
    run_ranks(calling_alone, 2)


def test_replicas_that_nothing_synchronizes():
    run_ranks(unsynchronized_replicas, 4)


def late_layers():
    for place in ("child", "deeper", "outside"):
        for seed in (dist.get_rank(), 0):
            model, _, mesh, device = pair()
            shard(model, mesh)
            inputs, optimizer = batch(device), OPTIMIZERS["AdamW"](model.parameters())
            step(model, optimizer, inputs)
            torch.manual_seed(seed)
            value_head = nn.Linear(32, 1, device=device)
            if place != "outside":
                (model if place == "child" else model.model.norm).value_head = value_head
            optimizer.add_param_group({"params": value_head.parameters()})
            # As a kernel that is not deterministic would.
            value_head.weight.register_hook(lambda grad: grad * (1 + 1e-3 * dist.get_rank()))

            def train(model=model, optimizer=optimizer, value_head=value_head, inputs=inputs):
                value_head(model(**inputs, output_hidden_states=True).hidden_states[-1]).square().mean().backward()
                optimizer.step()

            if dist.all_reduce(differ := torch.tensor(seed, device=device)) or differ:
                with pytest.raises(ValueError, match=r"differs between ranks.*same seed"):
                    train()
            else:
                train(), train()
                assert_equal_across_ranks(value_head.weight)


def test_a_layer_that_is_added_late_or_lies_outside():
    run_ranks(late_layers, 2)


def hand_built_models():
    mesh, device = seeded_mesh()
    ids = torch.arange(12, device=device).view(2, 6)
    for fault in (None, "same seed", "sum_gradients_over_tp"):
        torch.manual_seed(0)
        options = {"mesh": mesh, "sequence_parallel": fault == "sum_gradients_over_tp"}
        embedding, head = (
            tpembed.VocabParallelEmbedding(13, 8, **options),
            tpembed.VocabParallelLMHead(8, 13, **options),
        )
        torch.manual_seed(dist.get_rank() if fault == "same seed" else 0)
        plain = nn.Linear(8, 8, device=device)
        plain.weight.register_hook(lambda grad: grad * (1 + 1e-3 * dist.get_rank()))
        optimizer = torch.optim.SGD(nn.ModuleList([embedding, plain, head]).parameters(), 0.1)
        for _ in range(1 if fault else 6):
            head(plain(embedding(ids)), ids).backward()
            with pytest.raises(ValueError, match=fault) if fault else contextlib.nullcontext():
                optimizer.step()
        if not fault:
            assert_equal_across_ranks(plain.weight)


def test_a_hand_built_models_replicated_weights():
    run_ranks(hand_built_models, 2)


def editing_whole_weights(dp_shard):
    model, dense, mesh, device = pair(dp_shard=dp_shard)
    shard(model, mesh)
    parameters = list(model.parameters())

    def edit(each):
        torch.manual_seed(dist.get_rank() if each is model else 0)
        assert {type(parameter) for parameter in each.parameters()} == {nn.Parameter}
        assert each.lm_head.weight is each.get_input_embeddings().weight
        each.lm_head.weight.data[-3:] = torch.randn(3, 32, device=device)
        nn.init.orthogonal_(each.model.layers[0].mlp.down_proj.weight)
        nn.init.normal_(each.model.norm.weight)
        each.model.layers[0].self_attn.q_proj.weight = nn.Parameter(torch.randn(32, 32, device=device))

    for each in (model, dense):
        with tpembed.whole_weights(each):
            edit(each)
    for error, action in ((ZeroDivisionError, "1 / 0"), (ValueError, "head.weight.data = head.weight[:5]")):
        with pytest.raises(error, match=r"zero|resize_token_embeddings"), tpembed.whole_weights(model.lm_head) as head:
            head.weight.data.zero_()
            exec(action, {"head": head})
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert_same_weights(model, dense)
    inputs = batch(device)
    close(model(**inputs).loss, dense(**inputs).loss)


@pytest.mark.parametrize("dp_shard", [1, 2])
def test_whole_weights(dp_shard):
    run_ranks(editing_whole_weights, 2 * dp_shard, args=(dp_shard,))


def resizing():
    cases = [("llama", True, (108,)), ("llama", False, (103, 16)), ("gemma3_text", True, (90,)), ("gpt2", True, (104,))]
    for family, tied, arguments in cases:
        changes = {"layer_types": ["full_attention"]} if "gemma" in family else {}
        model, dense, mesh, device = pair(family=family, tie_word_embeddings=tied, **changes)
        tpembed.parallelize(model, mesh)
        early = OPTIMIZERS["AdamW"](model.parameters())
        for each in (model, dense):
            torch.manual_seed(dist.get_rank() if each is model else 0)
            assert each.resize_token_embeddings(*arguments) is each.get_input_embeddings()
        assert (model.lm_head.weight is model.get_input_embeddings().weight) == tied
        assert model.config.vocab_size == dense.config.vocab_size == model.lm_head.vocab_size
        ids = torch.arange(-12, 0, device=device)[None] + dense.config.vocab_size
        inputs = {"input_ids": ids, "labels": ids}
        oracle = OPTIMIZERS["AdamW"](dense.parameters())
        close(step(model, early, inputs), step(dense, oracle, inputs), rtol=1e-4, atol=0)
        assert_same_weights(model, dense)


def test_resizing_after_sharding():
    run_ranks(resizing, 2)


def moving_average(dp_shard):
    model, dense, mesh, device = pair(dp_shard=dp_shard)
    average, oracle = tpembed.MovingAverage(model, 0.6), AveragedModel(dense, multi_avg_fn=get_ema_multi_avg_fn(0.6))
    shard(model, mesh)
    optimizers = [OPTIMIZERS["AdamW"](each.parameters()) for each in (model, dense)]
    for inputs in [batch(device) for _ in range(3)]:
        step(model, optimizers[0], inputs), step(dense, optimizers[1], inputs)
        average.step()
        oracle.update_parameters(dense)
        with average.applied(), torch.no_grad():
            close(model(**inputs).loss, oracle(**inputs).loss)
            assert_same_weights(model, oracle.module)
        assert_same_weights(model, dense)

    # Steps that bf16 would round away.
    layer = tpembed.ColumnParallelLinear(4, 4, bias=False, mesh=mesh, dtype=torch.bfloat16)
    average = tpembed.MovingAverage(layer, 0.999)
    for value in (1, 2, 2):
        layer.weight.data.fill_(value)
        average.step()
        average.load_state_dict(average.state_dict())
    close(whole(average.state[layer.weight]["average"]), torch.full((4, 4), 2 - 0.999**2, device=device))


@pytest.mark.parametrize("dp_shard", [1, 2])
def test_moving_average(dp_shard):
    run_ranks(moving_average, 2 * dp_shard, args=(dp_shard,))


def picking_by_class():
    model, dense, mesh, device = pair()
    shard(model, mesh)
    for each in (model, dense):
        for module in each.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=0.02)
    for ours, theirs in zip(model.parameters(), dense.parameters(), strict=True):
        close(whole(ours).std(), theirs.std(), rtol=0.2, atol=0)
    inputs = batch(device)
    close(model(**inputs).loss, dense(**inputs).loss, rtol=0.02, atol=0)


def keeping_the_models_own_classes():
    for family in ("llama", "phi3", "gemma3_text", "gpt2", "mixtral"):
        model, dense, mesh, device = pair(family=family, num_hidden_layers=2)
        tpembed.parallelize(model, mesh)(**batch(device))
        for each in (model, copy.deepcopy(model)):
            ours = dict(each.named_modules())
            for name, theirs in dense.named_modules():
                module, kind = ours.get(name, theirs), type(theirs)
                assert isinstance(module, kind) and type(module) in [kind] and type(module).__name__ == kind.__name__
            assert type(each.lm_head) not in [nn.Embedding] and nn.Linear not in [tpembed.VocabParallelLMHead]
            assert "Parallel" in repr(each)
        with pytest.raises(NotImplementedError, match=r"would skip.*full_state_dict"):
            torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
    # Its initialiser knows the MLP by its class, and fills a buffer there.
    tpembed.parallelize(tiny_model_of("gemma3n_text"), mesh).apply(
        lambda module: vars(module).pop("_is_hf_initialized", None)
    ).init_weights()


def test_modules_picked_by_class():
    run_ranks(picking_by_class, 2)
    run_ranks(keeping_the_models_own_classes, 2)


def initialising_a_loaded_model(folder, tp, dp_shard):
    mesh, device = seeded_mesh(tp, dp_shard=dp_shard)
    load = transformers.AutoModelForCausalLM.from_pretrained

    def changed(model, around=contextlib.nullcontext):
        before = tpembed.full_state_dict(model)
        with around():
            model.apply(model._init_weights)
        return {key for key, value in tpembed.full_state_dict(model).items() if not torch.equal(value, before[key])}

    tagged = load(folder)
    for parameter in tagged.parameters():
        parameter.decays = parameter.ndim > 1
    for model in (tpembed.parallelize(tagged, mesh), tpembed.from_pretrained(folder, mesh), load(folder).to(device)):
        model.value_head = nn.Linear(32, 2, device=device)
        new = {"value_head.weight"}
        assert changed(model) >= new == changed(model.double()) == changed(model, partial(tpembed.whole_weights, model))
        # A copy of a parameter has none of its attributes.
        assert changed(copy.deepcopy(model)) >= {name for name, each in model.named_parameters() if each.ndim > 1}
        if "_tpembed_state" in vars(model):
            del model.value_head
            assert not changed(tpembed.data_parallel(model, mesh))
    assert all(each.decays == (each.ndim > 1) for each in tagged.parameters())


@pytest.mark.parametrize(("family", "dp_shard"), [pytest.param("llama", 2, marks=pytest.mark.slow), ("mixtral", 1)])
def test_loaded_weights_and_a_parameters_attributes_survive_as_in_dense(tmp_path, family, dp_shard):
    tiny_model(family, num_hidden_layers=1).save_pretrained(tmp_path)
    run_ranks(initialising_a_loaded_model, 2 * dp_shard, args=[tmp_path, 2, dp_shard])


def saving_the_models_own_adapter(folder):
    import peft

    model, dense, mesh, device = pair()
    tpembed.parallelize(model, mesh).add_adapter(peft.LoraConfig(init_lora_weights=False, modules_to_save=["lm_head"]))
    step(model, torch.optim.SGD(model.parameters(), lr=1), inputs := batch(device))
    model.save_pretrained(folder)
    close(peft.PeftModel.from_pretrained(dense, folder)(**inputs).loss, model(**inputs).loss)


def test_save_pretrained_writes_the_models_own_adapter(tmp_path):
    pytest.importorskip("peft")
    run_ranks(saving_the_models_own_adapter, 2, args=[tmp_path])


def halving_the_logits_from_a_global_hook():
    model, dense, mesh, device = pair()
    heads, inputs = (shard(model, mesh).lm_head, dense.lm_head), batch(device)
    with nn.modules.module.register_module_forward_hook(lambda module, _, y: y / 2 if module in heads else None):
        close(model(**inputs).loss, dense(**inputs).loss)


def test_a_global_hook_sees_the_logits():
    run_ranks(halving_the_logits_from_a_global_hook, 2)


def eight_bit_adam():
    import bitsandbytes

    model, dense, mesh, device = pair(hidden_size=64, intermediate_size=128)
    shard(model, mesh)
    optimizers = [bitsandbytes.optim.AdamW8bit(each.parameters(), **ADAM) for each in (model, dense)]
    for inputs in [batch(device) for _ in range(2)]:
        step(model, optimizers[0], inputs), step(dense, optimizers[1], inputs)
    close(tpembed.full_state_dict(model), tpembed.full_state_dict(dense), rtol=0, atol=2e-4)


def test_bitsandbytes():
    pytest.importorskip("bitsandbytes")
    run_ranks(eight_bit_adam, 2)
