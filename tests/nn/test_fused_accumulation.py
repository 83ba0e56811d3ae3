import pytest
import torch
from torch import nn

from support import assert_rounds_to
from tpembed import VocabParallelEmbedding, VocabParallelLMHead


def pair(device="cpu", dtype=torch.float32):
    """A fused embedding and a dense one in fp64, with the same gradient already there."""
    dense = nn.Embedding(50, 16, 3, device=device, dtype=dtype)
    module = VocabParallelEmbedding.from_module(dense, fuse_grad_accumulation=True)
    module.weight.grad = torch.randn_like(module.weight)
    dense.double().weight.grad = module.weight.grad.to(torch.float64, copy=True)
    return module, dense, torch.randint(6, (100,), device=device)


def test_adds_in_place_and_hands_autograd_no_table(device, dtype):
    module, dense, ids = pair(device, dtype)
    gradient, upstream, handed = module.weight.grad, torch.randn(100, 16, device=device).to(dtype), []
    out = module(ids)
    out.grad_fn.register_hook(lambda gradients, _: handed.extend(gradients))
    out.backward(upstream)
    dense(ids).backward(upstream.double())
    assert module.weight.grad is gradient and handed == [None, None]
    assert_rounds_to(gradient, dense.weight.grad)


def test_tied_to_the_head(device):
    module, dense, ids = pair(device)
    head = VocabParallelLMHead(16, 50, device=device)
    head.weight = module.weight
    head(module(ids), ids.roll(1)).backward()
    nn.functional.cross_entropy(dense(ids) @ dense.weight.T, ids.roll(1)).backward()
    assert_rounds_to(module.weight.grad, dense.weight.grad)


def test_autograd_grad_returns_the_gradient_and_leaves_the_old_one():
    module, dense, ids = pair()
    ours, theirs = (torch.autograd.grad(each(ids).sum(), each.weight)[0] for each in (module, dense))
    assert torch.equal(ours.double(), theirs) and torch.equal(module.weight.grad.double(), dense.weight.grad)


def test_a_weight_that_is_left_out_of_the_backward_pass_keeps_its_gradient():
    module, dense, ids = pair()
    other = torch.ones((), requires_grad=True)
    (module(ids).sum() * other).backward(inputs=[other])
    out = module(ids).sum()
    module.requires_grad_(False)
    out.backward()
    assert torch.equal(module.weight.grad.double(), dense.weight.grad)


@pytest.mark.parametrize(
    "register",
    [
        lambda weight: weight.register_hook(lambda grad: 2 * grad),
        lambda weight: weight.register_post_accumulate_grad_hook(
            lambda weight: setattr(weight, "grad", 2 * weight.grad)
        ),
    ],
)
def test_hooks_see_the_gradient(register):
    module, dense, ids = pair()
    for each in (module, dense):
        register(each.weight)
        each(ids).sum().backward()
    assert_rounds_to(module.weight.grad, dense.weight.grad)
