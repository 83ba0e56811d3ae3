"""Saves each measurement as it ends, so that a failure or an interruption costs no other."""

import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from benchmarks import records
from benchmarks.records import NO_FP8, CaseRecord, Results
from benchmarks.report import console


class Recorder:
    def __init__(self, earlier: Results, path: Path | None, order: Sequence[str]) -> None:
        self.fresh = Results(gpu=earlier["gpu"], versions=earlier["versions"], cases={})
        self.failures: list[str] = []
        self._earlier, self._path, self._order = earlier, path, order
        self._started = time.monotonic()

    def log(self, message: str) -> None:
        print(f"[{time.monotonic() - self._started:5.1f} s] {message}", flush=True)

    @contextmanager
    def measuring(self, name: str) -> Iterator[None]:
        self.log(name)
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.failures.append(f"{name}: {type(error).__name__}")

    def add_case(self, name: str, record: CaseRecord) -> None:
        for rival, why in record["not_run"].items():
            if records.is_ours(rival) and why != NO_FP8:
                self.failures.append(f"{name}: {rival}: {why}")
        if record["rivals"] or record["not_run"]:
            self.fresh["cases"][name] = record
            self.log("  " + console.times_line(record))
            self.save()

    def add_study(self, key: Literal["dedupe", "convergence", "launch_caches"], record: Any) -> None:
        self.fresh[key] = record
        self.save()

    def save(self) -> None:
        if self._path is None:
            return
        results, cases = self._earlier | self.fresh, self._earlier["cases"] | self.fresh["cases"]
        # In the families' order, whichever cases ran first.
        results["cases"] = {name: cases[name] for name in [*self._order, *cases] if name in cases}
        records.write(self._path, results)
