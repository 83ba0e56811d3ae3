"""A run folder, which holds a checkpoint for each saved step.

A save that goes back lists the checkpoints that it leaves behind in its manifest. So the order of saves depends on no
clock, is committed with the checkpoint, and survives copying.
"""

import logging
import os
import re
from pathlib import Path
from typing import Any

from tpembed.checkpoint._background import wait
from tpembed.checkpoint._storage import _folder

_STEP = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,})")
_logger = logging.getLogger("tpembed")


def latest(run: str | os.PathLike[str]) -> Path | None:
    """The complete checkpoint that was saved last in a run folder, or `None` if nothing has been saved there.

    That is the highest step, leaving out those that the run abandoned by going back to an earlier one.

    A checkpoint that has lost files is skipped with a warning. If that leaves none, this raises: starting afresh would
    overwrite the run.
    """
    wait()
    history = _History(_folder.expanded(run))
    if history.run != Path(run) and not history.folders and _History(Path(run)).folders:
        raise ValueError(f"{run} means {history.run}, but the run is in {Path(run).absolute()}; move it there")
    if history.folders == [history.run] and not steps(history.run) and not history.ends_in_run_folder:
        raise ValueError(f"{run} is a checkpoint, not a run folder; load it directly, or save with step=")
    problems = []
    for folder in history.folders:
        if folder not in history.abandoned:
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


def run_of(folder: Path) -> Path:
    """The run folder of a step's folder. Any other folder is its own."""
    return folder.parent if _STEP.fullmatch(folder.name) else folder


def place_in_run(folder: Path) -> dict[str, Any]:
    """The manifest's entries that make a checkpoint, about to be saved in `folder`, the latest of its run."""
    history = _History(run := run_of(folder))
    if folder == run:
        return {"after_steps": True} if steps(run) or history.ends_in_run_folder else {}
    ahead = {each for number, each in steps(run) if number > _step_of(folder)}
    # Earlier rollbacks are listed again, since the checkpoints that list them may be pruned.
    left = (history.abandoned | ahead | ({run} if history.ends_in_run_folder else set())) - {folder}
    abandons = [name for each, name in history.names.items() if each in left]
    return {"abandons": abandons} if abandons else {}


def prune(saved: Path, keep: int) -> None:
    """Keep `saved` and the complete checkpoints that led to it, `keep` in all, and delete the steps before those."""
    run, step = saved.parent, _step_of(saved)
    kept, abandoned = 1, _History(run).abandoned
    for number, folder in steps(run):
        try:
            if number >= step or folder.is_symlink() or not _folder.has_our_files(folder):
                continue
            problem = _problem(folder)
            if isinstance(problem, _folder.NewerFormatError):
                continue
            if kept >= keep or not (folder / _folder.MANIFEST).exists():
                _folder.delete(folder)
            elif problem is None and folder not in abandoned:
                kept += 1
        except OSError as error:
            # The new checkpoint is safe, so this is no reason to stop the run.
            _logger.warning("tpembed: could not prune %s: %s", folder, error)


def steps(run: Path) -> list[tuple[int, Path]]:
    """The run's step numbers and their folders, highest first."""
    paths = run.iterdir() if run.exists() else ()
    found = [(int(match[1]), path) for path in paths if (match := _STEP.fullmatch(path.name)) and path.is_dir()]
    return sorted(found, reverse=True)


class _History:
    """What a run's manifests say about the order of its checkpoints, one of which may lie in the run folder itself."""

    def __init__(self, run: Path) -> None:
        self.run, self.ends_in_run_folder = run, False
        #: The folders that have a manifest. The first that is not abandoned was saved last.
        self.folders: list[Path] = []
        #: A checkpoint's name is the path of its index, so a step that is saved again gets a new one.
        self.names: dict[Path, str] = {}
        listed = set()
        for folder in (*(folder for _, folder in steps(run)), run):
            try:
                manifest = _folder.read_manifest(folder)
            except FileNotFoundError:
                continue
            except (OSError, ValueError):
                self.folders.append(folder)
                continue
            self.ends_in_run_folder = folder == run and "after_steps" in manifest
            self.folders.insert(0 if self.ends_in_run_folder else len(self.folders), folder)
            self.names[folder] = (folder / manifest["index"]).relative_to(run).as_posix()
            listed.update(manifest.get("abandons", ()))
        self.abandoned = {folder for folder, name in self.names.items() if name in listed}


def _step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))


def _problem(folder: Path) -> Exception | None:
    try:
        _folder.check_sizes(folder, _folder.read_manifest(folder)["files"])
    except (FileNotFoundError, ValueError) as error:
        return error
    return None
