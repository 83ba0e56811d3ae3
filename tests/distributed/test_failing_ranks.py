"""A rank that dies or is stuck ends a real torchrun job with a message, and a restart begins afresh."""

import pytest
import torch

from support import run_as_user, torchrun

TIMED_OUT = "Watchdog caught collective operation timeout" if torch.cuda.is_available() else "Timed out waiting 10000ms"


def run_job(script, *arguments, restarts=0):
    # Any timeout but the mesh's is ten minutes or more. NCCL's watchdog would pause for a minute before it aborts.
    return run_as_user(
        [*torchrun(2), "--max-restarts", restarts, f"tests/support/scripts/{script}", *arguments],
        timeout=240,
        TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC="250",
    )


def assert_job_ends(failure, awaited_in, message):
    run = run_job("failing_job.py", failure, awaited_in)
    assert run.returncode == 1 and f"the last rank {failure}" in run.stdout, run.stderr
    assert run.stdout.count("step 0 is done") == 2
    # When NCCL's watchdog aborts a collective, the rank runs on for a moment.
    assert torch.cuda.is_available() or "step 1" not in run.stdout
    assert message in run.stderr


@pytest.mark.ranks(pooled=False)
@pytest.mark.parametrize(
    ("failure", "message"),
    [("is killed", "SIGKILL"), pytest.param("raises", "KeyError: 'the planted fault'", marks=pytest.mark.slow)],
)
def test_a_dead_rank_ends_the_job_without_the_timeout(failure, message):
    assert_job_ends(failure, "TP", message)


@pytest.mark.ranks(pooled=False)
@pytest.mark.parametrize("awaited_in", ["TP", "FSDP", "the default group"])
@pytest.mark.slow
def test_a_stuck_rank_ends_the_job_at_the_timeout(awaited_in):
    assert_job_ends("is stuck", awaited_in, TIMED_OUT)


@pytest.mark.ranks(pooled=False)
@pytest.mark.slow
def test_a_restarted_job_does_not_inherit_a_failed_collective():
    run = run_job("restarted_job.py", restarts=1)
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("total 2.0, found True, left False") == 2, run.stdout
    # The first attempt's other rank rightly hears of the failure.
    _, second_attempt = run.stderr.split("attempt 1 begins", 1)
    assert "dump signal from another rank" not in second_attempt
