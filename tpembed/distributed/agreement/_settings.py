"""Comparing the settings that the ranks were given, and saying how they differ."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from tpembed.distributed.agreement._protocol import Channel, agree

_MOST_LISTED = 6


@contextmanager
def ranks_agree(subject: str, ranks: Channel) -> Iterator[dict[str, object]]:
    """Raise on every rank if the block raises on any, or if the ranks put different settings in the dict it gets."""
    settings: dict[str, object] = {}
    try:
        yield settings
    except Exception as error:

        def fail(error: Exception = error) -> NoReturn:
            raise error

        agree(ranks, fail)
    if problem := disagreement(subject, settings, ranks):
        raise problem


def disagreement(subject: str, settings: Mapping[str, object], ranks: Channel) -> ValueError | None:
    """The error that `ranks_agree` would raise, for a caller that has further collectives to make first."""
    message = agree(ranks, lambda: {"subject": subject, "settings": settings}, _first_difference)
    return None if message is None else ValueError(message)


def _first_difference(reports: dict[int, Any]) -> str | None:
    first = next(iter(reports.values()))
    if all(report is first for report in reports.values()):
        return None
    if contrast := _contrast({rank: report["subject"] for rank, report in reports.items()}):
        return f"the ranks disagree on what comes next: it is {contrast}"
    for name in dict.fromkeys(name for report in reports.values() for name in report["settings"]):
        if contrast := _contrast({rank: report["settings"].get(name, "absent") for rank, report in reports.items()}):
            return f"the ranks disagree on {first['subject']}: {name} is {contrast}"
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
