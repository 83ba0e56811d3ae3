"""A small language model of tpembed's layers, its dense twin, and comparisons of their training state."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import tpembed
from support import ROOT, DenseMLP, whole

# Uneven on 2 and 3 ranks, with an empty shard on 4.
VOCAB, HIDDEN, INTERMEDIATE = 5, 16, 23
# With the default eps, Adam would hide a wrong scale.
ADAM = {"lr": 1e-2, "eps": 1e-3}
# Written by release 0.1 at TP=2 after a step of AdamW. Its `extra` has dense PyTorch's weights then and a step later.
SPLIT_PHI3 = ROOT / "tests/fixtures/checkpoint_v1_phi3"


class TinyLM(nn.Module):
    def __init__(self, mesh=None, vocab=VOCAB, tied=True, dropout=0.0):
        super().__init__()
        self.embedding = tpembed.VocabParallelEmbedding(vocab, HIDDEN, mesh=mesh)
        self.norm = nn.LayerNorm(HIDDEN, device=self.embedding.weight.device)
        self.mlp = tpembed.SwiGLUMLP(HIDDEN, INTERMEDIATE, bias=True, mesh=mesh)
        self.head = tpembed.VocabParallelLMHead(HIDDEN, vocab, mesh=mesh)
        self.register_buffer("calls", torch.tensor(0, device=self.embedding.weight.device))
        self.dropout = dropout
        if tied:
            self.head.weight = self.embedding.weight

    def hidden(self, ids):
        self.calls += 1
        return self.mlp(F.dropout(self.norm(self.embedding(ids)), self.dropout))

    def forward(self, ids):
        return self.head(self.hidden(ids), ids.roll(1))


class DenseLM(TinyLM):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCAB, HIDDEN), nn.Linear(HIDDEN, VOCAB, bias=False)
        self.mlp = DenseMLP(HIDDEN, INTERMEDIATE, bias=True)
        self.head.weight = self.embedding.weight

    def forward(self, ids):
        return F.cross_entropy(self.head(self.hidden(ids)), ids.roll(1))


def build(mesh=None, seed=0, adam=None, **options):
    torch.manual_seed(seed)
    model = TinyLM(mesh, **options)
    if mesh is not None:
        tpembed.data_parallel(model, mesh)
    return model, torch.optim.AdamW(tpembed.param_groups(model), **{**ADAM, **(adam or {})})


def train(model, optimizer, steps=1, ids=None):
    """By default on random ids, with each once, so that a GPU adds nothing up in a varying order."""
    losses = []
    for _ in range(steps):
        loss = model((torch.randperm(VOCAB) if ids is None else ids).to(model.calls.device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def state_of(model, optimizer=None):
    """Weights and moments, whole and on the CPU, gathered by DTensor itself."""
    state = tpembed.full_state_dict(model)
    for name, parameter in model.named_parameters() if optimizer else ():
        for key, value in optimizer.state.get(parameter, {}).items():
            state[f"{name}/{key}"] = whole(value).to("cpu", copy=True) if torch.is_tensor(value) else value
    return state


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def barrier():
    """On NCCL, `dist.barrier` has to guess the device."""
    dist.all_gather_object([None] * dist.get_world_size(), None)


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
