"""The hardware and software that a result was measured on."""

import platform
import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import torch

RESULTS_DIRECTORY = Path(__file__).parent / "results"
PACKAGES = (
    "triton",
    "transformers",
    "liger-kernel",
    "megatron-core",
    "cut-cross-entropy",
    "deepspeed",
    "torchao",
    "peft",
    "trl",
)


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def has_fp8(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 9)


def versions() -> dict[str, str]:
    found = {"Python": platform.python_version(), "torch": str(torch.__version__)}
    if torch.version.cuda:
        found["CUDA"] = torch.version.cuda
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def model_number(gpu: str) -> str:
    """As in "h100" for "NVIDIA H100 80GB HBM3"."""
    words = re.findall(r"[a-z0-9]+", gpu.lower())
    return next((word for word in words if re.search(r"\d", word)), "-".join(words))


def default_results_path(gpu: str, ranks: int = 1) -> Path:
    """As in `h100.json`, or on 8 ranks `h100x8.json`."""
    model = model_number(gpu)
    return RESULTS_DIRECTORY / (f"{model}.json" if ranks == 1 else f"{model}x{ranks}.json")
