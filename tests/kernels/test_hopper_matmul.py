import copy
import threading

import pytest
import torch

from support import DenseMLP, assert_rounds_to, relative_error, results_of
from tpembed import SwiGLUMLP

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(torch.cuda.is_available() and torch.cuda.get_device_capability()[0] != 9, reason="needs Hopper"),
]
BF16 = {"device": "cuda", "dtype": torch.bfloat16}


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr("tpembed.ops.mlp._mlp.SMALLEST_FOR_EPILOGUE", 1)


def run(module, x, upstream):
    module.zero_grad()
    x = x.detach().requires_grad_()
    y = module(x)
    y.backward(upstream.to(y.dtype))
    return [y, x.grad, *(parameter.grad for parameter in module.parameters())]


@pytest.mark.parametrize(("activation", "cols"), [("silu", 128), ("silu", 192), ("gelu_tanh", 192), ("gelu", 128)])
def test_activation_in_the_epilogue(activation, cols, monkeypatch):
    monkeypatch.setattr("tpembed_kernels.matmul.swiglu_matmuls.quickest_cols", lambda *_: cols)
    # Sizes that are no multiple of a tile: one tile, several for each warpgroup, and a depth that laps the stages.
    for tokens, hidden, intermediate in [(1, 8, 8), (9001, 72, 1000), (257, 1096, 392)]:
        dense = DenseMLP(hidden, intermediate, False, activation, **BF16)
        module, exact = SwiGLUMLP.from_module(dense), copy.deepcopy(dense).double()
        x, upstream = torch.randn(2, tokens, hidden, **BF16)
        results = run(module, x, upstream), run(dense, x, upstream), run(exact, x.double(), upstream)
        for ours, theirs, truth in zip(*results, strict=True):
            assert relative_error(ours, truth) <= 2 * relative_error(theirs, truth)
        assert all(map(torch.equal, run(SwiGLUMLP.from_module(dense, recompute=True), x, upstream), results[0]))


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh", "gelu"])
def test_gates_at_zero_and_far_from_it(activation):
    dense = DenseMLP(64, 64, False, activation, **BF16)
    dense.gate_proj.weight.data[:16] = 0
    dense.gate_proj.weight.data[16:32] *= 300
    dense.gate_proj.weight.data[32:40] *= 1e-30
    x, upstream = torch.randn(2, 200, 64, **BF16)
    x[0] = 0
    ours, theirs = run(SwiGLUMLP.from_module(dense), x, upstream), run(dense, x, upstream)
    exact = run(copy.deepcopy(dense).double(), x.double(), upstream)
    assert not ours[0][0].any()
    for results in (ours, theirs, exact):
        results += [results[2][:16], results[2][32:40]]
    for actual, expected, truth in zip(ours, theirs, exact, strict=True):
        assert relative_error(actual, truth) <= 2 * relative_error(expected, truth)


def test_strided_and_unaligned_operands():
    module = SwiGLUMLP(64, 72, **BF16)
    x, upstream = torch.randn(2, 200, 64, **BF16)
    expected = run(module, x, upstream)
    for parameter in module.parameters():
        parameter.data = torch.cat([parameter.new_zeros(1), parameter.flatten()])[1:].view_as(parameter)
    for actual, wanted in zip(run(module, x.T.contiguous().T, upstream), expected, strict=True):
        assert_rounds_to(actual, wanted)


@pytest.mark.parametrize(("scale", "softcap"), [(1.0, None), (1.5, 2.0)])
@pytest.mark.parametrize("summarize", [False, True])
def test_exponentials_match_their_reference(scale, softcap, summarize):
    from support import hopper_reference
    from tpembed_kernels.loss import exp_matmul

    x, weight = torch.randn(1300, 200, **BF16), torch.randn(9001, 200, **BF16) / 8
    columns, reference = torch.randint(-99, 9100, (1300,), device="cuda"), torch.randn(1300, device="cuda")
    results = []
    for module in (exp_matmul, hopper_reference):
        out = torch.full((1301, 9024), -1.0, **BF16)
        planes = torch.zeros(5, -(-9001 // exp_matmul.TILE_COLS), 1300, device="cuda")
        partials = [planes[0], planes[1:] if summarize else planes[1]]
        wanted = torch.ones((), dtype=torch.int32, device="cuda")
        module.exp_matmul(x, weight, out[:1300, :9001], columns, reference, partials, wanted, scale, softcap)
        assert (out[1300] == -1).all() and (out[:, 9008:] == -1).all()
        results.append((out[:1300, :9001], *planes))
    ours, expected = results
    torch.testing.assert_close(ours[:3], expected[:3], rtol=1e-2, atol=1e-5)
    # Two logits may be within a rounding of each other.
    assert (ours[3] == expected[3]).float().mean() > 0.999
    torch.testing.assert_close(ours[4:], expected[4:], rtol=1e-2, atol=1e-2)


def test_in_a_new_thread_on_a_side_stream_and_in_a_graph():
    module, x = SwiGLUMLP(64, 256, **BF16), torch.randn(300, 64, **BF16)
    expected, results = results_of(module, x), []

    def on_side_stream():
        with torch.cuda.stream(torch.cuda.Stream()):
            results.extend(results_of(module, x))
            torch.cuda.current_stream().synchronize()

    torch.cuda.synchronize()
    thread = threading.Thread(target=on_side_stream)
    thread.start()
    thread.join()
    assert len(results) == 2 and all(map(torch.equal, results, expected))

    graph, static = torch.cuda.CUDAGraph(), torch.zeros_like(x)
    with torch.cuda.graph(graph):
        captured = module(static)
    static.copy_(x)
    graph.replay()
    assert torch.equal(captured, expected[0])


def test_launches_that_overlap_on_several_streams():
    """Each takes the whole GPU, so the clusters of the next one start late and at different times."""
    module, inputs = SwiGLUMLP(256, 4104, **BF16), torch.randn(3, 5000, 256, **BF16)
    with torch.no_grad():
        expected, streams, results = [module(x) for x in inputs], [torch.cuda.Stream() for _ in inputs], []
        torch.cuda.synchronize()
        for x, stream in list(zip(inputs, streams, strict=True)) * 20:
            with torch.cuda.stream(stream):
                results.append(module(x))
        torch.cuda.synchronize()
    assert all(map(torch.equal, results, expected * 20))
