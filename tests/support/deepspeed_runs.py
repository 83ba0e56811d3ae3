"""DeepSpeed engines for tiny models, and the single-process run that they must match."""

import copy

import pytest
import torch
from torch import nn

import tpembed
from support import from_every_rank, relative_error
from support.tiny_models import batch, tiny_model

deepspeed = pytest.importorskip("deepspeed")
from tpembed.integrations.deepspeed import initialize  # noqa: E402

# With the default eps, Adam would hide a wrong gradient scale.
ADAM = {"lr": 1e-2, "eps": 1e-3, "weight_decay": 0.1}
CLIP = 0.5
MICRO_BATCHES = 2


def zero_config(stage=2, zero=None, **changes):
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": MICRO_BATCHES,
        "gradient_clipping": CLIP,
        # DeepSpeed's own Adam would be compiled first.
        "optimizer": {"type": "AdamW", "params": {**ADAM, "torch_adam": True}},
        # Several buckets, and an embedding that fits in none.
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1500, **(zero or {})},
        **changes,
    }


def qwen3(**changes):
    """Its query and key norms are summed over TP. Two ranks divide neither its vocabulary nor its MLP."""
    return tiny_model("qwen3", **{"attention_bias": True, "intermediate_size": 51, **changes})


def engine_for(dense, mesh, config, options=None, **arguments):
    model = tpembed.parallelize(copy.deepcopy(dense), mesh, **(options or {}))
    return initialize(model=model, mesh=mesh, config=config, **arguments)[0]


def seeded_batch(step, device):
    torch.manual_seed(step)
    return batch(device)


def mean_over_ranks(loss):
    return torch.stack(from_every_rank(loss)).mean().item()


def engine_step(engine, mesh, inputs):
    """The whole batch's loss, and the gradient norm."""
    replica, replicas = tpembed.data_rank(mesh)
    ids, labels = (inputs[key].chunk(replicas)[replica].chunk(MICRO_BATCHES) for key in ("input_ids", "labels"))
    divisor, total = tpembed.token_divisor(labels, mesh), 0
    for micro in range(MICRO_BATCHES):
        loss = engine(input_ids=ids[micro], labels=labels[micro], num_items_in_batch=divisor).loss
        engine.backward(loss, scale_wrt_gas=False)
        engine.step()
        total += loss.detach()
    return mean_over_ranks(total), float(engine.get_global_grad_norm())


class StockRun:
    """Unmodified transformers in one process, with fp32 weights that are rounded to `dtype` for each step."""

    def __init__(self, dense, device, dtype=torch.float32, optimizer=None):
        self.model, self.dtype = copy.deepcopy(dense).to(device), dtype
        self.optimizer = (optimizer or (lambda model: torch.optim.AdamW(model.parameters(), **ADAM)))(self.model)

    def step(self, inputs):
        rounded = copy.deepcopy(self.model)
        for parameter in rounded.parameters():
            parameter.data = parameter.data.to(self.dtype)
        loss = rounded(**inputs).loss
        loss.backward()
        for ours, theirs in zip(self.model.parameters(), rounded.parameters(), strict=True):
            ours.grad = None if theirs.grad is None else theirs.grad.float()
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), CLIP)
        assert norm > CLIP
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item(), norm.item()

    def weights(self):
        return tpembed.full_state_dict(self.model)


def assert_steps_match(engine, stock, mesh, steps):
    for step in steps:
        inputs = seeded_batch(step, mesh.device_type)
        assert engine_step(engine, mesh, inputs) == pytest.approx(stock.step(inputs), rel=1e-4)
    assert_same_weights(engine.module, stock)


def assert_same_weights(model, stock):
    torch.testing.assert_close(tpembed.full_state_dict(model), stock.weights(), rtol=1e-4, atol=1e-5)


def error_of_update(weights, exact, start):
    ours, theirs = (torch.cat([(each[key] - start[key]).flatten() for key in start]) for each in (weights, exact))
    return relative_error(ours, theirs)


def allow_fp16(patch):
    """DeepSpeed refuses fp16 on a CPU without instructions for it, where PyTorch is only slower."""
    if not torch.cuda.is_available():
        patch.setattr(type(deepspeed.get_accelerator()), "is_fp16_supported", lambda self: True)
