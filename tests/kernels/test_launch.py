"""A repeated launch skips Triton's argument binding, and must still run the code that Triton would choose."""

import pytest
import torch

from support import run_python
from tpembed.functional import sharded_embedding, swiglu

pytest.importorskip("triton")


def test_repeated_launches_equal_tritons_own():
    run = run_python("tests/support/scripts/record_launches.py")
    assert run.returncode == 0, run.stderr
    assert int(run.stdout.split()[-1]) > 0, "no launch was cached; is this Triton in `_KNOWN_VERSIONS`?"


@pytest.mark.gpu
def test_alignment_dtype_and_size_may_change_between_calls():
    for dtype in (torch.float32, torch.float16):
        storage = torch.randn(4096, device="cuda", dtype=dtype)
        for offset, rows in [(0, 16), (0, 16), (1, 16), (1, 16), (0, 1), (0, 1), (0, 17), (8, 32)]:
            x = storage[offset : offset + rows * 64].view(rows, 64)
            torch.testing.assert_close(
                swiglu(x), (x[:, :32].float() * x[:, :32].float().sigmoid() * x[:, 32:]).to(dtype)
            )
            for id_dtype in (torch.int32, torch.int64):
                ids = torch.randint(rows, (rows + offset,), device="cuda", dtype=id_dtype)[offset:]
                assert torch.equal(sharded_embedding(ids, x), x[ids])


@pytest.mark.gpu
def test_a_repeated_launch_uses_the_current_stream():
    table, ids = torch.zeros(4, 64, device="cuda"), torch.arange(4, device="cuda")
    sharded_embedding(ids, table), swiglu(table)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        table.fill_(50)
        rows, gated = sharded_embedding(ids, table), swiglu(table)
    torch.cuda.synchronize()
    assert rows.unique().tolist() == [50]
    torch.testing.assert_close(gated, torch.full_like(gated, 2500))
