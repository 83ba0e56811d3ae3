import json
import re

import pytest

from support import ROOT, run_python

HOPPER_ONLY = ("exp_cross_entropy", "fp8_rows", "fp8_gradients")
SHARED_MEMORY_BYTES = {80: 163 << 10, 90: 227 << 10}


@pytest.mark.parametrize(("capability", "dtypes"), [(80, ["float16", "float64"]), (90, ["bfloat16", "float32"])])
def test_every_kernel_compiles_and_fits(capability, dtypes):
    pytest.importorskip("triton")
    run = run_python("tests/compile_kernels.py", capability, *dtypes)
    assert run.returncode == 0, run.stderr
    shared_memory = json.loads(run.stdout.splitlines()[-1])
    defined = {
        f"tpembed_kernels.{path.stem}.{name}"
        for path in (ROOT / "kernels" / "tpembed_kernels").glob("*.py")
        if capability == 90 or path.stem not in HOPPER_ONLY
        for name in re.findall(r"^def (\w+_kernel)\(", path.read_text(), re.MULTILINE)
    }
    if capability == 90:
        defined |= {"Up", "DownBackward", "Exponentials"}
    assert set(shared_memory) == defined
    assert max(shared_memory.values()) <= SHARED_MEMORY_BYTES[capability]
