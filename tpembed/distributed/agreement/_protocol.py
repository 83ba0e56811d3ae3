"""The one protocol by which ranks agree.

1. Each rank does some work, and reports its result or its error.
2. The verdict is the first error in the order of the ranks, or else what a function makes of all the results.
3. Every rank returns the verdict, or raises it.

Reports and verdicts are JSON. A `Channel` carries them: `Ranks` by collectives, and `StoreGroup` through the store.
"""

import json
from collections.abc import Callable
from typing import Any, Protocol

import torch

# The errors that keep their class on the other ranks, subclasses first. Any other becomes a `RuntimeError` there.
_KINDS = (TimeoutError, FileNotFoundError, FileExistsError, OSError, NotImplementedError, TypeError, ValueError)


class Channel(Protocol):
    @property
    def size(self) -> int:
        """The number of ranks."""

    def exchange(self, report: str, decide: Callable[[dict[int, str]], str]) -> str:
        """Call `decide` on at least one rank with every report, by the rank's number in the job. All get its result."""


class MissingRanksError(TimeoutError):
    """Some ranks did not come. This is not reported to the others, since that would wait for them again."""


def agree(ranks: Channel, work: Callable[[], Any], decide: Callable[[dict[int, Any]], Any] = lambda _: None) -> Any:
    """Run `work` on every rank, and return what `decide` makes of their results, which it gets by rank.

    If either function raises on any rank, every rank raises. Through a `StoreGroup`, only the first rank decides.
    """
    if ranks.size == 1:
        return decide({0: work()})
    own_errors: list[Exception] = []

    def attempt(function: Callable[[], Any]) -> dict[str, Any]:
        try:
            return {"result": function()}
        except MissingRanksError:
            raise
        except Exception as error:
            own_errors.append(error)
            return _describe(error)

    def verdict_on(texts: dict[int, str]) -> str:
        parsed = {text: json.loads(text) for text in set(texts.values())}
        reports = {rank: parsed[texts[rank]] for rank in sorted(texts)}
        failed = next((rank for rank, report in reports.items() if "error" in report), None)
        if failed is not None:
            return json.dumps({**reports[failed], "rank": failed})
        results = {rank: report["result"] for rank, report in reports.items()}
        return json.dumps({**attempt(lambda: decide(results)), "rank": min(reports)})

    verdict = json.loads(ranks.exchange(json.dumps(attempt(work), default=_as_json), verdict_on))
    if own_errors:
        # Popped, since the list would make a cycle with the traceback, and keep the caller's tensors alive.
        raise own_errors.pop()
    if "error" in verdict:
        raise _rebuild(verdict)
    return verdict["result"]


def _as_json(value: Any) -> object:
    """Never an object's `repr`, which may hold its address."""
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if isinstance(value, torch.dtype):
        return str(value)
    return value.tolist() if hasattr(value, "tolist") else f"a {type(value).__name__}"


def _describe(error: Exception) -> dict[str, Any]:
    kind = next((kind for kind in _KINDS if isinstance(error, kind)), None)
    number = error.errno if isinstance(error, OSError) else None
    message = str(error).removeprefix(f"[Errno {number}] ") if kind else repr(error)
    return {"error": kind and kind.__name__, "errno": number, "message": message}


def _rebuild(description: dict[str, Any]) -> Exception:
    message = f"{description['message']} (on rank {description['rank']})"
    if description["errno"]:
        return OSError(description["errno"], message)
    return next((kind for kind in _KINDS if kind.__name__ == description["error"]), RuntimeError)(message)
