"""What a run prints."""

from collections.abc import Iterator

from benchmarks import records
from benchmarks.records import CaseRecord, Results
from benchmarks.report import page, studies
from benchmarks.report.markdown import duration


def times_line(case: CaseRecord) -> str:
    return " | ".join(f"{name} {duration(rival['ms'])}" for name, rival in case["rivals"].items())


def _profile_lines(case: CaseRecord) -> Iterator[str]:
    dense = case["rivals"].get("eager")
    for name, rival in case["rivals"].items():
        if "host_ms" in rival:
            launches = f", {rival['launches']:,} launches" if rival["launches"] else ""
            checked = [it["errors"] for it in (rival, dense) if it and it["errors"]]
            errors = " against eager's ".join(f"{max(each.values()):.1e}" for each in checked)
            memory = f", {rival['peak_bytes'] / 2**20:,.0f} MiB" if rival["peak_bytes"] else ""
            yield f"{name}: host {duration(rival['host_ms'])}{launches}{memory}" + (errors and f", error {errors}")


def summary(results: Results) -> str:
    lines = []
    for name, case in results["cases"].items():
        lines += [name, f"  {times_line(case)}"]
        for ours, peer, speedup in records.comparisons(case):
            peaks = [case["rivals"][rival]["peak_bytes"] for rival in (ours, peer)]
            memory = " and ".join(f"{peak / 2**20:,.0f}" for peak in peaks if peak is not None)
            lines.append(f"  {speedup:6.3f}x {ours} against {peer}" + (f", in {memory} MiB" if memory else ""))
        lines += [f"  {line}" for line in _profile_lines(case)]
    if "convergence" in results:
        lines.append(studies.convergence_section(results["convergence"]))
    if "dedupe" in results:
        lines.append(studies.dedupe_section(results["dedupe"]))
    if "launch_caches" in results:
        lines.append(studies.launch_caches_section(results["launch_caches"]))
    return "\n".join(lines + [f"not run: {absence}" for absence in page.absences(results["cases"])])
