"""The one save that may be running in the background."""

import atexit
import os
import sys
import threading
import traceback
from collections.abc import Callable

_threads: list[threading.Thread] = []
_failures: list[BaseException] = []


def wait() -> None:
    """Wait for the background save, if there is one, and raise its error if it failed."""
    while _threads:
        _threads[0].join()
        del _threads[0]
    if _failures:
        raise _failures.pop()


def start(work: Callable[[], None]) -> None:
    def run() -> None:
        try:
            work()
        except BaseException as error:
            _failures.append(error)

    # Python waits for a thread that is not a daemon before it runs the exit handlers, which close the process group.
    thread = threading.Thread(target=run, name="tpembed-checkpoint", daemon=False)
    thread.start()
    _threads.append(thread)


@atexit.register
def _fail_if_unnoticed() -> None:
    """Exit with status 1 if a background save failed unnoticed. Only `os._exit` can set the status this late."""
    if _failures:
        print("tpembed: a background save failed, and nothing waited for it", file=sys.stderr)
        traceback.print_exception(_failures[0])
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
