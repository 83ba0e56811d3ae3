"""Real models on real text, against unmodified single-process transformers."""

from functools import cache
from pydoc_data.topics import topics

import pytest
import torch
import torch.nn.functional as F

import tpembed
from tpembed.testing import run_ranks

transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.hub, pytest.mark.slow, pytest.mark.ranks]
SMOLLM2, GPT2 = "HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"
# Shards draw other dropout masks than one process does.
CHANGES = {SMOLLM2: {}, GPT2: {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}}


def own_loss(model, ids):
    return model(input_ids=ids, labels=ids).loss


def exact_loss(model, ids):
    """The CPU's cross-entropy in fp32 puts an error of 3e-3 into GPT-2's gradients, and of 3e-4 into its tenth loss."""
    return F.cross_entropy(model(input_ids=ids).logits[:, :-1].flatten(0, 1).double(), ids[:, 1:].flatten())


def ten_steps(model, parameters, batches, loss_of):
    optimizer = torch.optim.AdamW(parameters, lr=1e-4, fused=True)
    losses = []
    for ids in batches.to(model.device):
        loss = loss_of(model.train(), ids)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@cache
def reference(name):
    ids = transformers.AutoTokenizer.from_pretrained(name).encode(topics["compound"])
    batches = torch.tensor(ids[:640]).view(10, 2, 32)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **CHANGES[name])
    return batches, ten_steps(model, model.parameters(), batches, exact_loss)


def sharded(name, batches, loads_shards):
    mesh, options = tpembed.init_mesh(), {"dtype": torch.float32, **CHANGES[name]}
    if loads_shards:
        model = tpembed.from_pretrained(name, mesh, **options)
    else:
        model = tpembed.parallelize(transformers.AutoModelForCausalLM.from_pretrained(name, **options), mesh)
    summary = tpembed.summary(model)
    assert "stays replicated" not in summary and (name == GPT2 or "Decoder layers: fused" in summary.splitlines())
    return ten_steps(tpembed.data_parallel(model, mesh), tpembed.param_groups(model), batches, own_loss)


# Three ranks divide SmolLM2's heads, and two do not. Neither divides GPT-2's vocabulary.
@pytest.mark.parametrize(("ranks", "loads_shards"), [(2, True), (3, False)], ids=["2-from_pretrained", "3-parallelize"])
@pytest.mark.parametrize("name", [SMOLLM2, GPT2], ids=["smollm2", "gpt2"])
def test_follows_transformers_for_ten_adamw_steps(name, ranks, loads_shards):
    batches, expected = reference(name)
    for losses in run_ranks(sharded, ranks, args=[name, batches, loads_shards]):
        assert losses == pytest.approx(expected, rel=1e-4)
    print("largest relative difference:", max(abs(a / b - 1) for a, b in zip(losses, expected, strict=True)))
