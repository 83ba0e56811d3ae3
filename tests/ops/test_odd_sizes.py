"""Sizes that are no multiple of 8 give the right results, and leave nearly all the work to aligned matmuls."""

import copy
import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from support import DenseMLP, assert_rounds_to, dense_logits, relative_error, results_of
from support.loss_problems import assert_as_accurate_as_dense, problem
from tpembed import SwiGLUMLP, VocabParallelLMHead
from tpembed.functional import linear_cross_entropy
from tpembed.ops.matmul import _alignment, _gemm

kernels_only = pytest.mark.parametrize("backend", ["triton"])


class Matmuls(TorchDispatchMode):
    """Records each matmul's rows, columns and depth, and whether it meets cuBLAS's conditions for its fast kernels."""

    def __init__(self):
        super().__init__()
        self.seen, self.largest = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            a, b = [each for each in args if torch.is_tensor(each)][-2:]
            self.seen.append((*out.shape, len(b), all(map(is_aligned, (a, b, out)))))
        elif func.overloadpacket in (torch.ops.aten.clone, torch.ops.aten.empty_like, torch.ops.aten.new_empty):
            self.largest = max(self.largest, out.numel())
        return out

    def unaligned_share(self):
        work = [(rows * columns * depth, aligned) for rows, columns, depth, aligned in self.seen]
        return sum(each for each, aligned in work if not aligned) / sum(each for each, _ in work)


def is_aligned(matrix):
    rows = matrix if matrix.stride(1) == 1 else matrix.T
    sizes = (rows.data_ptr(), rows.shape[1] * rows.itemsize, rows.stride(0) * rows.itemsize)
    return rows.stride(1) == 1 and all(size % 16 == 0 for size in sizes)


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(_alignment, "LEAST_WORK", 1)
    monkeypatch.setattr(_alignment, "LEAST_REUSE", 1)
    monkeypatch.setattr("tpembed.ops.mlp._mlp.SMALLEST_FOR_EPILOGUE", 1)


def run(module, x, upstream):
    module.zero_grad()
    x = x.detach().requires_grad_()
    y = module(x)
    y.backward(upstream.to(y.dtype))
    return [y, x.grad, *(parameter.grad for parameter in module.parameters() if parameter.requires_grad)]


@kernels_only
@pytest.mark.parametrize("sizes", [(131, 72, 64), (72, 131, 64), (72, 64, 131), (129, 65, 193)], ids=str)
def test_a_matmul_in_parts_is_the_whole_one(device, at_any_size, sizes, monkeypatch):
    monkeypatch.setattr(_gemm, "COPY_BYTES", 20_000)
    rows, columns, depth = sizes

    def matrix(height, width, layout):
        if layout == "transposed":
            return matrix(width, height, "dense").T
        stride, first = (width, 0) if layout == "dense" else (256, int(layout == "shifted"))
        return torch.randint(-3, 4, (height, stride), device=device).float()[:, first : first + width]

    layouts = ("dense", "transposed", "padded", "shifted")
    for of_out, of_a, of_b, accumulate in itertools.product(layouts, layouts, layouts, (False, True)):
        out, a, b = matrix(rows, columns, of_out), matrix(rows, depth, of_a), matrix(depth, columns, of_b)
        expected = a @ b + accumulate * out
        with Matmuls() as matmuls:
            assert _gemm.matmul_into(out, a, b, accumulate) is out
        assert torch.equal(out, expected) and matmuls.unaligned_share() < 0.04


@kernels_only
def test_every_part_is_guarded_against_dropped_terms(device, at_any_size):
    """A depth of 4,097 is at risk, whether it counts classes or tokens."""
    for rows, depth, transposed in ((72, 4097, False), (131, 4097, True)):
        a = torch.ones((depth, 192) if transposed else (rows, 4160), device=device, dtype=torch.float16)
        a = a[:, :rows].T if transposed else a[:, :depth]
        with Matmuls() as matmuls:
            _gemm.matmul_into(a.new_empty(rows, 16), a, a.new_ones(depth, 16))
        assert {length for _, _, length, _ in matmuls.seen} == {1, 4096}


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1, "softcap": 3.0}], ids=str)
def test_the_loss(device, backend, epilogue, at_any_size, options):
    x, weight, labels = problem(11, 16, 643, device, epilogue)
    labels[:2] = torch.tensor([642, 639])
    tensors = (x, weight, torch.randn(643, device=device).to(epilogue)) if options else (x, weight)
    assert_as_accurate_as_dense(labels, *tensors, **options)


@kernels_only
def test_the_loss_ignores_what_its_padding_holds(device, monkeypatch):
    new_empty = torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *args, **named: new_empty(*args, **named).fill_(777))
    x, weight, labels = problem(5, 8, 75, device)
    assert_as_accurate_as_dense(labels, x, weight, label_smoothing=0.1)


def test_the_heads_logits(device, dtype, at_any_size):
    head = VocabParallelLMHead(16, 643, bias=True, device=device, dtype=dtype)
    x, upstream = (torch.randn(3, 7, size, device=device).to(dtype) for size in (16, 643))
    exact = results_of(dense_logits, x.double(), head.weight.double(), head.bias.double(), upstream=upstream)
    for actual, expected in zip(run(head, x, upstream), exact, strict=True):
        assert actual.is_contiguous()
        assert_rounds_to(actual, expected)


@pytest.mark.parametrize(
    ("bias", "recompute", "frozen"),
    [(False, False, None), (False, True, "gate_proj"), (True, False, "up_proj"), (True, True, "down_proj")],
)
def test_the_mlp(device, epilogue, at_any_size, bias, recompute, frozen):
    dense = DenseMLP(16, 71, bias, device=device, dtype=epilogue)
    if frozen:
        dense.get_submodule(frozen).requires_grad_(False)
    module = SwiGLUMLP.from_module(dense, recompute=recompute)
    x, upstream = torch.randn(2, 3, 7, 16, device=device).to(epilogue)
    ours = run(module, x, upstream)
    for actual, exact in zip(ours, run(dense.double(), x.double(), upstream), strict=True):
        assert actual.is_contiguous()
        assert_rounds_to(actual, exact, roundings=2)
    with torch.no_grad():
        assert torch.equal(module(x), ours[0])


def test_an_mlp_width_that_8_divides_but_not_16(device):
    dense = DenseMLP(8, 24, device=device)
    x, upstream = torch.randn(2, 5, 8, device=device)
    torch.testing.assert_close(run(SwiGLUMLP.from_module(dense), x, upstream), run(dense, x, upstream))


@kernels_only
def test_the_compiled_mlp_under_autocast_on_both_sides_of_the_threshold(device, at_any_size, monkeypatch):
    monkeypatch.setattr(_alignment, "LEAST_REUSE", 20)
    dense = DenseMLP(16, 71, device=device)
    module, exact = SwiGLUMLP.from_module(dense), copy.deepcopy(dense).double()
    torch.compiler.reset()
    module.compile(fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "aot_eager")
    for tokens in (19, 20):
        x, upstream = (torch.randn(tokens, 16, device=device) for _ in range(2))
        with torch.autocast(device, torch.float16):
            ours = run(module, x, upstream)
        for actual, truth in zip(ours, run(exact, x.double(), upstream), strict=True):
            assert relative_error(actual, truth) < 2e-3


@pytest.fixture
def real_sizes(monkeypatch):
    """Runs the code around the kernels at its real thresholds, on tensors with no memory.

    Returns a list for the scalar arguments of each Triton launch and the operands of each Hopper matmul.
    """
    pytest.importorskip("triton")
    launches = []

    def triton_launch(kernel, programs, device, *args, **options):
        launches.append({name: each for name, each in zip(kernel.arg_names, args, strict=False) if type(each) is int})

    def hopper_launch(matmul, x, weights, epilogue, wanted=None, width=None):
        assert all(map(is_aligned, (x, *weights)))
        launches.append({"hopper": matmul.epilogue.partition("<")[0]})

    for module in ("activation.swiglu", "loss.cross_entropy", "loss.exp_cross_entropy", "loss.rescale"):
        monkeypatch.setattr(f"tpembed_kernels.{module}.launch", triton_launch)
    monkeypatch.setattr("tpembed_kernels.loss.loss_terms.launch", triton_launch)
    monkeypatch.setattr("tpembed_kernels.matmul.hopper.Matmul.launch", hopper_launch)
    monkeypatch.setattr("tpembed_kernels.matmul.hopper._clusters", lambda device: 66)
    monkeypatch.setattr("tpembed.ops._dispatch.uses_kernels", lambda tensor: True)
    monkeypatch.setattr("tpembed.ops.loss._sweep.SCRATCH_BYTES", {"cpu": 1200 << 20})
    monkeypatch.setattr("tpembed.ops.loss._sweep.TokenCount.if_worthwhile", lambda *_: None)
    return launches


class ShapesOnly(Matmuls):
    """Skips the arithmetic and the copies, so that the memory of large tensors is never touched."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        aten, kwargs = torch.ops.aten, kwargs or {}
        if func.overloadpacket in (aten.mm, aten.addmm):
            out = kwargs["out"] if "out" in kwargs else args[-1].new_empty(len(args[-2]), args[-1].shape[1])
            return super().__torch_dispatch__(_Skipped(func, out), types, args, kwargs)
        if func is aten.clone.default:
            func = aten.empty_like.default
        return args[0] if func is aten.copy_.default else super().__torch_dispatch__(func, types, args, kwargs)


class _Skipped:
    def __init__(self, func, out):
        self.overloadpacket, self._out = func.overloadpacket, out

    def __call__(self, *args, **kwargs):
        return self._out


def leaf(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, requires_grad=True)


def step(name, tokens):
    """The function of a benchmark's case, forward and backward."""
    if name == "loss":
        inputs = leaf(tokens, 768), leaf(50257, 768)
        return torch.autograd.grad(linear_cross_entropy(*inputs, torch.zeros(tokens, dtype=torch.long)), inputs)
    kind, sizes = (SwiGLUMLP, (3584, 2367)) if name == "mlp" else (VocabParallelLMHead, (768, 50257))
    module, x = kind(*sizes, device="meta", dtype=torch.bfloat16).to_empty(device="cpu"), leaf(tokens, sizes[0])
    y = module(x)
    return torch.autograd.grad(y, (x, *module.parameters()), torch.empty_like(y))


@pytest.mark.parametrize(
    ("name", "tokens", "hopper"),
    [
        ("loss", 6001, set()),
        ("loss", 6001, {"Exponentials"}),
        ("logits", 6001, set()),
        ("mlp", 8192, set()),
        ("mlp", 8192, {"Up", "DownBackward"}),
        ("mlp", 6001, {"Up", "DownBackward"}),
        ("mlp", 257, set()),
    ],
)
def test_nearly_all_the_work_is_aligned(real_sizes, name, tokens, hopper, monkeypatch):
    monkeypatch.setattr(_gemm, "has_epilogue_kernels", lambda x: bool(hopper))
    with ShapesOnly() as matmuls:
        step(name, tokens)
    assert matmuls.unaligned_share() <= (0 if name == "mlp" else 0.001)
    assert {launch["hopper"] for launch in real_sizes if "hopper" in launch} == hopper
    if not hopper:
        # Triton widens its loads only for the integers that 16 divides. The loss's `width` is in no load's mask.
        for launch in real_sizes:
            strides = [launch.get(f"{matrix}_stride", 0) for matrix in ("logits", "x", "grad")]
            assert all(size % 16 == 0 for size in (launch.get("padded_width", launch.get("width", 0)), *strides))


@pytest.mark.parametrize("name", ["mlp", "logits"])
@pytest.mark.parametrize("tokens", [1, 64])
def test_decoding_copies_no_weight(real_sizes, name, tokens):
    kind, sizes = (SwiGLUMLP, (3584, 2367)) if name == "mlp" else (VocabParallelLMHead, (768, 50257))
    module = kind(*sizes, device="meta", dtype=torch.bfloat16).to_empty(device="cpu")
    with torch.no_grad(), ShapesOnly() as matmuls:
        module(leaf(tokens, sizes[0]))
    assert 0 < matmuls.largest <= 2 * tokens * max(sizes)


@pytest.mark.gpu
@pytest.mark.parametrize("portable", [False, True])
def test_the_benchmarks_shapes(portable, monkeypatch):
    if portable:
        monkeypatch.setattr(_gemm, "has_epilogue_kernels", lambda x: False)
    x, weight, labels = problem(6001, 768, 50257, "cuda", torch.bfloat16)
    labels[-1] = 50256
    assert_as_accurate_as_dense(labels, x, weight)
    head = torch.nn.Linear(768, 50257, device="cuda", dtype=torch.bfloat16)
    mlp = DenseMLP(3584, 2367, device="cuda", dtype=torch.bfloat16)
    for dense, kind, inputs, outputs in ((head, VocabParallelLMHead, 768, 50257), (mlp, SwiGLUMLP, 3584, 3584)):
        x, upstream = (torch.randn(4097, size, device="cuda").bfloat16() for size in (inputs, outputs))
        ours = run(kind.from_module(dense), x, upstream)
        for actual, exact in zip(ours, run(dense.double(), x.double(), upstream), strict=True):
            assert_rounds_to(actual, exact)
