"""The tables of the measurements that have no rivals."""

import statistics
from typing import Literal

from benchmarks.records import ConvergenceRecord, DedupeRecord
from benchmarks.report.markdown import duration, paragraph, ratio, table


def dedupe_section(record: DedupeRecord) -> str:
    plain, dedupe = record["plain"], record["dedupe"]
    sizes = (f"{exchange['bytes'] / 2**20:.1f} MiB" for exchange in (plain, dedupe))
    rows = [["Bytes to the collective", *sizes, ratio(plain["bytes"] / dedupe["bytes"])]]
    for link, plain_ms in plain["ms"].items():
        rows.append([link, duration(plain_ms), duration(dedupe["ms"][link]), ratio(plain_ms / dedupe["ms"][link])])
    introduction = (
        f"The forward pass on two ranks of one machine, for {record['tokens']:,} tokens of {record['text']}, of which "
        f"{record['distinct']:,} are distinct, and rows of {record['width']:,} in bf16. The times compare two "
        "settings on one link, and say nothing about scaling over GPUs."
    )
    return f"{paragraph(introduction)}\n\n{table(['', 'Plain', '`dedupe=True`', 'Gain'], rows)}"


def launch_caches_section(record: dict[str, float]) -> str:
    introduction = (
        "A decode step's lookup takes the host longer than the GPU. This is a ragged lookup of 64 tokens, with each "
        "cache added in turn."
    )
    rows = ([name, duration(ms)] for name, ms in record.items())
    return f"{paragraph(introduction)}\n\n{table(['With', 'Host time'], rows)}"


def mean_losses(record: ConvergenceRecord, key: Literal["last_steps_loss", "held_out_loss"]) -> list[float]:
    """In bf16 and in fp8, over the seeds."""
    return [statistics.fmean(run[key] for run in record["runs"][name]) for name in ("bf16", "fp8")]


def convergence_section(record: ConvergenceRecord) -> str:
    def row(label: str, bf16: float, fp8: float) -> list[str]:
        return [label, f"{bf16:.4f}", f"{fp8:.4f}", f"{fp8 / bf16 - 1:+.2%}"]

    pairs = list(zip(record["runs"]["bf16"], record["runs"]["fp8"], strict=True))
    rows = [
        row(f"Held-out text, seed {seed}", *(run["held_out_loss"] for run in pair)) for seed, pair in enumerate(pairs)
    ]
    rows.append(row("Held-out text, all seeds", *mean_losses(record, "held_out_loss")))
    rows.append(row(f"The last {record['last_steps']} steps, all seeds", *mean_losses(record, "last_steps_loss")))
    introduction = (
        f"A Llama of {record['parameters'] / 1e6:.1f} million parameters, trained from random weights for "
        f"{record['steps']} AdamW steps of {record['tokens_per_step']:,} bytes of text. Every run reads the same "
        "batches, and the seed chooses the first weights."
    )
    return f"{paragraph(introduction)}\n\n{table(['Mean loss', 'bf16', 'fp8', 'Difference'], rows)}"
