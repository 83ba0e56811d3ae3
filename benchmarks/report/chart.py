"""The README's chart: a row for each kind of work and setting, and a dot for each case, on a logarithmic axis."""

import math
from collections.abc import Callable, Iterator
from html import escape

from benchmarks.records import Results
from benchmarks.report.headline import DEFAULT, span, speedups
from benchmarks.report.markdown import TIMES, is_slower

WIDTH, ROW, TOP, BOTTOM = 900, 22, 58, 30
AXIS_LEFT, AXIS_RIGHT = 380, 780
# Mid-tones on no background, which can be read on a light page and on a dark one.
INK, FASTER, SLOWER = "#7a8089", "#2f81f7", "#d9640a"


def render(results: Results) -> str:
    rows = list(_rows(results))
    octaves = [math.log2(value) for _, _, values in rows for value in values]
    low, high = math.floor(min([-1, *octaves])), math.ceil(max([1, *octaves]))
    axis_end = TOP + ROW * len(rows)

    def place(speedup: float) -> float:
        return AXIS_LEFT + (AXIS_RIGHT - AXIS_LEFT) * (math.log2(speedup) - low) / (high - low)

    title = f"Speed-up over the fastest peer, on one {results['gpu']}. A dot is one case."
    parts = [
        f"<title>{escape(title)}</title>",
        _text(8, 20, title, weight="bold"),
        _text(place(1) - 8, TOP - 8, "slower", anchor="end", colour=SLOWER),
        _text(place(1) + 8, TOP - 8, "faster", colour=FASTER),
    ]
    for octave in range(low, high + 1):
        x = place(2.0**octave)
        parts.append(_line(x, TOP, x, axis_end, INK, width=1, opacity=0.3 if octave else 1))
        parts.append(_text(x, axis_end + 18, f"{2.0**octave:g}{TIMES}", anchor="middle"))
    for index, (indent, label, values) in enumerate(rows):
        middle = TOP + ROW * (index + 0.5)
        if index % 2 == 0:
            parts.append(_line(0, middle, WIDTH, middle, INK, width=ROW, opacity=0.08))
        parts.append(_text(8 + indent, middle + 4.5, label))
        parts += _marks(values, middle, place)
    height = axis_end + BOTTOM
    size = f'width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}"'
    font = 'font-family="Helvetica, Arial, sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size} {font}>', *parts, "</svg>\n"])


def _rows(results: Results) -> Iterator[tuple[int, str, list[float]]]:
    for kind, settings in speedups(results).items():
        yield 0, kind, settings.get(DEFAULT, [])
        yield from ((18, f"with {setting}", values) for setting, values in settings.items() if setting != DEFAULT)


def _marks(values: list[float], y: float, place: Callable[[float], float]) -> list[str]:
    if not values:
        return []
    low, high = min(values), max(values)
    marks = [
        _line(place(1), y, place(end), y, _colour(end), width=8, opacity=0.35) for end in (min(low, 1), max(high, 1))
    ]
    marks += [f'<circle cx="{place(value):.1f}" cy="{y}" r="4" fill="{_colour(value)}"/>' for value in values]
    return [*marks, _text(WIDTH - 8, y + 4.5, span(values), anchor="end", colour=SLOWER if is_slower(low) else INK)]


def _colour(speedup: float) -> str:
    return SLOWER if is_slower(speedup) else FASTER if round(speedup, 2) > 1 else INK


def _line(x1: float, y1: float, x2: float, y2: float, colour: str, *, width: int, opacity: float) -> str:
    stroke = f'stroke="{colour}" stroke-width="{width}" stroke-opacity="{opacity}"'
    return f'<line x1="{x1:.1f}" y1="{y1}" x2="{x2:.1f}" y2="{y2}" {stroke}/>'


def _text(x: float, y: float, text: str, *, anchor: str = "start", colour: str = INK, weight: str = "normal") -> str:
    style = f'text-anchor="{anchor}" fill="{colour}" font-weight="{weight}"'
    return f'<text x="{x:.1f}" y="{y}" {style}>{escape(text)}</text>'
