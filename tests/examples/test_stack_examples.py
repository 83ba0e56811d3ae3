"""The Accelerate, Trainer and DeepSpeed plugin examples under `accelerate launch`, with the configs in launch/."""

import re

import pytest
import torch

from support import run_as_user, run_python, torchrun
from support.tiny_models import transformers

pytest.importorskip("accelerate")
# One worker, so that the launch that both tests read runs once.
pytestmark = [pytest.mark.xdist_group("stack examples"), pytest.mark.slow]


def launched(config, *script):
    return run_python("-m", "accelerate.commands.launch", "--config_file", f"launch/{config}.yaml", *script)


def step_losses(run):
    return [float(loss) for loss in re.findall(r"step \d+  loss (\S+)", run.stdout)]


@pytest.fixture(scope="module")
def both_examples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stacks")
    return launched("accelerate", "tests/support/scripts/run_stack_examples.py", folder), folder


@pytest.mark.ranks(pooled=False)
def test_the_deepspeed_plugin_follows_the_plain_loop(both_examples):
    pytest.importorskip("deepspeed")
    run = launched("accelerate_deepspeed", "examples/accelerate_deepspeed.py", "--steps", "4", "--share-gpu")
    assert run.returncode == 0, run.stderr
    # The plugin computes in bf16.
    assert len(step_losses(run)) == 4 and step_losses(run) == pytest.approx(step_losses(both_examples[0]), rel=0.01)


@pytest.mark.ranks(pooled=False)
def test_both_examples_learn_and_save(both_examples):
    run, folder = both_examples
    assert run.returncode == 0, run.stderr
    assert re.search(f"tp=2.*{'cuda' if torch.cuda.is_available() else 'cpu'}", run.stdout)
    for pattern in (r"'(?:eval_)?loss': '?([0-9.]+)", r"step \d+  loss (\S+)"):
        first, *_, last = map(float, re.findall(pattern, run.stdout))
        assert last < 0.9 * first
    assert transformers.AutoModelForCausalLM.from_pretrained(folder / "trainer").config.vocab_size == 256
    for name in ("trainer/checkpoint-4", "accelerate/tpembed_0"):
        assert (folder / name / "tpembed-checkpoint.json").is_file()


@pytest.mark.ranks(pooled=False)
@pytest.mark.hub
@pytest.mark.parametrize(("example", "figure", "sign"), [("sft", "loss", -1), ("grpo", "reward", 1)])
def test_the_trl_examples_learn_and_save(example, figure, sign, tmp_path):
    pytest.importorskip("trl")
    ranks = 1 if torch.cuda.device_count() == 1 else 2
    run = run_as_user([*torchrun(ranks), "--", f"examples/{example}.py", "--output_dir", tmp_path])
    assert run.returncode == 0, run.stderr
    first, *_, last = map(float, re.findall(rf"'{figure}': '?(-?[0-9.e-]+)", run.stdout))
    assert sign * (last - first) > 0.1 and (tmp_path / "adapter_model.safetensors").is_file()
