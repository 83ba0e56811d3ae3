"""The kernels that the source defines, and those that this process has compiled."""

import re
from importlib import import_module

from support import ROOT

SOURCE = ROOT / "kernels" / "tpembed_kernels"
HOPPER_ONLY = ("exp_cross_entropy", "fp8_rows", "fp8_gradients")


def triton_kernels(hopper=True):
    return {
        f"tpembed_kernels.{path.parent.name}.{path.stem}.{name}"
        for path in SOURCE.glob("*/*.py")
        if hopper or path.stem not in HOPPER_ONLY
        for name in re.findall(r"^def (\w+_kernel)\(", path.read_text(), re.MULTILINE)
    }


def epilogues():
    return {name for path in SOURCE.glob("*/*.cu") for name in re.findall(r"^struct (\w+)", path.read_text(), re.M)}


def compiled_forms():
    """How many forms of each Triton kernel, and of the Hopper matmul, this process holds."""
    forms = {"matmul": import_module("tpembed_kernels.matmul.hopper")._kernel.cache_info().currsize}
    for name in triton_kernels():
        module, _, function = name.rpartition(".")
        caches = getattr(getattr(import_module(module), function), "device_caches", {})
        forms[name] = sum(len(cache[0]) for cache in caches.values())
    return forms
