"""Tensors of more than 2**31 elements, whose last rows a 32-bit offset would miss."""

import copy

import pytest
import torch
import torch.nn.functional as F

from support import DenseMLP, assert_rounds_to, dense_loss, relative_error, results_of
from support.attention_oracle import dense_heads
from support.dense_experts import DenseExperts, results, routing
from support.lookup_oracles import dense_unpacked, random_packed
from support.loss_oracles import dense_divergence, dense_statistics
from tpembed import KeyedEmbedding, KeyedEmbeddingBag, RaggedBatch, SwiGLUExperts, SwiGLUMLP, functional, optim
from tpembed.functional import dequant_embedding, linear_cross_entropy, ragged_embedding, sharded_embedding, swiglu

# One at a time, or they would not fit.
pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("large")]
BF16 = {"device": "cuda", "dtype": torch.bfloat16}
ROWS, WIDTH = 524_289, 4096


@pytest.fixture(autouse=True)
def memory_returned():
    yield
    torch.cuda.empty_cache()


def test_swiglu_past_32_bit_offsets():
    x = torch.randn(65537, 32768, **BF16).requires_grad_()
    y = swiglu(x)
    (grad,) = torch.autograd.grad(y, x, y)
    last = x[-1].detach().double().requires_grad_()
    exact = F.silu(last[:16384]) * last[16384:]
    assert_rounds_to(y[-1], exact)
    assert_rounds_to(grad[-1], *torch.autograd.grad(exact, last, y[-1].double()))


def test_table_past_32_bit_offsets():
    table = torch.randn(ROWS, WIDTH, **BF16).requires_grad_()
    out = sharded_embedding(torch.tensor([ROWS - 1, 0], device="cuda", dtype=torch.int32), table)
    (grad,) = torch.autograd.grad(out, table, out)
    assert torch.equal(out[0], table[-1]) and torch.equal(grad[-1], table[-1])


def test_a_lookups_output_and_its_gradient():
    table = torch.randn(1001, WIDTH, **BF16).requires_grad_()
    ids = torch.randint(1000, (ROWS,), device="cuda", dtype=torch.int32)
    ids[-1] = 1000
    out = sharded_embedding(ids, table)
    (grad,) = torch.autograd.grad(out, table, out)
    assert torch.equal(out[-99:], table[ids[-99:]])
    assert_rounds_to(grad, table.double() * ids.bincount()[:, None])


def test_ragged_tables_and_output():
    tokens, positions = (torch.randn(ROWS, WIDTH, **BF16).requires_grad_() for _ in range(2))
    ids = torch.arange(ROWS, device="cuda", dtype=torch.int32)
    out = ragged_embedding(ids, RaggedBatch.from_lengths([5, ROWS - 5], [0, 5], device="cuda"), tokens, positions)
    assert torch.equal(out[-99:], tokens[-99:] + positions[-99:])
    assert all(torch.equal(grad[-99:], out[-99:]) for grad in torch.autograd.grad(out, (tokens, positions), out))


def test_packed_table_and_output():
    table = torch.zeros(ROWS, WIDTH + 8, device="cuda", dtype=torch.uint8)
    table[-1:] = random_packed(1, WIDTH, "torch8", "cuda")
    out = dequant_embedding(torch.arange(ROWS, device="cuda", dtype=torch.int32), table, layout="torch8")
    assert_rounds_to(out[-1:], dense_unpacked(table[-1:], "torch8"))


def test_keyed_table():
    keys = torch.arange(ROWS, device="cuda") << 32
    module = KeyedEmbedding.from_rows(keys, torch.randn(ROWS, WIDTH, **BF16))
    out = module(keys[-2:])
    out.backward(out)
    assert torch.equal(out, module.weight[-2:]) and torch.equal(module.weight.grad[-2:], out)


@pytest.mark.parametrize("kind", [optim.SparseSGD, optim.SparseAdam, optim.RowwiseAdagrad])
def test_keyed_training(kind):
    keys, weights = torch.arange(ROWS, device="cuda") << 32, torch.ones(1, 2, **BF16).requires_grad_()
    module = KeyedEmbeddingBag.from_rows(keys, torch.ones(1, 1, **BF16).expand(ROWS, WIDTH), sparse=True)
    out = module(keys[None, -2:], per_sample_weights=weights)
    out.sum().backward()
    kind(module.parameters(), lr=0.5).step()
    assert (out == 2).all() and (weights.grad == WIDTH).all() and (module.weight[:-2] == 1).all()
    torch.testing.assert_close(module.weight[-2:], torch.full((2, WIDTH), 0.5, **BF16))


@pytest.mark.parametrize(
    ("options", "tolerance"), [({}, 0.02), ({"bias": True}, 0.02), ({"bias": True, "fp8": True}, 0.15)], ids=str
)
@pytest.mark.parametrize(("tokens", "hidden", "intermediate"), [(131_329, 16, 16384), (ROWS + 300, WIDTH, 16)])
def test_mlp(tokens, hidden, intermediate, options, tolerance):
    if options.get("fp8") and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs fp8")
    dense = DenseMLP(hidden, intermediate, options.get("bias", False), **BF16)
    module, exact = SwiGLUMLP.from_module(dense, fp8=options.get("fp8", False)), copy.deepcopy(dense).double()
    x, upstream = torch.randn(tokens, hidden, **BF16).requires_grad_(), torch.zeros(tokens, hidden, **BF16)
    # Only the last rows add to the weights' gradients, so the oracle needs no others.
    upstream[-200:].normal_()
    y = module(x)
    grad_x, *ours = torch.autograd.grad(y, (x, *module.parameters()), upstream)
    last = x[-200:].detach().double().requires_grad_()
    truth = [exact(last)]
    truth += torch.autograd.grad(truth[0], (last, *exact.parameters()), upstream[-200:].double())
    for actual, expected in zip((y[-200:], grad_x[-200:], *ours), truth, strict=True):
        assert relative_error(actual, expected) < tolerance


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}], ids=str)
def test_loss_with_a_large_weight(options):
    x, weight = torch.randn(64, WIDTH, **BF16), torch.randn(ROWS + 64, WIDTH, **BF16).div_(64)
    labels = torch.arange(ROWS, ROWS + 64, device="cuda")
    loss, grad_x, grad_weight = results_of(lambda *both: 3 * linear_cross_entropy(*both, labels, **options), x, weight)
    blocks = weight.split(1 << 15)
    logits = torch.cat([x.double() @ block.double().T for block in blocks], 1)
    exact, grad_logits = results_of(lambda logits: 3 * F.cross_entropy(logits, labels, **options), logits)
    parts = zip(grad_logits.split(1 << 15, 1), blocks, strict=True)
    assert relative_error(loss, exact) < 1e-3
    assert_rounds_to(grad_x, sum(part @ block.double() for part, block in parts), roundings=2)
    assert_rounds_to(grad_weight[-128:], grad_logits[:, -128:].T @ x.double(), roundings=2)


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}], ids=str)
def test_loss_with_a_large_input(options):
    x, weight = torch.randn(ROWS + 99, WIDTH, **BF16), torch.randn(40, WIDTH, **BF16).div_(64)
    labels, upstream = torch.randint(40, (len(x),), device="cuda"), torch.zeros(len(x), device="cuda")
    upstream[-99:] = 3
    options = {"reduction": "none", **options}
    ours = results_of(lambda *both: linear_cross_entropy(*both, labels, **options), x, weight, upstream=upstream)
    last = x[-99:].double(), weight.double()
    exact = results_of(lambda *both: dense_loss(*both, labels[-99:], **options), *last, upstream=upstream[-99:])
    for actual, expected in zip((ours[0][-99:], ours[1][-99:], ours[2]), exact, strict=True):
        assert relative_error(actual, expected) < 0.02


def assert_last_rows_match(function, oracle, rows, weights, tolerance=0.02):
    """Each tensor in `rows` has a row for each token. Only the last tokens add to the gradients of `weights`."""
    inputs, last = [each.requires_grad_() for each in (*rows, *weights)], slice(-99, None)
    out = function(*inputs)
    upstream = torch.zeros_like(out)
    upstream[last].normal_()
    grads = torch.autograd.grad(out, inputs, upstream)
    ours = out[last], *(each[last] for each in grads[: len(rows)]), *grads[len(rows) :]
    exact = [each[last].double() for each in rows] + [each.double() for each in weights]
    for actual, expected in zip(ours, results_of(oracle, *exact, upstream=upstream[last]), strict=True):
        assert relative_error(actual, expected) < tolerance


def test_norm():
    assert_last_rows_match(
        lambda *inputs: torch.add(*functional.add_rms_norm(*inputs)),
        lambda x, residual, weight: F.rms_norm(x + residual, weight.shape, weight, 1e-6) + x + residual,
        [torch.randn(ROWS + 99, WIDTH, **BF16) for _ in range(2)],
        [torch.randn(WIDTH, **BF16)],
    )


def test_heads():
    heads, tokens = WIDTH // 128, ROWS + 99
    angles = torch.randn(2, tokens, 128, **BF16)

    def through(function):
        def joined(qkv, *weights):
            cos_sin = tuple(angles[:, -len(qkv) :].to(qkv.dtype))
            return torch.cat(function(qkv[None], heads, 1, cos_sin, norm_weights=weights), 2)[0]

        return joined

    qkv, weights = torch.randn(tokens, WIDTH + 256, **BF16), [torch.randn(128, **BF16) for _ in range(2)]
    assert_last_rows_match(through(functional.rotary_qkv), through(dense_heads), [qkv], weights)


def test_statistics_and_divergence():
    x, weight, teacher = torch.randn(ROWS + 99, WIDTH, **BF16), *torch.randn(2, 40, WIDTH, **BF16).div_(64).unbind()
    labels, states = torch.randint(40, (len(x),), device="cuda"), x.flip(1)

    def ours(x, weight):
        found = functional.linear_token_statistics(x, weight, labels, ("log_probs", "entropy"))
        other = functional.Teacher(states, teacher)
        return (
            found.log_probs + found.entropy + functional.linear_divergence(x, weight, other, beta=0.5, reduction="none")
        )

    def dense(x, weight):
        found, others = dense_statistics(x @ weight.T, labels[-99:]), states[-99:].double() @ teacher.double().T
        return found["log_probs"] + found["entropy"] + dense_divergence(x @ weight.T, others, 0.5)

    assert_last_rows_match(ours, dense, [x], [weight.clone()])


@pytest.mark.parametrize(
    ("tokens", "experts", "hidden", "intermediate"),
    [(ROWS + 99, 4, WIDTH, 16), (65_700, 4, 16, 4 * WIDTH), (99, 130, WIDTH, WIDTH)],
    ids=["tokens", "activations", "weights"],
)
def test_experts(tokens, experts, hidden, intermediate):
    dense = DenseExperts(experts, hidden, intermediate, **BF16)
    module = SwiGLUExperts.from_module(dense)
    # Only the last four experts are chosen, so the oracle needs no others.
    for parameter in dense.parameters():
        parameter.data = parameter.data[-4:].double()
    x, upstream = torch.randn(tokens, hidden, **BF16), torch.zeros(tokens, hidden, **BF16)
    upstream[-99:].normal_()
    ids, weights = routing((tokens,), 4, 2, device="cuda")
    ours = results(module, x, ids + experts - 4, weights, upstream)
    exact = results(dense, x[-99:].double(), ids[-99:], weights[-99:].double(), upstream[-99:])
    for actual, expected in zip(ours, exact, strict=True):
        assert relative_error(actual[-len(expected) :], expected) < 0.02
