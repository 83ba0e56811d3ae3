import os
import time

import pytest
import torch
import torch.distributed as dist

from tpembed.testing import run_ranks


def identity(offset, *, scale):
    return os.getpid(), torch.tensor(dist.get_rank() * scale + offset)


@pytest.mark.ranks
def test_results_come_in_rank_order_from_reused_processes():
    first, second = (
        run_ranks(identity, 2, args=[offset], kwargs={"scale": 10}, device_type="cpu") for offset in (1, 2)
    )
    assert [int(value) for _, value in first + second] == [1, 11, 2, 12]
    assert [pid for pid, _ in first] == [pid for pid, _ in second]


def second_rank(behaviour):
    if dist.get_rank() == 1:
        if behaviour == "raises":
            raise KeyError("the planted fault")
        if behaviour == "dies":
            os._exit(3)
        time.sleep(600)
    dist.barrier()


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("behaviour", "error", "message"),
    [
        ("raises", RuntimeError, r"(?s)rank 1 of 2 failed.*in second_rank.*KeyError: 'the planted fault'"),
        pytest.param("dies", RuntimeError, "rank 1 of 2 died with exit code 3", marks=pytest.mark.slow),
        pytest.param("hangs", TimeoutError, r"ranks \[0, 1\] of 2 did not finish in 3 s", marks=pytest.mark.slow),
    ],
)
def test_a_failing_rank_fails_the_call_and_leaves_no_process(behaviour, error, message):
    before = run_ranks(os.getpid, 2, device_type="cpu")
    with pytest.raises(error, match=message):
        run_ranks(second_rank, 2, args=[behaviour], device_type="cpu", timeout=3 if behaviour == "hangs" else 300)
    for pid in before:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


@pytest.mark.ranks
def test_a_local_function_is_refused():
    with pytest.raises(TypeError, match="module-level function"):
        run_ranks(lambda: None, 2, device_type="cpu")
