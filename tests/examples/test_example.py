"""The training example, started by the launch scripts as a user would."""

import contextlib
import os
import re
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import tpembed
from support import ROOT, run_as_user

pytest.importorskip("transformers")

TINY = ["--config", "examples/tiny_llama.json"]
# What a shell or torchrun would expand.
AWKWARD_NAME = "my 'run'; $(x) * & $$ ${local_rank}"


def losses(run):
    assert run.returncode == 0, run.stderr
    return [float(loss) for loss in re.findall(r"loss (\S+) .* tokens/s  peak memory \S+ GiB", run.stdout)]


def on_two_ranks(*options, **variables):
    # The default of 200 steps on a GPU is too many for ranks that share it and save often.
    command = ["launch/single_node.sh", *TINY, "--steps", "30", "--share-gpu", *options]
    return run_as_user(command, PYTHON=sys.executable, NPROC="2", **variables)


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("uninterrupted")
    return on_two_ranks("--export", folder), folder


@pytest.mark.ranks(pooled=False)
@pytest.mark.slow
def test_two_ranks_train_and_sample(uninterrupted):
    run, _ = uninterrupted
    first, *_, last = losses(run)
    assert last < 0.7 * first
    assert "dp=1 x tp=2" in run.stdout and "bit-equal on all 2 TP ranks" in run.stdout
    assert re.search(r'^sample: The "for" statement.', run.stdout, re.MULTILINE | re.DOTALL)


def process_of_rank(rank, marker):
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if {f"LOCAL_RANK={rank}".encode(), f"MARKER={marker}".encode()} <= set(
                (process / "environ").read_bytes().split(b"\0")
            ):
                return int(process.name)
    raise LookupError(f"rank {rank} is not running")


@pytest.mark.ranks(pooled=False)
@pytest.mark.skipif(sys.platform != "linux", reason="finds the rank in /proc")
@pytest.mark.slow
def test_torchrun_recovers_from_a_killed_rank(uninterrupted, tmp_path):
    folder = tmp_path / AWKWARD_NAME
    options = ["--save", folder, "--save-every", "2", "--resume", "--export", tmp_path / "model"]
    with ThreadPoolExecutor() as pool:
        job = pool.submit(on_two_ranks, *options, MAX_RESTARTS="1", MARKER=str(tmp_path))
        while not job.done() and not any(folder.glob("*/tpembed-checkpoint.json")):
            time.sleep(0.005)
        assert not job.done(), job.result().stderr
        os.kill(process_of_rank(1, tmp_path), signal.SIGKILL)
    run, (reference, exported) = job.result(), uninterrupted
    assert losses(run)[-1] == pytest.approx(losses(reference)[-1], rel=0.05)
    assert f"resumed from {folder}" in run.stdout and len(list(folder.iterdir())) == 2
    # On a GPU, attention's backward pass is not deterministic.
    if not torch.cuda.is_available():
        assert (tmp_path / "model/model.safetensors").read_bytes() == (exported / "model.safetensors").read_bytes()


@pytest.mark.slow
def test_an_old_run_is_not_overwritten_by_accident(tmp_path):
    tpembed.checkpoint.save(tmp_path, torch.nn.Linear(2, 2), step=5)
    run = run_as_user([sys.executable, ROOT / "examples/train.py", *TINY, "--device", "cpu", "--save", tmp_path])
    assert run.returncode == 1 and "step-00000005 exists; pass --resume" in run.stderr.splitlines()[-1]


SCONTROL = """#!/bin/sh
[ "$*" = "show hostnames node[0-1]" ] && printf '127.0.0.1\\n127.0.0.1\\n'
"""
SRUN = """#!/usr/bin/env bash
while [[ $1 == -* ]]; do shift; done
SLURM_NODEID=1 "$@" > "$SECOND_LOG" &
SLURM_NODEID=0 "$@" && wait $!
"""


@pytest.mark.ranks(pooled=False)
@pytest.mark.slow
def test_two_slurm_nodes_follow_one_process(tmp_path):
    """Scripts stand in for Slurm's commands, and start both nodes on loopback."""
    for name, script in {"scontrol": SCONTROL, "srun": SRUN}.items():
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    (tmp_path / AWKWARD_NAME).write_text("Paths stay text. " * 50)
    options = [*TINY, "--steps", "3", "--device", "cpu", "--text", tmp_path / AWKWARD_NAME]
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = str(unused.getsockname()[1])
    job = {"SLURM_JOB_NODELIST": "node[0-1]", "SLURM_JOB_NUM_NODES": "2", "MASTER_ADDR": "", "MASTER_PORT": port}
    tools = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "SECOND_LOG": str(tmp_path / "log")}
    first = run_as_user(["bash", "launch/slurm.sbatch", *options], PYTHON=sys.executable, NPROC="1", **job, **tools)
    alone = run_as_user([sys.executable, ROOT / "examples/train.py", *options])
    assert len(losses(alone)) == 3 and losses(first) == pytest.approx(losses(alone), abs=2e-4)
    assert "dp=1 x tp=2" in first.stdout and "loss" not in (tmp_path / "log").read_text()
