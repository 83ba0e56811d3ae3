"""LoRA inside the fused layers' matmuls, against unmodified PEFT in fp64."""

import copy
from collections import Counter
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import tpembed
from support import assert_equal_across_ranks, relative_error, seeded_mesh
from support.tiny_models import batch, randomised, tiny_model
from support.training_oracle import gradients
from tpembed.integrations.peft import _lora
from tpembed.ops.matmul import _alignment
from tpembed.testing import run_ranks

peft = pytest.importorskip("peft")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BIASES = {"attention_bias": True, "mlp_bias": True}
# The family and its config, the adapters, and the options of `parallelize`.
CASES = {
    "all": ("llama", {}, [{"rank_pattern": {"k_proj": 9}, "alpha_pattern": {"up_proj": 1}}], {}),
    "some": ("qwen3", {}, [{"target_modules": ["v_proj", "up_proj"]}], {"recompute": True}),
    "outputs": ("mistral", {}, [{"target_modules": ["o_proj", "down_proj"]}], {}),
    "biases": ("llama", BIASES, [{"bias": "all"}], {"recompute": True}),
    "two": ("olmo2", {}, [{}, {"r": 2, "target_modules": ["q_proj", "gate_proj"], "use_rslora": True}], {}),
    "joined": ("phi3", {}, [{}], {}),
    "joined dropout": ("phi3", {}, [{"lora_dropout": 0.3}], {}),
    "dropout": ("llama", {}, [{"lora_dropout": 0.3}, {"target_modules": ["k_proj", "down_proj"]}], {}),
}


def pair(case, device, mesh=None, dtype=torch.float32, sizes=None, **options):
    family, changes, adapters, own_options = CASES[case]
    configs = [peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": "all-linear", **it}) for it in adapters]
    dense = peft.get_peft_model(tiny_model(family, use_cache=False, **changes, **sizes or {}), configs[0])
    if configs[1:]:
        dense.add_adapter("second", configs[1])
        dense.base_model.set_adapter(["default", "second"])
    randomised(dense.train()).to(device, dtype)
    return tpembed.parallelize(copy.deepcopy(dense), mesh, **own_options | options), dense.double()


@contextmanager
def only_fused():
    # PEFT's `forward` starts with this.
    with mock.patch.object(peft.tuners.lora.Linear, "_check_forward_args", side_effect=AssertionError("not fused")):
        yield


def results(model, inputs):
    model.zero_grad()
    torch.manual_seed(1)
    loss = model(**inputs).loss
    loss.backward()
    return {"loss": loss.detach(), **gradients(model)}


def assert_follows(model, dense, inputs, tolerance=1e-4, context=None):
    with only_fused(), context or nullcontext():
        found = results(model, inputs)
    exact = results(dense, inputs)
    assert found.keys() == exact.keys()
    # A key's bias has no gradient in theory, apart from RoPE.
    errors = {name: relative_error(found[name], exact[name]) for name in exact if "k_proj.base_layer.bias" not in name}
    assert max(errors.values()) < tolerance, errors
    return max(errors.values())


@pytest.mark.parametrize("case", CASES)
def test_one_device_follows_peft(case):
    # Only on the CPU does PEFT's dropout draw the same masks.
    device = "cpu" if "dropout" in case else DEVICE
    model, dense = pair(case, device)
    assert_follows(model, dense, inputs := batch(device))
    with torch.no_grad():
        for disabled in (False, True):
            with model.disable_adapter() if disabled else nullcontext(), only_fused():
                found = model.eval()(inputs["input_ids"]).logits
            with dense.disable_adapter() if disabled else nullcontext():
                assert relative_error(found, dense.eval()(inputs["input_ids"]).logits) < 1e-5


@pytest.mark.parametrize("backend", ["triton"])
@pytest.mark.parametrize(("case", "in_epilogue"), [("all", True), ("some", True), ("joined", True), ("biases", False)])
def test_the_kernels_with_a_padded_width(device, epilogue, monkeypatch, case, in_epilogue):
    from tpembed_kernels.matmul import swiglu_matmuls

    monkeypatch.setattr("tpembed.ops.mlp._mlp.SMALLEST_FOR_EPILOGUE", 1)
    for threshold in ("LEAST_WORK", "LEAST_REUSE"):
        monkeypatch.setattr(_alignment, threshold, 1)
    model, dense = pair(case, device, dtype=epilogue, sizes={"num_hidden_layers": 1})
    with mock.patch.object(swiglu_matmuls, "project_down_backward", wraps=swiglu_matmuls.project_down_backward) as ran:
        assert_follows(model, dense, batch(device, rows=2), 1e-4 if epilogue == torch.float32 else 0.1)
    assert ran.called == (in_epilogue and (device == "cpu" or torch.cuda.get_device_capability()[0] == 9))


@pytest.mark.parametrize("case", ["all", "biases", "outputs", "joined", "dropout"])
def test_fp8_stays_on(case):
    device = "cpu" if case == "dropout" else DEVICE
    # fp8 pads these sizes. Where it pads a mask's width, it draws another mask than PEFT.
    sizes = {"num_hidden_layers": 1, "hidden_size": 40, "intermediate_size": 48 if case == "dropout" else 50}
    model, dense = pair(case, device, sizes=sizes, fp8=True)
    assert assert_follows(model, dense, batch(device, rows=3), 0.3) > 0.02, "these are not fp8's roundings"


def test_fp32_factors_beside_bf16_weights_get_fp32_gradients():
    model, dense = pair("outputs", DEVICE, dtype=torch.bfloat16, sizes={"num_hidden_layers": 1})
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data = parameter.data.float()
    assert_follows(model, dense, batch(DEVICE), 0.1)
    assert {grad.dtype for grad in gradients(model).values()} == {torch.float32}


@pytest.mark.parametrize("change", ["a weight trains", "a hook", "a patch", "merged"])
def test_what_cannot_be_fused_runs_as_modules(change, monkeypatch):
    model, dense = pair("all", DEVICE)
    inputs, stock = batch(DEVICE), peft.tuners.lora.Linear.forward
    for each in (model, dense):
        for block in each.get_base_model().model.layers[0].children():
            for layer in filter(lambda it: hasattr(it, "lora_A"), block.children()):
                if change == "a weight trains":
                    layer.base_layer.weight.requires_grad_()
                elif change == "a hook":
                    layer.lora_B["default"].register_forward_hook(lambda module, args, out: 2 * out)
                elif change == "merged":
                    layer.merge()
    if change == "a patch":
        monkeypatch.setattr(peft.tuners.lora.Linear, "forward", lambda self, x: stock(self, x).tanh())
    found, exact = results(model, inputs), results(dense, inputs)
    torch.testing.assert_close(found, exact, check_dtype=False, rtol=1e-3, atol=1e-5)


class Seen(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.collectives, self.matmuls = Counter(), []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        out = operator(*args, **(kwargs or {}))
        if "c10d" in operator.namespace:
            self.collectives[operator.__name__.strip("_").partition("_")[0]] += 1
        elif operator.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            self.matmuls.append(tuple(out.shape))
        return out


def test_each_fused_matmul_gains_six_thin_ones_and_no_frozen_weight_gets_a_gradient():
    model, _ = pair("all", "cpu", sizes={"num_hidden_layers": 1})
    model.enable_input_require_grads()
    inputs, passes = batch("cpu", rows=5), []
    for context in (nullcontext, model.disable_adapter):
        with context(), Seen() as seen:
            results(model, inputs)
        passes.append(Counter(seen.matmuls))
    assert passes[0].total() - passes[1].total() == 4 * 6
    # Only a parameter's gradient has no row for each token, and there are two packed factors a matmul.
    assert [sum(count for (rows, _), count in each.items() if rows != 60) for each in passes] == [4 * 2, 0]


def sharded(case, sizes):
    mesh, device = seeded_mesh()
    model, dense = pair(case, device, mesh, sizes=sizes)
    inputs = batch(device)
    # The first calls also compare the ranks' batches and weights.
    for _ in range(4):
        assert_follows(model, dense, inputs)
    model.enable_input_require_grads()
    counts = []
    for context in (nullcontext, model.disable_adapter):
        with context(), Seen() as seen:
            model(**inputs).loss.backward()
        counts.append(seen.collectives["allreduce"])
    assert counts[0] == counts[1]


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("ranks", "case", "sizes"),
    [
        *((2, case, {}) for case in ("all", "some", "two", "joined")),
        (2, "outputs", {"num_attention_heads": 1, "num_key_value_heads": 1}),
        pytest.param(3, "biases", {}, marks=pytest.mark.slow),
        pytest.param(4, "all", {"intermediate_size": 3}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_ranks_follow_peft_with_no_further_all_reduce(ranks, case, sizes):
    run_ranks(sharded, ranks, args=[case, sizes])


def sharded_dropout(checkpoints):
    """PEFT gets the masks that the ranks drew."""
    mesh, device = seeded_mesh()
    model, dense = pair("dropout", device, mesh, sizes={"num_hidden_layers": 1})
    if checkpoints:
        model.gradient_checkpointing_enable()
    inputs, masks, draw = batch(device), {}, _lora._draw_mask
    names = {module: name for name, module in model.named_modules()}

    def recorded(dropout, *args):
        mask = draw(dropout, *args)
        assert torch.equal(masks.setdefault(names[dropout], mask), mask)
        return mask

    torch.manual_seed(dist.get_rank())
    with only_fused(), mock.patch.object(_lora, "_draw_mask", recorded):
        model(**inputs).loss.backward()
    for name, mask in masks.items():
        if "o_proj" in name or "down_proj" in name:
            dist.all_gather(parts := [torch.empty_like(mask) for _ in range(2)], mask)
            assert not torch.equal(*parts)
            mask = torch.cat(parts, 1)
        assert_equal_across_ranks(mask)
        assert mask.float().mean().item() == pytest.approx(0.7, abs=0.05)
        dense.get_submodule(name).forward = lambda x, mask=mask: x * mask.view(x.shape) / 0.7
    dense(**inputs).loss.backward()
    assert len(masks) == 7
    torch.testing.assert_close(gradients(model), gradients(dense), check_dtype=False, rtol=1e-3, atol=1e-6)


@pytest.mark.ranks
@pytest.mark.parametrize("checkpoints", [False, True])
def test_peers_share_the_masks_of_replicated_inputs_only(checkpoints):
    run_ranks(sharded_dropout, 2, args=[checkpoints])


@pytest.mark.slow
@pytest.mark.parametrize("case", ["some", "biases"])
def test_layers_compile_whole(case):
    model, dense = pair(case, DEVICE, sizes={"num_hidden_layers": 1})
    model.get_base_model().model.layers[0].compile(fullgraph=True, backend="aot_eager")
    model.enable_input_require_grads()
    assert_follows(model, dense, batch(DEVICE))
