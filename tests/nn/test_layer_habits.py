"""What people do to any module gives dense PyTorch's result or an error, in every layer, with and without a mesh."""

import copy
import io
import pickle
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import forward_ad
from torch.distributed.tensor import Shard
from torch.func import functional_call
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import tpembed
from support import (
    NO_BATCHING,
    NO_FORWARD_MODE,
    NO_FUNCTORCH,
    DenseMLP,
    assert_outcome,
    dense_loss,
    own_part,
    results_of,
    seeded_mesh,
    whole,
)
from support.layer_problems import VARIANTS, variant
from tpembed import SwiGLUMLP, VocabParallelEmbedding, VocabParallelLMHead
from tpembed.distributed._layout import wrap_like
from tpembed.functional import linear_cross_entropy, sharded_embedding, swiglu, swiglu_backward
from tpembed.testing import run_ranks


def is_embedding(problem):
    return isinstance(problem.module, VocabParallelEmbedding)


def is_plain_pytorch(problem):
    """A plain linear layer on one rank, such as a head's logits, which has a second derivative."""
    unsharded = problem.module._layout.size == 1
    return (
        isinstance(problem.module, nn.Linear)
        and not (problem.options or getattr(problem.module, "fp8", False))
        and unsharded
    )


@torch.no_grad()
def spoil(module):
    for parameter in module.parameters():
        parameter.add_(3)


def deep_copy(build):
    problem = build()
    original, problem.module = problem.module, copy.deepcopy(problem.module)
    spoil(original)
    problem.check()
    assert repr(problem.module) == repr(original) and all(each.grad is None for each in original.parameters())


def change_dtype(build):
    problem = build()
    problem.check()
    widest = torch.float32 if getattr(problem.module, "fp8", False) else torch.float64
    for dtype, convert in [(torch.float16, nn.Module.half), (widest, lambda module: module.to(widest))]:
        convert(problem.module), convert(problem.dense)
        problem.x = problem.x if is_embedding(problem) else problem.x.to(dtype)
        assert {gradient.dtype for gradient in problem.check()[2:]} == {dtype}


def evaluate_then_train(build):
    for mode in (torch.inference_mode, torch.no_grad):
        problem = build()
        with mode():
            evaluated, built_here = problem.forward(problem.input().clone()), build()
            built_here.assert_close(built_here.forward(), own_part(built_here.dense_output(), built_here.splits_output))
        assert not evaluated.requires_grad and torch.equal(evaluated, problem.check()[0])


def checkpoint_activations(build):
    problem = build()
    problem.check(lambda x: checkpoint(problem.forward, x, use_reentrant=False))
    # The reentrant kind needs an input with a gradient, which ids are not.
    anchor = torch.ones(1, requires_grad=True)
    problem.check(lambda x: checkpoint(lambda x, _: problem.forward(x), x, anchor, use_reentrant=True))
    with torch.autograd.graph.save_on_cpu():
        problem.check()


def accumulate_through_a_retained_graph(build):
    problem = build()
    upstream, x = problem.upstream(), problem.input()
    out = problem.forward(x).mul_(0.5)
    for _ in range(2):
        out.backward(own_part(upstream, problem.splits_output), retain_graph=True)
    gradients = [x.grad, *(each.grad for each in problem.module.parameters())]
    for actual, exact in zip(gradients, problem.exact(upstream)[1:], strict=True):
        problem.assert_close(actual, exact)


def autocast(build):
    problem = build()
    device = problem.x.device.type
    for x in [problem.x] if is_embedding(problem) else [problem.x, problem.x.half()]:
        problem.x = x
        forward = torch.autocast(device, torch.float16)(problem.forward)
        upstream = torch.autocast(device, torch.float16)(problem.upstream)()
        out, _, *gradients = problem.check(forward, torch.float16, upstream)
        assert out.dtype == (torch.float32 if is_embedding(problem) or problem.options else torch.float16)
        assert {gradient.dtype for gradient in gradients} == {torch.float32}


def load_dense_weights(build):
    problem = build()
    for assign in (False, True):
        spoil(problem.module)
        if assign:
            problem.module.to("meta")
        problem.module.load_state_dict(copy.deepcopy(problem.dense.state_dict()), assign=assign)
        problem.check()
    spoil(problem.dense)
    problem.dense.load_state_dict(tpembed.full_state_dict(problem.module))
    problem.check()


def initialize_after_to_empty(build):
    problem = build()
    states = []
    for module in (problem.module, copy.deepcopy(problem.module).to("meta").to_empty(device=problem.x.device)):
        with torch.no_grad():
            for parameter in module.parameters():
                parameter.fill_(torch.nan)
        torch.manual_seed(1)
        module.reset_parameters()
        states.append(tpembed.full_state_dict(module))
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert all(len(tensor.unique(dim=0)) == len(tensor) for tensor in states[0].values())


def call_functionally(build):
    problem = build()
    parameters = dict(problem.module.named_parameters())
    other = copy.deepcopy(problem.module)
    spoil(other)
    problem.check(lambda x: functional_call(other, {k: 1 * v for k, v in parameters.items()}, x, problem.options))


class Doubled(nn.Module):
    calls = 0

    def forward(self, weight):
        self.calls += 1
        return 2 * weight


def parametrize_a_weight(build):
    problem, doubled = build(), Doubled()
    path = "up_proj" if isinstance(problem.module, SwiGLUMLP) else ""
    parametrize.register_parametrization(problem.dense.get_submodule(path), "weight", Doubled())
    parametrize.register_parametrization(problem.module.get_submodule(path), "weight", doubled)
    doubled.calls = 0
    problem.check()
    # Spectral norm's and dropout's have effects.
    assert doubled.calls == 1


def assign_a_weight_that_does_not_fit(build):
    problem = build()
    for name, whole_value in problem.dense.named_parameters():
        ours = problem.module.get_parameter(name)
        misfits = [whole_value[:1], torch.cat((whole_value, whole_value))]
        if problem.module._layout.size > 1 and type(ours) is not nn.Parameter:
            misfits += [whole_value]
            if ours.ndim == 2:
                misfits += [ours.redistribute(placements=[Shard(1 - ours.placements[0].dim)])]
        for misfit in misfits:
            with pytest.raises(ValueError, match=f"{name.rpartition('.')[2]} must have the shape"):
                functional_call(problem.module, {name: misfit}, problem.input(), problem.options)


def change_weights_before_the_backward_pass(build):
    for frozen in (False, True):
        problem = build()
        if is_embedding(problem):
            # Its gradient does not depend on them.
            problem.check(lambda x, problem=problem: (problem.forward(x), spoil(problem.module))[0])
            return
        problem.module.requires_grad_(not frozen)
        upstream, x = problem.upstream(), problem.input()
        out = problem.forward(x)
        spoil(problem.module)
        try:
            out.backward(own_part(upstream, problem.splits_output))
        except RuntimeError as error:
            assert "modified by an inplace operation" in str(error)
        else:
            # What fp8 has padded is a copy.
            assert problem.module.fp8
            problem.assert_close(x.grad, problem.exact(upstream)[1])


def differentiate_twice(build):
    problem = build()
    # With a linear loss and a frozen input, least of all links the gradient to a graph.
    for x in (problem.input(), problem.input().detach()):
        out, weight = problem.forward(x), next(problem.module.parameters())
        if is_plain_pytorch(problem):
            assert torch.autograd.grad(out.sin().sum(), weight, create_graph=True)[0].requires_grad
            continue
        with pytest.raises(NotImplementedError, match="second derivative"):
            torch.autograd.grad(out.sum(), weight, create_graph=True)


def differentiate_forward_over_backward(build):
    problem = build()
    if is_plain_pytorch(problem):
        return
    out = problem.forward()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="second derivative"):
        out.backward(forward_ad.make_dual(torch.ones_like(out), torch.ones_like(out)))


HABITS = [
    deep_copy,
    change_dtype,
    evaluate_then_train,
    checkpoint_activations,
    accumulate_through_a_retained_graph,
    autocast,
    load_dense_weights,
    initialize_after_to_empty,
    call_functionally,
    parametrize_a_weight,
    assign_a_weight_that_does_not_fit,
    change_weights_before_the_backward_pass,
    differentiate_twice,
    differentiate_forward_over_backward,
]


def try_habit(habit, name, device, **options):
    try:
        habit(partial(variant, name, device, **options))
    except (Exception, pytest.fail.Exception) as error:
        raise AssertionError(f"{name}, {options}") from error


@pytest.mark.parametrize("habit", HABITS)
def test_without_a_mesh(habit, backend, device):
    interpreted = backend == "triton" and device == "cpu"
    for name in ["embedding, fused", "mlp", "mean loss"] if interpreted else VARIANTS:
        try_habit(habit, name, device)


def try_habit_on_a_mesh(habit):
    mesh, device = seeded_mesh()
    for index, name in enumerate(VARIANTS, HABITS.index(habit)):
        try_habit(habit, name, device, mesh=mesh, sequence_parallel=index % 2 == 1)


@pytest.mark.ranks
@pytest.mark.parametrize("habit", HABITS)
def test_with_a_mesh(habit):
    run_ranks(try_habit_on_a_mesh, 2, args=[habit])


def compiled_equals_eager(name, sequence_parallel, in_fp16):
    mesh, device = seeded_mesh()
    problem = variant(name, device, mesh=mesh, sequence_parallel=sequence_parallel)
    torch.compiler.reset()
    compiled, upstream = torch.compile(problem.forward, fullgraph=True, backend="aot_eager"), problem.upstream()
    cast = torch.autocast(device, torch.float16, enabled=in_fp16)
    results = [problem.results(upstream, cast(forward)) for forward in (compiled, problem.forward)]
    torch.testing.assert_close(*([whole(tensor) for tensor in tensors if tensor is not None] for tensors in results))


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("name", "sequence_parallel", "in_fp16"),
    [
        ("embedding, fused", True, False),
        ("mlp, recomputed", False, True),
        ("mlp, fp8", True, False),
        ("mean loss", False, True),
        ("token losses", True, False),
    ],
)
def test_compiled_equals_eager(name, sequence_parallel, in_fp16):
    run_ranks(compiled_equals_eager, 2, args=[name, sequence_parallel, in_fp16])


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("round_trip", [saved_and_loaded, lambda module: pickle.loads(pickle.dumps(module))])
def test_pickling_without_a_mesh(name, round_trip):
    problem = variant(name, "cpu")
    problem.check()
    problem.module = round_trip(problem.module)
    problem.check()


def copies_keep_ties():
    mesh, device = seeded_mesh()
    for copier, options in [(copy.deepcopy, {"mesh": mesh}), (copy.deepcopy, {}), (saved_and_loaded, {})]:
        layers = nn.ModuleList(
            kind(4, 4, device=device, **options) for kind in (VocabParallelEmbedding, VocabParallelLMHead)
        )
        layers[1].weight = layers[0].weight
        embedding, head = copier(layers).half()
        assert head.weight is embedding.weight is not layers[0].weight and layers[0].weight.dtype == torch.float32


@pytest.mark.ranks
def test_copies_keep_ties():
    run_ranks(copies_keep_ties, 2)


def load_the_first_ranks_state(path):
    mesh, _ = seeded_mesh()
    module = VocabParallelEmbedding(8, 2, mesh=mesh)
    before = whole(module.weight)
    module.load_state_dict(saved_and_loaded(module.state_dict()))
    if dist.get_rank() == 0:
        # As a bare DTensor, which is what release 0.1 wrote.
        torch.save({"weight": wrap_like(module.weight.to_local().detach(), module.weight)}, path)
    dist.barrier()
    if dist.get_rank() == 1:
        with pytest.raises(ValueError, match=r"weight is another rank's shard.*full_state_dict"):
            module.load_state_dict(torch.load(path))
    assert torch.equal(whole(module.weight), before)


@pytest.mark.ranks
def test_another_ranks_shard_does_not_load(tmp_path):
    run_ranks(load_the_first_ranks_state, 2, args=[tmp_path / "state.pt"])


def functions(device):
    """Each as a function of one float tensor, with that tensor and the same function in dense PyTorch."""
    ids, (x, other) = torch.tensor([1, 0, 1], device=device), torch.randn(2, 3, 4, device=device)
    dense = DenseMLP(4, 5, device=device).requires_grad_(False)

    def gated(x):
        return nn.functional.silu(x[..., :2]) * x[..., 2:]

    def gated_gradient(grad):
        return torch.func.vjp(gated, other)[1](grad)[0]

    return [
        (x, partial(sharded_embedding, ids), partial(nn.functional.embedding, ids)),
        (x, swiglu, gated),
        (x[:, :2].clone(), lambda grad: swiglu_backward(grad, other), gated_gradient),
        (x, SwiGLUMLP.from_module(dense), dense),
        (x, lambda x: linear_cross_entropy(x, other, ids), lambda x: dense_loss(x, other, ids)),
        (x, lambda weight: linear_cross_entropy(other, weight, ids), lambda weight: dense_loss(other, weight, ids)),
    ]


def test_forward_mode_is_refused(device):
    for x, ours, _ in functions(device):
        with forward_ad.dual_level():
            with pytest.raises(NotImplementedError, match=r"forward.mode"):
                ours(forward_ad.make_dual(x, x))
            assert forward_ad.unpack_dual(ours(x)).tangent is None


TRANSFORMS = {
    "vmap": lambda f, x: torch.vmap(f)(torch.stack((x, 2 * x))),
    "gradient of vmap": lambda f, x: results_of(torch.vmap(f), torch.stack((x, 2 * x))),
    "jacrev": lambda f, x: torch.func.jacrev(f)(x),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x,)),
    "batched gradients": lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
    "hvp": lambda f, x: torch.autograd.functional.hvp(lambda x: f(x).sum(), x, x),
}


# The error that each of `functions` gives. "PyTorch path" means dense's result there, and a refusal by the kernels.
OUTCOMES = {
    "vmap": [NO_BATCHING, "PyTorch path", *[NO_FUNCTORCH] * 4],
    "gradient of vmap": [NO_BATCHING, "PyTorch path", *[NO_FUNCTORCH] * 4],
    "jacrev": [NO_FUNCTORCH] * 6,
    "jvp": [NO_FORWARD_MODE] * 2 + [NO_FUNCTORCH] * 4,
    "batched gradients": ["PyTorch path", "PyTorch path", "no second derivative", *[NO_BATCHING] * 3],
    "hvp": ["no second derivative"] * 6,
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_transform_is_right_or_raises(backend, device, transform):
    for (x, ours, dense), refusal in zip(functions(device), OUTCOMES[transform], strict=True):
        if refusal == "PyTorch path":
            refusal = None if backend == "torch" else NO_BATCHING
        assert_outcome(*(partial(TRANSFORMS[transform], each, x) for each in (ours, dense)), refusal)


def test_make_fx_records_the_kernels(device):
    def replayed(function, x, backward=False):
        return make_fx(lambda x: results_of(lambda x: 3 * function(x), x) if backward else function(x))(x)(2 * x)

    for x, ours, dense in functions(device):
        torch.testing.assert_close(replayed(ours, x), replayed(dense, x))
    # The last one is a loss, whose backward pass only scales.
    torch.testing.assert_close(replayed(ours, x, backward=True), replayed(dense, x, backward=True))


@pytest.mark.parametrize("name", VARIANTS)
def test_shapes_follow_on_the_meta_device(name):
    real, meta = variant(name, "cpu"), variant(name, "meta")
    upstream = real.upstream()
    for ours, expected in zip(meta.results(upstream.to("meta")), real.results(upstream), strict=True):
        assert ours is expected is None or (ours.shape, ours.dtype) == (expected.shape, expected.dtype)


@pytest.mark.parametrize("name", VARIANTS)
def test_a_parameter_left_on_the_meta_device_is_an_error(name):
    problem = variant(name, "cpu")
    for key, parameter in problem.module.named_parameters():
        with pytest.raises(ValueError, match="one device, not cpu and meta"):
            functional_call(problem.module, {key: parameter.to("meta")}, problem.x, problem.options)


def descriptions():
    options = {"mesh": seeded_mesh()[0], "sequence_parallel": True}
    return [
        repr(VocabParallelEmbedding(7, 4, -1, scale=2, dedupe=True, **options)),
        repr(SwiGLUMLP(4, 7, activation="gelu", fp8=True, **options)),
        repr(VocabParallelLMHead(4, 7, softcap=30, **options)),
    ]


@pytest.mark.ranks
def test_repr_has_whole_sizes_options_and_the_rank():
    embedding, mlp, head = run_ranks(descriptions, 2)[1]
    place = "tp_rank=1, tp_size=2, sequence_parallel=True"
    assert embedding == f"VocabParallelEmbedding(7, 4, padding_idx=6, scale=2.0, dedupe=True, {place})"
    assert f"activation='gelu', recompute=False, fp8=True, {place}" in mlp and "in_features=4, out_features=7" in mlp
    assert head == f"VocabParallelLMHead(hidden_size=4, vocab_size=7, bias=False, softcap=30.0, {place})"
