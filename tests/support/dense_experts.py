"""Experts in dense PyTorch, in each form that transformers has."""

import torch
import torch.nn.functional as F
from torch import nn

from support import ACTIVATIONS

FUNCTIONS = {**ACTIVATIONS, "relu": F.relu, "relu2": lambda a: F.relu(a) ** 2}
FORMS = {
    "mixtral": {},
    "gemma4": {"activation": "gelu_tanh"},
    "llama4": {"transposed": True},
    "gpt_oss": {"transposed": True, "interleaved": True, "bias": True, "alpha": 1.702, "limit": 0.75, "up_offset": 1.0},
    "step3p7": {"limit": 0.25, "limit_after_activation": True},
    "nemotron_h": {"gated": False, "activation": "relu2"},
    "interleaved": {"interleaved": True, "activation": "gelu", "bias": True},
    "ungated": {"gated": False, "transposed": True, "activation": "relu", "bias": True, "limit": 0.5},
}


class DenseExperts(nn.Module):
    """Every expert computes every token, and the chosen results are picked afterwards."""

    def __init__(self, experts, hidden, intermediate, form="mixtral", **factory):
        super().__init__()
        self.form = form = FORMS[form]
        self.limit, self.alpha = form.get("limit"), form.get("alpha")
        self.up = "gate_up_proj" if form.get("gated", True) else "up_proj"
        width = intermediate * (2 if form.get("gated", True) else 1)
        for name, outputs, inputs in ((self.up, width, hidden), ("down_proj", hidden, intermediate)):
            shape = (inputs, outputs) if form.get("transposed") else (outputs, inputs)
            setattr(self, name, nn.Parameter(torch.randn(experts, *shape, **factory) * inputs**-0.5))
            if form.get("bias"):
                setattr(self, f"{name}_bias", nn.Parameter(torch.randn(experts, outputs, **factory) / 2))

    def project(self, name, x):
        weight = getattr(self, name)
        equation = "...ei,eio->...eo" if self.form.get("transposed") else "...ei,eoi->...eo"
        return torch.einsum(equation, x, weight) + getattr(self, f"{name}_bias", 0)

    def forward(self, x, ids, weights):
        form, experts = self.form, len(self.down_proj)
        a = self.project(self.up, x.unsqueeze(-2).expand(*x.shape[:-1], experts, -1))
        limit, b = self.limit or torch.inf, 1
        if form.get("gated", True):
            a, b = (a[..., ::2], a[..., 1::2]) if form.get("interleaved") else a.chunk(2, -1)
            b = b.clamp(-limit, limit) + form.get("up_offset", 0)
        function = (
            (lambda a: a * (self.alpha * a).sigmoid()) if self.alpha else FUNCTIONS[form.get("activation", "silu")]
        )
        a = function(a).clamp(max=limit) if form.get("limit_after_activation") else function(a.clamp(max=limit))
        shares = (F.one_hot(ids.long(), experts + 1)[..., :experts] * weights.unsqueeze(-1)).sum(-2)
        return (self.project("down_proj", a * b) * shares.unsqueeze(-1)).sum(-2)


def routing(tokens, experts, top_k, **factory):
    """Distinct experts for each token, and weights that do not sum to one."""
    ids = torch.rand(*tokens, experts, device=factory.get("device")).topk(top_k).indices
    return ids, torch.rand(ids.shape, **factory) + 0.1


def results(module, x, ids, weights, upstream):
    """The output, and the gradients of the input, the routing weights and each parameter."""
    x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
    module.zero_grad()
    y = module(x, ids, weights)
    y.backward(upstream.to(y.dtype))
    return [y, x.grad, weights.grad, *(parameter.grad for parameter in module.parameters())]


class MixtureModel(nn.Module):
    """Two layers of a router and its experts."""

    def __init__(self, experts=5, **factory):
        super().__init__()
        self.layers = nn.Sequential(*(MixtureLayer(experts, form, **factory) for form in ("mixtral", "gpt_oss")))

    def forward(self, x):
        return self.layers(x).square().mean()


class MixtureLayer(nn.Module):
    def __init__(self, experts, form, **factory):
        super().__init__()
        self.router, self.experts = nn.Linear(6, experts, **factory), DenseExperts(experts, 6, 7, form, **factory)

    def forward(self, x):
        weights, ids = self.router(x).softmax(-1).topk(2)
        return x + self.experts(x, ids, weights)
