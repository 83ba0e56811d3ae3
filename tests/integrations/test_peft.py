"""LoRA under tensor parallelism, against unmodified PEFT in a single process."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import tpembed
from support import assert_equal_across_ranks, run_as_user, seeded_mesh, torchrun
from support.tiny_models import batch, randomised, tiny_model
from support.training_oracle import assert_trains_alike, gradients
from tpembed.testing import run_ranks

peft = pytest.importorskip("peft")
from tpembed.integrations import peft as sharded_peft  # noqa: E402

close = torch.testing.assert_close
ORDERS = ["adapter first", "parallelize first"]


def lora(**changes):
    settings = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    return peft.LoraConfig(**{**settings, **changes})


def adapted(order, base, mesh, config, **options):
    if order == "adapter first":
        return tpembed.parallelize(peft.get_peft_model(base, config), mesh, **options)
    return sharded_peft.get_peft_model(tpembed.parallelize(base, mesh, **options), config)


def pair(order, base, mesh, changes, **options):
    """The sharded model and the plain one, with the same weights and no zero factor."""
    dense = randomised(peft.get_peft_model(copy.deepcopy(base), lora(**changes)))
    model = adapted(order, base, mesh, lora(**changes), **options)
    model.load_state_dict(dense.state_dict())
    return model, dense.to("cpu" if mesh is None else mesh.device_type)


def trains_and_saves(folder, order, tp, dp_shard, family, changes):
    mesh, device = seeded_mesh(tp=tp, dp_shard=dp_shard)
    base = tiny_model(family, attention_bias=True, mlp_bias=True)
    if order == "adapter first":
        base.gradient_checkpointing_enable()
    model, dense = pair(order, base, mesh, changes, recompute=order != "adapter first" and family != "gpt2")
    assert_trains_alike(tpembed.data_parallel(model, mesh), dense, mesh, steps=2)
    prompt = {"input_ids": batch(device)["input_ids"][:1, :4], "max_new_tokens": 2}
    assert torch.equal(model.eval().generate(**prompt), dense.eval().generate(**prompt))
    model.save_pretrained(folder, is_main_process=dist.get_rank() == 0)
    dist.barrier()
    close(peft.load_peft_weights(str(folder), device), peft.get_peft_model_state_dict(dense), rtol=1e-4, atol=1e-5)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("order", "tp", "dp_shard", "family", "changes"),
    [
        *((order, 2, dp_shard, "qwen3", {}) for order in ORDERS for dp_shard in (1, 2)),
        ("parallelize first", 2, 1, "llama", {"bias": "all", "lora_bias": True, "modules_to_save": ["norm"]}),
        ("parallelize first", 4, 1, "llama", {"target_modules": ["q_proj", "up_proj"], "use_rslora": True}),
        ("adapter first", 2, 1, "phi3", {}),
        ("parallelize first", 3, 1, "qwen3", {"lora_bias": True, "modules_to_save": ["q_norm"]}),
        ("adapter first", 3, 1, "olmo2", {"modules_to_save": ["k_norm"]}),
        ("parallelize first", 2, 1, "phi3", {"target_modules": ["qkv_proj", "down_proj"]}),
        pytest.param("parallelize first", 3, 1, "phi3", {"lora_bias": True}, marks=pytest.mark.slow),
        pytest.param("parallelize first", 2, 2, "phi3", {}, marks=pytest.mark.slow),
        ("parallelize first", 2, 1, "gpt2", {"fan_in_fan_out": True}),
    ],
    ids=str,
)
def test_trains_and_saves_as_peft_does(order, tp, dp_shard, family, changes, tmp_path):
    run_ranks(trains_and_saves, tp * dp_shard, args=[tmp_path, order, tp, dp_shard, family, changes])


def loads_disables_and_merges(folder):
    mesh, device = seeded_mesh()
    ids = batch(device)["input_ids"]
    model = sharded_peft.from_pretrained(tpembed.from_pretrained(folder / "base", mesh), folder / "adapter")
    base = type(model.get_base_model()).from_pretrained(folder / "base")
    dense = peft.PeftModel.from_pretrained(base, folder / "adapter").to(device)
    assert not any(parameter.requires_grad for parameter in model.parameters())
    close(model(ids).logits, dense(ids).logits)
    with pytest.raises(NotImplementedError, match="adapter_names is not supported"):
        model(ids, adapter_names=["default", "__base__"] * 2)
    with model.disable_adapter(), dense.disable_adapter():
        close(model(ids).logits, dense(ids).logits)
    merged, expected = model.merge_and_unload(), dense.merge_and_unload()
    close(merged(ids).logits, expected(ids).logits)
    tpembed.checkpoint.export_hf(folder / "merged", merged)
    close(type(base).from_pretrained(folder / "merged").state_dict(), expected.cpu().state_dict())


@pytest.mark.ranks
def test_loads_disables_and_merges(tmp_path):
    base = tiny_model()
    base.save_pretrained(tmp_path / "base")
    randomised(peft.get_peft_model(base, lora())).save_pretrained(tmp_path / "adapter")
    run_ranks(loads_disables_and_merges, 2, args=[tmp_path])


def replicas_stay_equal(order):
    mesh, device = seeded_mesh()
    inputs = batch(device)
    torch.manual_seed(dist.get_rank())
    # In eval mode, as from_pretrained leaves it, only the adapter's dropout is active.
    base = tiny_model(attention_dropout=0.1).bfloat16().eval()
    model = adapted(order, base, mesh, lora(lora_dropout=0.3, init_lora_weights=False))
    masks, stock = {}, torch.nn.Dropout.forward
    paths = ("mlp.up_proj", "mlp.down_proj", "self_attn.q_proj", "self_attn.o_proj")
    names = {base.model.layers[0].get_submodule(path).lora_dropout["default"]: path for path in paths}

    def recorded(dropout, x):
        y = stock(dropout, x)
        if dropout in names:
            masks[names[dropout]] = (y == 0).flatten().tolist()
        return y

    optimizer = torch.optim.AdamW(tpembed.param_groups(model), lr=0.01)
    for _ in range(2):
        # Not by hooks, which would make the blocks gather their features.
        with mock.patch.object(torch.nn.Dropout, "forward", recorded):
            model(**inputs).loss.backward()
        optimizer.step()
    for parameter in model.parameters():
        if parameter.requires_grad:
            assert_equal_across_ranks(parameter)
    return masks


@pytest.mark.ranks
@pytest.mark.parametrize("order", ORDERS)
def test_fp32_factors_on_bf16_weights_stay_equal_despite_seeds_and_dropout(order):
    first, second = run_ranks(replicas_stay_equal, 2, args=[order])
    assert all(any(mask) for mask in first.values())
    assert [name for name in first if first[name] == second[name]] == ["self_attn.q_proj", "mlp.up_proj"]


def after_data_parallel():
    mesh, _ = seeded_mesh(tp=1)
    with pytest.raises(ValueError, match=r"before tpembed\.data_parallel"):
        sharded_peft.get_peft_model(tpembed.data_parallel(tpembed.parallelize(tiny_model(), mesh), mesh), lora())
    model = adapted("parallelize first", tiny_model().bfloat16(), mesh, lora())
    tpembed.data_parallel(model, mesh, param_dtype=torch.bfloat16)(**batch(mesh.device_type)).loss.backward()
    assert {grad.dtype for grad in gradients(model).values()} == {torch.float32}
    with pytest.raises(NotImplementedError, match="cannot be merged after data_parallel"):
        model.merge_and_unload()
    with pytest.raises(NotImplementedError, match="lora_bias cannot be merged"):
        adapted(
            "adapter first", tiny_model(attention_bias=True, mlp_bias=True), mesh, lora(lora_bias=True)
        ).merge_adapter()


@pytest.mark.ranks
def test_bf16_weights_under_fsdp_and_what_must_come_before_it():
    run_ranks(after_data_parallel, 2)


def compiled():
    mesh, device = seeded_mesh()
    model, dense = pair("adapter first", tiny_model(num_hidden_layers=1), mesh, {}, recompute=True)
    model.get_base_model().model.layers[0].compile(fullgraph=True, backend="aot_eager")
    inputs = batch(device)
    torch.autograd.backward([model(**inputs, use_cache=False).loss, dense(**inputs).loss])
    close(gradients(model), gradients(dense))


@pytest.mark.ranks
@pytest.mark.slow
def test_an_adapted_layer_compiles_whole():
    run_ranks(compiled, 2)


def bias_gradient_under_autocast(compiles):
    mesh, device = seeded_mesh()
    model = adapted("adapter first", tiny_model(num_hidden_layers=1, mlp_bias=True), mesh, lora()).float()
    mlp = model.get_base_model().model.layers[0].mlp
    bias = mlp.down_proj.base_layer.bias.requires_grad_()
    if compiles:
        mlp.compile(fullgraph=True, backend="aot_eager")
    x, upstream = torch.randn(2, 50, mlp.hidden_size, device=device)
    with torch.autocast(device, torch.float16):
        out = mlp(x)
    out.backward(upstream.half())
    close(bias.grad, upstream.half().double().sum(0).float())


@pytest.mark.ranks
@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_autocast_does_not_round_the_down_bias_gradient(compiles):
    run_ranks(bias_gradient_under_autocast, 2, args=[compiles])


@pytest.mark.parametrize("order", ORDERS)
def test_without_a_mesh(order):
    model, dense = pair(order, tiny_model(), None, {})
    model = pickle.loads(pickle.dumps(copy.deepcopy(model)))
    inputs = batch("cpu")
    torch.autograd.backward([model(**inputs).loss, dense(**inputs).loss])
    close(gradients(model), gradients(dense))


def condition(model):
    return list(model.modules()), [p.requires_grad for p in model.parameters()], set(vars(model))


REFUSED = [
    (lambda: lora(target_modules=["embed_tokens"], ensure_weight_tying=True), "sharding would untie"),
    (lambda: lora(target_modules=["q_proj"], modules_to_save=["mlp"]), r"layers\.0\.mlp"),
    (lambda: lora(use_dora=True), "DoraLinearVariant, but only plain LoRA"),
    (lambda: peft.IA3Config(), "only LoRA, not IA3Config"),
    (lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "not PromptTuningConfig"),
]


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize(("config", "message"), REFUSED)
def test_refusals_in_either_order(config, message):
    first, second = peft.get_peft_model(tiny_model(), config()), tpembed.parallelize(tiny_model())
    before = condition(first), condition(second)
    with pytest.raises(NotImplementedError, match=message):
        tpembed.parallelize(first)
    with pytest.raises(NotImplementedError, match=message):
        sharded_peft.get_peft_model(second, config())
    assert (condition(first), condition(second)) == before


def test_layer_replication_is_refused_after_parallelize():
    model = tpembed.parallelize(tiny_model("llama"))
    before = condition(model)
    with pytest.raises(NotImplementedError, match="layer_replication"):
        sharded_peft.get_peft_model(model, lora(layer_replication=[(0, 2), (0, 1)]))
    assert condition(model) == before


def added_by_peft_alone(folder, order):
    """As TRL makes a reference adapter. The ranks' seeds differ."""
    mesh, device = seeded_mesh()
    inputs, base = batch(device), tiny_model("qwen3", num_hidden_layers=1)
    first, wider = {"target_modules": ["q_proj", "down_proj"]}, {"r": 2, "trainable_token_indices": [7, 99]}
    dense = randomised(peft.get_peft_model(copy.deepcopy(base), lora(**first))).to(device)
    torch.manual_seed(dist.get_rank())
    if order == "adapter first":
        model = adapted(order, base, mesh, lora(**first))
    else:
        model = peft.get_peft_model(tpembed.parallelize(base, mesh), lora(**first))
    model.load_state_dict(dense.state_dict())
    for each in (model, dense):
        each.add_adapter("ref", each.peft_config["default"])
        for name, parameter in each.named_parameters():
            if ".default." in name:
                each.get_parameter(name.replace(".default.", ".ref.")).data.copy_(parameter.data)
        each.add_adapter("wider", lora(**wider, init_lora_weights=False))
    for name, parameter in model.named_parameters():
        if "wider" in name:
            assert_equal_across_ranks(parameter)
    model.save_pretrained(folder, selected_adapters=["wider"], is_main_process=dist.get_rank() == 0)
    dist.barrier()
    for each in (model, dense):
        each.load_adapter(folder / "wider", "loaded")
    for name in ("ref", "loaded", "default"):
        for each in (model, dense):
            each.zero_grad()
            each.set_adapter(name)
        losses = [each(**inputs).loss for each in (model, dense)]
        torch.autograd.backward(losses)
        close(*losses)
        close(gradients(model), gradients(dense))

    before = condition(model), list(model.peft_config)
    with pytest.raises(ValueError, match=r"peft_config\.other\.r is 1 on rank 0, but 2 on rank 1"):
        model.add_adapter("other", lora(r=1 + dist.get_rank()))
    for changes, message in (({"init_lora_weights": "pissa"}, "needs whole weights"), ({"use_dora": True}, "Dora")):
        with pytest.raises(NotImplementedError, match=message):
            model.add_adapter("other", lora(**first, **changes))
    assert (condition(model), list(model.peft_config)) == before
    close(model(**inputs).loss, losses[0])


@pytest.mark.ranks
@pytest.mark.parametrize("order", ORDERS)
def test_peft_alone_adds_adapters_to_a_sharded_model(order, tmp_path):
    run_ranks(added_by_peft_alone, 2, args=[tmp_path, order])


def added_by_transformers(folder):
    mesh, device = seeded_mesh()
    base, ids = tiny_model(num_hidden_layers=1), batch(device)["input_ids"]
    model = tpembed.parallelize(copy.deepcopy(base), mesh)
    dense = randomised(peft.get_peft_model(base, lora())).to(device)
    model.add_adapter(lora(), "new")
    model.load_state_dict({key.replace(".default.", ".new."): value for key, value in base.state_dict().items()})
    close(model(ids).logits, dense(ids).logits)
    dense.save_pretrained(folder / str(dist.get_rank()))
    model.load_adapter(str(folder / str(dist.get_rank())), "loaded")
    model.set_adapter("loaded")
    close(model(ids).logits, dense(ids).logits)


@pytest.mark.ranks
def test_transformers_own_methods_add_adapters_to_a_sharded_model(tmp_path):
    run_ranks(added_by_transformers, 2, args=[tmp_path])


def test_without_a_mesh_peft_alone_adapts_a_model_but_no_vocabulary_layer_of_your_own():
    base, inputs = tiny_model(), batch("cpu")
    dense = randomised(peft.get_peft_model(copy.deepcopy(base), lora()))
    model = peft.get_peft_model(tpembed.parallelize(base), lora())
    model.load_state_dict(dense.state_dict())
    torch.autograd.backward([model(**inputs).loss, dense(**inputs).loss])
    close(gradients(model), gradients(dense))
    for layer in (
        tpembed.VocabParallelEmbedding(7, 4, scale=2),
        pickle.loads(pickle.dumps(tpembed.VocabParallelLMHead(4, 7))),
    ):
        with pytest.raises(ValueError, match=r"cannot adapt this VocabParallel.*tpembed\.parallelize"):
            peft.get_peft_model(torch.nn.Sequential(layer), peft.LoraConfig(target_modules=["0"]))


def adapted_outside_the_layers():
    mesh, device = seeded_mesh()
    model = tpembed.parallelize(tiny_model(tie_word_embeddings=False), mesh, attention=False)
    with pytest.raises(ValueError, match="cannot adapt this ColumnParallelLinear"):
        by_hand = torch.nn.Sequential(tpembed.ColumnParallelLinear(4, 4, mesh=mesh))
        peft.get_peft_model(by_hand, peft.LoraConfig(target_modules=["0"]))
    before = condition(model)
    for kind in (peft.PromptTuningConfig, peft.PrefixTuningConfig):
        with pytest.raises(NotImplementedError, match="not prompt or prefix tuning"):
            peft.get_peft_model(model, kind(task_type="CAUSAL_LM", num_virtual_tokens=2))
    assert condition(model) == before
    with pytest.raises(NotImplementedError, match="lm_head has PEFT's ParamWrapper"):
        peft.get_peft_model(model, lora(target_modules=["q_proj"], target_parameters=["lm_head.weight"]))
    assert condition(model) == before
    with pytest.raises(NotImplementedError, match="down_proj has PEFT's Linear"):
        peft.get_peft_model(model, peft.IA3Config(target_modules=["down_proj"], feedforward_modules=[]))(
            **batch(device)
        )


@pytest.mark.ranks
def test_peft_alone_adds_nothing_but_lora_to_sharded_layers():
    run_ranks(adapted_outside_the_layers, 2)


def test_a_wrong_order_of_calls_is_refused():
    for model, message in (
        (tiny_model(), "not parallelized"),
        (adapted("parallelize first", tiny_model(), None, lora()), "already has an adapter"),
    ):
        with pytest.raises(ValueError, match=message):
            sharded_peft.get_peft_model(model, lora())


@pytest.mark.ranks(pooled=False)
@pytest.mark.slow
def test_the_example(tmp_path):
    gpu = ["--share-gpu"] if torch.cuda.is_available() else []
    tiny_model(vocab_size=256).save_pretrained(tmp_path / "base")
    # Every batch is the same, so the loss must fall.
    (tmp_path / "text").write_text("a" * 100)
    paths = ["--model", tmp_path / "base", "--text", tmp_path / "text", "--save", tmp_path / "adapter"]
    run = run_as_user([*torchrun(2), "--", "examples/lora.py", *paths, "--bytes", "--steps", "3", *gpu])
    assert run.returncode == 0, run.stderr
    losses = [float(line.split()[-1]) for line in run.stdout.splitlines() if line.startswith("step")]
    assert losses[-1] < losses[0]
    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert all(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)
