"""Layers that are replayed from CUDA graphs, against unmodified transformers and against ordinary calls."""

import copy
import gc
import pickle
import weakref
from contextlib import ExitStack
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import tpembed
from benchmarks.timing import graph_bytes
from support import seeded_mesh
from support.fused_variants import CHANGES, batches, close, pair, results
from support.overlap import delayed, overlapping, traffic
from support.replays import replaying
from support.tiny_models import VOCAB, tiny_model
from support.training_oracle import gradients
from tpembed.models._decoder._replay import FIRST_WAIT, _trial
from tpembed.ops import _recording
from tpembed.testing import run_ranks

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
equal = partial(torch.testing.assert_close, rtol=0, atol=0)


@pytest.fixture
def replays():
    with replaying(DEVICE) as found:
        yield found


def batch(rows=2, length=9, **others):
    return dict.fromkeys(("input_ids", "labels"), torch.randint(VOCAB, (rows, length), device=DEVICE)) | others


def is_replayed(model):
    return "CUDA graphs: the layers are being replayed" in tpembed.summary(model)


def recorded(model, **options):
    for _ in range(FIRST_WAIT + 1):
        results(model, batch(**options))
    assert is_replayed(model)
    model.zero_grad()
    return model


def with_lora(family, **options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, **options)
    dense = peft.get_peft_model(tiny_model(family), config).to(DEVICE)
    return copy.deepcopy(dense), dense


def train_alike(models, compare, steps=FIRST_WAIT + 2, **options):
    """Each step adds up two batches' gradients, so a replay that overwrote the first one's would show."""
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.05) for model in models]
    for _ in range(steps):
        inputs, found = (batch(**options), batch(**options)), []
        for model, optimizer in zip(models, optimizers, strict=True):
            optimizer.zero_grad()
            losses = [(loss := model(**each).loss, loss.backward())[0] for each in inputs]
            found.append((losses, gradients(model)))
            optimizer.step()
        compare(*found)


@pytest.mark.parametrize("variant", ["llama", "qwen3", "gemma3", "olmo2", "granite", "phi3", "lora"])
def test_training_equals_dense(variant, replays):
    model, dense = with_lora("qwen2") if variant == "lora" else pair(variant, DEVICE)
    train_alike([tpembed.parallelize(model) if variant == "lora" else model, dense], close, steps=3)
    assert len(replays) == 6 - FIRST_WAIT


@pytest.mark.parametrize("precision", ["bf16", "autocast", "param_dtype", "fp8"])
def test_a_replay_changes_no_bit(precision, replays):
    if precision == "fp8" and DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs fp8")
    dense = tiny_model("qwen3").to(DEVICE, torch.bfloat16 if precision in ("bf16", "fp8") else torch.float32)
    models = [tpembed.parallelize(copy.deepcopy(dense), cuda_graphs=each, fp8=precision == "fp8") for each in (1, 0)]
    for model in models:
        if precision == "autocast":
            model.forward = torch.autocast(DEVICE, torch.bfloat16)(model.forward)
        elif precision == "param_dtype":
            tpembed.training._mixed_precision.compute_in(torch.bfloat16, model)
    # The math kernel's backward pass repeats its bits.
    with sdpa_kernel(SDPBackend.MATH):
        train_alike(models, equal, steps=3, length=128, use_cache=False)
    assert len(replays) == 6 - FIRST_WAIT and not is_replayed(models[1])


def two_passes_at_once(model, inputs):
    first, second = model(**inputs[0]).loss, model(**inputs[1]).loss
    (first * second).backward()


def two_passes_through_one_graph(model, inputs):
    loss = model(**inputs[0]).loss
    loss.backward(retain_graph=True)
    model(**inputs[1]).loss.backward()
    loss.square().backward()


def keeping_results(model, inputs):
    kept = []
    for each in inputs:
        output = model(each["input_ids"])
        grads = torch.autograd.grad(output.logits.sin().sum(), model.model.layers[0].self_attn.q_proj.weight)
        kept.append((output.logits, grads, [layer.keys for layer in output.past_key_values.layers]))
    return kept


def through_the_cache(model, inputs):
    first = model(**inputs[0])
    model(inputs[1]["input_ids"], past_key_values=first.past_key_values).logits.sin().sum().backward()


def with_a_hook_on_a_weight(model, inputs):
    seen = []
    model.model.layers[1].input_layernorm.weight.register_hook(lambda grad: seen.append(grad) or 2 * grad)
    model(**inputs[0]).loss.backward()
    return seen


def moving_weights_between_the_passes(model, inputs):
    loss = model(**inputs[0]).loss
    for each in model.parameters():
        each.data = each.data.clone()
    loss.backward()


def dropping_a_loss(model, inputs):
    model(**inputs[0])
    model(**inputs[1]).loss.backward()


@pytest.mark.parametrize(
    ("habit", "count"),
    [
        *((two_passes_at_once, 1), (two_passes_through_one_graph, 1), (keeping_results, 2), (through_the_cache, 1)),
        *((with_a_hook_on_a_weight, 1), (dropping_a_loss, 2), (moving_weights_between_the_passes, 1)),
    ],
)
def test_habits(habit, count, replays):
    model, dense = pair("qwen3", DEVICE)
    recorded(model)
    inputs = batch(), batch()
    close(*((habit(each, inputs), gradients(each)) for each in (model, dense)))
    assert len(replays) == 1 + count


def other_data(model, *_):
    weight = model.model.layers[0].mlp.up_proj.weight
    weight.data = weight.data.flip(0)


def other_scale(model, *_):
    model.model.layers[1].self_attn.scaling *= 3


def tied(model, *_):
    model.model.layers[1].input_layernorm.weight = model.model.layers[0].input_layernorm.weight


def swapped_layers(model, *_):
    model.model.layers = nn.ModuleList(reversed(model.model.layers))


def saved_in_16_bits(model, seen, undo):
    undo(torch.autograd.graph.saved_tensors_hooks(lambda each: seen.append(0) or each.detach(), lambda each: each))


def test_a_change_between_steps_takes_effect():
    for number, change in enumerate([*CHANGES, other_data, other_scale, tied, swapped_layers, saved_in_16_bits]):
        found, inputs = [], batch(use_cache=False)
        with replaying(DEVICE) as replays, mock.patch("tpembed.models._decoder._replay.FIRST_WAIT", 1):
            model, dense = pair("qwen3", DEVICE, changes={"num_attention_heads": 4})
            for _ in range(2):
                results(model, inputs)
            assert len(replays) == 1
            for each in (model, dense):
                with ExitStack() as stack:
                    each.zero_grad()
                    change(each, seen := [], stack.enter_context)
                    loss = each(**inputs).loss + sum(seen)
                    loss.backward()
                found.append((loss, gradients(each), bool(seen)))
        close(*found, msg=lambda text, number=number: f"change {number}: {text}")


def test_an_adapter_may_be_rescaled_or_merged(replays):
    model, dense = with_lora("llama")
    recorded(tpembed.parallelize(model))
    for change in (lambda layer: layer.scale_layer(3), lambda layer: layer.merge()):
        for each in (model, dense):
            change(each.base_model.model.model.layers[0].mlp.up_proj)
        close(*(results(each, inputs) for inputs in [batch()] for each in (model, dense)))


def test_what_needs_the_host_is_not_replayed(replays):
    checkpointed, some = pair("llama", DEVICE)[0], batches(DEVICE)
    checkpointed.gradient_checkpointing_enable()
    for model, inputs in (
        (checkpointed, batch()),
        (pair("llama", DEVICE, changes={"attention_dropout": 0.5})[0], batch()),
        (tpembed.parallelize(with_lora("llama", lora_dropout=0.5)[0]), batch()),
        (pair("mixtral", DEVICE)[0], batch()),
        *((pair("llama", DEVICE)[0], some[name][0]) for name in ("packed", "left")),
    ):
        for _ in range(FIRST_WAIT + 2):
            results(model.train(), inputs)
    assert not replays


def test_lengths_that_seldom_repeat_are_seldom_recorded(replays):
    model, _ = pair("llama", DEVICE)
    for length in (5, 6, 7):
        for _ in range(FIRST_WAIT + 1):
            results(model, batch(length=length))
    assert len(replays) == 1


def test_a_weight_that_changes_between_the_passes_is_an_error(replays):
    model = recorded(pair("llama", DEVICE)[0])
    weight = model.model.layers[1].mlp.up_proj.weight
    for change, message in (
        (weight.detach().neg_, "inplace"),
        (lambda: weight.untyped_storage().resize_(0), "resized"),
    ):
        loss = model(**batch()).loss
        change()
        with pytest.raises(RuntimeError, match=message):
            loss.backward()
        del loss


def test_an_idle_adapter_takes_no_part(replays):
    model, dense = with_lora("llama")
    for each in (model, dense):
        each.add_adapter("idle", each.peft_config["default"])
    recorded(tpembed.parallelize(model))
    idle = [each.requires_grad_() for name, each in model.named_parameters() if "idle" in name]
    idle[0].register_hook(lambda grad: grad.clamp(-1, 1))
    for _ in range(4 * FIRST_WAIT + 2):
        model.zero_grad()
        loss = model(**(inputs := batch())).loss
        idle[0].detach().mul_(0.9)
        loss.backward()
    close((loss, gradients(model)), results(dense, inputs))
    assert is_replayed(model)


def compiled(model):
    model.compile(backend="eager", fullgraph=True)
    results(model, batch(use_cache=False))
    # The compiler leaves cycles.
    gc.collect()


def evaluate(model):
    with torch.no_grad():
        model(**batch())


@pytest.mark.parametrize(
    "end",
    [evaluate, compiled, lambda model: results(model, batch(3)), pytest.param(nn.Module.cpu, marks=pytest.mark.gpu)],
)
def test_a_recording_ends_with_its_use(end, replays):
    model = recorded(pair("llama", DEVICE)[0])
    recording = weakref.ref(model.model._tpembed_replayer._recording)
    kept, _ = results(model, batch())
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert not is_replayed(each) and is_replayed(recorded(each))
    end(model)
    assert recording() is None and kept.grad_fn is not None


def test_a_capture_that_fails_leaves_the_ordinary_way(replays, caplog):
    model, dense = pair("llama", DEVICE)
    with mock.patch.object(_recording._Tape, "take_gradient", side_effect=torch.OutOfMemoryError("no room")):
        train_alike([model, dense], close, steps=3)
    assert not replays and "capturing them failed: no room" in caplog.text


@pytest.mark.gpu
def test_the_user_may_capture_a_model_that_is_being_replayed(replays):
    model, dense = pair("llama", DEVICE)
    hidden, graph = torch.randn(2, 9, 32, device=DEVICE), torch.cuda.CUDAGraph()
    call = partial(recorded(model).model, inputs_embeds=hidden, attention_mask=hidden.new_zeros(2, 1, 9, 9))
    with torch.no_grad():
        with torch.cuda.graph(graph):
            found = call(use_cache=False)[0]
        graph.replay()
        close(found, dense.model(**call.keywords)[0])


@pytest.mark.gpu
def test_memory_is_given_back_and_never_runs_short(replays):
    def pools():
        gc.collect()
        return graph_bytes()

    before, model = pools(), recorded(pair("llama", DEVICE)[0])
    assert pools() > before
    evaluate(model)
    assert pools() == before
    model, replays[:] = pair("llama", DEVICE)[0], []
    with mock.patch.object(_trial, "_USABLE", 1e-9):
        train_alike([model], lambda found: None)
    assert not replays


def on_ranks(variants):
    mesh, _ = seeded_mesh()
    for variant, shape in variants:
        if variant == "lora":
            model, dense = with_lora("qwen3")
            tpembed.parallelize(model, mesh)
        else:
            model, dense = pair(variant, DEVICE, mesh)
        with overlapping(), replaying(DEVICE) as replays, mock.patch("tpembed.models._decoder._replay.FIRST_WAIT", 1):
            train_alike([model, dense], close, steps=2, rows=shape[0], length=shape[1])
            assert len(replays) == 3, variant
            if variant != "lora":
                inputs = [batch(*shape), batch(*shape)]
                for each in (model, dense):
                    each.zero_grad()
                    through_the_cache(each, inputs)
                close(gradients(model), gradients(dense))
                assert len(replays) == 4, variant


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("ranks", "variants"), [(2, [("qwen3", (5, 7)), ("olmo2", (1, 37)), ("lora", (2, 8))]), (3, [("llama", (5, 7))])]
)
def test_split_layers_equal_dense(ranks, variants):
    run_ranks(on_ranks, ranks, args=[variants])


def one_rank_differs():
    mesh, _ = seeded_mesh()
    (model, dense), inputs = pair("llama", DEVICE, mesh), batch(use_cache=False)
    first = dist.get_rank() == 0
    with overlapping(), replaying(DEVICE) as replays, sdpa_kernel(SDPBackend.MATH):
        expected = results(model, inputs)
        recorded(model, use_cache=False)
        for side in ("link", "compute"):
            with delayed(side, DEVICE):
                equal(results(model, inputs), expected)
        # Only the first rank keeps a graph, and later only it has another attribute.
        kept, count = model(**inputs).loss if first else model(**inputs).loss.detach(), len(replays)
        close(results(model, inputs), results(dense, inputs))
        del kept
        vars(model.model.layers[0]).update({"note": 1} if first else {})
        torch.autograd.grad(model(**inputs).loss, model.model.layers[1].mlp.down_proj.weight)
        equal(results(model, inputs), expected)
        assert len(replays) == count and not is_replayed(model)
    # A length that suggests replays, and so a split, with a buffer and then a cache on one rank alone.
    (model, dense), inputs = pair("llama", DEVICE, mesh, {"use_cache": False}), batch(1, 128)
    with replaying(DEVICE), traffic() as events:
        recorded(model, rows=1, length=128)
        model.config.use_cache = first
        close(results(model, inputs), results(dense, inputs))
        if first:
            model.model.layers[0].register_buffer("largest", torch.zeros(1))
        close(results(model, inputs), results(dense, inputs))
        with torch.no_grad():
            reference = model.model(inputs["input_ids"])[0]
        equal(model.model(inputs["input_ids"])[0], reference)
    assert events.count("gather") >= 6 * 8 + 2 * 4


@pytest.mark.ranks
def test_ranks_replay_together_and_a_delay_changes_no_bit():
    run_ranks(one_rank_differs, 2, timeout=120)
