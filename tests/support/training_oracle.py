"""Training a sharded model beside the unmodified one in a single process."""

import contextlib

import torch
from torch import nn

import tpembed
from support import from_every_rank, whole
from support.tiny_models import batch

close = torch.testing.assert_close


def gradients(model):
    return {name: whole(p.grad) for name, p in model.named_parameters() if p.grad is not None}


def assert_trains_alike(model, dense, mesh, steps=3, foreach=None, atol=1e-5, fused=None):
    """Loss, gradients, their norm and the final weights, with clipping and two micro-batches a replica.

    `foreach` is the default on a GPU. On DTensors it takes seconds to plan for each new model, so few tests ask for it.
    """
    # With the default eps, Adam would hide a wrong gradient scale.
    adam = {"lr": 1e-2, "eps": 1e-3, "foreach": foreach, "fused": fused}
    optimizers = torch.optim.AdamW(tpembed.param_groups(model), **adam), torch.optim.AdamW(dense.parameters(), **adam)
    replica, replicas = tpembed.data_rank(mesh)
    # Seeding dropout moves the sharded model's generator, so the batches are drawn first.
    for inputs in [batch(mesh.device_type) for _ in range(steps)]:
        ids, labels = (inputs[key].chunk(replicas)[replica].chunk(2) for key in ("input_ids", "labels"))
        divisor, total = tpembed.token_divisor(labels, mesh), 0
        for micro in range(2):
            with tpembed.no_sync(model) if micro == 0 else contextlib.nullcontext():
                loss = model(input_ids=ids[micro], labels=labels[micro], num_items_in_batch=divisor).loss
                loss.backward()
            total += loss.detach()
        expected = dense(**inputs).loss
        expected.backward()
        close(torch.stack(from_every_rank(total)).mean(), expected, rtol=1e-4, atol=0, check_dtype=False)
        close(gradients(model), gradients(dense), rtol=1e-4, atol=atol)
        norm = nn.utils.clip_grad_norm_(dense.parameters(), 0.1)
        assert norm > 0.1
        close(tpembed.clip_grad_norm_(model.parameters(), 0.1), norm, rtol=atol / 5, atol=atol)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    expected = {key: value.cpu() for key, value in dense.state_dict().items()}
    close(tpembed.full_state_dict(model), expected, rtol=1e-4, atol=atol)
