"""Saving: plan together, write apart, and let the first rank commit."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from tpembed.checkpoint import _background, _folder, _runs
from tpembed.checkpoint._contents import Contents, join
from tpembed.checkpoint._files import Outgoing, blocks_of, write_tensors
from tpembed.checkpoint._model import team_for
from tpembed.checkpoint._team import Team
from tpembed.checkpoint._zero import partitions_of
from tpembed.checkpoint._zero_state import Collected


def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    extra: Any = None,
    step: int | None = None,
    keep: int | None = None,
    background: bool = False,
) -> None:
    """Save the model, the optimizer, the random state and `extra` in the folder `path`. Call it on every rank.

    A checkpoint that is already there stays loadable until the new one is complete.

    Args:
        extra: Numbers, strings, bytes, tensors, arrays and containers of them, such as a scheduler's `state_dict()`.
        step: Treat `path` as a run folder, and save in its subfolder for this step. `latest` finds it again.
        keep: With `step`, then delete earlier steps, so that this many checkpoints remain.
        background: Return once this rank's shards are copied to CPU memory, and write them in a thread. If that fails,
            `wait` raises the error, as does the next `save`, `load`, `latest` or `export_hf`.
    """
    _background.wait()

    def folder() -> Path:
        for name, value, least in (("step", step, 0), ("keep", keep, 1)):
            if value is not None and (type(value) is not int or value < least):
                raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
        if keep is not None and step is None:
            raise ValueError("keep needs step, which makes path a run folder")
        return _folder.absolute(path) if step is None else _runs.step_folder(_folder.absolute(path), step)

    def prune(saved: Path) -> None:
        if step is not None and keep is not None:
            _runs.prune(saved.parent, step, keep)

    saving = Saving(team_for("checkpoint.save", model), folder, model, optimizer, extra)
    if background:
        saving.copy_to_cpu()
        _background.start(lambda: saving.write(prune))
    else:
        saving.write(prune)


def _collect_partitions(team: Team, model: nn.Module, optimizer: Optimizer | None) -> Collected | None:
    """This takes collectives, so the ranks first make sure that they will all enter the same ones."""
    if (partitions := partitions_of(model)) is None:
        return None

    def check() -> bool:
        if optimizer is not None:
            partitions.check_optimizer(optimizer)
        return optimizer is None

    def compare(lacking: list[bool]) -> None:
        if len(set(lacking)) > 1:
            raise ValueError(f"only one of ranks 0 and {lacking.index(not lacking[0])} passed an optimizer")

    team.agree(check, compare)
    return Collected(partitions, optimizer is not None)


class Saving:
    """A save that the ranks have agreed on. Whatever can fail on one rank alone runs inside `Team.agree`."""

    def __init__(
        self, team: Team, folder: Callable[[], Path], model: nn.Module, optimizer: Optimizer | None, extra: Any
    ) -> None:
        self._team = team
        contents = Contents(_collect_partitions(team, model, optimizer))

        def describe() -> dict[str, Any]:
            self.folder = folder()
            return {"folder": str(self.folder.resolve()), **contents.describe(model, optimizer, extra)}

        def assign(descriptions: list[dict[str, Any]]) -> list[dict[str, list[str]]]:
            if len(folders := sorted({each["folder"] for each in descriptions})) > 1:
                raise ValueError(f"all ranks must save to one folder, not to {folders[0]} and {folders[1]}")
            self._index, duties = join(descriptions, team.token)
            _folder.prepare(self.folder)
            return duties

        duties = team.agree(describe, assign)[team.rank]
        self._files = {file: {name: contents.shards[name] for name in names} for file, names in duties.items()}

    def copy_to_cpu(self) -> None:
        """After this, training may change the originals, and writing makes no CUDA call."""

        def copy() -> None:
            for shards in self._files.values():
                shards.update({name: shard.to("cpu", copy=True) for name, shard in shards.items()})

        self._team.agree(copy)

    def write(self, afterwards: Callable[[Path], None] = lambda folder: None) -> None:
        """`afterwards` runs on the first rank, once the checkpoint is safe."""

        def write_own_files() -> dict[str, Any]:
            records = {}
            for file, shards in self._files.items():
                tensors = [Outgoing(name, shard.dtype, shard.shape, blocks_of(shard)) for name, shard in shards.items()]
                records[file] = write_tensors(self.folder / file, tensors, self._team.still_working)
            return records

        def commit(records: list[dict[str, Any]]) -> None:
            files = {file: record for each in records for file, record in each.items()}
            _folder.commit(self.folder, self._team.token, self._index, files)
            _folder.sweep(self.folder)
            afterwards(self.folder)

        try:
            self._team.agree(write_own_files, commit)
        except Exception:
            if self._team.rank == 0:
                _folder.sweep(self.folder)
            raise
        finally:
            self._files.clear()
