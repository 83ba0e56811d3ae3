"""Each layer beside dense PyTorch with the same weights, and an input for both."""

import copy
import random
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn

from support import ACTIVATIONS, DenseMLP, dense_logits, dense_loss, own_part, whole
from tpembed import ColumnParallelLinear, SwiGLUMLP, VocabParallelEmbedding, VocabParallelLMHead

SIZES = [1, 2, 5, 7, 8, 13]


@dataclass
class Problem:
    module: nn.Module
    dense: nn.Module
    dense_forward: Callable
    x: torch.Tensor
    options: dict = field(default_factory=dict)
    splits_input: bool = False
    splits_output: bool = False

    def forward(self, x=None):
        return self.module(self.input() if x is None else x, **self.options)

    def input(self):
        return own_part(self.x, self.splits_input).detach().requires_grad_(self.x.is_floating_point())

    def exact(self, upstream):
        """In fp64: this rank's output and input gradient, then the parameters' whole gradients."""
        dense = copy.deepcopy(self.dense).double()
        x = self.x.detach().double().requires_grad_() if self.x.is_floating_point() else self.x
        out = self.dense_forward(dense, x)
        out.backward(upstream.double())
        grad_x = None if x.grad is None else own_part(x.grad, self.splits_input)
        return [own_part(out.detach(), self.splits_output), grad_x, *(each.grad for each in dense.parameters())]

    @torch.no_grad()
    def dense_output(self):
        return self.dense_forward(self.dense, self.x).double()

    def upstream(self):
        # Every dtype holds these values.
        return torch.randn(self.dense_output().shape, device=self.x.device).mul(16).round().div(16)

    def results(self, upstream, forward=None):
        self.module.zero_grad()
        x = self.input()
        out = (forward or self.forward)(x)
        out.backward(own_part(upstream.to(out.dtype), self.splits_output))
        return [out.detach(), x.grad, *(each.grad for each in self.module.parameters())]

    def check(self, forward=None, dtype=None, upstream=None):
        """A forward and a backward pass match dense, to the precision of `dtype` or of the parameters."""
        upstream = self.upstream() if upstream is None else upstream
        results = self.results(upstream, forward)
        for actual, exact in zip(results, self.exact(upstream), strict=True):
            self.assert_close(actual, exact, dtype)
        return results

    def assert_close(self, actual, exact, dtype=None):
        assert (actual is None) == (exact is None)
        if exact is not None:
            dtype = dtype or next(self.module.parameters()).dtype
            share = torch.finfo(dtype).eps * (4 if dtype.itemsize == 2 else 1000)
            # Of the largest value, since a short sum may cancel.
            largest = max(float(exact.abs().max()), 1) if exact.numel() else 1
            atol = (0.3 if getattr(self.module, "fp8", False) else share) * largest
            torch.testing.assert_close(whole(actual).double(), exact, rtol=0, atol=atol)


def embedding(batch, width, rows, factory, padding_idx=None, id_dtype=torch.int64, **options):
    dense = nn.Embedding(rows, width, padding_idx, **factory)
    nn.init.normal_(dense.weight)
    module, scale = VocabParallelEmbedding.from_module(dense, **options), options.get("scale") or 1
    ids = torch.randint(rows, batch, device=factory["device"], dtype=id_dtype)
    split = options.get("sequence_parallel", False)
    return Problem(module, dense, lambda dense, ids: dense(ids) * scale, ids, splits_output=split)


def mlp(batch, width, rows, factory, biases=(True, True, True), activation="silu", **options):
    dense = DenseMLP(width, rows, True, activation, **factory)
    for projection, biased in zip(dense.children(), biases, strict=True):
        projection.bias = projection.bias if biased else None
    module, split = SwiGLUMLP.from_module(dense, **options), options.get("sequence_parallel", False)
    return Problem(module, dense, DenseMLP.forward, torch.randn(*batch, width, **factory), {}, split, split)


def column(batch, width, rows, factory, bias=True, **options):
    dense = nn.Linear(width, rows, bias, **factory)
    module, x = (
        ColumnParallelLinear.from_module(dense, gather_output=True, **options),
        torch.randn(*batch, width, **factory),
    )
    return Problem(module, dense, nn.Linear.forward, x, splits_input=options.get("sequence_parallel", False))


def head(batch, width, rows, factory, bias=True, loss=None, id_dtype=torch.int64, ignored=0.25, **options):
    """Its logits, or given the options of a `loss`, that."""
    dense = nn.Linear(width, rows, bias, **factory)
    transform = {name: options[name] for name in ("logit_scale", "softcap") if name in options}
    call = {}
    if loss is not None:
        labels = torch.randint(rows, batch, device=factory["device"], dtype=id_dtype)
        labels.masked_fill_(torch.rand(batch, device=labels.device) < ignored, loss.get("ignore_index", -100))
        call = {"labels": labels, **loss}

    def dense_forward(dense, x):
        return (dense_loss if call else dense_logits)(x, dense.weight, bias=dense.bias, **call, **transform)

    module, x = VocabParallelLMHead.from_module(dense, **options), torch.randn(*batch, width, **factory)
    return Problem(module, dense, dense_forward, x, call, options.get("sequence_parallel", False))


# One of each way through the code.
VARIANTS = {
    "embedding": (embedding, {"padding_idx": 1, "scale": 1.5}),
    "embedding, fused": (embedding, {"dedupe": True, "fuse_grad_accumulation": True}),
    "mlp": (mlp, {}),
    "mlp, recomputed": (mlp, {"recompute": True, "activation": "gelu"}),
    "mlp, fp8": (mlp, {"fp8": True}),
    "column": (column, {}),
    "column, fp8": (column, {"fp8": True}),
    "logits": (head, {"softcap": 2.0}),
    "mean loss": (head, {"loss": {"z_loss": 0.1, "label_smoothing": 0.1}, "logit_scale": 0.5}),
    "token losses": (head, {"loss": {"reduction": "none"}, "softcap": 2.0}),
}


def variant(name, device, dtype=torch.float32, batch=(2, 4), width=8, rows=7, **options):
    build, own_options = VARIANTS[name]
    return build(batch, width, rows, {"device": device, "dtype": dtype}, **own_options, **options)


def restrided(tensor, rng):
    """The same values: as they are, with the dimensions' order reversed, with gaps, or at an unaligned address."""
    reverse = list(range(tensor.ndim))[::-1]
    layouts = [
        lambda: tensor,
        lambda: tensor.permute(reverse).contiguous().permute(reverse),
        lambda: torch.stack((tensor, tensor), -1)[..., 1],
        lambda: torch.cat((tensor, tensor), -1)[..., : tensor.shape[-1]] if tensor.ndim else tensor,
        lambda: tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor),
    ]
    return rng.choice(layouts)()


def check_drawn(kind, seed, device, dtype, mesh=None):
    """Draw sizes, options, frozen parameters and strides from `seed`, and compare with dense."""
    rng = random.Random(f"{kind} {seed}")
    torch.manual_seed(seed)

    def pick(**choices):
        return {name: rng.choice(values) for name, values in choices.items()}

    either, id_dtypes = [False, True], [torch.int32, torch.int64]
    batch = [rng.choice([0, 1, 1, 2, 2, 3, 3, 5]) for _ in range(rng.choice([0, 1, 2, 2, 3]))]
    options = pick(width=SIZES, rows=SIZES, sequence_parallel=either if batch and mesh else [False])
    if options["sequence_parallel"]:
        batch[-1] *= mesh.size()
    if kind == "embedding":
        build = embedding
        options |= pick(padding_idx=[None, 0, -1], scale=[None, -0.3], id_dtype=id_dtypes)
        options |= pick(dedupe=either, fuse_grad_accumulation=either)
    elif kind in ("mlp", "fp8"):
        build = mlp
        options |= pick(activation=list(ACTIVATIONS), recompute=either, fp8=[kind == "fp8"])
        options["biases"] = [rng.choice(either) for _ in range(3)]
    else:
        build = head
        options |= pick(bias=either, logit_scale=[1, -0.5], softcap=[None, 2])
    if kind == "loss":
        options |= pick(id_dtype=id_dtypes, ignored=[0, 0.3, 0.3, 1])
        options["loss"] = pick(
            reduction=["mean", "sum", "none"], ignore_index=[-100, 0], label_smoothing=[0, 0, 0.2, 1], z_loss=[0, 0.1]
        )
    try:
        problem = build(batch, factory={"device": device, "dtype": dtype}, mesh=mesh, **options)
        check_restrided(problem, rng, with_weights=mesh is None)
    except Exception as error:
        raise AssertionError(f"{kind}, seed {seed}, {dtype}, batch {batch}, {options}") from error


def check_restrided(problem, rng, with_weights=True):
    for ours, theirs in zip(problem.module.parameters(), problem.dense.parameters(), strict=True):
        ours.requires_grad = theirs.requires_grad = not problem.x.is_floating_point() or rng.random() < 0.75
        if with_weights:
            ours.data = restrided(ours.data, rng)
    problem.x = restrided(problem.x, rng)
    if "labels" in problem.options:
        problem.options["labels"] = restrided(problem.options["labels"], rng)
    with torch.no_grad():
        unrecorded = problem.forward()
    upstream = restrided(problem.upstream().to(unrecorded.dtype), rng)
    if upstream.numel() and rng.random() < 0.2:
        upstream = upstream.flatten()[0].expand(upstream.shape)
    given = [problem.x, upstream, *problem.dense.parameters()]
    before = [tensor.detach().clone() for tensor in given]
    out, *_ = problem.check(upstream=upstream)
    dtype = problem.dense.state_dict().popitem()[1].dtype
    assert out.dtype == (torch.promote_types(dtype, torch.float32) if problem.options else dtype)
    problem.assert_close(unrecorded, out.double())
    assert all(map(torch.equal, [problem.x, upstream, *map(whole, problem.module.parameters())], before))
