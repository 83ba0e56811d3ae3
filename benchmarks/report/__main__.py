"""Rewrites the performance page's tables, and the README's table and chart, from a results file."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from benchmarks import records
from benchmarks.records import Results
from benchmarks.report import chart, headline, page
from benchmarks.report.markdown import between_markers

ROOT = Path(__file__).parent.parent.parent
PAGE, README, CHART = ROOT / "docs" / "performance.md", ROOT / "README.md", ROOT / "docs" / "speed.svg"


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
    parser.add_argument("file", type=Path, help="the results from python -m benchmarks")
    parser.add_argument("--page", type=Path, help="the Markdown page (default: docs/performance.md)")
    parser.add_argument("--readme", type=Path, help="the page with the headline table (default: README.md)")
    parser.add_argument("--chart", type=Path, help="the SVG chart (default: docs/speed.svg)")
    args = parser.parse_args(argv)
    targets = (args.page, args.readme, args.chart)
    try:
        files = contents(records.read(args.file), *(targets if any(targets) else (PAGE, README, CHART)))
        for file, content in files.items():
            file.write_text(content, encoding="utf-8")
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
