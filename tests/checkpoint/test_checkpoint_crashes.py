"""Real kills and a really full disk."""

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


def was_killed(tmp_path, *args):
    # Forked from a process that has imported PyTorch, a rank starts in milliseconds.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch.distributed.fsdp", "torch._dynamo", "pytest", "tpembed"])
    store = tmp_path / "store"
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
