"""Comparing what the ranks were given, and saying how it differs. The caller chooses how the reports travel."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from tpembed.distributed._errors import describe_error, error_on_rank

# Takes this rank's text, and returns that of every rank by its number in the job.
Exchange = Callable[[str], dict[int, str]]

_MOST_LISTED = 6


@contextmanager
def ranks_agree(subject: str, exchange: Exchange) -> Iterator[dict[str, object]]:
    """Raise on every rank if the block raises on any, or if the ranks put different settings in the dict it gets."""
    settings: dict[str, object] = {}
    try:
        yield settings
        report = _report(subject, settings)
    except TimeoutError:
        # A rank is missing, and would be waited for again.
        raise
    except Exception as error:
        exchange(json.dumps(describe_error(error)))
        raise
    if problem := _problem(subject, exchange(report)):
        raise problem


def disagreement(subject: str, settings: Mapping[str, object], exchange: Exchange) -> Exception | None:
    """The error that `ranks_agree` would raise, for a caller that has further collectives to make first."""
    return _problem(subject, exchange(_report(subject, settings)))


def _report(subject: str, settings: Mapping[str, object]) -> str:
    return json.dumps({"subject": subject, "settings": settings}, default=_as_json)


def _as_json(value: Any) -> object:
    """Never an object's `repr`, which may hold its address."""
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if isinstance(value, torch.dtype):
        return str(value)
    return value.tolist() if hasattr(value, "tolist") else f"a {type(value).__name__}"


def _problem(subject: str, texts: dict[int, str]) -> Exception | None:
    if len(set(texts.values())) == 1:
        return None
    parsed = {text: json.loads(text) for text in set(texts.values())}
    reports = {rank: parsed[texts[rank]] for rank in sorted(texts)}
    for rank, report in reports.items():
        if "error" in report:
            return error_on_rank(rank, report)
    if contrast := _contrast({rank: report["subject"] for rank, report in reports.items()}):
        return ValueError(f"the ranks disagree on what comes next: it is {contrast}")
    for name in dict.fromkeys(name for report in reports.values() for name in report["settings"]):
        if contrast := _contrast({rank: report["settings"].get(name, "absent") for rank, report in reports.items()}):
            return ValueError(f"the ranks disagree on {subject}: {name} is {contrast}")
    return None


def _contrast(values: dict[int, Any]) -> str | None:
    """Which ranks have which value, unless all are equal, as 1 and 1.0 are."""
    holders = defaultdict(list)
    for rank, value in values.items():
        holders[str(value)].append(rank)
    first = next(iter(values.values()))
    if len(holders) == 1 or all(value == first for value in values.values()):
        return None
    usual, *others = (f"{value} on {_named(ranks)}" for value, ranks in holders.items())
    return f"{usual}, but {_listed(others)}"


def _named(ranks: list[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {_listed(ranks)}"


def _listed(items: Sequence[object]) -> str:
    words = [str(item) for item in items[:_MOST_LISTED]]
    if len(items) > _MOST_LISTED:
        words.append(f"{len(items) - _MOST_LISTED} more")
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} and {words[-1]}"
