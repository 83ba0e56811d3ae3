"""The language-model head with its mean cross entropy, forward and backward."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import tpembed
from benchmarks import data, megatron_group
from benchmarks.accuracy import fp64_forward_backward
from benchmarks.case import Case, Step, Workload
from benchmarks.records import FLOOR, OURS
from benchmarks.steps import compiled, forward_backward

# Tokens, hidden size, vocabulary: Llama 3 8B, an eighth of its vocabulary, and Qwen3 0.6B.
SHAPES = [(8192, 4096, 128256), (8192, 4096, 16032), (16384, 1024, 151936)]
IGNORED = -100
SEQUENCES = 8


def cases(smoke: bool) -> list[Case]:
    shapes = [(32, 16, 80)] if smoke else SHAPES
    name, heading = "loss T={} H={} V={}", "Head and loss, forward and backward"
    with_prompts = partial(build, *shapes[-1], prompts=True)
    return [
        *(Case(name.format(*shape), heading, partial(build, *shape), "sustained") for shape in shapes),
        Case(name.format(*shapes[-1]) + ", half the labels ignored", heading, with_prompts, "sustained"),
    ]


def ignore_prompts(labels: Tensor) -> Tensor:
    """Ignore the start of each sequence: from a quarter to three quarters of it, and half of all the labels."""
    sequences = labels.view(SEQUENCES, -1)
    length = sequences.shape[1]
    prompts = torch.linspace(length / 4, 3 * length / 4, SEQUENCES, device=labels.device).round()
    return sequences.masked_fill(torch.arange(length, device=labels.device) < prompts[:, None], IGNORED).flatten()


def eager_loss(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, weight).float(), labels)


def token_losses(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, weight), labels, reduction="none")


def build(tokens: int, hidden: int, vocab: int, device: torch.device, *, prompts: bool = False) -> Workload:
    x = data.leaf(data.activations(tokens, hidden, device=device))
    weight = data.weights(vocab, hidden, device=device)
    labels = data.skewed_ids(tokens, vocab, device)
    if prompts:
        labels = ignore_prompts(labels)
    counted = labels != IGNORED
    count = int(counted.sum())

    def reference() -> dict[str, Tensor]:
        shares = torch.full((tokens,), 1 / count, dtype=torch.float64, device=device)
        losses, x_grad, weight_grad = fp64_forward_backward(token_losses, x, [weight], shares, [labels])
        return {"loss": losses.sum() / count, "input gradient": x_grad, "weight gradient": weight_grad}

    def rival(loss: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Step:
        own = data.leaf(weight)
        return Step(forward_backward(lambda: loss(x, own, labels), [x, own]))

    def ours() -> Step:
        head = tpembed.VocabParallelLMHead(hidden, vocab, device=device, dtype=data.DTYPE)
        return Step(forward_backward(lambda: head(x, labels), [x, *data.load_weights(head, {"weight": weight})]))

    def liger(**options: int) -> Step:
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

        return rival(partial(liger_fused_linear_cross_entropy, **options))

    def megatron() -> Step:
        from megatron.core.ops.loss.fused_cross_entropy import fused_vocab_parallel_cross_entropy

        group = megatron_group.first_rank_of(1)

        def loss(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
            # Megatron's layout is [sequence, batch, vocabulary].
            logits = F.linear(x, weight).unsqueeze(1)
            losses = fused_vocab_parallel_cross_entropy(logits, labels.unsqueeze(1), group)
            # It has no ignored label: its training loop masks the losses.
            return (losses[:, 0] * counted).sum() / count if prompts else losses.mean()

        return rival(loss)

    def cut_cross_entropy() -> Step:
        from cut_cross_entropy import linear_cross_entropy

        return rival(linear_cross_entropy)

    def products_alone(_iteration: int) -> Sequence[Tensor]:
        # The logits stand in for their own gradient, so that the floor holds no gigabytes between its turns.
        inputs = x.detach()[:count]
        logits = inputs @ weight.T
        return logits @ weight, logits.T @ inputs

    return Workload(
        reference,
        rivals={
            OURS: ours,
            "eager": lambda: rival(eager_loss),
            "compile": lambda: rival(compiled(eager_loss)),
            "Liger (chunk_mem_const=32)": lambda: liger(chunk_mem_const=32),
            "Liger (default)": liger,
            "Megatron": megatron,
            "cut-cross-entropy": cut_cross_entropy,
            FLOOR: lambda: Step(products_alone),
        },
        slow_rivals={"compile (max-autotune)": lambda: rival(compiled(eager_loss, autotune=True))},
    )
