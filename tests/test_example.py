"""The training example, started by the launch scripts as a user would."""

import re
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support import ROOT, run_as_user

pytest.importorskip("transformers")
from examples import train

TINY = ["--config", "examples/tiny_llama.json"]


def losses(run):
    assert run.returncode == 0, run.stderr
    return [float(loss) for loss in re.findall(r"loss (\S+) .* tokens/s  peak memory \S+ GiB", run.stdout)]


def test_two_ranks_train_and_sample():
    run = run_as_user(["launch/single_node.sh", *TINY, "--share-gpu"], PYTHON=sys.executable, NPROC="2")
    first, *_, last = losses(run)
    assert last < 0.7 * first
    assert "dp=1 x tp=2" in run.stdout and "bit-equal on all 2 TP ranks" in run.stdout
    assert re.search(r'^sample: The "for" statement.', run.stdout, re.MULTILINE | re.DOTALL)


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
    tokens = train.read_tokens(tmp_path / "text", train.ByteTokenizer(), 4)
    assert torch.equal(tokens, torch.tensor(list("café\nau lait\n".encode())))


@pytest.mark.parametrize(
    ("content", "message"), [(b" \n", "is empty"), (b"abc", "too short: 3 tokens"), (b"caf\xe9 au lait", "not UTF-8")]
)
def test_unusable_text_names_the_cause(tmp_path, content, message):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        train.read_tokens(tmp_path / "text", train.ByteTokenizer(), 4)
