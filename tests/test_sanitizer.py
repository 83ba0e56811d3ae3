import shutil
import sys

import pytest

from support import run_as_user

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_compute_sanitizer_finds_nothing(tool):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer")
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", 9, sys.executable, "tests/sanitize_kernels.py"]
    # The caching allocator would hide an access just past a tensor's end.
    run = run_as_user(command, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    assert run.returncode == 0 and "every kernel ran" in run.stdout, run.stdout[:4000] + run.stderr[-2000:]
