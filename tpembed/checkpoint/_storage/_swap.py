"""Replacing several files of a folder in one atomic step, while its other files stay.

Each name first becomes a symbolic link through `current`, which points to hard links of the old files. One rename then
points `current` to the new files, and these take the links' places. So each name has its old content up to that rename
and its new content after it, and a dangling link reads as no file.
"""

import errno
import json
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from tpembed.checkpoint._storage._files import sync_folder, write_json

_NO_LINKS = (errno.EPERM, errno.EACCES, errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL, errno.EXDEV)


class Swap:
    """Write the files in `new`, call `commit`, and in any case call `finish`. One process at a time.

    Args:
        stage: A subfolder of the folder whose files are replaced.
        keystone: A file without which readers refuse the folder. On a filesystem without links, it is absent while
            the others are moved.
    """

    def __init__(self, stage: Path, keystone: str) -> None:
        self._folder, self._stage, self._keystone = stage.parent, stage, keystone
        self.new, self._old, self._links = stage / "new", stage / "old", stage / "links"
        self._current, self._journal = stage / "current", stage / "journal.json"

    def commit(self, obsolete: Iterable[str]) -> None:
        """Switch to the files in `new`. In the same step, the `obsolete` names go, unless they are among those."""
        new = _names_in(self.new)
        names = sorted({*obsolete, *new})
        for name in new:
            with (self.new / name).open("ab") as file:
                os.fsync(file.fileno())
            (self._folder / name).parent.mkdir(exist_ok=True)
        _sync_parents(self.new, names)
        if self._make_links(names):
            for name in names:
                os.replace(self._links / name, self._folder / name)
            _sync_parents(self._folder, names)
            os.replace(self._stage / "next", self._current)
        else:
            write_json(self._stage / "next.json", sorted(set(names) - set(new)))
            os.replace(self._stage / "next.json", self._journal)
        sync_folder(self._stage)

    def finish(self) -> None:
        """Leave plain files and no stage: the new ones after a commit, or else the old ones. Also after a kill."""
        names = sorted({*_names_in(self._old), *_names_in(self.new)})
        if self._journal.exists():
            self._move_without_links()
        for name in names:
            path = self._folder / name
            if path.is_symlink() and os.readlink(path) == self._target(name):
                if path.exists():
                    os.replace(self._current / name, path)
                else:
                    path.unlink()
        _sync_parents(self._folder, names)
        shutil.rmtree(self._stage, ignore_errors=True)
        for subfolder in {(self._folder / name).parent for name in names} - {self._folder}:
            with suppress(OSError):
                subfolder.rmdir()

    def _target(self, name: str) -> str:
        return os.path.relpath(self._current / name, (self._folder / name).parent)

    def _make_links(self, names: list[str]) -> bool:
        """Make every link in the stage, and return whether the filesystem allows that."""
        try:
            self._current.symlink_to(self._old.name, target_is_directory=True)
            (self._stage / "next").symlink_to(self.new.name, target_is_directory=True)
            for name in names:
                for side in (self._old, self._links):
                    (side / name).parent.mkdir(parents=True, exist_ok=True)
                if (self._folder / name).exists():
                    os.link((self._folder / name).resolve(), self._old / name)
                (self._links / name).symlink_to(self._target(name))
        except OSError as error:
            if error.errno not in _NO_LINKS:
                raise
            return False
        _sync_parents(self._old, names)
        sync_folder(self._stage)
        return True

    def _move_without_links(self) -> None:
        if (self.new / self._keystone).exists():
            (self._folder / self._keystone).unlink(missing_ok=True)
            sync_folder(self._folder)
            new = _names_in(self.new)
            for name in json.loads(self._journal.read_bytes()):
                (self._folder / name).unlink(missing_ok=True)
            for name in new:
                if name != self._keystone:
                    os.replace(self.new / name, self._folder / name)
            _sync_parents(self._folder, new)
            os.replace(self.new / self._keystone, self._folder / self._keystone)


def _names_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def _sync_parents(folder: Path, names: list[str]) -> None:
    for parent in {(folder / name).parent for name in names}:
        if parent.is_dir():
            sync_folder(parent)
