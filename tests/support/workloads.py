"""A step through every layer and option, so that between them they launch every kernel in each of its forms."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import torch

import tpembed
from support.dense_experts import FORMS, routing
from tpembed import functional
from tpembed.distributed._layout import Layout, local
from tpembed.ops.loss._sweep import SCRATCH_BYTES
from tpembed.ops.loss._token_count import LEAST_SAVING
from tpembed.ops.matmul._factors import Adapter, Projection
from tpembed.ops.matmul._sharded import Edges
from tpembed.ops.mlp._lora import adapted_mlp

# No size is a multiple of a tile, so that every kernel's edges are masked.
VOCAB, HIDDEN, INTERMEDIATE = 203, 80, 1056


class Workload(NamedTuple):
    # From a number of tokens to random inputs, and from those to the outputs and gradients.
    draw: Callable
    step: Callable
    waits_for_device: bool = False


def ids(tokens, device, dtype=torch.int64):
    """Skewed, as in text."""
    return ((VOCAB + 1) ** torch.rand(tokens, device=device) - 1).to(dtype).clamp(0, VOCAB - 1)


def differentiated(function, parameters=(), setting=nullcontext):
    def step(*inputs):
        inputs = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in inputs]
        leaves = [tensor for tensor in (*inputs, *parameters) if tensor.requires_grad]
        with setting():
            output = function(*inputs)
            gradients = torch.autograd.grad(output, leaves, output.detach().cos())
        return [output.detach(), *(local(gradient).to_dense() for gradient in gradients)]

    return step


def inferred(function):
    return torch.no_grad()(lambda *inputs: [function(*inputs)])


def step_of(module, training):
    return differentiated(module, list(module.parameters())) if training else inferred(module)


def embedding(device, mesh, dtype=torch.bfloat16, id_dtype=torch.int64, **options):
    module = tpembed.VocabParallelEmbedding(VOCAB, HIDDEN, mesh=mesh, device=device, dtype=dtype, **options)
    return Workload(lambda n: [ids(n, device, id_dtype)], step_of(module, True), module.dedupe and mesh is not None)


def accumulating_embedding(device, mesh):
    module = tpembed.VocabParallelEmbedding(VOCAB, HIDDEN, fuse_grad_accumulation=True, mesh=mesh, device=device)
    module.weight.grad = torch.zeros_like(module.weight)

    def step(tokens):
        module.weight.grad.fill_(1)
        module(tokens).square().sum().backward()
        return [local(module.weight.grad).clone()]

    return Workload(lambda n: [ids(n, device)], step)


def swiglu(device, mesh):
    return Workload(lambda n: [torch.randn(n, 2 * 43, device=device)], differentiated(functional.swiglu))


def swiglu_to_fp8(device, mesh):
    def step(x):
        scale, amax = x.new_full((1,), 3.0), x.new_zeros(1)
        return [functional.swiglu(x, out_dtype=torch.float8_e4m3fn, scale=scale, amax=amax).float(), amax]

    return Workload(lambda n: [torch.randn(n, 2 * 43, device=device)], step)


def mlp(device, mesh, dtype=torch.bfloat16, training=True, **options):
    module = tpembed.SwiGLUMLP(HIDDEN, INTERMEDIATE, mesh=mesh, device=device, dtype=dtype, **options)
    return Workload(lambda n: [torch.randn(n, HIDDEN, device=device, dtype=dtype)], step_of(module, training))


def adapted(hidden, width, dtype, device="cpu"):
    """An MLP with LoRA on all three projections, which needs no PEFT. Its `factors` train."""
    sizes = [(hidden, width), (hidden, width), (width, hidden)]
    weights = [torch.randn(outputs, inputs, device=device, dtype=dtype) / inputs**0.5 for inputs, outputs in sizes]
    pairs = [
        [torch.randn(shape, device=device).div(8).requires_grad_() for shape in ((3, i), (o, 3))] for i, o in sizes
    ]
    adapters = [
        Projection([Adapter(*pair, 2.0)], ((0, i),), ((0, o),)) for pair, (i, o) in zip(pairs, sizes, strict=True)
    ]

    def forward(x):
        return adapted_mlp(x, weights, [None] * 3, adapters, "silu", False, False, Edges(Layout(), True, True))

    forward.factors = [each for pair in pairs for each in pair]
    return forward


def lora(device, mesh):
    function = adapted(HIDDEN, INTERMEDIATE, torch.bfloat16, device)
    return Workload(
        lambda n: [torch.randn(n, HIDDEN, device=device, dtype=torch.bfloat16)],
        differentiated(function, function.factors),
    )


def experts(device, mesh, form, dtype=torch.bfloat16, training=True):
    module = tpembed.SwiGLUExperts(5, HIDDEN, 136, mesh=mesh, device=device, dtype=dtype, **FORMS[form])

    def draw(tokens):
        return [torch.randn(tokens, HIDDEN, device=device, dtype=dtype), *routing((tokens,), 5, 2, device=device)]

    return Workload(draw, step_of(module, training))


def norm(device, mesh):
    module = tpembed.RMSNorm(HIDDEN, mesh=mesh, device=device)

    def draw(tokens):
        return [torch.randn(tokens, HIDDEN, device=device, dtype=dtype) for dtype in (torch.float16, torch.float32)]

    return Workload(draw, differentiated(lambda *xs: module(torch.add(*module(*xs))), list(module.parameters())))


def rotary(device, mesh, normalizes=False):
    weights = torch.randn(2, 24, device=device, requires_grad=True) if normalizes else None

    def heads(qkv):
        cos_sin = qkv.detach()[0, :, :20].cos(), qkv.detach()[0, :, :20].sin()
        return torch.cat(functional.rotary_qkv(qkv, 6, 2, cos_sin, norm_weights=weights), 2)

    return Workload(
        lambda n: [torch.randn(1, n, 10 * 24, device=device)], differentiated(heads, [weights] * normalizes)
    )


def loss(device, mesh, dtype=torch.bfloat16, training=True, leaves_out=False, spread=1, bias=False, **options):
    head = tpembed.VocabParallelLMHead(HIDDEN, VOCAB, bias=bias, mesh=mesh, device=device, dtype=dtype)

    def draw(tokens):
        labels = ids(tokens, device)
        return [spread * torch.randn(tokens, HIDDEN, device=device, dtype=dtype), labels.where(labels > 2, -100)]

    def small_limits():
        return patch.dict(LEAST_SAVING, {device: 1}) if leaves_out else patch.dict(SCRATCH_BYTES, {device: 1 << 20})

    function = partial(head, **options)
    step = differentiated(function, list(head.parameters()), small_limits) if training else inferred(function)
    return Workload(draw, step, leaves_out)


def statistics(device, mesh):
    head = tpembed.VocabParallelLMHead(HIDDEN, VOCAB, mesh=mesh, device=device, dtype=torch.bfloat16)

    def both_ways(x, labels):
        first = head(x, labels, statistics=("log_probs", "entropy"))
        second = head(x, labels, statistics=("log_sum_sq_probs",), score_ids=labels[:, None] // 2)
        return torch.stack([first.log_probs, first.entropy, second.log_sum_sq_probs, second.score_log_probs[:, 0]])

    def draw(tokens):
        return [torch.randn(tokens, HIDDEN, device=device, dtype=torch.bfloat16), ids(tokens, device)]

    return Workload(draw, differentiated(both_ways, list(head.parameters())))


def distillation(device, mesh, beta):
    head, teacher = (tpembed.VocabParallelLMHead(width, VOCAB, mesh=mesh, device=device) for width in (HIDDEN, 24))

    def divergence(x):
        return head(x, teacher=teacher(x[:, :24], as_teacher=True), beta=beta)

    return Workload(lambda n: [torch.randn(n, HIDDEN, device=device)], differentiated(divergence, [head.weight]))


def logits(device, mesh):
    head = tpembed.VocabParallelLMHead(HIDDEN, VOCAB, softcap=5.0, mesh=mesh, device=device)
    return Workload(lambda n: [torch.randn(n, HIDDEN, device=device)], step_of(head, True))


def ragged(device, mesh, training=True, **options):
    module = tpembed.RaggedEmbedding(VOCAB, HIDDEN, mesh=mesh, device=device, dtype=torch.float16, **options)

    def draw(tokens):
        lengths = torch.randint(tokens // 3 + 1, (min(tokens, 3),)).tolist()
        batch = tpembed.RaggedBatch.from_lengths(lengths, lengths[::-1], pad_to=tokens, device=device)
        return [ids(tokens, device), batch.batch_metadata, batch.seq_metadata, batch.tokens_to_seq]

    def look_up(tokens, *buffers):
        return module(tokens, tpembed.RaggedBatch.from_deepspeed(*buffers))

    return Workload(draw, differentiated(look_up, list(module.parameters())) if training else inferred(look_up))


def quantized(device, mesh, layout, width):
    rows = torch.randn(VOCAB, width, device=device)
    module = tpembed.QuantizedEmbedding.from_float(rows, layout=layout, padding_idx=1, mesh=mesh)
    return Workload(lambda n: [ids(n, device)], inferred(module))


def keyed(device, mesh):
    keys, rows = torch.arange(0, VOCAB, 2, device=device) << 32, torch.randn(VOCAB // 2 + 1, HIDDEN, device=device)
    module = tpembed.KeyedEmbedding.from_rows(keys, rows, missing="zeros", mesh=mesh)
    return Workload(lambda n: [ids(n, device) << 32], step_of(module, True))


def inserting(device, mesh):
    module = tpembed.KeyedEmbedding(VOCAB, HIDDEN, missing="insert", sparse=mesh is None, mesh=mesh, device=device)
    empty, step = {name: value.clone() for name, value in module.state_dict().items()}, step_of(module, True)

    def from_empty(keys):
        module.load_state_dict(empty)
        return step(keys)

    return Workload(lambda n: [ids(n, device) << 32], from_empty, waits_for_device=True)


def keyed_bags(device, mesh):
    keys, rows = torch.arange(VOCAB, device=device) << 32, torch.randn(VOCAB, HIDDEN, device=device)
    module = tpembed.KeyedEmbeddingBag.from_rows(keys, rows, padding_idx=1 << 32, mesh=mesh)

    def draw(tokens):
        offsets = torch.randint(tokens + 1, (tokens // 8 + 1,), device=device).sort().values
        return [ids(tokens, device) << 32, offsets - offsets[0], torch.randn(tokens, device=device)]

    return Workload(draw, step_of(module, True))


def keyed_training(device, mesh, kind, dtype=torch.float32, **options):
    options.update(missing="insert", sparse=True, evict=True, negative_keys=True, mesh=mesh, device=device, dtype=dtype)
    module = tpembed.KeyedEmbedding(VOCAB, HIDDEN, **options)
    # Under compute-sanitizer a dropped output stays alive, and its rows could not be evicted.
    with torch.no_grad():
        module(-1 - torch.arange(VOCAB, device=device))
    full = {name: value.clone() for name, value in module.state_dict().items()}

    def step(keys):
        optimizer = kind(module.parameters(), lr=0.1)
        for part in (keys, keys // 2):
            module(part << 32).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        trained = local(module.weight).detach().clone()
        module.load_state_dict(full)
        return [trained]

    return Workload(lambda n: [ids(n, device)], step, waits_for_device=True)


WORKLOADS = {
    "embedding": embedding,
    "embedding_options": partial(embedding, dtype=torch.float32, id_dtype=torch.int32, padding_idx=1, scale=3.0),
    "embedding_dedupe": partial(embedding, dedupe=True),
    "embedding_accumulating": accumulating_embedding,
    "swiglu": swiglu,
    "swiglu_to_fp8": swiglu_to_fp8,
    "mlp": mlp,
    "mlp_inference": partial(mlp, training=False),
    "mlp_options": partial(mlp, dtype=torch.float16, bias=True, activation="gelu_tanh", recompute=True),
    "mlp_fp8": partial(mlp, bias=True, fp8=True),
    "mlp_lora": lora,
    "experts": partial(experts, form="mixtral"),
    "experts_inference": partial(experts, form="llama4", training=False),
    "experts_options": partial(experts, form="gpt_oss", dtype=torch.float16),
    "norm": norm,
    "rotary": rotary,
    "rotary_normalizing": partial(rotary, normalizes=True),
    "loss": loss,
    "loss_inference": partial(loss, training=False),
    "loss_far_logits": partial(loss, spread=100),
    "loss_capped": partial(loss, softcap=5.0, logit_scale=1.5, z_loss=1e-3, reduction="none"),
    "loss_smoothed": partial(loss, dtype=torch.float32, bias=True, label_smoothing=0.1),
    "loss_leaving_out": partial(loss, leaves_out=True),
    "statistics": statistics,
    "distillation": partial(distillation, beta=0.0),
    "distillation_mixture": partial(distillation, beta=0.5),
    "logits": logits,
    "ragged": partial(ragged, max_positions=50, position_offset=2),
    "ragged_inference": partial(ragged, training=False, max_positions=50, on_invalid="zeros"),
    "ragged_without_positions": ragged,
    "paddle8": partial(quantized, layout="paddle8", width=HIDDEN),
    "torch8": partial(quantized, layout="torch8", width=7),
    "torch4": partial(quantized, layout="torch4", width=HIDDEN),
    "keyed": keyed,
    "keyed_inserting": inserting,
    "keyed_bags": keyed_bags,
    "keyed_sgd": partial(keyed_training, kind=tpembed.optim.SparseSGD, dtype=torch.float16),
    "keyed_adam": partial(keyed_training, kind=tpembed.optim.SparseAdam),
    "keyed_adagrad": partial(
        keyed_training, kind=tpembed.optim.RowwiseAdagrad, dtype=torch.bfloat16, batch_per_rank=True
    ),
}


def workload_names():
    """Those that this machine can run."""
    lacks_fp8 = torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9)
    return [name for name in WORKLOADS if not (lacks_fp8 and "fp8" in name)]


def build(name, device="cuda", mesh=None):
    torch.manual_seed(0)
    return WORKLOADS[name](device, mesh)
