import json

import pytest

from support import run_python
from support.kernel_list import epilogues, triton_kernels

SHARED_MEMORY_BYTES = {80: 163 << 10, 90: 227 << 10}


@pytest.mark.parametrize(("capability", "dtypes"), [(80, ["float16", "float64"]), (90, ["bfloat16", "float32"])])
def test_every_kernel_compiles_and_fits(capability, dtypes):
    pytest.importorskip("triton")
    run = run_python("tests/support/scripts/compile_kernels.py", capability, *dtypes)
    assert run.returncode == 0, run.stderr
    shared_memory = json.loads(run.stdout.splitlines()[-1])
    defined = triton_kernels() | epilogues() if capability == 90 else triton_kernels(hopper=False)
    assert set(shared_memory) == defined
    assert max(shared_memory.values()) <= SHARED_MEMORY_BYTES[capability]
