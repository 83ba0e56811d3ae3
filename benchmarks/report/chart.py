"""The README's chart: a row for each whole step, with a dot for tpembed's defaults and for each kind of peer."""

import math
from html import escape

from benchmarks import records
from benchmarks.records import OURS, CaseRecord, Results
from benchmarks.report.markdown import TIMES, is_slower
from benchmarks.report.steps import whole_steps

WIDTH, ROW, TOP, BOTTOM = 900, 24, 60, 30
AXIS_LEFT, AXIS_RIGHT, TICK = 420, 820, 0.5
# Mid-tones on no background, which can be read on a light page and on a dark one.
INK, SLOWER = "#7a8089", "#d9640a"
# By the first word of a rival's name. tpembed is drawn last.
COLOURS = {"eager": INK, "Liger": "#a371f7", "compile": "#2da44e", OURS: "#2f81f7"}
_NAMES = {"eager": "eager PyTorch", "compile": "torch.compile"}


def render(results: Results) -> str:
    rows = {label: _speeds(case) for label, case in whole_steps(results).items()}
    ticks = math.ceil(max([1, *(speeds[OURS] for speeds in rows.values())]) / TICK)
    axis_end = TOP + ROW * len(rows)

    def place(speed: float) -> float:
        return AXIS_LEFT + (AXIS_RIGHT - AXIS_LEFT) * speed / (ticks * TICK)

    title = f"Speed of a whole step with default settings, relative to the fastest peer, on one {results['gpu']}"
    parts = [f"<title>{escape(title)}</title>", _text(8, 20, title, weight="bold")]
    for index, kind in enumerate(reversed(COLOURS)):
        x = AXIS_LEFT + 115 * index
        parts += [_dot(x, TOP - 17, kind), _text(x + 10, TOP - 12.5, _NAMES.get(kind, kind))]
    for speed in (tick * TICK for tick in range(ticks + 1)):
        parts.append(_line(place(speed), TOP, place(speed), axis_end, width=1, opacity=1 if speed == 1 else 0.3))
        parts.append(_text(place(speed), axis_end + 18, f"{speed:g}{TIMES}", anchor="middle"))
    for index, (label, speeds) in enumerate(rows.items()):
        middle, colour = TOP + ROW * (index + 0.5), SLOWER if is_slower(speeds[OURS]) else COLOURS[OURS]
        if index % 2 == 0:
            parts.append(_line(0, middle, WIDTH, middle, width=ROW, opacity=0.08))
        parts += [_text(8, middle + 4.5, label), *(_dot(place(speed), middle, kind) for kind, speed in speeds.items())]
        parts.append(_text(WIDTH - 8, middle + 4.5, f"{speeds[OURS]:.2f}{TIMES}", "end", colour, "bold"))
    height = axis_end + BOTTOM
    size = f'width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}"'
    font = 'font-family="Helvetica, Arial, sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size} {font}>', *parts, "</svg>\n"])


def _speeds(case: CaseRecord) -> dict[str, float]:
    """Each kind of peer is shown at its best setting."""
    times = {name: rival["ms"] for name, rival in case["rivals"].items() if name == OURS or records.is_peer(name)}
    fastest = min(ms for name, ms in times.items() if name != OURS and not records.is_fp8(name))
    by_kind = {kind: [ms for name, ms in times.items() if name.split()[0] == kind] for kind in COLOURS}
    return {kind: fastest / min(own) for kind, own in by_kind.items() if own}


def _dot(x: float, y: float, kind: str) -> str:
    return f'<circle cx="{x:.1f}" cy="{y}" r="{6 if kind == OURS else 4}" fill="{COLOURS[kind]}"/>'


def _line(x1: float, y1: float, x2: float, y2: float, *, width: int, opacity: float) -> str:
    stroke = f'stroke="{INK}" stroke-width="{width}" stroke-opacity="{opacity}"'
    return f'<line x1="{x1:.1f}" y1="{y1}" x2="{x2:.1f}" y2="{y2}" {stroke}/>'


def _text(x: float, y: float, text: str, anchor: str = "start", colour: str = INK, weight: str = "normal") -> str:
    style = f'text-anchor="{anchor}" fill="{colour}" font-weight="{weight}"'
    return f'<text x="{x:.1f}" y="{y}" {style}>{escape(text)}</text>'
