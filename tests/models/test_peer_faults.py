"""Faults that other tensor-parallel libraries have shipped, on small inputs. docs/guarantees.md lists them."""

import copy
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import tpembed
from support import ROOT, DenseMLP, assert_equal_across_ranks, assert_same_gradients, relative_error, seeded_mesh, whole
from support.tiny_models import batch, randomised, tiny_model
from support.training_oracle import gradients
from tpembed.testing import run_ranks

close = torch.testing.assert_close


def test_the_guarantees_name_tests_that_exist():
    page = (ROOT / "docs/guarantees.md").read_text(encoding="utf-8")
    rows = [line for line in page.splitlines() if line.startswith("| ") and not line.startswith(("| Fault", "| ---"))]
    assert rows and all("::test_" in row for row in rows)
    for file, name in re.findall(r"`([\w./]+)::(\w+)`", page):
        assert f"\ndef {name}(" in (ROOT / "tests" / file).read_text(encoding="utf-8"), name


def resizes_first():
    mesh, device = seeded_mesh()
    dense = tiny_model(vocab_size=7)
    model = tpembed.parallelize(copy.deepcopy(dense), mesh)
    with pytest.raises(NotImplementedError, match="on the whole model"):
        model.model.resize_token_embeddings(10)
    with pytest.raises(NotImplementedError, match="before data_parallel"):
        tpembed.data_parallel(model, mesh, param_dtype=torch.bfloat16).resize_token_embeddings(10)
    assert model.config.vocab_size == 7
    dense.resize_token_embeddings(10)
    model = tpembed.parallelize(copy.deepcopy(dense), mesh)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    ids = torch.arange(10, device=device)[None]
    torch.autograd.backward([each(ids, labels=ids).loss for each in (model, dense.to(device))])
    assert_same_gradients(model, dense)


@pytest.mark.ranks
def test_resizing_before_sharding():
    run_ranks(resizes_first, 2)


def gemmas_lookup():
    mesh, device = seeded_mesh()
    model = tiny_model("gemma3_text", hidden_size=16)
    nn.init.ones_(model.get_input_embeddings().weight)
    return tpembed.parallelize(model, mesh).get_input_embeddings()(torch.tensor([0, 100], device=device)).tolist()


@pytest.mark.ranks
def test_gemma3_keeps_its_embeddings_scale():
    assert run_ranks(gemmas_lookup, 2) == [[[4.0] * 16] * 2] * 2


def nothing_to_count():
    mesh, device = seeded_mesh()
    model, ids = tpembed.parallelize(tiny_model(num_hidden_layers=1), mesh), batch(device)["input_ids"]
    # In eval mode the loss is transformers' own. Its Trainer passes a count of 0.
    for training in (True, False):
        for count in (None, 0, torch.tensor(0, device=device)):
            loss = model.train(training)(ids, labels=torch.full_like(ids, -100), num_items_in_batch=count).loss
            loss.backward()
            assert loss == 0
    assert not any(whole(parameter.grad).any() for parameter in model.parameters())


@pytest.mark.ranks
def test_a_model_with_nothing_to_count():
    run_ranks(nothing_to_count, 2)


def unequal_micro_batches():
    mesh, device = seeded_mesh(tp=2)
    dense = tiny_model(num_hidden_layers=1)
    model = tpembed.data_parallel(tpembed.parallelize(copy.deepcopy(dense), mesh), mesh)
    ids = batch(device)["input_ids"][:, :4]
    counted = torch.tensor([1, 3, 3, 1], device=device)
    labels = ids.masked_fill(torch.arange(4, device=device) > counted[:, None], -100)
    rows = torch.arange(4).chunk(2)[tpembed.data_rank(mesh)[0]].tolist()
    divisor = tpembed.token_divisor([labels[[row]] for row in rows], mesh)
    for row in rows:
        model(ids[[row]], labels=labels[[row]], num_items_in_batch=divisor).loss.backward()
    dense.to(device)(ids, labels=labels).loss.backward()
    assert_same_gradients(model, dense)


@pytest.mark.ranks
def test_micro_batches_of_1_and_3_tokens_equal_one_batch():
    run_ranks(unequal_micro_batches, 4)


def under_autocast(input_dtype):
    mesh, device = seeded_mesh()
    dense = nn.Sequential(DenseMLP(64, 96, bias=True), nn.Linear(64, 75)).to(device)
    model, exact = tpembed.parallelize(copy.deepcopy(dense), mesh, mlps="0", head="1"), copy.deepcopy(dense).double()
    x, upstream = torch.randn(32, 64, device=device).to(input_dtype), torch.randn(32, 75, device=device).bfloat16()
    results = []
    for each, values in ((model, x.clone()), (dense, x.clone()), (exact, x.double())):
        with torch.autocast(device, torch.bfloat16):
            y = each(values.requires_grad_())
        y.backward(upstream.to(y.dtype))
        results.append([y, values.grad, *(parameter.grad for parameter in each.parameters())])
    for ours, theirs, truth in zip(*results, strict=True):
        assert ours.dtype == theirs.dtype
        assert relative_error(ours, truth) <= 2 * relative_error(theirs, truth)
    assert {parameter.grad.dtype for parameter in model.parameters()} == {torch.float32}


@pytest.mark.ranks
@pytest.mark.parametrize("input_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_with_either_input(input_dtype):
    run_ranks(under_autocast, 2, args=[input_dtype])


def one_extra_draw():
    mesh, device = seeded_mesh()
    model, inputs = tpembed.parallelize(tiny_model("phi3", resid_pdrop=0.5, num_hidden_layers=1), mesh), batch(device)
    if dist.get_rank() == 0:
        torch.rand(1), torch.rand(1, device=device)
    output = model(**inputs, output_hidden_states=True)
    assert_equal_across_ranks(output.hidden_states[-1])
    output.loss.backward()
    torch.optim.SGD(tpembed.param_groups(model), lr=1).step()
    for parameter in model.parameters():
        assert_equal_across_ranks(whole(parameter))


@pytest.mark.ranks
def test_an_extra_draw_on_one_rank_changes_no_dropout_mask():
    run_ranks(one_extra_draw, 2)


def samples_seen():
    from support.stacks import forget_accelerate
    from tpembed.integrations.accelerate import Accelerator

    mesh, samples = tpembed.init_mesh(2), list(range(8))
    forget_accelerate()
    torch.manual_seed(dist.get_rank())
    replica, replicas = tpembed.data_rank(mesh)
    by_hand = DataLoader(samples, sampler=DistributedSampler(samples, replicas, replica))
    prepared = Accelerator(mesh=mesh).prepare(DataLoader(samples, shuffle=True))
    return [[int(sample) for sample in loader] for loader in (by_hand, prepared)]


@pytest.mark.ranks
def test_peers_see_the_same_samples_and_replicas_the_others():
    pytest.importorskip("accelerate")
    for first, peer, second, its_peer in zip(*run_ranks(samples_seen, 4), strict=True):
        assert (first, second) == (peer, its_peer) and sorted(first + second) == list(range(8))


def lora_on_fused_layers():
    import peft

    def adapted(*targets):
        base = tiny_model(tie_word_embeddings=False, num_hidden_layers=1)
        return randomised(peft.get_peft_model(base, peft.LoraConfig(target_modules=list(targets))))

    mesh, device = seeded_mesh()
    dense, inputs = adapted("gate_proj", "lm_head"), batch(device)
    model = tpembed.parallelize(copy.deepcopy(dense), mesh)
    losses = model(**inputs).loss, dense.to(device)(**inputs).loss
    close(*losses)
    torch.autograd.backward(losses)
    close(gradients(model), gradients(dense))


@pytest.mark.ranks
def test_lora_on_the_gate_and_on_the_head_runs():
    pytest.importorskip("peft")
    run_ranks(lora_on_fused_layers, 2)


def adamw_run(folder, steps, resume):
    """The weights and moments before the fourth step, and after it."""
    mesh, device = seeded_mesh()
    model = tpembed.parallelize(tiny_model(vocab_size=7, num_hidden_layers=1), mesh)
    optimizer = torch.optim.AdamW(tpembed.param_groups(model), lr=0.01, eps=1e-3)
    batches = torch.randint(7, (4, 2, 6)).to(device)

    def state():
        return {
            name: {key: whole(value).to("cpu", copy=True) for key, value in {"weight": p, **optimizer.state[p]}.items()}
            for name, p in model.named_parameters()
        }

    if resume:
        tpembed.checkpoint.load(folder, model, optimizer)
    for step in steps:
        if step == 3:
            before = state()
            if not resume:
                tpembed.checkpoint.save(folder, model, optimizer)
        model(batches[step], labels=batches[step]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return before, state()


@pytest.mark.ranks
def test_three_steps_on_two_ranks_resume_on_three(tmp_path):
    saved, expected = run_ranks(adamw_run, 2, args=[tmp_path, range(4), False])[0]
    for loaded, stepped in run_ranks(adamw_run, 3, args=[tmp_path, [3], True]):
        close(loaded, saved, rtol=0, atol=0)
        close(stepped, expected)
