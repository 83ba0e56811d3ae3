"""The Accelerate and Trainer examples under `accelerate launch`, with the configs in launch/."""

import re

import pytest
import torch

from support import run_python
from tiny_models import transformers

pytest.importorskip("accelerate")


def test_both_examples_learn_and_save(tmp_path):
    launcher = ["-m", "accelerate.commands.launch", "--config_file", "launch/accelerate.yaml"]
    run = run_python(*launcher, "tests/run_stack_examples.py", tmp_path)
    assert run.returncode == 0, run.stderr
    assert re.search(f"tp=2.*{'cuda' if torch.cuda.is_available() else 'cpu'}", run.stdout)
    for pattern in (r"'(?:eval_)?loss': '?([0-9.]+)", r"step \d+  loss (\S+)"):
        first, *_, last = map(float, re.findall(pattern, run.stdout))
        assert last < 0.9 * first
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "trainer").config.vocab_size == 256
    for folder in ("trainer/checkpoint-4", "accelerate/tpembed_0"):
        assert (tmp_path / folder / "tpembed-checkpoint.json").is_file()
