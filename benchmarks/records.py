"""The results file, and the roles that its rivals' names stand for."""

import json
from pathlib import Path
from typing import NamedTuple, TypedDict

# Our default setting. The others are named "tpembed (...)", and none of them counts as a peer.
OURS = "tpembed"
# The unavoidable part of the work alone. It computes nothing that can be checked.
FLOOR = "floor"
# In the name of every rival that multiplies in fp8.
FP8 = "fp8"
FP8_FLOOR = f"{FLOOR} ({FP8})"
NO_FP8 = "this GPU has no fp8"


class RivalRecord(TypedDict, total=False):
    ms: float
    # A record may lack these two.
    min_ms: float
    max_ms: float
    peak_bytes: int | None
    errors: dict[str, float]
    # Only in profiled cases.
    host_ms: float
    launches: int | None
    # Only in steps with collectives: the milliseconds in each of `timeline.STATES`.
    timeline: dict[str, float]


class CaseRecord(TypedDict):
    heading: str
    rivals: dict[str, RivalRecord]
    not_run: dict[str, str]


class ExchangeRecord(TypedDict):
    bytes: int
    # By the link that the ranks used.
    ms: dict[str, float]


class DedupeRecord(TypedDict):
    text: str
    tokens: int
    distinct: int
    width: int
    plain: ExchangeRecord
    dedupe: ExchangeRecord


class TrainingRecord(TypedDict):
    last_steps_loss: float
    held_out_loss: float


class ConvergenceRecord(TypedDict):
    parameters: int
    steps: int
    tokens_per_step: int
    last_steps: int
    # For "bf16" and "fp8", a run for each seed.
    runs: dict[str, list[TrainingRecord]]


class _Studies(TypedDict, total=False):
    """The measurements that have no rivals."""

    dedupe: DedupeRecord
    convergence: ConvergenceRecord
    # The host's milliseconds for one call, by the caches that were in use.
    launch_caches: dict[str, float]


class Results(_Studies):
    gpu: str
    versions: dict[str, str]
    cases: dict[str, CaseRecord]


def is_ours(rival: str) -> bool:
    return rival.startswith(OURS)


def is_floor(rival: str) -> bool:
    return rival.startswith(FLOOR)


def is_peer(rival: str) -> bool:
    return not is_ours(rival) and not is_floor(rival)


def is_fp8(rival: str) -> bool:
    return FP8 in rival


class Comparison(NamedTuple):
    ours: str
    peer: str
    # The peer's time over ours.
    speedup: float


def comparisons(case: CaseRecord) -> list[Comparison]:
    """Each of our settings beside the fastest peer without fp8, and those in fp8 also beside the fastest with it."""
    times = {name: rival["ms"] for name, rival in case["rivals"].items()}
    found = []
    for ours in filter(is_ours, times):
        for fp8 in (False, True) if is_fp8(ours) else (False,):
            if peers := [name for name in times if is_peer(name) and is_fp8(name) == fp8]:
                peer = min(peers, key=times.__getitem__)
                found.append(Comparison(ours, peer, times[peer] / times[ours]))
    return found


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
