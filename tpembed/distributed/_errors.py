"""One rank's error as JSON, so that the others can raise it too."""

from typing import Any

_KINDS = (TimeoutError, FileNotFoundError, FileExistsError, OSError, NotImplementedError, TypeError, ValueError)


def describe_error(error: Exception) -> dict[str, Any]:
    """Its `"error"` key tells it from other reports."""
    kind = next((kind for kind in _KINDS if isinstance(error, kind)), None)
    number = error.errno if isinstance(error, OSError) else None
    message = str(error).removeprefix(f"[Errno {number}] ") if kind else repr(error)
    return {"error": kind and kind.__name__, "errno": number, "message": message}


def error_on_rank(rank: int, description: dict[str, Any]) -> Exception:
    message = f"{description['message']} (on rank {rank})"
    if description["errno"]:
        return OSError(description["errno"], message)
    return next((kind for kind in _KINDS if kind.__name__ == description["error"]), RuntimeError)(message)
