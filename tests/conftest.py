import inspect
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

startup = str(Path(__file__).parent / "startup")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), startup]))

pytest.register_assert_rewrite("support")
settings.register_profile(
    "quick", max_examples=12, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def starts_ranks(test):
    """Whether it calls `run_ranks`, itself or through a helper."""
    helpers = filter(inspect.isfunction, map(test.__globals__.get, test.__code__.co_names))
    return any(
        "run_ranks(" in inspect.getsource(each) for each in (test, *helpers) if each.__module__ == test.__module__
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if starts_ranks(item.function):
            # One worker then keeps the only pools of ranks.
            item.add_marker(pytest.mark.xdist_group("ranks"))
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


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
    """The dtype in which the epilogue path runs here. Without a GPU, PyTorch does its CUDA product's part."""
    if backend == "triton" and device == "cpu":
        monkeypatch.setattr("tpembed.ops._products.has_epilogue_kernels", lambda x: True)
        for launcher in (
            "exp_cross_entropy.exp_product",
            "swiglu_products.project_up",
            "swiglu_products.project_down_backward",
        ):
            stand_in = getattr(import_module("hopper_reference"), launcher.partition(".")[2])
            monkeypatch.setattr(f"tpembed_kernels.{launcher}", stand_in)
        return torch.float32
    return torch.bfloat16
