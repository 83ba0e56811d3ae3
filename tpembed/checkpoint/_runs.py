"""A run folder, which holds a checkpoint for each saved step."""

import logging
import os
import re
from pathlib import Path

from tpembed.checkpoint import _folder
from tpembed.checkpoint._background import wait

_STEP = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,})")
_logger = logging.getLogger("tpembed")


def latest(run: str | os.PathLike[str]) -> Path | None:
    """The complete checkpoint with the highest step in a run folder, or `None` if nothing has been saved there.

    A checkpoint that has lost files is skipped with a warning. If that leaves none, this raises: starting afresh would
    overwrite the run.
    """
    wait()
    if (Path(run) / _folder.MANIFEST).exists() and not _steps(Path(run)):
        raise ValueError(f"{run} is a checkpoint, not a run folder; load it directly, or save with step=")
    problems = []
    for _, folder in _steps(Path(run)):
        if (folder / _folder.MANIFEST).exists():
            problem = _problem(folder)
            if problem is None:
                return folder
            if isinstance(problem, _folder.NewerFormatError):
                raise problem
            _logger.warning("tpembed: passing over %s, because %s", folder, problem)
            problems.append(problem)
    if problems:
        raise problems[0]
    return None


def step_folder(run: Path, step: int) -> Path:
    return run / f"step-{step:08}"


def prune(run: Path, step: int, keep: int) -> None:
    """Keep `step` and the complete checkpoints just before it, `keep` in all. Later steps are left alone."""
    kept = 1
    for number, folder in _steps(run):
        try:
            if number >= step or folder.is_symlink() or not _folder.has_our_files(folder):
                continue
            problem = _problem(folder)
            if isinstance(problem, _folder.NewerFormatError):
                continue
            if kept >= keep or not (folder / _folder.MANIFEST).exists():
                _folder.delete(folder)
            elif problem is None:
                kept += 1
        except OSError as error:
            # The new checkpoint is safe, so this is no reason to stop the run.
            _logger.warning("tpembed: could not prune %s: %s", folder, error)


def _steps(run: Path) -> list[tuple[int, Path]]:
    """The run's step numbers and their folders, highest first."""
    paths = run.iterdir() if run.exists() else ()
    found = [(int(match[1]), path) for path in paths if (match := _STEP.fullmatch(path.name)) and path.is_dir()]
    return sorted(found, reverse=True)


def _problem(folder: Path) -> Exception | None:
    try:
        _folder.check_sizes(folder, _folder.read_manifest(folder)["files"])
    except (FileNotFoundError, ValueError) as error:
        return error
    return None
