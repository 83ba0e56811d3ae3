import os
from importlib import import_module
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

# Triton reads this when a kernel is defined, and spawned ranks inherit it.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
# Inductor takes longer to probe for the CPU's vector instructions, and to compile their headers, than its tests run.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
# TRL reports each trainer that is built.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

startup = str(Path(__file__).parent / "startup")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), startup]))

pytest.register_assert_rewrite("support")
settings.register_profile(
    "quick", max_examples=12, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if (ranks := item.get_closest_marker("ranks")) and ranks.kwargs.get("pooled", True):
            # One worker then keeps the only pools of ranks.
            item.add_marker(pytest.mark.xdist_group("ranks"))
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def only_marked_tests_start_ranks(request, monkeypatch):
    if request.node.get_closest_marker("ranks") is None:
        monkeypatch.setattr("tpembed.testing._pools", {})
        monkeypatch.setattr("tpembed.testing.RankPool", lambda *_: pytest.fail("mark this test with pytest.mark.ranks"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["torch", "triton"])
def backend(request):
    return request.param


@pytest.fixture
def device(backend, monkeypatch):
    """Where to run an operation so that it takes the PyTorch path, or the kernels: on a GPU or in the interpreter."""
    if backend == "torch":
        return "cpu"
    if torch.cuda.is_available():
        return "cuda"
    pytest.importorskip("triton")
    monkeypatch.setattr("tpembed.ops._dispatch.uses_kernels", lambda tensor: True)
    return "cpu"


@pytest.fixture(params=[torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def dtype(request, backend):
    if request.param == torch.bfloat16 and backend == "triton" and not torch.cuda.is_available():
        pytest.skip("Triton's interpreter rounds bf16 wrongly")
    return request.param


@pytest.fixture
def epilogue(backend, device, monkeypatch):
    """The dtype in which the epilogue path runs here. Without a GPU, PyTorch does its CUDA matmul's part."""
    if backend == "triton" and device == "cpu":
        monkeypatch.setattr("tpembed.ops.matmul._gemm.has_epilogue_kernels", lambda x: True)
        for launcher in (
            "loss.exp_cross_entropy.exp_matmul",
            "matmul.swiglu_matmuls.project_up",
            "matmul.swiglu_matmuls.project_down_backward",
        ):
            stand_in = getattr(import_module("support.hopper_reference"), launcher.rpartition(".")[2])
            monkeypatch.setattr(f"tpembed_kernels.{launcher}", stand_in)
        return torch.float32
    return torch.bfloat16
