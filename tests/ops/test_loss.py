import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from support import assert_rounds_to, dense_logits, dense_loss, results_of
from support.loss_problems import assert_as_accurate_as_dense, problem
from tpembed import VocabParallelLMHead
from tpembed.functional import linear_cross_entropy
from tpembed.ops.loss import _sweep, _token_count

OPTIONS = [
    {},
    {"reduction": "sum", "logit_scale": 0.4, "ignore_index": 3},
    {"reduction": "none", "z_loss": 0.05},
    {"softcap": 2.0, "logit_scale": 1.5, "z_loss": 0.01},
    {"label_smoothing": 0.1, "softcap": 300.0},
]


def limit_chunks(monkeypatch, x, weight, tokens):
    row = (-(-len(weight) // 64) * 64 + x.shape[1]) * x.itemsize
    monkeypatch.setitem(_sweep.SCRATCH_BYTES, x.device.type, tokens * row)
    assert _sweep.chunk_tokens(x, len(weight)) <= tokens


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_matches_dense_over_several_chunks(device, dtype, options, monkeypatch):
    x, weight, labels = problem(22, 16, 75, device, dtype, options.get("ignore_index", -100))
    limit_chunks(monkeypatch, x, weight, 8)
    bias = torch.randn(75, device=device).to(dtype)
    upstream = torch.randn(22 if options.get("reduction") == "none" else (), device=device)
    assert_as_accurate_as_dense(labels, x, weight, bias, upstream=upstream, **options)


@given(
    shape=st.lists(st.integers(0, 3), max_size=3), hidden=st.sampled_from([1, 7]), vocab=st.sampled_from([1, 2, 4099])
)
def test_any_shape(device, shape, hidden, vocab):
    x = torch.randn(*shape, 2 * hidden, device=device)[..., ::2]
    labels = torch.randint(vocab, shape, device=device, dtype=torch.int32)
    assert_as_accurate_as_dense(labels, x, torch.randn(hidden, vocab, device=device).T)


@pytest.mark.parametrize("options", OPTIONS[:4], ids=str)
def test_epilogue_path(device, epilogue, options, monkeypatch):
    tokens, chunk = (150, 128) if device == "cuda" else (22, 16)
    x, weight, labels = problem(tokens, 72, 601, device, epilogue, options.get("ignore_index", -100))
    labels[:3] = torch.tensor([0, 600, 192])
    limit_chunks(monkeypatch, x, weight, chunk)
    upstream = torch.randn(tokens if options.get("reduction") == "none" else (), device=device)
    assert_as_accurate_as_dense(labels, x, weight, upstream=upstream, **options)
    with torch.no_grad():
        without_gradients = linear_cross_entropy(x, weight, labels, **options)
    assert torch.equal(without_gradients, linear_cross_entropy(x.requires_grad_(), weight, labels, **options))


@pytest.mark.parametrize("options", [OPTIONS[0], OPTIONS[2], OPTIONS[4]], ids=str)
@pytest.mark.parametrize(("counted", "multiplied"), [(0, 0), (21, 21), (46, 48)])
def test_ignored_tokens_cost_no_products(device, epilogue, options, counted, multiplied, monkeypatch):
    x, weight, labels = problem(48, 16, 200, device, epilogue)
    labels.clamp_(min=0)[torch.randperm(48)[counted:]] = -100
    limit_chunks(monkeypatch, x, weight, 16)
    monkeypatch.setitem(_token_count.LEAST_SAVING, device, 1)
    rows, matmul_into = [], _sweep.matmul_into

    def counting_product(out, a, b, accumulate=False):
        rows.append(len(a) if len(b) == 200 else 0)
        return matmul_into(out, a, b, accumulate)

    monkeypatch.setattr(_sweep, "matmul_into", counting_product)
    upstream = torch.randn(48 if options.get("reduction") == "none" else (), device=device)
    assert_as_accurate_as_dense(labels, x, weight, upstream=upstream, **options)
    assert sum(rows) == multiplied


@pytest.mark.parametrize("offset", [-128, 0, 128])
@pytest.mark.parametrize("gap", [-200, -12, 50, 200])
def test_extreme_logits(device, epilogue, offset, gap):
    """All logits are near `offset`, but for one that is `gap` above the first token's label."""
    x, weight, labels = problem(8, 16, 300, device, epilogue)
    x[:, :2], weight[:, :2] = 0, 0
    x[:, 0], weight[:, 0] = offset, 1
    labels[0], x[0, 1] = 7, 1
    weight[7 if gap < 0 else 290, 1] = abs(gap)
    assert_as_accurate_as_dense(labels, x, weight, reduction="none", upstream=torch.ones(8, device=device))


def test_bias_of_minus_infinity_masks_a_class(device):
    x, weight, labels = problem(6, 8, 9, device)
    bias = torch.zeros(9, device=device)
    bias[5:] = -torch.inf
    assert_as_accurate_as_dense(labels.clamp(max=4), x, weight, bias)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_nothing_to_count(device, epilogue, reduction):
    x, weight, labels = problem(5, 8, 9, device, epilogue)
    results = results_of(lambda x, w: linear_cross_entropy(x, w, labels.fill_(-100), reduction=reduction), x, weight)
    assert all(result.count_nonzero() == 0 for result in results)


@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_ignored_tokens_ignore_an_upstream_gradient_that_is_not_finite(reduction):
    """Dividing by a count of 0 gives such a one, as for a sequence or a batch with no counted label."""
    x, weight, labels = problem(6, 8, 9, "cpu")
    labels[: 3 if reduction == "none" else 6] = -100
    upstream = 1 / (labels != -100) if reduction == "none" else torch.tensor(torch.inf)
    ours = results_of(
        lambda x, w: linear_cross_entropy(x, w, labels, reduction=reduction), x, weight, upstream=upstream
    )
    dense = results_of(lambda x, w: F.cross_entropy(x @ w.T, labels, reduction=reduction), x, weight, upstream=upstream)
    torch.testing.assert_close(ours, dense)


@pytest.mark.parametrize(("low", "loss_scale"), [(torch.bfloat16, 1), (torch.float16, 65536)])
def test_precision_over_64_chunks(low, loss_scale, monkeypatch):
    on_gpu = torch.cuda.is_available()
    x, weight, labels = problem(*((8192, 512, 32000) if on_gpu else (1024, 32, 500)), "cuda" if on_gpu else "cpu", low)
    limit_chunks(monkeypatch, x, weight, len(x) // 64)
    assert_as_accurate_as_dense(labels, x, weight, upstream=torch.tensor(loss_scale, device=x.device))


def test_backward_twice_with_different_factors(device, epilogue):
    x, weight, labels = problem(9, 8, 11, device, epilogue)
    _, *exact = results_of(lambda x, w: dense_loss(x, w, labels), x.double(), weight.double())
    loss = linear_cross_entropy(x.requires_grad_(), weight.requires_grad_(), labels)
    first = torch.autograd.grad(3 * loss, (x, weight), retain_graph=True)
    second = torch.autograd.grad(loss, (x, weight))
    for tripled, plain, truth in zip(first, second, exact, strict=True):
        assert_rounds_to(tripled, 3 * truth, roundings=3)
        assert_rounds_to(plain, truth, roundings=3)


@pytest.mark.parametrize("trained", [0, 1])
def test_frozen_input_or_weight(device, epilogue, trained):
    *tensors, labels = problem(9, 8, 11, device, epilogue)
    exact = results_of(lambda x, w: dense_loss(x, w, labels), *(tensor.double() for tensor in tensors))
    tensors[trained].requires_grad_()
    linear_cross_entropy(*tensors, labels).backward()
    assert_rounds_to(tensors[trained].grad, exact[1 + trained], roundings=3)


@pytest.mark.parametrize("input_dtype", [torch.float32, torch.float16])
def test_autocast(device, input_dtype):
    x, weight, labels = problem(32, 16, 75, device)
    with torch.autocast(device, torch.float16):
        assert_as_accurate_as_dense(labels, x.half().to(input_dtype), weight, reduction="none")


def test_head_logits_are_those_of_its_loss(device):
    head = VocabParallelLMHead(8, 11, bias=True, logit_scale=3, softcap=2.0, device=device)
    x, _, labels = problem(5, 8, 11, device)
    torch.testing.assert_close(head(x), dense_logits(x, head.weight, head.bias, 3, 2.0))
    torch.testing.assert_close(head(x, labels), F.cross_entropy(head(x), labels))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"labels": torch.tensor([0, 5])}, IndexError, r"label 5 is outside \[0, 5\)"),
        ({"labels": torch.tensor([0, -1])}, IndexError, "label -1"),
        ({"labels": torch.tensor([0])}, ValueError, r"labels must have shape \(2,\)"),
        ({"labels": torch.ones(2)}, TypeError, "int32 or int64"),
        ({"x": torch.ones(2, 4)}, ValueError, "last dimension must be 3"),
        ({"bias": torch.ones(4)}, ValueError, "bias must have shape"),
        ({"reduction": "avg"}, ValueError, "'avg'"),
        ({"label_smoothing": 2}, ValueError, "label_smoothing"),
        ({"z_loss": -1}, ValueError, "z_loss"),
        ({"softcap": 0}, ValueError, "softcap"),
        ({"ignore_index": 0.5}, TypeError, "ignore_index"),
        *(
            ({name: torch.ones((), requires_grad=True)}, TypeError, f"{name} must be a number")
            for name in ("logit_scale", "softcap", "label_smoothing", "z_loss")
        ),
    ],
)
def test_bad_input(change, error, message):
    arguments = {"x": torch.ones(2, 3), "weight": torch.ones(5, 3), "labels": torch.tensor([0, 1])}
    with pytest.raises(error, match=message):
        linear_cross_entropy(**{**arguments, **change})
