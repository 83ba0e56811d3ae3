"""Trains a small Llama on real text in bf16 and with `fp8=True`, from the same weights and on the same batches."""

import math
import statistics
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor

import tpembed
from benchmarks import data, text
from benchmarks.llama import TINY_LLAMA, LlamaShape
from benchmarks.records import ConvergenceRecord, TrainingRecord

NAME = "convergence in fp8"
LEARNING_RATE = 6e-4


@dataclass(frozen=True)
class Recipe:
    shape: LlamaShape
    steps: int
    batch: int
    length: int
    held_out_batches: int
    last_steps: int
    # The difference between one pair of runs varies by about 1% with the seed, so one pair says little.
    seeds: int


FULL = Recipe(
    LlamaShape(vocab=256, hidden=512, intermediate=1536, layers=4, heads=8, kv_heads=4),
    steps=300,
    batch=32,
    length=256,
    held_out_batches=16,
    last_steps=30,
    seeds=6,
)
SMOKE = Recipe(TINY_LLAMA, steps=6, batch=2, length=16, held_out_batches=2, last_steps=2, seeds=2)


def measure(device: torch.device, smoke: bool) -> ConvergenceRecord:
    recipe = SMOKE if smoke else FULL
    training, held_out = (part.to(device) for part in split_batches(text.training_text(), recipe))
    runs: dict[str, list[TrainingRecord]] = {"bf16": [], "fp8": []}
    for seed, name in product(range(recipe.seeds), runs):
        torch.manual_seed(seed)
        model = tpembed.parallelize(recipe.shape.build(device, torch.float32), fp8=name == "fp8")
        losses = _train(model, training)
        with torch.no_grad():
            held_out_loss = torch.stack([_loss(model, ids) for ids in held_out]).mean().item()
        if not math.isfinite(sum(losses) + held_out_loss):
            raise FloatingPointError(f"training diverged in {name}")
        last_steps_loss = statistics.fmean(losses[-recipe.last_steps :])
        runs[name].append(TrainingRecord(last_steps_loss=last_steps_loss, held_out_loss=held_out_loss))
    return ConvergenceRecord(
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        steps=recipe.steps,
        tokens_per_step=recipe.batch * recipe.length,
        last_steps=recipe.last_steps,
        runs=runs,
    )


def split_batches(content: bytes, recipe: Recipe) -> tuple[Tensor, Tensor]:
    """Training and held-out batches of bytes. No window of the text is used twice, so none can be memorised."""
    needed, available = (recipe.steps + recipe.held_out_batches) * recipe.batch, len(content) // recipe.length
    if available < needed:
        raise ValueError(f"the text has {len(content):,} bytes, and one pass needs {needed * recipe.length:,}")
    windows = torch.frombuffer(bytearray(content), dtype=torch.uint8).unfold(0, recipe.length, recipe.length)
    order = torch.randperm(available, generator=torch.Generator().manual_seed(0))
    batches = windows[order[:needed]].long().view(-1, recipe.batch, recipe.length)
    return batches[: recipe.steps], batches[recipe.steps :]


def _loss(model: Any, ids: Tensor) -> Tensor:
    with torch.autocast(ids.device.type, data.DTYPE):
        return model(input_ids=ids, labels=ids).loss


def _train(model: Any, batches: Tensor) -> list[float]:
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, betas=(0.9, 0.95), fused=True)
    losses = []
    for step, ids in enumerate(batches):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * _schedule((step + 1) / len(batches))
        loss = _loss(model, ids)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


def _schedule(progress: float) -> float:
    """A linear rise over the first tenth, under a cosine that falls to a tenth."""
    return min(10 * progress, 0.55 + 0.45 * math.cos(math.pi * progress))
