"""Rewrites the tables in docs/performance.md from a results file."""

import argparse
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks import records
from benchmarks.records import FLOOR, FP8_FLOOR, OURS, CaseRecord, Results

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
START, END = "<!-- results -->", "<!-- /results -->"
MISSING = "n/a"
LEGEND = (
    "Times are medians. Speed-up is the fastest peer's time over tpembed's, in the same run: under 1, tpembed is\n"
    "slower. Range is the gap between the slowest and fastest samples, over the median. Memory is the peak beyond the\n"
    "inputs and weights, outputs and new gradients included. Error is the largest relative error against fp64, among\n"
    "the output and the gradients. The floor is the unavoidable work alone: writing a lookup's output, copying as\n"
    "many bytes as SwiGLU moves, or a layer's cuBLAS products."
)


def render(results: Results) -> str:
    cases = results["cases"]
    versions = ", ".join(f"{package} {version}" for package, version in results["versions"].items())
    summary = (row for name, case in cases.items() for row in _summary_rows(name, case))
    blocks = [
        f"Measured on one {results['gpu']}, with {versions}.",
        LEGEND,
        _table(["Case", "Setting", "Time", "Fastest peer", "Speed-up", "Floor"], summary),
    ]
    for heading in dict.fromkeys(case["heading"] for case in cases.values()):
        rows = (row for name, case in cases.items() if case["heading"] == heading for row in _rival_rows(name, case))
        blocks += [f"### {heading}", _table(["Case", "Rival", "Time", "Range", "Memory", "Error"], rows)]
    if absences := _absences(cases):
        blocks += ["### Not run", "\n".join(f"- {absence}" for absence in absences)]
    return "\n\n".join(blocks)


def with_results(page: str, results: Results) -> str:
    """`page`, with new tables between its markers."""
    before, start, rest = page.partition(START)
    _, end, after = rest.partition(END)
    if not (start and end):
        raise ValueError(f"the page needs a line {START} and, below it, a line {END}")
    return f"{before}{START}\n\n{render(results)}\n\n{END}{after}"


def times_line(case: CaseRecord) -> str:
    return " | ".join(f"{name} {_time(case, name)}" for name in case["rivals"])


def console_table(cases: dict[str, CaseRecord]) -> str:
    lines = []
    for name, case in cases.items():
        lines += [name, f"  {times_line(case)}"]
        for ours, peer, speedup in records.comparisons(case):
            lines.append(f"  {_speedup(speedup):>14}  {ours} against {peer}")
    return "\n".join(lines + [f"not run: {absence}" for absence in _absences(cases)])


def _summary_rows(name: str, case: CaseRecord) -> Iterable[list[str]]:
    for ours, peer, speedup in records.comparisons(case):
        floor = _time(case, FP8_FLOOR if records.is_fp8(ours) else FLOOR)
        yield [name, ours, _time(case, ours), f"{peer}, {_time(case, peer)}", _speedup(speedup), floor]


def _rival_rows(case_name: str, case: CaseRecord) -> Iterable[list[str]]:
    fastest_first = sorted(case["rivals"].items(), key=lambda item: item[1]["ms"])
    for place, (name, rival) in enumerate(fastest_first):
        peak, errors = rival["peak_bytes"], rival["errors"]
        yield [
            "" if place else case_name,
            f"**{name}**" if name == OURS else name,
            _time(case, name),
            f"{(rival['max_ms'] - rival['min_ms']) / rival['ms']:.0%}",
            MISSING if peak is None or records.is_floor(name) else f"{peak / 2**20:,.0f} MiB",
            (f"{max(errors.values()):.1e}" if any(errors.values()) else "0") if errors else MISSING,
        ]


def _absences(cases: dict[str, CaseRecord]) -> list[str]:
    """One line for each rival and reason, with the kinds of case that it applies to."""
    kinds: dict[tuple[str, str], list[str]] = {}
    for name, case in cases.items():
        for absence in case["not_run"].items():
            kinds.setdefault(absence, []).append(name.split()[0])
    return [f"{rival}, in {', '.join(dict.fromkeys(where))}: {why}" for (rival, why), where in kinds.items()]


def _time(case: CaseRecord, rival: str) -> str:
    if rival not in case["rivals"]:
        return MISSING
    ms = case["rivals"][rival]["ms"]
    if ms < 0.1:
        return f"{ms * 1e3:.1f} µs"
    return f"{ms:.3f} ms" if ms < 10 else f"{ms:.2f} ms"


def _speedup(ratio: float) -> str:
    return f"{ratio:.2f}x" + (" (slower)" if round(ratio, 2) < 1 else "")


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("file", type=Path, help="written by python -m benchmarks")
    parser.add_argument("--page", type=Path, default=PAGE, help="the Markdown page (default: docs/performance.md)")
    args = parser.parse_args(argv)
    try:
        page = with_results(args.page.read_text(encoding="utf-8"), records.read(args.file))
    except (OSError, ValueError) as error:
        parser.error(str(error))
    args.page.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main()
