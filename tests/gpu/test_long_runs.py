"""2,000 steps of varying lengths leave no memory and no compiled code behind."""

import gc
import random

import pytest
import torch
from torch._dynamo.utils import counters

import tpembed
from support import seeded_mesh
from support.kernel_list import compiled_forms
from support.workloads import HIDDEN, INTERMEDIATE, VOCAB, build, ids, workload_names
from tpembed.testing import run_ranks

WARM_UP, STEPS = 200, 2000


def held():
    counts = {"graphs": counters["stats"]["unique_graphs"], **compiled_forms()}
    # One collection's callbacks can leave more to collect.
    while gc.collect():
        pass
    objects = gc.get_objects()
    counts["tensors"] = sum(issubclass(type(each), torch.Tensor) for each in objects)
    if torch.cuda.is_available():
        counts["bytes"] = torch.cuda.memory_stats()["requested_bytes.all.current"]
    return counts, len(objects)


def assert_no_growth(step, longest):
    rng = random.Random(0)
    # The length chooses among a few forms of a kernel, such as two tile widths, so the warm-up spans the range.
    for index in range(WARM_UP):
        step(round(longest ** rng.random()) if index % 2 else longest - longest * index // WARM_UP)
    before, objects_before = held()
    for _ in range(STEPS):
        step(round(longest ** rng.random()))
    after, objects_after = held()
    assert after == before
    # A cache with an entry for each length would add several hundred.
    assert objects_after - objects_before < 100


@pytest.mark.gpu
@pytest.mark.parametrize("name", workload_names())
def test_each_layer(name):
    draw, step, _ = build(name)
    assert_no_growth(lambda tokens: step(*draw(tokens)), longest=20_000)


@pytest.mark.gpu
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_a_new_temperature_at_every_step(smoothing):
    head = tpembed.VocabParallelLMHead(HIDDEN, VOCAB, device="cuda", dtype=torch.bfloat16)

    def step(tokens):
        x = head.weight.new_ones(tokens, HIDDEN)
        head(x, ids(tokens, "cuda"), logit_scale=0.5 + float(torch.rand(())), label_smoothing=smoothing).backward()

    assert_no_growth(step, longest=1000)


def train(device, longest, mesh=None, compiled=False):
    factory = {"mesh": mesh, "device": device}
    embedding = tpembed.VocabParallelEmbedding(VOCAB, HIDDEN, **factory)
    mlp = tpembed.SwiGLUMLP(HIDDEN, INTERMEDIATE if device == "cuda" else 8, **factory)
    head = tpembed.VocabParallelLMHead(HIDDEN, VOCAB, **factory)
    head.weight = embedding.weight
    parameters = [embedding.weight, *mlp.parameters()]
    optimizer, losses = torch.optim.SGD(parameters, lr=0.01, foreach=True), []

    def forward(tokens):
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            return head(mlp(embedding(tokens)), tokens)

    forward = torch.compile(forward, fullgraph=True) if compiled else forward

    def step(tokens):
        loss = forward(ids(tokens, device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    assert_no_growth(step, longest)
    assert sum(losses[-100:]) < sum(losses[:100])


@pytest.mark.gpu
def test_compiled_training():
    train("cuda", longest=20_000, compiled=True)


def train_sharded():
    mesh, device = seeded_mesh()
    train(device, longest=500, mesh=mesh)


@pytest.mark.ranks
@pytest.mark.slow
def test_training_on_two_ranks():
    run_ranks(train_sharded, 2)
