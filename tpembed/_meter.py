"""A progress meter on standard error: one line that updates on a terminal, or a line every few seconds in a log."""

import sys
import time

from tpembed._units import in_units


class Meter:
    def __init__(self, verb: str, total: int) -> None:
        self._verb, self._total, self._done = verb, total, 0
        self._on_terminal = sys.stderr.isatty()
        self._shown_at = time.monotonic()

    def __enter__(self) -> "Meter":
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        if failure is None:
            self._show("\n")
        elif self._on_terminal:
            print("\r\x1b[K", end="", file=sys.stderr)

    def advance(self, amount: int) -> None:
        self._done += amount
        if time.monotonic() - self._shown_at > (0.1 if self._on_terminal else 5):
            self._show("" if self._on_terminal else "\n")

    def _show(self, end: str) -> None:
        line = f"{self._verb} {in_units(self._total)}: {self._done / max(self._total, 1):4.0%}"
        print("\r" * self._on_terminal + line, end=end, file=sys.stderr, flush=True)
        self._shown_at = time.monotonic()
