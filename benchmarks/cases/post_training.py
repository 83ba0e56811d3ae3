"""The head's work in post-training, forward and backward: statistics of each token, and distillation."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tpembed
from benchmarks import data
from benchmarks.accuracy import REFERENCE_TOKENS, fp64_forward_backward
from benchmarks.case import Case, Rivals, Step, Workload
from benchmarks.records import OURS
from benchmarks.steps import compiled, forward_backward

# Tokens, hidden size, vocabulary: Llama 3 8B and Qwen3 0.6B.
SHAPES = [(8192, 4096, 128256), (16384, 1024, 151936)]
# Tokens, the student's and the teacher's hidden size, vocabulary: Llama 3.2 1B learns from Llama 3 8B.
PAIR = (8192, 2048, 4096, 128256)
_GRADIENTS = ("input gradient", "weight gradient")
# From the hidden states and the weight: what is differentiated, and the entropy.
Rival = Callable[[Tensor, Tensor], Sequence[Tensor]]


def cases(smoke: bool) -> list[Case]:
    found = [
        Case(name.format(*shape), heading, partial(statistics, *shape, as_loss=as_loss), "sustained")
        for name, heading, as_loss in (
            ("statistics T={} H={} V={}", "Log-probabilities with entropy and top-1, forward and backward", False),
            ("statistics-loss T={} H={} V={}", "Loss with entropy and accuracy, forward and backward", True),
        )
        for shape in ([(32, 16, 80)] if smoke else SHAPES)
    ]
    pair, heading = (32, 16, 24, 80) if smoke else PAIR, "Distillation, forward and backward"
    name = "distillation T={} H={} from {} V={}".format(*pair)
    return found + [
        Case(f"{name} beta={beta}", heading, partial(distillation, *pair, beta=beta), "sustained") for beta in (0, 0.5)
    ]


def _head(weight: Tensor) -> Any:
    head = tpembed.VocabParallelLMHead(weight.shape[1], len(weight), device=weight.device, dtype=data.DTYPE)
    data.load_weights(head, {"weight": weight})
    return head


def _entropy(log_probs: Tensor) -> Tensor:
    return -(log_probs.exp() * log_probs).sum(-1)


def _label_log_probs(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return -F.cross_entropy(F.linear(x, weight), labels, reduction="none")


def statistics(tokens: int, hidden: int, vocab: int, device: torch.device, *, as_loss: bool) -> Workload:
    """With `as_loss` the result is the mean loss, as in SFT. Otherwise each token has its own advantage, as in GRPO."""
    x, weight = data.leaf(data.activations(tokens, hidden, device=device)), data.weights(vocab, hidden, device=device)
    labels = data.skewed_ids(tokens, vocab, device)
    shares = torch.full((tokens,), -1 / tokens, device=device) if as_loss else torch.randn(tokens, device=device)

    def reference() -> dict[str, Tensor]:
        log_probs, *grads = fp64_forward_backward(_label_log_probs, x, [weight], shares, [labels])
        wide, chunks = weight.double(), x.detach().split(REFERENCE_TOKENS)
        entropy = torch.cat([_entropy(F.linear(each.double(), wide).log_softmax(-1)) for each in chunks])
        return dict(zip(("output", "entropy", *_GRADIENTS), (*reduced(log_probs, entropy), *grads), strict=True))

    def reduced(log_probs: Tensor, entropy: Tensor, *_is_top1: Tensor) -> Sequence[Tensor]:
        return (-log_probs.mean(), entropy.mean()) if as_loss else (log_probs, entropy)

    def step(rival: Rival, own: Tensor) -> Step:
        def run(_iteration: int) -> Sequence[Tensor]:
            output, entropy = rival(x, own)
            return output, entropy, *torch.autograd.grad(output, [x, own], None if as_loss else shares)

        return Step(run)

    def ours() -> Step:
        head = _head(weight)

        def rival(x: Tensor, _: Tensor) -> Sequence[Tensor]:
            if as_loss:
                loss, report = head(x, labels, report=True)
                return loss, report.entropy
            return head(x, labels, statistics=("log_probs", "entropy", "is_top1"))[:2]

        return step(rival, head.weight)

    def eager(x: Tensor, weight: Tensor) -> Any:
        log_probs = F.linear(x, weight).float().log_softmax(-1)
        metrics = _entropy(log_probs.detach()), log_probs.argmax(-1) == labels
        return log_probs.gather(-1, labels[:, None])[:, 0], *metrics

    def trl(x: Tensor, weight: Tensor) -> Any:
        from trl.kernels import ChunkedLogProbFunction
        from trl.trainer.utils import _CHUNKED_LOGPROB_CHUNK_SIZE as chunk

        return ChunkedLogProbFunction.apply(x, weight, None, labels, 1.0, chunk, None, 1.0, ("entropy", "is_top1"))[:2]

    def peer(function: Any) -> Step:
        return step(lambda x, weight: reduced(*function(x, weight)), data.leaf(weight))

    rivals: Rivals = {
        "eager": partial(peer, eager),
        "compile": lambda: peer(compiled(eager)),
        "TRL": partial(peer, trl),
    }
    return Workload(reference, {OURS: ours, **rivals})


def _divergences(logits: Tensor, teacher_logits: Tensor, beta: float) -> Tensor:
    student, teacher = logits.log_softmax(-1), teacher_logits.log_softmax(-1)
    if beta == 0:
        return (teacher.exp() * (teacher - student)).sum(-1)
    mixture = ((1 - beta) * student.exp() + beta * teacher.exp()).log()
    return (beta * teacher.exp() * (teacher - mixture) + (1 - beta) * student.exp() * (student - mixture)).sum(-1)


def distillation(tokens: int, hidden: int, wider: int, vocab: int, device: torch.device, *, beta: float) -> Workload:
    x, weight = data.leaf(data.activations(tokens, hidden, device=device)), data.weights(vocab, hidden, device=device)
    teacher_x, teacher_weight = (
        data.activations(tokens, wider, device=device),
        data.weights(vocab, wider, device=device),
    )

    def reference() -> dict[str, Tensor]:
        wide, shares = teacher_weight.double(), torch.full((tokens,), 1 / tokens, device=device)

        def exact(x: Tensor, weight: Tensor, teacher_x: Tensor) -> Tensor:
            return _divergences(F.linear(x, weight), F.linear(teacher_x.double(), wide), beta)

        losses, *grads = fp64_forward_backward(exact, x, [weight], shares, [teacher_x])
        return dict(zip(("loss", *_GRADIENTS), (losses.mean(), *grads), strict=True))

    def ours() -> Step:
        student, teacher = _head(weight), _head(teacher_weight)
        loss = partial(student, x, beta=beta)
        return Step(forward_backward(lambda: loss(teacher=teacher(teacher_x, as_teacher=True)), [x, student.weight]))

    def peer(loss: Callable[[Tensor, Tensor], Tensor]) -> Step:
        own = data.leaf(weight)
        return Step(forward_backward(lambda: loss(x, own), [x, own]))

    def eager(x: Tensor, weight: Tensor) -> Tensor:
        return _divergences(F.linear(x, weight).float(), F.linear(teacher_x, teacher_weight).float(), beta).mean()

    def trl() -> Step:
        from trl.trainer.distillation_trainer import _chunked_divergence_loss as loss

        mask = torch.ones(1, tokens, dtype=torch.bool, device=device)
        return peer(lambda x, weight: loss(x[None], teacher_x[None], weight, teacher_weight, mask, beta)[0])

    def liger() -> Step:
        from liger_kernel.transformers import LigerFusedLinearJSD

        loss = LigerFusedLinearJSD(beta)
        return peer(lambda x, weight: loss(x, weight, teacher_x, teacher_weight, None))

    rivals: Rivals = {
        "eager": partial(peer, eager),
        "compile": lambda: peer(compiled(eager)),
        "TRL": trl,
        "Liger": liger,
    }
    return Workload(reference, {OURS: ours, **rivals}, tolerance=0.02)
