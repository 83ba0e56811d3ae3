"""Rewrites the performance page's tables, and the README's table and chart, from results files."""

import argparse
import copy
from collections.abc import Sequence
from pathlib import Path

from benchmarks import environment, records
from benchmarks.records import Results
from benchmarks.report import chart, headline, page
from benchmarks.report.markdown import between_markers

ROOT = Path(__file__).parent.parent.parent
PAGE, README, CHART = ROOT / "docs" / "performance.md", ROOT / "README.md", ROOT / "docs" / "speed.svg"


def combined(first: Results, *others: Results) -> Results:
    """The first results, with what they lack taken from other GPUs' and marked so."""
    results = first.copy()
    for other in others:
        if other["versions"] != first["versions"]:
            raise ValueError(f"the results from the {other['gpu']} are for other versions")
        mark = f" (on an {environment.model_number(other['gpu']).upper()})"
        lacking = {name: case for name, case in other["cases"].items() if name not in first["cases"]}
        marked = {name + mark: case | {"heading": case["heading"] + mark} for name, case in lacking.items()}
        results["cases"] = results["cases"] | marked
        if "dedupe" in other and "dedupe" not in results:
            dedupe = results["dedupe"] = copy.deepcopy(other["dedupe"])
            for exchange in (dedupe["plain"], dedupe["dedupe"]):
                exchange["ms"] = {link + mark * ("GPU" in link): ms for link, ms in exchange["ms"].items()}
    return results


def contents(results: Results, page_file: Path | None, readme: Path | None, chart_file: Path | None) -> dict[Path, str]:
    """What each of these files should hold."""
    files = {}
    for file, render in ((page_file, page.render), (readme, headline.render)):
        if file:
            files[file] = between_markers(file.read_text(encoding="utf-8"), render(results))
    if chart_file:
        files[chart_file] = chart.render(results)
    return files


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.report", description=__doc__, epilog="Given any option, it writes only those files."
    )
    parser.add_argument("files", type=Path, nargs="+", help="from python -m benchmarks; later ones fill in the first")
    parser.add_argument("--page", type=Path, help="the Markdown page (default: docs/performance.md)")
    parser.add_argument("--readme", type=Path, help="the page with the headline table (default: README.md)")
    parser.add_argument("--chart", type=Path, help="the SVG chart (default: docs/speed.svg)")
    args = parser.parse_args(argv)
    targets = (args.page, args.readme, args.chart)
    try:
        results = combined(*map(records.read, args.files))
        files = contents(results, *(targets if any(targets) else (PAGE, README, CHART)))
        for file, content in files.items():
            file.write_text(content, encoding="utf-8")
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
