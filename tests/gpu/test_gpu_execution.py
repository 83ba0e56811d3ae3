"""However and wherever a step is queued on a GPU, it gives the same bits."""

from unittest.mock import patch

import pytest
import torch

from support import seeded_mesh
from support.workloads import build, workload_names
from tpembed.testing import run_ranks

pytestmark = pytest.mark.gpu
# Enough for the Hopper MLP on two ranks, and for several chunks of the loss.
TOKENS = 8001


def assert_same_bits(actual, expected):
    assert all(tensor.isfinite().all() and tensor.any() for tensor in expected)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def spoil_free_memory():
    """So that a kernel that reads what nothing wrote finds NaN, or -1."""
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    sizes = [1 << 30, *[1 << 20] * 64]
    _ = [torch.full((size,), 255, dtype=torch.uint8, device="cuda") for size in sizes]


def second_run(name, mesh=None):
    # The larger count takes another sort.
    for tokens in (TOKENS, 20_000):
        draw, step, waits_for_device = build(name, mesh=mesh)
        expected = step(*draw(tokens))
        draw, step, _ = build(name, mesh=mesh)
        inputs = draw(tokens)
        spoil_free_memory()
        torch.cuda.set_sync_debug_mode("default" if waits_for_device else "error")
        try:
            actual = step(*inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert_same_bits(actual, expected)


def side_stream(name, mesh=None):
    draw, step, _ = build(name, mesh=mesh)
    inputs, late_inputs = draw(TOKENS), draw(TOKENS)
    expected = step(*late_inputs)
    step(*inputs)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # The allocator's first calls for a stream could wait for the device, and hide a kernel on the wrong one.
        step(*inputs)
        torch.cuda._sleep(200_000_000)
        torch._foreach_copy_(inputs, late_inputs)
        actual = step(*inputs)
    torch.cuda.synchronize()
    assert_same_bits(actual, expected)


def graph_replay(name, mesh=None):
    draw, step, waits_for_device = build(name, mesh=mesh)
    if waits_for_device:
        return
    inputs, stream, graph = draw(TOKENS), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(*inputs)
    with torch.cuda.graph(graph, stream=stream):
        captured = step(*inputs)
    for _ in range(2):
        torch._foreach_copy_(inputs, draw(TOKENS))
        graph.replay()
        assert_same_bits(captured, step(*inputs))


CHECKS = [second_run, side_stream, graph_replay]


@pytest.mark.parametrize("name", workload_names())
@pytest.mark.parametrize("check", CHECKS)
def test_same_bits(check, name):
    if check is graph_replay and build(name).waits_for_device:
        pytest.skip("the host needs a count from the device")
    check(name)


# The first calls compare the ranks' inputs, for which the host waits.
@patch("tpembed.distributed.agreement._batches.is_due", lambda call: False)
def check_sharded(check):
    mesh, _ = seeded_mesh()
    keyed = ("keyed", "keyed_bags", "keyed_adam", "keyed_adagrad")
    for name in ("embedding", "embedding_dedupe", "mlp", "mlp_fp8", "loss", "logits", "ragged", "torch4", *keyed):
        if name in workload_names():
            check(name, mesh)


@pytest.mark.ranks
@pytest.mark.parametrize("check", CHECKS)
def test_same_bits_on_two_ranks(check):
    run_ranks(check_sharded, 2, args=[check])


def test_a_captured_loss_multiplies_its_ignored_tokens_and_agrees():
    draw, step, _ = build("loss_leaving_out")
    inputs, graph = draw(TOKENS), torch.cuda.CUDAGraph()
    expected = step(*inputs)
    with torch.cuda.graph(graph):
        captured = step(*inputs)
    graph.replay()
    torch.testing.assert_close(captured, expected, rtol=1e-2, atol=1e-5)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("name", workload_names())
def test_runs_on_the_tensors_gpu(name):
    with torch.cuda.device(1):
        draw, step, _ = build(name)
        inputs = draw(TOKENS)
        expected = step(*inputs)
    assert_same_bits(step(*inputs), expected)
