"""The pieces that the generated text is made of."""

import textwrap
from collections.abc import Iterable, Sequence

START, END = "<!-- results -->", "<!-- /results -->"
MISSING = "n/a"
TIMES = "\N{MULTIPLICATION SIGN}"


def between_markers(page: str, generated: str) -> str:
    before, start, rest = page.partition(START)
    _, end, after = rest.partition(END)
    if not (start and end):
        raise ValueError(f"the page needs a line {START} and, below it, a line {END}")
    return f"{before}{START}\n\n{generated}\n\n{END}{after}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def paragraph(text: str) -> str:
    return textwrap.fill(text, 120, break_long_words=False, break_on_hyphens=False)


def duration(ms: float) -> str:
    if ms < 0.1:
        return f"{ms * 1e3:.1f} µs"
    return f"{ms:.3f} ms" if ms < 10 else f"{ms:.2f} ms"


def memory(size: int | None) -> str:
    return MISSING if size is None else f"{size / 2**20:,.0f} MiB"


def is_slower(speedup: float) -> bool:
    return round(speedup, 2) < 1


def ratio(speedup: float) -> str:
    return f"{speedup:.2f}{TIMES}" + (" (slower)" if is_slower(speedup) else "")
