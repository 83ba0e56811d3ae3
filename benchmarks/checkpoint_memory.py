"""Peak memory of from_pretrained, save, load and export_hf on four CPU ranks, at one size and at ten times that.

python -m benchmarks.checkpoint_memory
"""

import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import tpembed
from tpembed import checkpoint
from tpembed.testing import run_ranks

RANKS = 4
MIB = 2**20


def write_model(folder: Path, scale: int) -> int:
    """Both the vocabulary and the depth grow, so that the largest tensor does too. Returns the weights' bytes."""
    config = transformers.LlamaConfig(
        vocab_size=16_000 * scale,
        hidden_size=1024,
        intermediate_size=2816,
        num_hidden_layers=2 * scale,
        num_attention_heads=16,
        num_key_value_heads=4,
        tie_word_embeddings=True,
    )
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(folder, max_shard_size="1GB")
    return sum(parameter.nbytes for parameter in model.parameters())


def resident(field: str) -> int:
    match = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert match is not None
    return int(match[1]) * 1024


def measure(folder: Path) -> dict[str, int]:
    """In a rank: how far each call raises the resident set, mapped files included, above its size before the call."""
    mesh, rises = tpembed.init_mesh(), {}

    def measured(name: str, call: Callable[[], Any]) -> Any:
        Path("/proc/self/clear_refs").write_text("5")
        before = resident("VmRSS")
        result = call()
        rises[name] = resident("VmHWM") - before
        return result

    def save_in_background() -> None:
        checkpoint.save(folder / "checkpoint", model, optimizer, background=True)
        checkpoint.wait()

    model = measured("`from_pretrained`", lambda: tpembed.from_pretrained(folder / "source", mesh))
    optimizer = torch.optim.AdamW(tpembed.param_groups(model), fused=True)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    measured("`save`", lambda: checkpoint.save(folder / "checkpoint", model, optimizer))
    measured("`save(background=True)`", save_in_background)
    optimizer.state.clear()
    measured("`load`, into a new optimizer", lambda: checkpoint.load(folder / "checkpoint", model, optimizer))
    measured("`load`, over existing state", lambda: checkpoint.load(folder / "checkpoint", model, optimizer))
    measured("`export_hf`", lambda: checkpoint.export_hf(folder / "export", model))
    return rises


def main() -> None:
    transformers.logging.disable_progress_bar()
    # Otherwise glibc would serve one call from what the last one freed, which hides memory.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    columns = {}
    # The first round pays for imports, and is replaced by the second.
    for scale in (1, 1, 10):
        with tempfile.TemporaryDirectory() as folder:
            size = write_model(Path(folder) / "source", scale)
            ranks = run_ranks(measure, RANKS, args=[Path(folder)], device_type="cpu")
        columns[f"{size / MIB:,.0f} MiB of weights"] = {name: max(rank[name] for rank in ranks) for name in ranks[0]}
    print("| Call |", " | ".join(columns), "|\n| --- |" + " ---: |" * len(columns))
    for name in ranks[0]:
        print(f"| {name} |", " | ".join(f"{column[name] / MIB:,.0f} MiB" for column in columns.values()), "|")
    print(f"\nPyTorch {torch.__version__}, transformers {transformers.__version__}")


if __name__ == "__main__":
    main()
