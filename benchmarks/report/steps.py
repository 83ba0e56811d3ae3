"""The whole training steps with default settings, which lead the README and the performance page."""

from benchmarks import records
from benchmarks.records import OURS, CaseRecord, Results
from benchmarks.report.markdown import duration, memory, ratio, table

# By the first word of a case's name, in the order shown.
_KINDS = {
    "step": "",
    "loop": ", with clipping and AdamW",
    "step-packed": ", packed documents",
    "step-padded": ", half padding",
    "step-lora": ", LoRA",
    "step-experts": ", experts",
    "tp": "",
    "tp-link": ", modelled link",
}


def is_step(name: str) -> bool:
    return name.split()[0] in _KINDS


def whole_steps(results: Results) -> dict[str, CaseRecord]:
    """Those in which our default setting and a peer have run, by their labels."""
    return {
        name.removeprefix(f"{kind} ") + suffix: case
        for kind, suffix in _KINDS.items()
        for name, case in results["cases"].items()
        if name.split()[0] == kind and any(each.ours == OURS for each in records.comparisons(case))
    }


def render(results: Results) -> str:
    rows = []
    for label, case in whole_steps(results).items():
        _, name, speedup = next(each for each in records.comparisons(case) if each.ours == OURS)
        ours, peer = case["rivals"][OURS], case["rivals"][name]
        times = duration(ours["ms"]), f"{name}, {duration(peer['ms'])}"
        rows.append([label, *times, ratio(speedup), memory(ours["peak_bytes"]), memory(peer["peak_bytes"])])
    return table(["Step", "tpembed", "Fastest peer", "Speed-up", "Memory", "The peer's memory"], rows)
