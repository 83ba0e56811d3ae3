"""Real models against unmodified transformers: one is killed at TP=2 and resumed at TP=3, and exports are served."""

import os
import signal
from pydoc_data.topics import topics

import pytest
import torch
import torch.distributed as dist

import tpembed
from tpembed import checkpoint
from tpembed.testing import run_ranks

transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.hub, pytest.mark.slow]
NAME = "HuggingFaceTB/SmolLM2-135M"


def step_on(ids, model, optimizer):
    loss = model(input_ids=ids.to(model.device), labels=ids.to(model.device)).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def train_on(batches, folder):
    """A new run dies during its second save."""
    model = tpembed.from_pretrained(NAME, tpembed.init_mesh(), dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(tpembed.param_groups(model), lr=1e-4, fused=True)
    if latest := checkpoint.latest(folder / "run"):
        losses = [step_on(ids, model, optimizer) for ids in batches[checkpoint.load(latest, model, optimizer) :]]
        checkpoint.export_hf(folder / "model", model)
        return losses
    for step in (1, 2):
        step_on(batches[step - 1], model, optimizer)
        checkpoint.save(folder / "run", model, optimizer, extra=step, step=step, keep=1, background=True)
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    checkpoint.wait()


@pytest.mark.ranks
def test_killed_on_two_ranks_and_resumed_on_three(tmp_path):
    ids = transformers.AutoTokenizer.from_pretrained(NAME).encode(topics["compound"])
    batches = torch.tensor(ids[:128]).view(4, 2, 16)
    dense = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(dense.parameters(), lr=1e-4, fused=True)
    expected = [step_on(ids, dense, optimizer) for ids in batches]
    with pytest.raises(RuntimeError, match="rank 1 of 2 died with exit code -9"):
        run_ranks(train_on, 2, args=[batches, tmp_path])
    for losses in run_ranks(train_on, 3, args=[batches, tmp_path]):
        assert losses == pytest.approx(expected[1:], rel=1e-4)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    torch.testing.assert_close(exported(batches[0]).logits, dense(batches[0]).logits, rtol=0, atol=1e-2)
    print("largest relative difference:", max(abs(a / b - 1) for a, b in zip(losses, expected[1:], strict=True)))


@pytest.mark.parametrize(
    ("name", "prompt"), [(f"{NAME}-Instruct", [{"role": "user", "content": "Hi"}]), ("distilbert/distilgpt2", "Hello")]
)
def test_a_pipeline_serves_the_export_as_it_does_the_hubs_model(tmp_path, name, prompt):
    checkpoint.export_hf(tmp_path, tpembed.from_pretrained(name))
    ours, theirs = (transformers.pipeline("text-generation", each) for each in (str(tmp_path), name))
    assert ours.tokenizer.special_tokens_map == theirs.tokenizer.special_tokens_map
    assert ours(prompt, max_new_tokens=4, do_sample=False) == theirs(prompt, max_new_tokens=4, do_sample=False)
