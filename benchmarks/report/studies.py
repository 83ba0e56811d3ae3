"""The tables of the measurements that have no rivals."""

from benchmarks.records import ConvergenceRecord, DedupeRecord
from benchmarks.report.markdown import duration, paragraph, ratio, table

CURVE_POINTS = 6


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


def convergence_section(record: ConvergenceRecord) -> str:
    runs = record["runs"]
    baseline = next(iter(runs))
    steps = len(runs[baseline]["losses"])
    shown = sorted({max(steps * point // CURVE_POINTS, 1) for point in range(CURVE_POINTS + 1)})

    def summary(label: str, key: str, values: list[float]) -> list[str]:
        gaps = ("" if name == baseline else f" ({record['differences'][name][key]:+.2%})" for name in runs)
        return [label, *(f"{value:.4f}{gap}" for value, gap in zip(values, gaps, strict=True))]

    last_steps = [run["last_steps_loss"] for run in runs.values()]
    rows = [
        *([f"Step {step}", *(f"{run['losses'][step - 1]:.4f}" for run in runs.values())] for step in shown),
        summary(f"Mean of the last {record['last_steps']} steps", "last_steps_loss", last_steps),
        summary("Held-out text", "held_out_loss", [run["held_out_loss"] for run in runs.values()]),
    ]
    introduction = (
        f"A Llama of {record['parameters'] / 1e6:.1f} million parameters, trained from random weights for {steps} "
        f"AdamW steps of {record['tokens_per_step']:,} bytes of text. Every run reads the same batches. "
        f"Differences are from {baseline}, and the last column shows what chance alone does."
    )
    return f"{paragraph(introduction)}\n\n{table(['Loss', *runs], rows)}"
