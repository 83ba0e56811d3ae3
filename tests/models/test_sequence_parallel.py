"""Sequence parallelism and overlap through whole models, against unmodified transformers."""

import copy
import gc
import io
import itertools
from contextlib import ExitStack, nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import tpembed
from benchmarks.llama import LLAMA_3_8B
from support import assert_equal_across_ranks, relative_error, seeded_mesh
from support.fused_variants import CHANGES, LENGTH, VARIANTS, batches, close, pair, results
from support.overlap import delayed, overlapping, traffic
from support.tiny_models import VOCAB, tiny_model
from support.training_oracle import assert_trains_alike, gradients
from tpembed.distributed._layout import Layout
from tpembed.models._decoder._split import _choice
from tpembed.testing import run_ranks

pytestmark = pytest.mark.ranks


def shapes(device):
    """Beside the usual batches: one sequence, sizes that no ranks divide, fewer tokens than ranks, and embeddings."""
    found = {name: inputs for name, (inputs, _) in batches(device).items() if name != "labels on the padding"}
    for rows, length in ((1, 37), (5, 7), (1, 2)):
        found[f"{rows}x{length}"] = dict.fromkeys(
            ("input_ids", "labels"), torch.randint(VOCAB, (rows, length), device=device)
        )
    positions = torch.cat([torch.arange(each, device=device) for each in (3, 29, 5)])[None]
    found["a document across the middle"] = found["1x37"] | {"position_ids": positions, "use_cache": False}
    found["embeddings"] = {"inputs_embeds": torch.randn(5, 7, 32, device=device), "labels": found["5x7"]["labels"]}
    return found


def assert_splits_and_equals(model, dense, inputs, label, parts=2):
    with traffic() as events:
        found = results(model, inputs)
    close(found, results(dense, inputs), msg=lambda text: f"{label}: {text}")
    # For each of two layers, two blocks and two passes.
    assert events.count("gather") >= 8 * parts and events.count("gather") < 8 * parts + 8, label


def families(variants, names):
    mesh, device = seeded_mesh()
    for variant in variants:
        model, dense = pair(variant, device, mesh)
        for name, inputs in shapes(device).items():
            keeps_padding = "num_experts" in VARIANTS[variant][1] and "attention_mask" in inputs
            if (names is None or name in names) and not keeps_padding:
                with overlapping():
                    assert_splits_and_equals(model, dense, inputs, f"{variant}, {name}")


@pytest.mark.parametrize(("ranks", "variant"), [(2, "qwen2_moe"), (3, "llama"), (4, "qwen3")])
def test_loss_and_gradients_equal_dense(ranks, variant):
    run_ranks(families, ranks, args=[[variant], ["packed", "right", "1x37", "5x7"]])


@pytest.mark.parametrize(
    ("ranks", "variants", "names"),
    [
        (2, ["qwen2", "smollm3", "gemma3", "olmo3", "glm4_moe", "granitemoe"], ["packed", "left"]),
        (3, ["phi3"], None),
        pytest.param(2, [each for each in VARIANTS if each != "gemma2"], ["packed", "1x37"], marks=pytest.mark.slow),
        pytest.param(4, ["qwen3", "olmo2", "qwen2_moe"], None, marks=pytest.mark.slow),
    ],
    ids=["families", "shapes", "all families", "all shapes"],
)
def test_other_families_and_shapes(ranks, variants, names):
    run_ranks(families, ranks, args=[variants, names])


def with_kernels():
    """On a GPU the other tests have them too. Triton's interpreter is slow, so this model is smaller still."""
    mesh, device = seeded_mesh()
    model, dense = pair("qwen3", device, mesh, {"intermediate_size": 8, "num_attention_heads": 2})
    ids = torch.randint(VOCAB, (2, 3), device=device)
    with overlapping(), mock.patch("tpembed.ops._dispatch.uses_kernels", lambda tensor: True):
        assert_splits_and_equals(model, dense, {"input_ids": ids, "labels": ids}, "kernels")


def test_the_kernels_equal_dense():
    pytest.importorskip("triton")
    run_ranks(with_kernels, 2)


def choices():
    mesh, device = seeded_mesh()
    inputs = shapes(device)["5x7"]
    for option, context, line in ((None, nullcontext, "from"), (False, overlapping, "off")):
        model, dense = pair("llama", device, mesh, sequence_parallel=option)
        assert f"Sequence parallelism: {line}" in tpembed.summary(model)
        with context(), mock.patch.object(_choice.Splitting, "vote", side_effect=AssertionError):
            assert_splits_and_equals(model, dense, inputs, option, parts=0)
    model, dense = pair("granite", device, mesh, sequence_parallel=True)
    for name, each in shapes(device).items():
        with mock.patch.object(_choice, "LEAST_GAIN", 1e6):
            assert_splits_and_equals(model, dense, each, name, parts=1)
    model.model.layers[1].compile(backend="eager")
    assert "Sequence parallelism: off, because layer 1 is compiled" in tpembed.summary(model)
    assert_splits_and_equals(model, dense, inputs, "compiled", parts=0)
    with pytest.raises(NotImplementedError, match="but attention stays replicated"):
        pair("llama", device, mesh, sequence_parallel=True, attention=False)
    with pytest.raises(ValueError, match="sequence_parallel"):
        pair("llama", device, mesh, sequence_parallel=dist.get_rank() == 0)


def test_larger_batches_take_more_parts():
    config = LLAMA_3_8B.build(torch.device("meta"), torch.bfloat16).config
    splitting = _choice.Splitting(Layout(size=8), always=False)
    assert [splitting.parts(config, tokens, False) for tokens in (8192, 16384, 32768)] == [0, 1, 2]
    assert [splitting.parts(config, tokens, True) for tokens in (512, 4096, 8192)] == [1, 1, 2]
    # Two ranks have little traffic to hide.
    splitting = _choice.Splitting(Layout(size=2), always=False)
    assert [splitting.parts(config, *each) for each in ((512, True), (512, False), (8192, True))] == [1, 0, 0]


def test_the_option_and_the_shape_choose():
    run_ranks(choices, 2)


def outputs():
    mesh, device = seeded_mesh()
    for variant, name in (("qwen3", "5x7"), ("qwen3", "right"), ("llama", "1x37")):
        inputs, found = shapes(device)[name], []
        ids = inputs["input_ids"]
        mask = nn.functional.pad(inputs.get("attention_mask", torch.ones_like(ids)), (0, 2), value=1)
        for model in pair(variant, device, mesh):
            with overlapping():
                first = model(**inputs)
                later = model(ids[:, :2], mask, past_key_values=first.past_key_values).logits
                logits, hidden = model(ids).logits, model.model(ids).last_hidden_state
                with torch.inference_mode():
                    evaluated = model.eval()(input_ids=ids, labels=ids)
                    evaluated = evaluated.loss, evaluated.logits
            torch.save(hidden, io.BytesIO())
            total = later.square().mean() + logits.square().mean() + hidden.sin().mean()
            # A pass that stops halfway, and then two through the same graph.
            torch.autograd.grad(total, model.model.layers[1].mlp.down_proj.weight, retain_graph=True)
            total.backward(retain_graph=True)
            (total + first.loss).backward()
            found.append((later, logits, hidden, evaluated, gradients(model)))
        close(*found)


def test_whatever_the_model_returns_is_whole():
    run_ranks(outputs, 2)


def changes():
    mesh, device = seeded_mesh()
    inputs = shapes(device)["5x7"] | {"use_cache": False}

    padded = shapes(device)["right"] | {"use_cache": False}
    padded["attention_mask"][1, 0] = 1

    def late_hook(model, seen, undo):
        late = partial(model.model.layers[1].self_attn.o_proj.register_forward_hook, lambda *a: 2 * a[2])
        model.model.embed_tokens.register_forward_hook(lambda *_: late() and None)

    def wrapped(model, seen, undo):
        model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])

    with overlapping():
        for number, change in enumerate([*CHANGES, late_hook, wrapped]):
            found = []
            for model in pair("qwen3", device, mesh, {"num_attention_heads": 4}):
                with ExitStack() as stack:
                    change(model, seen := [], stack.enter_context)
                    loss = model(**padded).loss + sum(seen)
                    loss.backward()
                found.append((loss, gradients(model)))
            close(*found, msg=lambda text, number=number: f"change {number}: {text}")

        for variant, block in (("qwen3", "self_attn"), ("qwen2_moe", "mlp.gate")):
            model, dense = pair(variant, device, mesh)
            exact, seen = results(dense, inputs), []
            for path in ("", ".embed_tokens", ".norm", ".layers.0", f".layers.1.{block}"):
                with ExitStack() as stack:
                    if dist.get_rank() == 0:
                        module = model.get_submodule(f"model{path}")
                        stack.enter_context(module.register_forward_hook(lambda *a, seen=seen: seen.append(a[2][0])))
                    close(results(model, inputs), exact)
            assert [len(each) for each in seen] == [5, 7, 7, 7, 35 if "gate" in block else 5] * (dist.get_rank() == 0)
            close(results(model, inputs | {"output_hidden_states": dist.get_rank() == 0}), exact)


@pytest.mark.slow
def test_what_could_tell_gets_whole_sequences_even_on_one_rank():
    run_ranks(changes, 2)


def different_batches():
    mesh, device = seeded_mesh()
    model, dense = pair("llama", device, mesh)
    ids = torch.randint(VOCAB, (1, 9), device=device)
    # One token is too few to split, so only the second rank would vote.
    with overlapping():
        with pytest.raises(ValueError, match="different batches"):
            model.model(ids[:, : 1 + 8 * dist.get_rank()])
        close(model.model(ids).last_hidden_state, dense.model(ids).last_hidden_state)


def test_a_decoder_whose_peers_batches_lie_on_both_sides_of_the_threshold_raises():
    run_ranks(different_batches, 2, timeout=60)


def with_lora(model, **options):
    import peft

    torch.manual_seed(1)
    targets = options.pop("target_modules", r".*\.(q|k|v|o|gate|up|down)_proj")
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, init_lora_weights=False, **options))


def adapters():
    mesh, device = seeded_mesh()
    some, attention = ["v_proj", "down_proj"], ["q_proj", "o_proj"]
    cases = ("qwen3", {}), ("llama", {"target_modules": some}), ("qwen2_moe", {"target_modules": attention})
    for variant, options in cases:
        family, settings = VARIANTS[variant]
        dense = with_lora(tiny_model(family, **copy.deepcopy(settings)), **options).to(device)
        model = tpembed.parallelize(copy.deepcopy(dense), mesh)
        for name in ("5x7", "1x37"):
            with overlapping():
                assert_splits_and_equals(model, dense, shapes(device)[name], f"{variant}, {name}")


@pytest.mark.parametrize("ranks", [2, 4])
def test_lora_keeps_the_overlap(ranks):
    pytest.importorskip("peft")
    run_ranks(adapters, ranks)


def flat(found):
    return torch.cat([each.flatten().float() for each in found.values()])


def precisions():
    mesh, device = seeded_mesh()
    inputs = shapes(device)["plain"]
    for variant in ("llama", "gemma3", "olmo2"):
        _, dense = pair(variant, device)
        exact = flat(results(dense.bfloat16().float(), inputs)[1])
        for autocast in (False, True):
            narrow, errors = copy.deepcopy(dense) if autocast else copy.deepcopy(dense).bfloat16(), []
            for model in (tpembed.parallelize(copy.deepcopy(narrow), mesh), narrow):
                model.zero_grad()
                with overlapping(), torch.autocast(device, torch.bfloat16, enabled=autocast):
                    loss = model(**inputs).loss
                loss.backward()
                errors.append(relative_error(flat(gradients(model)), exact))
            assert errors[0] <= 2 * errors[1], (variant, autocast)
    mixed = tpembed.data_parallel(tpembed.parallelize(copy.deepcopy(dense), mesh), mesh, param_dtype=torch.bfloat16)
    with overlapping(), traffic() as events:
        assert relative_error(flat(results(mixed, inputs)[1]), exact) <= 3 * errors[1] and "gather" in events
    if device == "cpu" or torch.cuda.get_device_capability() >= (8, 9):
        model, dense = pair("llama", device, mesh, fp8=True, recompute=True)
        inputs = shapes(device)["5x7"]
        with overlapping(), traffic() as events:
            error = relative_error(flat(results(model, inputs)[1]), flat(results(dense, inputs)[1]))
        assert 0.01 < error < 0.2 and events.count("gather") >= 16


def test_16_bits_autocast_and_fp8():
    run_ranks(precisions, 2)


def dropout():
    """Checkpointing must draw the same masks again, in both of its forms."""
    mesh, device = seeded_mesh()
    inputs, found = shapes(device)["5x7"] | {"use_cache": False}, []
    base = tiny_model("phi3", attention_dropout=0.3, resid_pdrop=0.2)
    dense = with_lora(base, target_modules=["qkv_proj", "o_proj", "down_proj"], lora_dropout=0.3).to(device)
    model = tpembed.parallelize(copy.deepcopy(dense), mesh).train()
    model.enable_input_require_grads()
    with overlapping():
        for reentrant in (True, False):
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
            torch.manual_seed(2)
            found.append(results(model, inputs))
        close(*found)
        assert_equal_across_ranks(found[0][0])
        assert abs(found[0][0] - results(model, inputs)[0]) > 1e-4
        close(results(model.eval(), inputs), results(dense.eval(), inputs))


def test_dropout():
    pytest.importorskip("peft")
    run_ranks(dropout, 2)


def lora_masks():
    """PEFT gets the masks that the ranks drew for the two parts, from generators that differ."""
    from tpembed.integrations.peft import _lora

    mesh, device = seeded_mesh()
    dense = with_lora(tiny_model("llama", num_hidden_layers=1), lora_dropout=0.3).to(device).train()
    model, ids = tpembed.parallelize(copy.deepcopy(dense), mesh), torch.randint(VOCAB, (2, 8), device=device)
    inputs, masks, draw = {"input_ids": ids, "labels": ids}, {}, _lora._draw_mask
    names = {module: name for name, module in model.named_modules()}

    def recorded(dropout, *args):
        masks.setdefault(names[dropout], []).append(mask := draw(dropout, *args))
        return mask

    torch.manual_seed(dist.get_rank())
    with overlapping(), mock.patch.object(_lora, "_draw_mask", recorded):
        found = results(model, inputs)
    assert len(masks) == 7
    for name, (first, second) in masks.items():
        assert not torch.equal(first, second)
        mask = torch.cat((first, second))
        if "o_proj" in name or "down_proj" in name:
            dist.all_gather(shards := [torch.empty_like(mask) for _ in range(2)], mask)
            mask = torch.cat(shards, 1)
        dense.get_submodule(name).forward = lambda x, mask=mask: x * mask.view(x.shape) / 0.7
    close(found, results(dense, inputs))


def test_lora_with_dropout_equals_peft_with_the_same_masks():
    pytest.importorskip("peft")
    run_ranks(lora_masks, 2)


def interruptions():
    mesh, device = seeded_mesh()
    inputs = shapes(device)["5x7"]

    def interrupting_at(number):
        calls = itertools.count()

        def hook(tensor):
            if next(calls) == number:
                raise KeyboardInterrupt
            return tensor.detach()

        return hook

    for variant in ("llama", "qwen2_moe"):
        model, dense = pair(variant, device, mesh)
        for number in (4, 11, 22):
            for hooks in ((interrupting_at(number), torch.detach), (torch.detach, interrupting_at(number))):
                with overlapping():
                    with pytest.raises(KeyboardInterrupt), torch.autograd.graph.saved_tensors_hooks(*hooks):
                        results(model, inputs)
                    assert_splits_and_equals(model, dense, inputs, f"{variant}, {number}")


def test_a_pass_that_is_interrupted_with_collectives_on_their_way_does_not_spoil_the_next():
    run_ranks(interruptions, 2)


def training(dp_shard, checkpointing, lora):
    mesh, device = seeded_mesh(tp=2, dp_shard=dp_shard)
    dense = tiny_model("qwen3", use_cache=False, attention_bias=True).to(device)
    dense = with_lora(dense) if lora else dense
    model = tpembed.parallelize(copy.deepcopy(dense), mesh)
    if checkpointing is not None:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing})
    with overlapping(), traffic() as events:
        assert_trains_alike(tpembed.data_parallel(model, mesh), dense, mesh, steps=2)
    assert events.count("gather") >= 4 * 16


@pytest.mark.parametrize(
    ("ranks", "dp_shard", "checkpointing", "lora"),
    [
        *((2, 1, None, False), (2, 1, True, False), (4, 2, False, True)),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in ((4, 2, None, False), (4, 1, True, False))),
    ],
)
def test_trains_with_fsdp_checkpointing_and_accumulation(ranks, dp_shard, checkpointing, lora):
    pytest.importorskip("peft")
    run_ranks(training, ranks, args=[dp_shard, checkpointing, lora])


def unequal_replicas():
    from support import deepspeed_runs as runs

    mesh, device = seeded_mesh(tp=2)
    dense, replica = runs.qwen3().to(device), tpembed.data_rank(mesh)[0]
    engine = runs.engine_for(dense, mesh, runs.zero_config(2, gradient_accumulation_steps=1, gradient_clipping=0))
    optimizer = torch.optim.AdamW(dense.parameters(), **runs.ADAM)

    def batch(*shape, **others):
        return dict.fromkeys(("input_ids", "labels"), torch.randint(VOCAB, shape, device=device)) | others

    def step(pair, parts):
        with mock.patch.object(_choice.Splitting, "thresholds", return_value=(10, 20, 99)), traffic() as events:
            engine.backward(engine(**pair[replica]).loss)
        engine.step()
        assert events.count("gather") // 8 == parts
        (sum(dense(**each).loss for each in pair) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
        close(tpembed.full_state_dict(engine.module), dense.state_dict(), check_device=False)

    step((batch(1, 4), batch(1, 24)), parts=0)
    step((batch(1, 24), batch(1, 12)), parts=1)
    step((batch(1, 25), batch(3, 9)), parts=2)
    # Both of one replica's parts get rows of zeros, and none of the other's.
    step((batch(2, 11), batch(2, 12)), parts=2)
    step((batch(1, 24, output_hidden_states=True), batch(1, 24)), parts=0)
    engine.eval()
    step((batch(1, 4), batch(1, 24)), parts=0)
    if replica == 0:
        inputs = batch(1, 24)
        with overlapping():
            close(engine(**inputs).loss, dense(**inputs).loss)


def test_deepspeeds_replicas_may_have_batches_on_both_sides_of_a_threshold():
    pytest.importorskip("deepspeed")
    run_ranks(unequal_replicas, 4, timeout=120)


def order():
    mesh, device = seeded_mesh()
    inputs = shapes(device)["plain"] | {"use_cache": False}
    for variant in ("mistral", "mixtral"):
        model, _ = pair(variant, device, mesh, {"num_hidden_layers": 4})
        with overlapping(), traffic(matmuls=True) as events:
            results(model, inputs)
        # Only the first part's two collectives after the embedding and the last one's before the loss, in each pass.
        assert events.count("gather") == 36 and events.count("exposed") <= 8, (variant, "".join(e[0] for e in events))


def test_each_collective_between_the_ends_has_a_matmul_to_hide_behind():
    run_ranks(order, 2)


def delays():
    mesh, device = seeded_mesh()
    for variant, checkpointing in (("qwen3", False), ("qwen3", True), ("qwen2_moe", False)):
        model, _ = pair(variant, device, mesh, {"use_cache": False})
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        for name in ("5x7", "1x37"):
            inputs = shapes(device)[name]
            # The math kernel's backward pass repeats its bits.
            with overlapping(), nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
                expected = results(model, inputs)
                for side in ("link", "compute"):
                    with delayed(side, device):
                        torch.testing.assert_close(results(model, inputs), expected, rtol=0, atol=0)


def test_a_delay_on_either_stream_changes_no_bit():
    run_ranks(delays, 2)


def held_bytes(device):
    gc.collect()
    if device == "cuda":
        return torch.cuda.memory_allocated()
    return sum(each.nbytes for each in gc.get_objects() if type(each) is torch.Tensor)


def long_run(steps):
    mesh, device = seeded_mesh()
    model, _ = pair("qwen3", device, mesh, {"attention_bias": True})
    optimizer, held = torch.optim.AdamW(model.parameters(), 1e-2, foreach=False), []
    replicated = [each for each in model.parameters() if type(each) is nn.Parameter]
    before = torch.cat([each.detach().flatten() for each in replicated])
    with overlapping():
        for step in range(steps):
            ids = torch.randint(VOCAB, (1 + step % 3, 2 + step * 7 % LENGTH), device=device)
            model(input_ids=ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            del ids
            if step in (9, steps - 1):
                held.append(held_bytes(device))
    after = torch.cat([each.detach().flatten() for each in replicated])
    assert_equal_across_ranks(after)
    assert (after != before).all() and held[1] <= held[0]


@pytest.mark.parametrize("steps", [20, pytest.param(200, marks=pytest.mark.slow)])
def test_replicated_weights_stay_equal_and_memory_does_not_grow(steps):
    run_ranks(long_run, 2, args=[steps])
