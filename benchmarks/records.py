"""The results file, and the roles that its rivals' names stand for."""

import json
from pathlib import Path
from typing import TypedDict

# The rival whose time is compared. Our other settings are named "tpembed (...)", and never count as peers.
OURS = "tpembed"
# The unavoidable part of the work alone. It computes nothing that can be checked.
FLOOR = "floor"


class RivalRecord(TypedDict, total=False):
    ms: float
    min_ms: float
    max_ms: float
    peak_bytes: int | None
    errors: dict[str, float]


class CaseRecord(TypedDict):
    heading: str
    rivals: dict[str, RivalRecord]
    not_run: dict[str, str]


class Results(TypedDict):
    gpu: str
    versions: dict[str, str]
    cases: dict[str, CaseRecord]


def is_ours(rival: str) -> bool:
    return rival.startswith(OURS)


def fastest_peer(case: CaseRecord) -> str | None:
    peers = [name for name in case["rivals"] if not is_ours(name) and name != FLOOR]
    return min(peers, key=lambda name: case["rivals"][name]["ms"], default=None)


def speedup(case: CaseRecord) -> float | None:
    """The fastest peer's time over tpembed's."""
    peer = fastest_peer(case)
    if peer is None or OURS not in case["rivals"]:
        return None
    return case["rivals"][peer]["ms"] / case["rivals"][OURS]["ms"]


def read(path: Path) -> Results:
    results: Results = json.loads(path.read_text(encoding="utf-8"))
    return results


def write(path: Path, results: Results) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Renamed into place, so that a run cut off in mid-write keeps its earlier cases.
    draft = path.with_name(path.name + ".tmp")
    draft.write_text(json.dumps(results, indent=1, allow_nan=False) + "\n", encoding="utf-8")
    draft.replace(path)


def resume(path: Path, gpu: str, versions: dict[str, str]) -> Results:
    """The results to add to: those in `path`, if it exists."""
    if not path.exists():
        return Results(gpu=gpu, versions=versions, cases={})
    results = read(path)
    if (results["gpu"], results["versions"]) != (gpu, versions):
        raise ValueError(
            f"{path} was measured on {results['gpu']} with {results['versions']}, and this is {gpu} with {versions}: "
            "delete it, or choose another --out"
        )
    return results
