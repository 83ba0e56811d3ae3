import copy
import pickle
from importlib import import_module

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support import assert_rounds_to, relative_error
from support.dense_experts import FORMS, DenseExperts, results, routing
from support.operator_calls import Calls
from tpembed import SwiGLUExperts
from tpembed.nn._experts_source import check_experts

close = torch.testing.assert_close


def assert_matches(dense, x, ids, weights, **options):
    module, upstream = SwiGLUExperts.from_module(dense, **options), torch.randn_like(x)
    assert list(module.state_dict()) == list(dense.state_dict())
    exact = results(copy.deepcopy(dense).double(), x.double(), ids, weights.double(), upstream)
    for actual, expected in zip(results(module, x, ids, weights, upstream), exact, strict=True):
        assert actual.dtype == x.dtype
        assert_rounds_to(actual, expected, roundings=2)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_matches_dense(device, form):
    dense = DenseExperts(3, 10, 13, form, device=device)
    assert check_experts(dense, "it").items() >= FORMS[form].items()
    x = torch.randn(10, 7, device=device).T
    assert_matches(dense, x, *routing((7,), 3, 2, device=device), recompute=form == "gpt_oss")


def test_every_dtype(device, dtype):
    factory = {"device": device, "dtype": dtype}
    x = torch.randn(2, 5, 24, **factory)
    assert_matches(DenseExperts(2, 24, 16, "interleaved", **factory), x, *routing((2, 5), 2, 2, **factory))


@pytest.mark.parametrize(
    "ids",
    [[[1]] * 5, [[0, 0], [2, 2], [0, 2]], [[3, 0], [3, 3]], [[3]]],
    ids=["all on one", "twice", "some none", "none"],
)
def test_any_routing(device, ids):
    ids = torch.tensor(ids, device=device, dtype=torch.int32)
    x, weights = torch.randn(len(ids), 4, device=device), torch.rand(ids.shape, device=device)
    assert_matches(DenseExperts(3, 4, 5, "gpt_oss", device=device), x, ids, weights)


@pytest.mark.parametrize("tokens", [(), (0,), (2, 0)])
def test_any_batch_shape(device, tokens):
    x = torch.randn(*tokens, 4, device=device)
    assert_matches(DenseExperts(2, 4, 5, "gpt_oss", device=device), x, *routing(tokens, 2, 2, device=device))


@pytest.mark.parametrize("frozen", ["gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias"])
def test_frozen_parameters(frozen):
    dense = DenseExperts(3, 4, 5, "gpt_oss")
    dense.get_parameter(frozen).requires_grad_(False)
    inputs = torch.randn(6, 4), *routing((6,), 3, 2), torch.randn(6, 4)
    close(results(SwiGLUExperts.from_module(dense), *inputs), results(dense, *inputs))


def test_autocast_keeps_the_inputs_dtype_and_fp32_gradients(device):
    dense = DenseExperts(2, 32, 16, device=device)
    module, (x, upstream) = SwiGLUExperts.from_module(dense), torch.randn(2, 8, 32, device=device)
    inputs = x, *routing((8,), 2, 2, device=device), upstream
    with torch.autocast(device, torch.float16):
        ours = results(module, *inputs)
    for actual, exact in zip(ours, results(dense, *inputs), strict=True):
        assert actual.dtype == torch.float32 and 1e-5 < relative_error(actual, exact) < 2e-3


@pytest.mark.parametrize(("recompute", "kept"), [(False, 10 * 8 + 20 + 20 * 2 * 5), (True, 10 * 8 + 20)])
def test_keeps_only_input_routing_and_preactivations(recompute, kept):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        SwiGLUExperts(3, 8, 5, recompute=recompute)(torch.randn(10, 8), *routing((10,), 3, 2))
    assert sum(each.numel() for each in saved if type(each) is torch.Tensor and each.is_floating_point()) == kept


def test_compiles_once_for_any_number_of_tokens(device):
    dense = DenseExperts(3, 8, 5, "gpt_oss", device=device)
    module = SwiGLUExperts.from_module(dense)
    torch.compiler.reset()
    module.compile(fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "aot_eager")
    for tokens, stance in ((7, "default"), (9, "fail_on_recompile")):
        x, upstream = (torch.randn(tokens, 8, device=device) for _ in range(2))
        inputs = x, *routing((tokens,), 3, 2, device=device), upstream
        with torch.compiler.set_stance(stance):
            close(results(module, *inputs), results(dense, *inputs))


def test_every_operator_passes_opcheck(device, monkeypatch):
    module = SwiGLUExperts(2, 4, 3, **FORMS["gpt_oss"], device=device)
    x, upstream = torch.randn(2, 3, 4, device=device)
    with monkeypatch.context() as patch, Calls() as calls:
        patch.setattr("tpembed.ops._dispatch.is_traced", lambda: True)
        results(module, x, *routing((3,), 2, 2, device=device), upstream)
    registered = {name for name in torch._library.custom_ops.OPDEFS if name.startswith("tpembed::experts_")}
    assert {operator.name() for operator, _ in calls.seen} == registered
    for (operator, _), (args, kwargs) in calls.seen.items():
        torch.library.opcheck(operator, args, kwargs, test_utils=["test_schema", "test_faketensor"])


def test_initial_weights_copies_and_pickles():
    module = SwiGLUExperts(4, 100, 25, **FORMS["gpt_oss"])
    for name, bound in (("gate_up_proj", 0.1), ("gate_up_proj_bias", 0.1), ("down_proj", 0.2), ("down_proj_bias", 0.2)):
        assert 0.9 * bound < module.get_parameter(name).abs().max() <= bound
    inputs = torch.randn(3, 100), *routing((3,), 4, 2)
    for other in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert torch.equal(other(*inputs), module(*inputs)) and repr(other) == repr(module)


def test_bad_input():
    module, x, (ids, weights) = SwiGLUExperts(3, 4, 5), torch.ones(2, 4), routing((2,), 3, 2)
    for arguments, error, message in [
        ((torch.ones(2, 5), ids, weights), ValueError, "last dimension must be 4"),
        ((x, ids[:1], weights[:1]), ValueError, "for each token"),
        ((x, ids, weights[:, :1]), ValueError, "for each token"),
        ((x, weights, ids), TypeError, "top_k_index must be int32 or int64"),
        ((x, ids + 4, weights), IndexError, "chosen expert . is outside"),
        ((x, ids - 3, weights), IndexError, "chosen expert -. is outside"),
        ((x.half(), ids, weights), TypeError, "input is torch.float16 but the weights"),
        ((x, ids), TypeError, "must be given together"),
        ((x,), ValueError, "equally many rows for each of the 3 experts"),
    ]:
        with pytest.raises(error, match=message):
            module(*arguments)
    module.act_fn = nn.Tanh()
    with pytest.raises(NotImplementedError, match="cannot call an act_fn"):
        module(x, ids, weights)
    for options in ({"activation": "tanh"}, {"limit": -1}, {"alpha": 2, "activation": "gelu"}):
        with pytest.raises(ValueError, match=next(iter(options))):
            SwiGLUExperts(3, 4, 5, **options)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x, ids, w: 0.999 * DenseExperts.forward(m, x, ids, w),
        lambda m, x, ids, w: DenseExperts.forward(m, x, ids, w / w.sum(-1, keepdim=True)),
        lambda m, x, ids, w: DenseExperts.forward(m, x.clamp(max=1000), ids, w),
        lambda m, x, ids, w: DenseExperts.forward(m, x, ids, w * (ids < 6)),
        lambda m, x, ids, w: F.dropout(DenseExperts.forward(m, x, ids, w), 0.1, m.training),
        lambda m, x, ids, w: (DenseExperts.forward(m, x, ids, w), None),
        lambda m, x, ids, w, more: x,
    ],
)
def test_refuses_a_module_that_computes_something_else(forward):
    other = type("Other", (DenseExperts,), {"forward": forward})(7, 4, 5).eval()
    with pytest.raises(NotImplementedError, match=r"it, a Other, (computes something other|raises TypeError)"):
        check_experts(other, "it")


def test_refuses_what_a_copy_would_drop():
    for change, message in [
        (lambda m: m.register_forward_hook(print), "has hooks"),
        (lambda m: m.down_proj.register_hook(print), "gradient hooks"),
        (lambda m: m.register_buffer("scale", torch.ones(1)), "has scale, which SwiGLUExperts would drop"),
        (lambda m: m.to(torch.float8_e4m3fn), "is quantized"),
        (lambda m: setattr(m, "down_proj", nn.Parameter(torch.ones(2, 4, 5))), "do not fit together"),
        (lambda m: delattr(m, "down_proj"), "has no stacked down_proj"),
    ]:
        change(dense := DenseExperts(3, 4, 5))
        with pytest.raises(NotImplementedError, match=message):
            SwiGLUExperts.from_module(dense)


def stock_experts(family, name, config, implementation, **sizes):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, config)(**sizes)
    config._experts_implementation = implementation
    return getattr(import_module(f"transformers.models.{family}.modeling_{family}"), name)(config)


STOCK = [
    ("mixtral", "MixtralExperts", "MixtralConfig"),
    ("gpt_oss", "GptOssExperts", "GptOssConfig"),
    ("llama4", "Llama4TextExperts", "Llama4TextConfig"),
]


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
@pytest.mark.parametrize("names", STOCK, ids=lambda names: names[0])
def test_stands_for_transformers_experts(names, implementation):
    with torch.device("meta"):
        full_size = stock_experts(*names, implementation)
        state = torch.get_rng_state()
        copied = SwiGLUExperts.from_module(full_size)
    assert torch.equal(state, torch.get_rng_state())
    assert names[0] == "llama4" or full_size.config._experts_implementation == implementation
    assert [(k, v.shape) for k, v in copied.named_parameters()] == [
        (k, v.shape) for k, v in full_size.named_parameters()
    ]

    stock = stock_experts(*names, implementation, hidden_size=32, intermediate_size=16, num_local_experts=4)
    for parameter in stock.parameters():
        nn.init.normal_(parameter)
    module, x = SwiGLUExperts.from_module(stock), torch.randn(12, 32)
    x[::3] = 0
    chosen = () if names[0] == "llama4" else routing((12,), 4, 2)
    found = []
    for each in (module, stock):
        y = each(x.requires_grad_(), *chosen)
        found.append([y, *torch.autograd.grad(y.sum(), [x, *each.parameters()])])
    for actual, expected in zip(*found, strict=True):
        assert_rounds_to(actual, expected)
