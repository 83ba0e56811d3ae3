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
from examples import text_data

TINY = ["--config", "examples/tiny_llama.json"]


def losses(run):
    assert run.returncode == 0, run.stderr
    return [float(loss) for loss in re.findall(r"loss (\S+) .* tokens/s  peak memory \S+ GiB", run.stdout)]


def on_two_ranks(*options, **variables):
    command = ["launch/single_node.sh", *TINY, "--share-gpu", *options]
    return run_as_user(command, PYTHON=sys.executable, NPROC="2", **variables)


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("uninterrupted")
    return on_two_ranks("--export", folder), folder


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


@pytest.mark.skipif(sys.platform != "linux", reason="finds the rank in /proc")
def test_torchrun_recovers_from_a_killed_rank(uninterrupted, tmp_path):
    folder = tmp_path / "my run; $(x)"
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


def test_an_old_run_is_not_overwritten_by_accident(tmp_path):
    tpembed.checkpoint.save(tmp_path, torch.nn.Linear(2, 2), step=5)
    run = run_as_user([sys.executable, ROOT / "examples/train.py", *TINY, "--device", "cpu", "--save", tmp_path])
    assert run.returncode == 1 and "step-00000005 exists; pass --resume" in run.stderr.splitlines()[-1]


def test_two_nodes_follow_one_process():
    options = [*TINY, "--steps", "3", "--device", "cpu"]
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = str(unused.getsockname()[1])

    def node(rank):
        place = {"NNODES": "2", "NODE_RANK": str(rank), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        return run_as_user(["launch/multi_node.sh", *options], PYTHON=sys.executable, NPROC="1", **place)

    with ThreadPoolExecutor() as pool:
        first, second = pool.map(node, range(2))
    alone = run_as_user([sys.executable, ROOT / "examples/train.py", *options])
    assert losses(second) == [] and len(losses(alone)) == 3
    assert losses(first) == pytest.approx(losses(alone), abs=2e-4)


def test_byte_order_mark_and_windows_line_ends(tmp_path):
    (tmp_path / "text").write_bytes(b"\xef\xbb\xbfcaf\xc3\xa9\r\nau lait\r\n")
    tokens = text_data.read_tokens(tmp_path / "text", text_data.ByteTokenizer(), 4)
    assert torch.equal(tokens, torch.tensor(list("café\nau lait\n".encode())))


@pytest.mark.parametrize(
    ("content", "message"), [(b" \n", "is empty"), (b"abc", "too short: 3 tokens"), (b"caf\xe9 au lait", "not UTF-8")]
)
def test_unusable_text_names_the_cause(tmp_path, content, message):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        text_data.read_tokens(tmp_path / "text", text_data.ByteTokenizer(), 4)
