"""LoRA on all linear layers of model types whose parts are found by trial, and on their experts."""

import copy
from functools import partial

import pytest
import torch

import tpembed
from support import seeded_mesh
from support.all_types import tiny_model_of
from support.tiny_models import batch
from support.training_oracle import assert_trains_alike
from tpembed.testing import run_ranks

peft = pytest.importorskip("peft")
close = partial(torch.testing.assert_close, rtol=1e-3, atol=1e-4)


def trains_and_merges(model_type, adapter_first, dp_shard, targets):
    mesh, device = seeded_mesh(tp=2, dp_shard=dp_shard)
    base = tiny_model_of(model_type).to(device).train()
    config = partial(peft.LoraConfig, **(targets or {"target_modules": "all-linear"}), init_lora_weights=False, r=4)
    dense = peft.get_peft_model(copy.deepcopy(base), config())
    if adapter_first:
        model = tpembed.parallelize(copy.deepcopy(dense), mesh)
    else:
        model = peft.get_peft_model(tpembed.parallelize(base, mesh), config())
        model.load_state_dict(dense.state_dict())
    assert model_type == "gpt2" or any("experts.lora_A" in name for name, _ in model.named_parameters())
    assert_trains_alike(tpembed.data_parallel(model, mesh) if dp_shard > 1 else model, dense, mesh, steps=2)
    if dp_shard == 1:
        model, dense = model.merge_and_unload(), dense.merge_and_unload()
        close(tpembed.full_state_dict(model), {name: each.cpu() for name, each in dense.state_dict().items()})
        inputs = batch(device)
        close(model(**inputs).loss, dense(**inputs).loss)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("model_type", "adapter_first", "dp_shard", "targets"),
    [
        ("gpt2", False, 1, None),
        ("deepseek_v3", True, 1, None),
        ("qwen3_moe", False, 2, None),
        ("gpt_oss", False, 1, {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]}),
        ("llama4_text", False, 1, {"target_modules": [], "target_parameters": ["experts.gate_up_proj"]}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_follows_peft(model_type, adapter_first, dp_shard, targets):
    run_ranks(trains_and_merges, 2 * dp_shard, args=[model_type, adapter_first, dp_shard, targets])
