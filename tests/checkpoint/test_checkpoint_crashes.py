"""Real kills, real races and a really full disk."""

import errno
import itertools
import multiprocessing
import os
import shutil
import signal
import sys
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

import tpembed
from support import run_as_user
from support.checkpoints import assert_identical
from tpembed import checkpoint
from tpembed.checkpoint._storage._claim import CLAIM, claim

# The calls by which a save changes the disk, and `set`, by which a rank tells the others something.
EFFECTS = {"mkdir", "open", "write", "fsync", "replace", "unlink", "rmdir", "set"}
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and mount namespaces")


def table(seed, mesh=None):
    torch.manual_seed(seed)
    return tpembed.VocabParallelEmbedding(7, 4, mesh=mesh)


def save_until_killed(rank, store, path, options, victim, moment):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.FileStore(store), rank=rank, world_size=2)
    model, effects = table(2, dist.group.WORLD), itertools.count()

    def die_on_cue(frame, event, function):
        if event == "c_call" and function.__name__ in EFFECTS and next(effects) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    if rank == victim:
        sys.setprofile(die_on_cue)
    checkpoint.save(path, model, extra=2, **options)
    sys.setprofile(None)
    os._exit(0)


def forkserver():
    # Forked from a process that has imported PyTorch, a rank starts in milliseconds.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch.distributed.fsdp", "torch._dynamo", "pytest", "tpembed"])
    return context


def was_killed(tmp_path, *args):
    context, store = forkserver(), tmp_path / "store"
    store.unlink(missing_ok=True)
    ranks = [context.Process(target=save_until_killed, args=(rank, str(store), *args)) for rank in range(2)]
    for rank in ranks:
        rank.start()
    wait([rank.sentinel for rank in ranks], 120)
    for rank in ranks:
        # As under torchrun, the survivor goes on for a moment.
        rank.join(5 if 0 in (each.exitcode for each in ranks) else 0.1)
    codes = [rank.exitcode for rank in ranks]
    for rank in ranks:
        rank.kill()
        rank.join()
    assert codes == [0, 0] or -signal.SIGKILL in codes, codes
    return codes != [0, 0]


@pytest.mark.ranks(pooled=False)
@pytest.mark.parametrize(
    ("victim", "in_run"),
    [pytest.param(0, False, marks=pytest.mark.slow), pytest.param(1, False, marks=pytest.mark.slow), (0, True)],
)
def test_a_kill_at_any_moment_leaves_the_old_checkpoint_or_the_new(tmp_path, victim, in_run):
    path, survivors = tmp_path / "checkpoint", []

    def place(step):
        return {"step": step, "keep": 1} if in_run else {}

    for moment in itertools.count():
        shutil.rmtree(path, ignore_errors=True)
        checkpoint.save(path, table(1), extra=1, **place(1))
        killed = was_killed(tmp_path, path, place(2), victim, moment)
        model = table(0)
        survivors.append(checkpoint.load(checkpoint.latest(path) if in_run else path, model))
        assert_identical(model.weight, table(survivors[-1]).weight)
        checkpoint.save(path, model, **place(3))
        assert sum(each.is_file() for each in path.rglob("*")) == 4, "the next save leaves no debris"
        if not killed:
            break
    # A rank writes two files in four calls each. Python 3.12 does not show a profiler the calls to `set`.
    assert survivors == sorted(survivors) and survivors.count(1) >= 8 and survivors[-1] == 2
    print(f"{moment} kills")


def refuse_locks(*args):
    raise OSError(errno.ENOSYS, "Function not implemented")


def save_with_a_pause(path, options, moment, has_locks, pipe):
    """Stop before one of the save's effects on the disk, until the test says to go on."""
    if not has_locks:
        os.lockf = refuse_locks
    effects = itertools.count()

    def pause_on_cue(frame, event, function):
        if event == "c_call" and function.__name__ in EFFECTS and next(effects) == moment:
            pipe.send("paused")
            pipe.recv()

    model = table(2)
    sys.setprofile(pause_on_cue)
    try:
        checkpoint.save(path, model, extra=2, **options)
        outcome = "saved"
    except FileExistsError:
        outcome = "refused"
    sys.setprofile(None)
    pipe.send(outcome)
    os._exit(0)


@pytest.mark.ranks(pooled=False)
@pytest.mark.parametrize(
    ("has_locks", "in_run"),
    [(True, True), (False, False), pytest.param(False, True, marks=pytest.mark.slow)],
)
def test_a_second_writer_at_any_moment_leaves_a_whole_checkpoint(tmp_path, monkeypatch, has_locks, in_run):
    if not has_locks:
        monkeypatch.setattr(os, "lockf", refuse_locks)
    path, outcomes = tmp_path / "checkpoint", set()

    def place(step):
        return {"step": step, "keep": 1} if in_run else {}

    for moment in itertools.count():
        shutil.rmtree(path, ignore_errors=True)
        checkpoint.save(path, table(1), extra=1, **place(1))
        ours, theirs = multiprocessing.Pipe()
        first = forkserver().Process(target=save_with_a_pause, args=(path, place(2), moment, has_locks, theirs))
        first.start()
        theirs.close()
        try:
            if ours.recv() != "paused":
                break
            try:
                checkpoint.save(path, table(3), extra=3, background=moment % 2, **place(3))
                checkpoint.wait()
                second = "saved"
            except FileExistsError as error:
                assert "another job is writing" in str(error)
                second = "refused"
            ours.send("go on")
            outcomes.add(outcome := (ours.recv(), second))
        finally:
            first.kill()
            first.join()
        model = table(0)
        survivor = checkpoint.load(checkpoint.latest(path) if in_run else path, model)
        assert survivor in (2, 3) and outcome[survivor - 2] == "saved"
        assert_identical(model.weight, table(survivor).weight)
    assert outcomes == {("saved", "saved"), ("saved", "refused") if has_locks else ("refused", "saved")}


def die_and_leave_a_worker(path, pipe):
    with claim(path):
        if os.fork():
            os.kill(os.getpid(), signal.SIGKILL)
        pipe.poll(60)
        os._exit(0)


@pytest.mark.ranks(pooled=False)
def test_a_killed_jobs_data_loader_does_not_keep_its_claim(tmp_path):
    ours, theirs = multiprocessing.Pipe()
    job = forkserver().Process(target=die_and_leave_a_worker, args=(tmp_path, theirs))
    job.start()
    job.join()
    try:
        assert job.exitcode == -signal.SIGKILL and (tmp_path / CLAIM).exists()
        checkpoint.save(tmp_path, table(1))
        assert not (tmp_path / CLAIM).exists()
    finally:
        ours.send("exit")


def fill_the_disk(disk):
    path, small, large = disk / "checkpoint", table(1), tpembed.VocabParallelEmbedding(1 << 17, 4)
    checkpoint.save(path, small, extra="old")
    saved = sorted(path.iterdir())
    with pytest.raises(OSError, match=r"No space left on device.*model-00000\.safetensors"):
        checkpoint.save(path, large)
    # With more room each time, every file has its turn to be the one that does not fit, down to the manifest.
    failures = []
    for pages in itertools.count():
        assert sorted(path.iterdir()) == saved and checkpoint.load(path, table(0)) == "old"
        (disk / "ballast").unlink(missing_ok=True)
        (disk / "ballast").write_bytes(bytes(shutil.disk_usage(disk).free - pages * os.sysconf("SC_PAGE_SIZE")))
        try:
            checkpoint.save(path, small, extra="new")
            break
        except OSError as error:
            failures.append(error.filename)
    assert failures[-1].endswith("manifest.json") and checkpoint.load(path, table(0)) == "new"
    checkpoint.save(path, large, background=True)
    print("reached the end")


def test_a_full_disk_keeps_the_old_checkpoint_and_fails_a_job_that_never_waits(tmp_path):
    mount = 'mount -t tmpfs -o size=1m tmpfs "$1" && shift && exec "$@"'
    on_small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh", tmp_path]
    if not shutil.which("unshare") or run_as_user([*on_small_disk, "true"]).returncode:
        pytest.skip("this user may not mount a private tmpfs")
    program = "import pathlib, sys, checkpoint.test_checkpoint_crashes as t; t.fill_the_disk(pathlib.Path(sys.argv[1]))"
    run = run_as_user([*on_small_disk, sys.executable, "-c", program, tmp_path])
    assert "reached the end" in run.stdout, run.stderr
    assert run.returncode == 1 and "background save failed" in run.stderr and "No space left" in run.stderr
