"""One writer at a time for a folder, by a lock that the operating system releases if its holder dies."""

import errno
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tpembed.checkpoint._storage._files import make_folder

CLAIM = ".tpembed-claim"
# A POSIX lock belongs to a process, so it does not keep out that process's other threads.
_holders: dict[tuple[int, Path], object] = {}


class ClaimedError(FileExistsError):
    def __init__(self, folder: Path) -> None:
        super().__init__(f"another job is writing to {folder}; stop that job, or give each its own folder")


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Create the folder and keep other writers out of it, or raise `ClaimedError`. Call it on one rank.

    The file `CLAIM` lies in the folder meanwhile. On a filesystem without locks, this keeps out no other process.
    """
    make_folder(folder)
    key, holder = (os.getpid(), folder.resolve()), object()
    if _holders.setdefault(key, holder) is not holder:
        raise ClaimedError(folder)
    with ExitStack() as undo:
        undo.callback(_holders.pop, key)
        if os.name == "posix":
            with blaming_another_writer(folder):
                undo.enter_context(_locked(folder / CLAIM))
        yield


@contextmanager
def blaming_another_writer(folder: Path) -> Iterator[None]:
    """For creating files in a folder that was just made. Without locks, another job's pruning may delete it."""
    try:
        yield
    except FileNotFoundError as error:
        raise ClaimedError(folder) from error


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    while True:
        with path.open("ab") as file:
            try:
                # Not `flock`, which a forked data loader would inherit, and hold after this process is killed.
                os.lockf(file.fileno(), os.F_TLOCK, 0)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    raise ClaimedError(path.parent) from None
                if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL):
                    raise
            # The last holder may have deleted the file between our opening and locking it.
            if _is_at(path, file.fileno()):
                try:
                    yield
                finally:
                    if _is_at(path, file.fileno()):
                        path.unlink(missing_ok=True)
                return


def _is_at(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False
