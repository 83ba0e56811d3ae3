"""The generated part of the performance page."""

from collections.abc import Iterable

from benchmarks import records
from benchmarks.records import FLOOR, FP8_FLOOR, OURS, CaseRecord, Results
from benchmarks.report import steps, studies
from benchmarks.report.markdown import MISSING, duration, memory, paragraph, ratio, table

NEVER_RUN = "Transformer Engine, Apex, Unsloth, QuACK, xFormers, FBGEMM and Paddle"
LEGEND = (
    "Times are medians. Speed-up is the fastest peer's time over tpembed's, in the same run: under 1, tpembed is "
    "slower. An fp8 setting has two rows, against the fastest bf16 peer and the fastest fp8 one, where there is one. "
    "Range is the gap between the slowest and fastest samples, over the median. Memory is the peak beyond the inputs "
    "and weights, outputs and new gradients included. Error is the largest relative error against the reference, "
    "among the output and the gradients. The floor is the unavoidable work alone: writing a lookup's output, copying "
    "as many bytes as SwiGLU moves, or a layer's cuBLAS matmuls."
)


def render(results: Results) -> str:
    cases = dict(sorted(results["cases"].items(), key=lambda item: not steps.is_step(item[0])))
    versions = ", ".join(f"{package} {version}" for package, version in results["versions"].items())
    summary = (row for name, case in cases.items() for row in _summary_rows(name, case))
    blocks = [
        paragraph(f"Measured on one {results['gpu']}, with {versions}."),
        "### Whole steps with default settings",
        steps.render(results),
        "### Every case and setting",
        paragraph(LEGEND),
        table(["Case", "Setting", "Time", "Fastest peer", "Speed-up", "Floor"], summary),
    ]
    for heading in dict.fromkeys(case["heading"] for case in cases.values()):
        blocks += [
            f"### {heading}",
            _rivals_table({name: it for name, it in cases.items() if it["heading"] == heading}),
        ]
    blocks += _timelines(cases)
    convergence, dedupe = results.get("convergence"), results.get("dedupe")
    blocks += ["### Training in fp8", studies.convergence_section(convergence) if convergence else "Not measured."]
    blocks += ["### Traffic with dedupe", studies.dedupe_section(dedupe) if dedupe else "Not measured."]
    if launch_caches := results.get("launch_caches"):
        blocks += ["### The launch caches", studies.launch_caches_section(launch_caches)]
    not_run = [*absences(cases), f"{NEVER_RUN}: the benchmark does not include them"]
    return "\n\n".join([*blocks, "### Not run", "\n".join(f"- {absence}" for absence in not_run)])


def absences(cases: dict[str, CaseRecord]) -> list[str]:
    """One line for each rival and reason, with the kinds of case that it applies to."""
    kinds: dict[tuple[str, str], list[str]] = {}
    for name, case in cases.items():
        for absence in case["not_run"].items():
            kinds.setdefault(absence, []).append(name.split()[0])
    return [f"{rival}, in {', '.join(dict.fromkeys(where))}: {why}" for (rival, why), where in kinds.items()]


def _timelines(cases: dict[str, CaseRecord]) -> list[str]:
    found = {name: each for name, case in cases.items() if (each := case["rivals"].get(OURS, {}).get("timeline"))}
    if not found:
        return []
    introduction = (
        "These are tpembed's tensor-parallel steps with default settings. The profiler slows the host, and its step "
        "starts on an idle GPU, so the idle time is longer than in the timed steps."
    )
    header = ["Case", *map(str.capitalize, next(iter(found.values())))]
    rows = ([name, *map(duration, times.values())] for name, times in found.items())
    return ["### Where the time goes", paragraph(introduction), table(header, rows)]


def _summary_rows(name: str, case: CaseRecord) -> Iterable[list[str]]:
    comparisons = records.comparisons(case)
    for ours, peer, speedup in comparisons:
        floor = _time(case, FP8_FLOOR if records.is_fp8(ours) else FLOOR)
        yield [name, ours, _time(case, ours), f"{peer}, {_time(case, peer)}", ratio(speedup), floor]
    if not comparisons:
        yield [name, OURS, _time(case, OURS), MISSING, MISSING, _time(case, FLOOR)]


def _rivals_table(cases: dict[str, CaseRecord]) -> str:
    header = ["Case", "Rival", "Time", "Range", "Memory", "Error"]
    if any("host_ms" in rival for case in cases.values() for rival in case["rivals"].values()):
        header += ["Host time", "Launches"]
    return table(header, (row[: len(header)] for name, case in cases.items() for row in _rival_rows(name, case)))


def _rival_rows(case_name: str, case: CaseRecord) -> Iterable[list[str]]:
    fastest_first = sorted(case["rivals"].items(), key=lambda item: item[1]["ms"])
    for place, (name, rival) in enumerate(fastest_first):
        peak, errors = rival["peak_bytes"], rival["errors"]
        yield [
            "" if place else case_name,
            f"**{name}**" if records.is_ours(name) else name,
            _time(case, name),
            f"{(rival['max_ms'] - rival['min_ms']) / rival['ms']:.0%}",
            MISSING if records.is_floor(name) else memory(peak),
            (f"{max(errors.values()):.1e}" if any(errors.values()) else "0") if errors else MISSING,
            duration(rival["host_ms"]) if "host_ms" in rival else MISSING,
            f"{launches:,}" if (launches := rival.get("launches")) else MISSING,
        ]


def _time(case: CaseRecord, rival: str) -> str:
    return duration(case["rivals"][rival]["ms"]) if rival in case["rivals"] else MISSING
