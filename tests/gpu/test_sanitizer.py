import re
import shutil
import sys

import pytest

from support import run_as_user

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs the sanitizer")]


def sanitized(tool):
    command = [
        "compute-sanitizer",
        "--tool",
        tool,
        "--print-limit",
        0,
        sys.executable,
        "tests/support/scripts/sanitize_kernels.py",
    ]
    # The caching allocator would hide an access just past a tensor's end.
    run = run_as_user(command, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    assert run.returncode == 0 and "every kernel ran" in run.stdout, run.stdout[-4000:] + run.stderr[:3000]
    return run.stdout


def test_memcheck_finds_nothing():
    report = sanitized("memcheck")
    assert "ERROR SUMMARY: 0 errors" in report, report[:4000]


def test_racecheck_finds_nothing_in_our_kernels():
    report = sanitized("racecheck")
    (hazards,) = re.findall(r"RACECHECK SUMMARY: (\d+) hazard", report)
    # It reports a hazard inside one of cuBLAS's fp8 kernels.
    assert int(hazards) == len(re.findall(r"Race reported between \w+ access at nvjet", report)), report[:4000]
