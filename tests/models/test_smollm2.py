"""A real model on real text, against unmodified single-process transformers."""

from pydoc_data.topics import topics

import pytest
import torch

import tpembed
from tpembed.testing import run_ranks

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.hub
NAME = "HuggingFaceTB/SmolLM2-135M"


def ten_steps(batches, parallel):
    mesh = tpembed.init_mesh() if parallel else None
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).train()
    if parallel:
        tpembed.parallelize(model, mesh)
    optimizer = torch.optim.AdamW(tpembed.param_groups(model) if parallel else model.parameters(), lr=1e-4, fused=True)
    losses = []
    for ids in batches.to(model.device):
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.fixture(scope="module")
def reference():
    ids = transformers.AutoTokenizer.from_pretrained(NAME).encode(topics["compound"])
    batches = torch.tensor(ids[:640]).view(10, 2, 32)
    return batches, ten_steps(batches, parallel=False)


# Three ranks divide the model's heads, and two do not.
@pytest.mark.ranks
@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_follows_transformers_for_ten_adamw_steps(reference, ranks):
    batches, expected = reference
    for losses in run_ranks(ten_steps, ranks, args=[batches, True]):
        assert losses == pytest.approx(expected, rel=1e-4)
    print("largest relative difference:", max(abs(a / b - 1) for a, b in zip(losses, expected, strict=True)))
